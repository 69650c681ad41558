"""What ATen operators mean when they act on a cotangent: the table and its plain entries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from derivant._ir.graph import Meaning
from derivant._ir.specs import Array, Shape, Spec, is_complex, is_inexact
from derivant._linear.builder import (
    Linear,
    NotLinearError,
    Operand,
    ProgramBuilder,
    aligned_axes,
    other_axes,
    require_linear,
)
from derivant._linear.reach import Moves
from derivant._linear.steps import Labels

if TYPE_CHECKING:
    from derivant._backends.torch.ops.operation import Operator


class Named:
    """The arguments of an operator by name, with `inputs` in the places of its tensors."""

    op: Operator
    inputs: Sequence[Any]

    @cached_property
    def args(self) -> dict[str, Any]:
        return self.op.named(self.inputs)

    def __getitem__(self, name: str) -> Any:
        return self.args.get(name)


def overwrites(c: Named) -> bool:
    """Whether it writes a tensor's entries at indices. If those repeat, only one write counts."""
    if c.op.name in ("index_put", "_index_put_impl", "_unsafe_index_put"):
        return not c["accumulate"]
    return c.op.name == "index_copy" or (c.op.name == "scatter" and c["src"] is not None)


@dataclass(frozen=True)
class LinearCall(Named):
    """One operator applied to operands, as its rule sees it."""

    b: ProgramBuilder
    op: Operator
    inputs: Sequence[Operand]
    outputs: Sequence[Spec]

    @property
    def x(self) -> Linear:
        return next(x for x in self.inputs if isinstance(x, Linear))

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    def axis(self, name: str = "dim", rank: int | None = None) -> int:
        return self[name] % max(1, len(self.x.shape) if rank is None else rank)

    def native(self, axes: Sequence[Labels] | None = None, **traits: Any) -> list[Linear]:
        """Leave the operator to PyTorch, telling it the shape of each chunk."""
        op = self.op
        sized = [name for name in ("input_size", "input_sizes") if name in self.args]

        def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
            return op(*arrays, **dict.fromkeys(sized, shapes[0]))

        if (
            op.meaning is Meaning.INDEX
            and self["alpha"] in (None, 1)
            and not self["scale_grad_by_freq"]
        ):
            traits["reach"] = Moves()
        if not op.built_in and overwrites(self) and isinstance(self.inputs[-1], Linear):
            # PyTorch's derivative is its transpose only if no index repeats, as in its formulas.
            traits["transposable"] = False
        return self.b.native(function, self.inputs, self.outputs, axes, **traits)

    def along(self, bound: Iterable[int], **traits: Any) -> list[Linear]:
        """Native, mixing entries only along the axes `bound` of its full-rank operands."""
        rank = len(self.shape)
        ranked = [x for x in self.inputs if len(x.shape) == rank]
        uneven = [a for a in range(rank) if any(x.shape[a] != self.shape[a] for x in ranked)]
        labels = other_axes(rank, [*bound, *uneven])
        axes = [labels if len(x.shape) == rank else (None,) * len(x.shape) for x in self.inputs]
        return self.native([*axes, labels], **traits)


Lowering = Callable[[LinearCall], "Linear | Sequence[Linear | None] | None"]
"""Gives every result of the operator, tensor or not; or `None` to leave it to PyTorch."""


@dataclass(frozen=True)
class Rule:
    meaning: Meaning
    groups: Sequence[Sequence[str]]
    lowering: Lowering
    real_only: bool


RULES: dict[str, Rule] = {}


def rule(
    meaning: Meaning, names: str, linear_in: str = "", *, real_only: bool = False
) -> Callable[[Lowering], Lowering]:
    """Register a lowering for operators that are linear in their first argument.

    Or else in `linear_in`: "a b" for a and b together, "a | b" for either with the other fixed.
    With `real_only`, complex operands are left to PyTorch.
    """

    def register(lowering: Lowering) -> Lowering:
        groups = [group.split() for group in linear_in.split("|") if group]
        RULES.update(dict.fromkeys(names.split(), Rule(meaning, groups, lowering, real_only)))
        return lowering

    return register


def apply_rule(
    builder: ProgramBuilder, op: Operator, inputs: Sequence[Operand], outputs: Sequence[Spec]
) -> Sequence[Linear | None]:
    call = LinearCall(builder, op, inputs, outputs)
    if not all(is_inexact(spec.dtype) for spec in outputs):
        raise NotLinearError
    found = RULES.get(op.name)
    if found is None:
        return _unknown(call)
    # An operand that is a Python number belongs to a group only if it is zero.
    groups = [
        [position for name in group for position in op.positions(name)]
        for group in found.groups or [[op.arguments[0][0]]]
        if not any(isinstance(call[name], int | float | complex) and call[name] for name in group)
    ]
    require_linear(inputs, groups)
    if found.real_only and any(is_complex(x.dtype) for x in [*inputs, *outputs]):
        elementwise = found.meaning is Meaning.ELEMENTWISE
        return call.native(aligned_axes(inputs, call.shape) if elementwise else None)
    results = found.lowering(call)
    if results is None:
        return call.native(transposable=False)
    if isinstance(results, Linear):
        return [results]
    if op.returned and len(results) == len(op.returned):
        return [y for y, wanted in zip(results, op.returned, strict=True) if wanted]
    return results


def _unknown(c: LinearCall) -> list[Linear]:
    """A backward kernel that PyTorch's own formula calls is linear in its gradient arguments."""
    # Recurrent kernels overwrite their workspace, so they cannot be run twice.
    if not c.op.built_in or not c.op.name.endswith("_backward") or "rnn" in c.op.name:
        raise NotLinearError
    gradients = [name for name in c.args if name.startswith("grad")]
    require_linear(c.inputs, [[i for name in gradients for i in c.op.positions(name)]])
    return c.b.native(
        lambda arrays, shapes: c.op(*arrays), c.inputs, c.outputs, transposable=False, work=10
    )


@rule(Meaning.ELEMENTWISE, "_to_copy", real_only=True)
@rule(Meaning.ELEMENTWISE, "clone alias lift_fresh_copy")
def _identity(c: LinearCall) -> Linear:
    return c.x


@rule(Meaning.ELEMENTWISE, "add sub", "self other", real_only=True)
def _add(c: LinearCall) -> Linear:
    signed = (c["self"], 1), (c["other"], c["alpha"] * (1 if c.op.name == "add" else -1))
    return c.b.add(
        *(c.b.times(c.b.broadcast(x, c.shape), sign) for x, sign in signed if isinstance(x, Linear))
    )


@rule(Meaning.ELEMENTWISE, "neg _neg_view", real_only=True)
def _negate(c: LinearCall) -> Linear:
    return c.b.times(c.x, -1)


def _elementwise(c: LinearCall, **traits: bool) -> Linear:
    op = c.op

    def function(*arrays: Array) -> Array:
        return op(*torch.broadcast_tensors(*arrays))[0]

    return c.b.elementwise(function, c.inputs, c.shape, **traits)


@rule(Meaning.ELEMENTWISE, "mul", real_only=True, linear_in="self | other")
@rule(Meaning.ELEMENTWISE, "div logit_backward", real_only=True)
def _scale(c: LinearCall) -> Linear:
    if c["rounding_mode"] is not None:
        raise NotLinearError
    return _elementwise(c)


@rule(
    Meaning.ELEMENTWISE,
    "tanh_backward sigmoid_backward gelu_backward silu_backward mish_backward softplus_backward "
    "elu_backward leaky_relu_backward native_dropout_backward",
    real_only=True,
)
def _activation(c: LinearCall) -> Linear:
    return _elementwise(c, bounded=True)


@rule(Meaning.ELEMENTWISE, "where", "self other", real_only=True)
@rule(Meaning.ELEMENTWISE, "masked_fill", "self value", real_only=True)
@rule(
    Meaning.ELEMENTWISE,
    "threshold_backward hardtanh_backward hardshrink_backward softshrink_backward "
    "hardswish_backward",
)
def _mask(c: LinearCall) -> Linear:
    if c.op.name == "masked_fill" and len(c.inputs) == 3:
        operands = [c["mask"], c["value"], c["self"]]
        return c.b.elementwise(torch.where, operands, c.shape, selects=True)
    return _elementwise(c, selects=True)


@rule(Meaning.ELEMENTWISE, "_conj conj_physical complex", "self real imag")
def _complex_part(c: LinearCall) -> list[Linear]:
    return c.native(aligned_axes(c.inputs, c.shape))


@rule(Meaning.INDEX, "view_as_real view_as_complex")
def _complex_view(c: LinearCall) -> list[Linear]:
    op, rank = c.op, min(len(c.shape), len(c.x.shape))
    axes = [other_axes(len(shape), range(rank, len(shape))) for shape in (c.x.shape, c.shape)]

    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
        x = arrays[0]
        return op(x.resolve_conj()) if x.is_complex() else [torch.complex(x[..., 0], x[..., 1])]

    return c.b.native(function, c.inputs, c.outputs, axes)


@rule(Meaning.INDEX, "view _unsafe_view reshape _reshape_alias squeeze unsqueeze")
def _reshape(c: LinearCall) -> Linear:
    if c.x.dtype != c.outputs[0].dtype:
        raise NotLinearError
    return c.b.reshape(c.x, c.shape)


@rule(Meaning.INDEX, "expand")
def _expand(c: LinearCall) -> Linear | list[Linear]:
    spread = c.b.broadcast(c.x, c.shape)
    if is_complex(c.x.dtype) == is_complex(c.outputs[0].dtype):
        return spread
    # Recorded for a `copy_`, which also converts.
    axes = aligned_axes([spread], c.shape)
    dtype = getattr(torch, c.outputs[0].dtype)
    return c.b.native(lambda xs, _: [xs[0].real.to(dtype)], [spread], c.outputs, axes)


@rule(Meaning.INDEX, "t transpose permute")
def _permute(c: LinearCall) -> Linear:
    rank = len(c.x.shape)
    order = list(range(rank))
    if c.op.name == "permute":
        order = [axis % rank for axis in c["dims"]]
    elif rank > 1:
        i, j = (0, 1) if c.op.name == "t" else (c["dim0"], c["dim1"])
        order[i], order[j] = order[j], order[i]
    return c.b.permute(c.x, order)


@rule(Meaning.INDEX, "slice")
def _slice(c: LinearCall) -> Linear | list[Linear]:
    axis = c.axis()
    start, _, step = slice(c["start"], c["end"], c["step"]).indices(c.x.shape[axis])
    return c.b.slice(c.x, axis, start, c.shape[axis]) if step == 1 else c.along([axis])


@rule(Meaning.INDEX, "select")
def _select(c: LinearCall) -> Linear:
    axis = c.axis()
    return c.b.reshape(c.b.slice(c.x, axis, c["index"] % c.x.shape[axis], 1), c.shape)


@rule(Meaning.INDEX, "slice_backward")
def _unslice(c: LinearCall) -> Linear | list[Linear]:
    axis = c.axis()
    start, _, step = slice(c["start"], c["end"], c["step"]).indices(c.shape[axis])
    after = c.shape[axis] - start - c.x.shape[axis]
    return c.b.pad(c.x, axis, start, after) if step == 1 else c.along([axis])


@rule(Meaning.INDEX, "select_backward")
def _unselect(c: LinearCall) -> Linear:
    axis = c.axis(rank=len(c.shape))
    index = c["index"] % c.shape[axis]
    return c.b.pad(c.b.stack([c.x], axis), axis, index, c.shape[axis] - index - 1)


@rule(Meaning.INDEX, "constant_pad_nd", "self value")
def _pad(c: LinearCall) -> Linear:
    x = c.x
    for back, (low, high) in enumerate(zip(c["pad"][::2], c["pad"][1::2], strict=True)):
        x = c.b.pad(x, len(x.shape) - 1 - back, low, high)
    return x


@rule(Meaning.INDEX, "cat")
def _concatenate(c: LinearCall) -> Linear:
    parts = [x for x in c.inputs if len(x.shape) == len(c.shape)]
    return c.b.concatenate(parts, c.axis(rank=len(c.shape)))


@rule(Meaning.INDEX, "stack")
def _stack(c: LinearCall) -> Linear:
    return c.b.stack(c.inputs, c.axis(rank=len(c.shape)))


@rule(Meaning.INDEX, "split split_with_sizes unsafe_split unbind")
def _split(c: LinearCall) -> list[Linear]:
    axis = c.axis()
    sizes = [1 if c.op.name == "unbind" else spec.shape[axis] for spec in c.outputs]
    parts = zip(c.b.split(c.x, axis, sizes), c.outputs, strict=True)
    return [c.b.reshape(part, spec.shape) for part, spec in parts]


@rule(Meaning.INDEX, "flip roll")
def _reorder(c: LinearCall) -> list[Linear]:
    return c.along(c["dims"] or range(len(c.shape)))


@rule(Meaning.INDEX, "gather index_select")
@rule(Meaning.INDEX, "scatter scatter_add", "self src value")
@rule(Meaning.INDEX, "index_add index_copy index_fill", "self source value")
@rule(Meaning.REDUCTION, "cumsum")
def _along_one_axis(c: LinearCall) -> list[Linear]:
    if c["reduce"] is not None:
        raise NotLinearError
    return c.along([c["dim"]])


@rule(Meaning.INDEX, "index _unsafe_index")
@rule(Meaning.INDEX, "index_put _index_put_impl _unsafe_index_put", "self values")
def _advanced_index(c: LinearCall) -> list[Linear]:
    """Only axes before the first index are sure to stay apart, as in `x[:, order]`."""
    used = [axis for axis, index in enumerate(c["indices"]) if index is not None]
    free = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    indices = c.op.positions("indices")
    if c["values"] is not None:
        shapes = [c.inputs[i].shape for i in indices]
        masked = any(c.inputs[i].dtype == "bool" for i in indices)
        rank = len(c.shape) - len(used) + max(map(len, shapes))
        if masked or len(c["values"].shape) != rank or c["values"].shape[:free] != c.shape[:free]:
            free = 0
    ranks = [len(x.shape) for x in [*c.inputs, *c.outputs]]
    return c.native(
        [other_axes(rank, range(0 if i in indices else free, rank)) for i, rank in enumerate(ranks)]
    )


@rule(Meaning.INDEX, "tril triu")
def _triangle(c: LinearCall) -> list[Linear]:
    return c.along([-2, -1])


@rule(Meaning.INDEX, "diagonal diagonal_backward diag_embed unfold_backward")
def _leading_axes_stay(c: LinearCall) -> list[Linear]:
    ranks = len(c.x.shape), len(c.shape)
    rank = ranks[1] if c.op.name == "unfold_backward" else max(ranks)
    free = min(c[name] % max(rank, 1) for name in ("dim", "dim1", "dim2") if name in c.args)
    return c.native([other_axes(rank, range(free, rank)) for rank in ranks])


@rule(Meaning.INDEX, "masked_scatter", "self source")
@rule(Meaning.INDEX, "masked_select repeat")
def _any_index_map(c: LinearCall) -> list[Linear]:
    return c.native()


PRODUCTS = {"mm": "ij jk ik", "bmm": "bij bjk bik", "mv": "ij j i", "dot": "i i "}


@rule(Meaning.CONTRACTION, " ".join(PRODUCTS), "self | mat2 vec tensor", real_only=True)
def _product(c: LinearCall) -> Linear:
    *labels, after = map(tuple, PRODUCTS[c.op.name].split(" "))
    return c.b.product(c.inputs, labels, after)


@rule(Meaning.REDUCTION, "sum mean")
def _sum(c: LinearCall) -> Linear | None:
    if is_complex(c.x.dtype) and (c.op.name == "mean" or c["dtype"] is not None):
        return None
    rank = len(c.x.shape)
    axes = [axis % max(rank, 1) for axis in c["dim"] or range(rank)]
    return c.b.reshape((c.b.sum if c.op.name == "sum" else c.b.mean)(c.x, axes), c.shape)


@rule(Meaning.OPAQUE, "_fft_c2c _fft_r2c _fft_c2r")
def _fourier(c: LinearCall) -> list[Linear]:
    return c.along(c["dim"], work=20)


@rule(Meaning.OPAQUE, "linalg_solve_triangular linalg_lu_solve", "B")
def _solve(c: LinearCall) -> list[Linear]:
    return c.native(work=max(c.shape[-2:]))
