"""What JAX's primitives mean when they act on a cotangent. Teach the library a new one here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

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
from derivant._linear.constants import Constant
from derivant._linear.reach import Backward, Bins, Moves, Separable, Span, Window
from derivant._linear.steps import Labels

if TYPE_CHECKING:
    from derivant._backends.jax.ops.record import Primitive


@dataclass(frozen=True)
class LinearCall:
    """One primitive applied to operands, as its rule sees it."""

    b: ProgramBuilder
    op: Primitive
    inputs: Sequence[Operand]
    outputs: Sequence[Spec]

    def __getitem__(self, name: str) -> Any:
        return self.op.params[name]

    @property
    def x(self) -> Linear:
        return next(x for x in self.inputs if isinstance(x, Linear))

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    def native(
        self,
        axes: Sequence[Labels] | None = None,
        resized: Callable[[Sequence[Array], Shape], dict[str, Any]] = lambda arrays, shape: {},
        **traits: Any,
    ) -> list[Linear]:
        """Leave the primitive to JAX. `resized` gives the parameters that hold a chunk's sizes."""
        op = self.op

        def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
            return op(*arrays, **resized(arrays, shapes[0]))

        if op.meaning is Meaning.INDEX and op.name != "scatter-sub":
            traits["reach"] = Moves()
        return self.b.native(function, self.inputs, self.outputs, axes, **traits)

    def along(self, bound: Iterable[int], **options: Any) -> list[Linear]:
        """Native, mixing entries only along the axes `bound` of its full-rank operands."""
        rank = len(self.shape)
        labels = other_axes(rank, bound)
        axes = [labels if len(x.shape) == rank else (None,) * len(x.shape) for x in self.inputs]
        return self.native([*axes, labels], **options)


Lowering = Callable[[LinearCall], "Linear | Sequence[Linear | None]"]
Groups = Callable[[int], Iterable[Iterable[int]]]
"""From the number of operands, the groups of them in which a primitive is linear."""


@dataclass(frozen=True)
class Rule:
    meaning: Meaning
    groups: Groups | None
    lowering: Lowering
    real_only: bool

    def apply(
        self,
        builder: ProgramBuilder,
        op: Primitive,
        inputs: Sequence[Operand],
        outputs: Sequence[Spec],
    ) -> Sequence[Linear | None]:
        call = LinearCall(builder, op, inputs, outputs)
        if self.groups is not None:
            require_linear(inputs, self.groups(len(inputs)))
            if not is_inexact(outputs[0].dtype):
                raise NotLinearError
        if self.real_only and any(is_complex(x.dtype) for x in [*inputs, *outputs]):
            elementwise = self.meaning is Meaning.ELEMENTWISE
            return call.native(aligned_axes(inputs, call.shape) if elementwise else None)
        results = self.lowering(call)
        return [results] if isinstance(results, Linear) else results


RULES: dict[str, Rule] = {}


def _first(count: int) -> list[list[int]]:
    return [[0]]


def _together(count: int) -> list[range]:
    return [range(count)]


def _either(count: int) -> list[list[int]]:
    return [[0], [1]]


def rule(
    meaning: Meaning, names: str, groups: Groups | None = _first, *, real_only: bool = False
) -> Callable[[Lowering], Lowering]:
    """Register a lowering. With `real_only`, complex operands are left to JAX."""

    def register(lowering: Lowering) -> Lowering:
        RULES.update(dict.fromkeys(names.split(), Rule(meaning, groups, lowering, real_only)))
        return lowering

    return register


@rule(Meaning.ELEMENTWISE, "convert_element_type", real_only=True)
@rule(Meaning.ELEMENTWISE, "copy name sharding_constraint reshard")
def _identity(c: LinearCall) -> Linear:
    return c.x


@rule(Meaning.ELEMENTWISE, "add add_any", _together, real_only=True)
def _add(c: LinearCall) -> Linear:
    return c.b.add(*(c.b.broadcast(x, c.shape) for x in c.inputs if isinstance(x, Linear)))


@rule(Meaning.ELEMENTWISE, "sub", _together, real_only=True)
def _subtract(c: LinearCall) -> Linear:
    signed = zip(c.inputs, (1, -1), strict=True)
    return c.b.add(
        *(c.b.times(c.b.broadcast(x, c.shape), sign) for x, sign in signed if isinstance(x, Linear))
    )


@rule(Meaning.ELEMENTWISE, "neg", real_only=True)
def _negate(c: LinearCall) -> Linear:
    return c.b.times(c.x, -1)


@rule(Meaning.ELEMENTWISE, "mul", _either, real_only=True)
def _multiply(c: LinearCall) -> Linear:
    return c.b.elementwise(jnp.multiply, c.inputs, c.shape)


@rule(Meaning.ELEMENTWISE, "div", real_only=True)
def _divide(c: LinearCall) -> Linear:
    return c.b.elementwise(jnp.divide, c.inputs, c.shape)


@rule(Meaning.ELEMENTWISE, "select_n", lambda count: [range(1, count)], real_only=True)
def _select(c: LinearCall) -> Linear:
    def select(*arrays: Array) -> Array:
        return lax.select_n(*jnp.broadcast_arrays(*arrays))

    return c.b.elementwise(select, c.inputs, c.shape, selects=True)


@rule(Meaning.ELEMENTWISE, "real imag conj complex", _together)
def _complex_part(c: LinearCall) -> list[Linear]:
    return c.native(aligned_axes(c.inputs, c.shape))


@rule(Meaning.INDEX, "reshape squeeze")
def _reshape(c: LinearCall) -> Linear:
    order = c.op.params.get("dimensions") if c.op.name == "reshape" else None
    return c.b.reshape(c.x if order is None else c.b.permute(c.x, order), c.shape)


@rule(Meaning.INDEX, "transpose")
def _transpose(c: LinearCall) -> Linear:
    return c.b.permute(c.x, c["permutation"])


@rule(Meaning.INDEX, "broadcast_in_dim")
def _broadcast(c: LinearCall) -> Linear:
    axes = c["broadcast_dimensions"]
    sizes = dict(zip(axes, c.x.shape, strict=True))
    ordered = c.b.permute(c.x, sorted(range(len(axes)), key=axes.__getitem__))
    spaced = c.b.reshape(ordered, tuple(sizes.get(axis, 1) for axis in range(len(c.shape))))
    return c.b.broadcast(spaced, c.shape)


@rule(Meaning.INDEX, "slice")
def _slice(c: LinearCall) -> Linear | list[Linear]:
    x, starts, limits = c.x, c["start_indices"], c["limit_indices"]
    if any(stride != 1 for stride in c["strides"] or ()):
        cut = [axis for axis, size in enumerate(c.shape) if size != x.shape[axis]]

        def resized(arrays: Sequence[Array], shape: Shape) -> dict[str, Any]:
            return {
                "limit_indices": tuple(limits[a] if a in cut else n for a, n in enumerate(shape))
            }

        return c.along(cut, resized=resized)
    for axis, (start, size) in enumerate(zip(starts, c.shape, strict=True)):
        x = c.b.slice(x, axis, start, size)
    return x


@rule(Meaning.INDEX, "pad", _together)
def _pad(c: LinearCall) -> Linear | list[Linear]:
    x, config = c.x, c["padding_config"]
    if isinstance(c.inputs[1], Linear):
        return c.native()
    if any(
        inside or -min(low, 0) - min(high, 0) > n
        for (low, high, inside), n in zip(config, x.shape, strict=True)
    ):
        return c.along(axis for axis, amounts in enumerate(config) if any(amounts))
    for axis, (low, high, _) in enumerate(config):
        x = c.b.pad(x, axis, low, high)
    return x


@rule(Meaning.INDEX, "concatenate", _together)
def _concatenate(c: LinearCall) -> Linear:
    return c.b.concatenate(c.inputs, c["dimension"])


@rule(Meaning.INDEX, "stack", _together)
def _stack(c: LinearCall) -> Linear:
    return c.b.stack(c.inputs, c["axis"])


@rule(Meaning.INDEX, "split")
def _split(c: LinearCall) -> list[Linear]:
    return c.b.split(c.x, c["axis"], [int(size) for size in c["sizes"]])


@rule(Meaning.INDEX, "unstack")
def _unstack(c: LinearCall) -> list[Linear]:
    return [c.b.reshape(x, c.shape) for x in c.b.split(c.x, c["axis"], [1] * len(c.outputs))]


@rule(Meaning.INDEX, "rev")
def _reverse(c: LinearCall) -> list[Linear]:
    return c.along(c["dimensions"])


@rule(Meaning.INDEX, "tile")
def _tile(c: LinearCall) -> list[Linear]:
    return c.along(axis for axis, count in enumerate(c["reps"]) if count != 1)


@rule(Meaning.INDEX, "dynamic_slice")
def _dynamic_slice(c: LinearCall) -> list[Linear]:
    cut = [axis for axis, size in enumerate(c.shape) if size != c.x.shape[axis]]
    return c.along(cut, resized=lambda arrays, shape: {"slice_sizes": tuple(shape)})


@rule(Meaning.INDEX, "dynamic_update_slice", lambda count: [[0, 1]])
def _dynamic_update(c: LinearCall) -> list[Linear]:
    return c.along(axis for axis, size in enumerate(c.inputs[1].shape) if size != c.shape[axis])


def _indexing_axes(
    operand: Shape,
    indices: Shape,
    pieces: Shape,
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batching: Sequence[tuple[int, int]],
) -> tuple[Labels, Labels, Labels]:
    """Axis labels for the operand, the indices and the gathered or scattered pieces."""
    per_index = [("index", axis) for axis in range(len(indices) - 1)]
    whole: dict[int, Any] = {axis: per_index[index_axis] for axis, index_axis in batching}
    spanned = [axis for axis in range(len(operand)) if axis not in dropped and axis not in whole]
    windows: dict[int, Any] = {}
    for piece_axis, axis in zip(window_axes, spanned, strict=True):
        free = pieces[piece_axis] == operand[axis] and axis not in indexed
        windows[piece_axis] = whole[axis] = axis if free else None
    remaining = iter(per_index)
    return (
        tuple(whole.get(axis) for axis in range(len(operand))),
        (*per_index, None),
        tuple(windows[a] if a in windows else next(remaining) for a in range(len(pieces))),
    )


@rule(Meaning.INDEX, "gather")
def _gather(c: LinearCall) -> list[Linear]:
    if c["fill_value"] and c["fill_value"] == c["fill_value"]:
        raise NotLinearError
    d, sizes = c["dimension_numbers"], c["slice_sizes"]
    batching = list(zip(d.operand_batching_dims, d.start_indices_batching_dims, strict=True))
    shapes = c.x.shape, c.inputs[1].shape, c.shape
    axes = _indexing_axes(
        *shapes, d.offset_dims, d.collapsed_slice_dims, d.start_index_map, batching
    )

    def resized(arrays: Sequence[Array], shape: Shape) -> dict[str, Any]:
        found = zip(axes[0], arrays[0].shape, sizes, strict=True)
        return {"slice_sizes": tuple(n if isinstance(a, int) else size for a, n, size in found)}

    return c.native(axes, resized)


@rule(Meaning.INDEX, "scatter scatter-add scatter-sub", lambda count: [[0, 2]])
def _scatter(c: LinearCall) -> list[Linear]:
    d = c["dimension_numbers"]
    batching = list(zip(d.operand_batching_dims, d.scatter_indices_batching_dims, strict=True))
    shapes = c.shape, c.inputs[1].shape, c.inputs[2].shape
    windows, dropped = d.update_window_dims, d.inserted_window_dims
    axes = list(_indexing_axes(*shapes, windows, dropped, d.scatter_dims_to_operand_dims, batching))
    if c.op.name == "scatter":
        # Writes overwrite each other, so the result is no sum over the indices.
        axes[1:] = (tuple(a if a in axes[0] else None for a in some) for some in axes[1:])
    return c.native([*axes, axes[0]])


def product_labels(
    params: dict[str, Any], shapes: Sequence[Shape]
) -> tuple[Labels, Labels, Labels]:
    """Of the two operands of a `dot_general`, and of its result."""
    summed, batch = params["dimension_numbers"]
    shared = {pair: position for position, pair in enumerate(zip(*batch, strict=True))}
    shared |= {pair: ~position for position, pair in enumerate(zip(*summed, strict=True))}
    labels = []
    for side, shape in enumerate(shapes):
        named = {pair[side]: label for pair, label in shared.items()}
        labels.append(tuple(named.get(axis, (side, axis)) for axis in range(len(shape))))
    free = [label for some in labels for label in some if isinstance(label, tuple)]
    return labels[0], labels[1], (*range(len(batch[0])), *free)


@rule(Meaning.CONTRACTION, "dot_general", _either, real_only=True)
def _dot(c: LinearCall) -> Linear:
    *labels, after = product_labels(c.op.params, [x.shape for x in c.inputs])
    return c.b.product(c.inputs, labels, after)


@rule(Meaning.WINDOW, "conv_general_dilated", _either)
def _convolution(c: LinearCall) -> list[Linear]:
    left, right, out = c["dimension_numbers"]
    batch = "batch" if c["batch_group_count"] == 1 else None
    summed = "summed" if c["feature_group_count"] == 1 else None
    axes = [
        tuple(named.get(axis) for axis in range(len(out)))
        for named in ({left[0]: batch, left[1]: summed}, {right[1]: summed}, {out[0]: batch})
    ]
    touched = prod(c.x.shape) + prod(c.shape)
    products = prod(c.shape) * prod(c.inputs[1].shape) / max(1, c.shape[out[1]])
    reach = None
    if batch and isinstance(c.inputs[0], Linear):
        sizes = [c.inputs[1].shape[axis] for axis in right[2:]]
        windows = _windows(c, sizes, c["rhs_dilation"], c["lhs_dilation"])
        spans = zip(left, [None, Bins(c["feature_group_count"]), *windows], strict=True)
        reach = Separable(tuple(span for _, span in sorted(zip(out, spans, strict=True))))
    work = 2 * products / max(1, touched)
    return c.native(axes, selects=False, work=work, scratch=3, reach=reach)


def _windows(c: LinearCall, sizes: Sequence[int], dilations: Any, spreads: Any) -> list[Window]:
    ones, lows = (1,) * len(sizes), [low for low, _ in c["padding"]]
    return list(map(Window, sizes, c["window_strides"], lows, dilations or ones, spreads or ones))


@rule(Meaning.WINDOW, "reduce_window_sum select_and_scatter_add select_and_gather_add")
def _window(c: LinearCall) -> list[Linear]:
    dilations = c.op.params.get("base_dilation") or (1,) * len(c.shape)
    geometry = zip(
        c["window_dimensions"], c["window_strides"], dilations, c["padding"], strict=True
    )
    bound = [axis for axis, (*steps, pad) in enumerate(geometry) if max(steps) > 1 or any(pad)]
    # JAX transposes max pooling by packing two values in a word, which rounds float64.
    exact = c.op.name == "reduce_window_sum"
    windows = _windows(c, c["window_dimensions"], c.op.params.get("window_dilation"), dilations)
    spans: list[Span] = [
        None if axis not in bound else Backward(window) if "scatter" in c.op.name else window
        for axis, window in enumerate(windows)
    ]
    reach = Separable.trailing(len(spans), spans)
    return c.along(bound, transposable=exact, work=prod(c["window_dimensions"]), reach=reach)


@rule(Meaning.REDUCTION, "reduce_sum")
def _sum(c: LinearCall) -> Linear:
    return c.b.reshape(c.b.sum(c.x, c["axes"]), c.shape)


@rule(Meaning.REDUCTION, "cumsum")
def _cumulative_sum(c: LinearCall) -> list[Linear]:
    return c.along([c["axis"]])


@rule(Meaning.OPAQUE, "fft")
def _fourier(c: LinearCall) -> list[Linear]:
    return c.along(range(-len(c["fft_lengths"]), 0), work=20)


@rule(Meaning.OPAQUE, "triangular_solve", lambda count: [[1]])
def _triangular_solve(c: LinearCall) -> list[Linear]:
    return c.along([-2, -1], work=c.inputs[0].shape[-1])


@rule(Meaning.OPAQUE, "custom_linear_solve", None)
def _linear_solve(c: LinearCall) -> list[Linear]:
    fixed = sum(c["const_lengths"])
    require_linear(c.inputs, [range(fixed, len(c.inputs))])
    if len(c.outputs) != len(c.inputs) - fixed:
        raise NotLinearError
    matrix = max((prod(x.shape) for x in c.inputs if isinstance(x, Constant)), default=1)
    return c.native(work=1 + matrix / max(1, prod(c.shape)))
