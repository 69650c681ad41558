"""Views, slices, gathers and scatters: the operators that only move entries."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from derivant._backends.torch.ops.operation import Operator
from derivant._backends.torch.ops.table import BACKWARD_KERNEL, FACTS, INDEX_MAP
from derivant._ir.axes import Labels, aligned_axes, mixing_along, other_axes, without_axes
from derivant._ir.operations import AnyCall, Facts
from derivant._ir.specs import Array, Shape, Spec, is_complex
from derivant._linear import constants
from derivant._linear.builder import Linear, ProgramBuilder
from derivant._linear.rules import LinearCall, lower_call
from derivant._linear.steps import Use

aten = torch.ops.aten
_PADDING = replace(INDEX_MAP, drops=True)
"""It leaves entries of its result at zero."""


def _along_dim(call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, [call["dim"]])


def _outside_dim(call: AnyCall) -> list[Labels]:
    """For operands and results that may have the axis `dim`, or lack it."""
    largest = max(call.arrays, key=lambda x: len(x.shape))
    return [without_axes(largest, x, [call["dim"]])[1] for x in call.arrays]


def _outside_cut(call: AnyCall) -> list[Labels]:
    """A slice that takes everything, as the first of `x[:, 0]` may, cuts nothing."""
    return mixing_along(call.inputs, call.shape, ())


def _outside_padding(call: AnyCall) -> list[Labels]:
    padded = [-1 - position // 2 for position, amount in enumerate(call["pad"]) if amount]
    return mixing_along(call.inputs, call.shape, padded)


def _told_its_shape(call: LinearCall) -> list[Linear]:
    return call.native(lambda arrays, shape: {"input_sizes": shape})


def _parts_of_complex(call: AnyCall) -> list[Labels]:
    ranks = [len(x.shape) for x in call.arrays]
    return [other_axes(rank, range(min(ranks), rank)) for rank in ranks]


@FACTS.lowering(
    "view_as_real view_as_complex", _PADDING, apart=_parts_of_complex, any_strides=False
)
def _complex_view(call: LinearCall) -> list[Linear]:
    op = call.op

    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
        x = arrays[0]
        return op(x.resolve_conj()) if x.is_complex() else [torch.complex(x[..., 0], x[..., 1])]

    return call.builder.native(function, call.inputs, call.outputs, call.axes)


def _reshape(call: LinearCall) -> Linear:
    return call.builder.reshape(call.x, call.shape)


_RESHAPE = replace(INDEX_MAP, lowering=_reshape, common="reshape")
_REINTERPRETATION = Facts()
FACTS.declare("_unsafe_view reshape _reshape_alias squeeze unsqueeze", _RESHAPE)


@FACTS.by_arguments("view")
def _view(op: Operator) -> Facts:
    return _RESHAPE if op.setting("dtype") is None else _REINTERPRETATION


@FACTS.lowering("expand", INDEX_MAP, common="broadcast")
def _expand(call: LinearCall) -> Linear | list[Linear]:
    spread = call.builder.broadcast(call.x, call.shape)
    if is_complex(call.x.dtype) == is_complex(call.outputs[0].dtype):
        return spread
    # Recorded for a `copy_`, which also converts.
    axes, dtype = aligned_axes([spread], call.shape), getattr(torch, call.outputs[0].dtype)
    return call.builder.native(lambda xs, _: [xs[0].real.to(dtype)], [spread], call.outputs, axes)


def permutation(call: AnyCall) -> tuple[int, ...]:
    """Of `t`, `transpose` or `permute`."""
    rank = len(call.shape)
    if call["dims"] is not None:
        return tuple(axis % rank for axis in call["dims"])
    order = list(range(rank))
    if rank > 1:
        i, j = (0, 1) if call["dim0"] is None else (call["dim0"], call["dim1"])
        order[i], order[j] = order[j], order[i]
    return tuple(order)


@FACTS.lowering("t transpose permute", INDEX_MAP, common="transpose")
def _permute(call: LinearCall) -> Linear:
    return call.builder.permute(call.x, permutation(call))


@FACTS.lowering("slice", INDEX_MAP, apart=_outside_cut)
def _slice(call: LinearCall) -> Linear | list[Linear]:
    axis = call.axis()
    start, _, step = slice(call["start"], call["end"], call["step"]).indices(call.x.shape[axis])
    return call.builder.slice(call.x, axis, start, call.shape[axis]) if step == 1 else call.native()


@FACTS.lowering("slice_backward", _PADDING, apart=_outside_cut)
def _slice_backward(call: LinearCall) -> Linear | list[Linear]:
    axis = call.axis()
    start, _, step = slice(call["start"], call["end"], call["step"]).indices(call.shape[axis])
    if step != 1:
        return _told_its_shape(call)
    return call.builder.pad(call.x, axis, start, call.shape[axis] - start - call.x.shape[axis])


@FACTS.lowering("select", INDEX_MAP, apart=_outside_dim)
def _select(call: LinearCall) -> Linear:
    builder, axis = call.builder, call.axis()
    index = call["index"] % call.x.shape[axis]
    return builder.reshape(builder.slice(call.x, axis, index, 1), call.shape)


@FACTS.lowering("select_backward", _PADDING, apart=_outside_dim)
def _select_backward(call: LinearCall) -> Linear:
    builder, axis = call.builder, call.axis(rank=len(call.shape))
    index = call["index"] % call.shape[axis]
    return builder.pad(builder.stack([call.x], axis), axis, index, call.shape[axis] - index - 1)


@FACTS.lowering("constant_pad_nd", _PADDING, linear_in=(("self", "value"),), apart=_outside_padding)
def _pad(call: LinearCall) -> Linear:
    x, amounts = call.x, call["pad"]
    for from_last, (low, high) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        x = call.builder.pad(x, len(x.shape) - 1 - from_last, low, high)
    return x


@FACTS.lowering("cat", INDEX_MAP, apart=_along_dim)
def _concatenate(call: LinearCall) -> Linear:
    parts = [x for x in call.inputs if len(x.shape) == len(call.shape)]  # not empty vectors
    return call.builder.concatenate(parts, call.axis(rank=len(call.shape)))


@FACTS.lowering("stack", INDEX_MAP, apart=_outside_dim)
def _stack(call: LinearCall) -> Linear:
    return call.builder.stack(call.inputs, call.axis(rank=len(call.shape)))


@FACTS.lowering("split split_with_sizes unsafe_split", INDEX_MAP, apart=_outside_dim)
def _split(call: LinearCall) -> list[Linear]:
    axis = call.axis()
    return call.builder.split(call.x, axis, [spec.shape[axis] for spec in call.outputs])


@FACTS.lowering("unbind", INDEX_MAP, apart=_outside_dim)
def _unbind(call: LinearCall) -> list[Linear]:
    return call.builder.unstack(call.x, call.axis())


def _along_dims(call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, call["dims"] or range(len(call.shape)))


def _within_matrices(call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, [-2, -1])


def _before_dims(call: AnyCall, rank: int | None = None) -> list[Labels]:
    """The axes before any that the arguments name, which count them in an array of `rank`."""
    ranks = [len(x.shape) for x in call.arrays]
    rank = max(ranks) if rank is None else rank
    named = [call[name] for name in ("dim", "dim1", "dim2") if call[name] is not None]
    free = min(axis % max(rank, 1) for axis in named)
    return [other_axes(rank, range(free, rank)) for rank in ranks]


FACTS.declare("gather index_select", INDEX_MAP, apart=_along_dim)
FACTS.declare("flip roll", INDEX_MAP, apart=_along_dims)
FACTS.declare("tril triu", _PADDING, apart=_within_matrices)
FACTS.declare("diagonal", INDEX_MAP, apart=_before_dims)
FACTS.declare("diag_embed", _PADDING, apart=_before_dims)
FACTS.declare("diagonal_backward", _PADDING, apart=_before_dims, lowering=_told_its_shape)
FACTS.declare(
    "unfold_backward",
    _PADDING,
    apart=lambda call: _before_dims(call, len(call.shape)),
    lowering=_told_its_shape,
)
FACTS.declare("unfold", bounded=True, flat=True, drops=False)
FACTS.declare("masked_select repeat take", INDEX_MAP)
FACTS.declare("masked_scatter", _PADDING, linear_in=(("self", "source"),), any_strides=False)


def _before_indices(call: AnyCall) -> list[Labels]:
    """Only axes before the first index are sure to stay apart, as in `x[:, order]`."""
    used = [axis for axis, index in enumerate(call["indices"]) if index is not None]
    free = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    positions = call.op.positions("indices")
    if (values := call["values"]) is not None:
        indices = [call.inputs[i] for i in positions]
        masked = any(index.dtype == "bool" for index in indices)
        rank = len(call.shape) - len(used) + max(len(index.shape) for index in indices)
        if masked or len(values.shape) != rank or values.shape[:free] != call.shape[:free]:
            free = 0
    return [
        other_axes(len(x.shape), range(0 if i in positions else free, len(x.shape)))
        for i, x in enumerate(call.arrays)
    ]


FACTS.declare("index _unsafe_index", INDEX_MAP, apart=_before_indices)


def _overwrite(call: LinearCall) -> list[Linear]:
    """PyTorch's derivative is the transpose only if no index repeats, as in its own formulas."""
    return call.native(transposable=call.op.built_in or not isinstance(call.inputs[-1], Linear))


def _tangent_of_overwrite(call: LinearCall) -> Sequence[Linear | None]:
    """Reverse mode gives a gradient to every value written to an entry, not only to the last.

    So the tangent is that of clearing those entries, and then adding the values.
    """
    op, (target, *indices, values) = call.op, call.inputs
    names_each_once = all(index.dtype == "bool" for index in indices)
    if names_each_once or not isinstance(values, Linear):
        return _overwrite(call)
    if isinstance(target, Linear):
        zeros = constants.filled(Spec(values.shape, values.dtype), 0)
        (target,) = _overwrite(replace(call, inputs=[target, *indices, zeros]))
    adders = {"scatter": aten.scatter_add.default, "index_copy": aten.index_add.default}
    if op.name in adders:
        adding = op._replace(func=adders[op.name])
    else:
        adding = op.with_settings(accumulate=True)
    return lower_call(replace(call, op=adding, inputs=[target, *indices, values]))


_WRITTEN = (("self", "src", "source", "values", "value"),)
_ADDING = replace(INDEX_MAP, linear_in=_WRITTEN, apart=_along_dim, any_strides=False)
_FILLING = replace(_ADDING, drops=True)
_OVERWRITING = replace(_FILLING, lowering=_overwrite, tangent_lowering=_tangent_of_overwrite)
_REDUCING = Facts()
_SCALED_ADDING = replace(_ADDING, moves=False, drops=True)
_ADDING_AT_INDICES = replace(_ADDING, apart=_before_indices)
_OVERWRITING_AT_INDICES = replace(_OVERWRITING, apart=_before_indices)
FACTS.declare("scatter_add", _ADDING)
FACTS.declare("index_fill", _FILLING)
FACTS.declare("index_copy", _OVERWRITING)


@FACTS.by_arguments("scatter")
def _scatter(op: Operator) -> Facts:
    if op.setting("reduce") is not None:
        return _REDUCING
    return _OVERWRITING if op.positions("src") else _FILLING


@FACTS.by_arguments("index_add")
def _index_add(op: Operator) -> Facts:
    return _ADDING if op.setting("alpha") == 1 else _SCALED_ADDING


@FACTS.by_arguments("index_put _index_put_impl _unsafe_index_put")
def _index_put(op: Operator) -> Facts:
    return _ADDING_AT_INDICES if op.setting("accumulate") else _OVERWRITING_AT_INDICES


def _scales_by_frequency(call: AnyCall) -> bool:
    return call["scale_grad_by_freq"]


FACTS.declare("embedding", bounded=True, flat=True, has_false_gradient=_scales_by_frequency)
FACTS.declare("_embedding_bag", has_false_gradient=_scales_by_frequency)


def _embedding_axes(call: AnyCall) -> list[Labels]:
    tokens = tuple(range(len(call["indices"].shape)))
    return [(*tokens, None), tokens, (None, None)]


@FACTS.lowering(
    "embedding_dense_backward",
    BACKWARD_KERNEL,
    bounded=True,
    has_false_gradient=_scales_by_frequency,
)
def _embedding_backward(call: LinearCall) -> list[Linear]:
    if call["scale_grad_by_freq"]:
        return call.native(transposable=False)
    skipped, rows = call["padding_idx"], call["num_weights"]

    def scatter(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        """PyTorch's own kernel has no rule for `vmap`."""
        g, indices = arrays[0].reshape(-1, shapes[0][1]), arrays[1].reshape(-1)
        g = g if skipped < 0 else g.masked_fill((indices == skipped)[:, None], 0)
        return [g.new_zeros(shapes[0]).index_add_(0, indices, g)]

    def as_product(builder: ProgramBuilder, g: Linear, uses: Sequence[Use]) -> Linear:
        ((indices, samples),) = uses
        kept = constants.pointwise(
            lambda xp, index: xp.where(index == skipped, -1, index), indices.dtype, indices
        )
        return builder.scatter(g, kept, rows, samples)

    operands, axes = [call.x, call["indices"]], _embedding_axes(call)
    return call.builder.native(
        scatter,
        operands,
        call.outputs,
        axes,
        selects=skipped >= 0,
        scratch=0,
        as_product=as_product,
    )
