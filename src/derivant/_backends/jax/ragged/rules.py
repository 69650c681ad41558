"""How each primitive is run on padded operands. Teach `dv.ragged.map` a new one here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.jax.ragged.masks import (
    PaddedCall,
    Size,
    choose,
    masked,
    neutral,
    positions,
    same,
    spread,
    taken,
    valid,
    varies,
    window,
)
from derivant._backends.ragged import CannotGroupError
from derivant._ir.specs import Array

MaskingRule = Callable[[PaddedCall], Sequence[Array]]
RULES: dict[str, MaskingRule] = {}
SETTINGS: dict[str, tuple[str, ...]] = {"scan": ("length",)}
"""The integer parameters that may change with a size. Any other must be the same for all items."""
_MODES = lax.GatherScatterMode
_UNSORTED = {"indices_are_sorted": False, "unique_indices": False}


def _rule(names: str, *settings: str) -> Callable[[MaskingRule], MaskingRule]:
    def register(rule: MaskingRule) -> MaskingRule:
        for name in names.split():
            RULES[name], SETTINGS[name] = rule, settings
        return rule

    return register


def _is_broadcast(sizes: Sequence[Size], to: Sequence[Size]) -> bool:
    """Whether a padded axis of the result is one that the operand lacks."""
    pairs = [(a, b) for a, b in zip(sizes or [1] * len(to), to, strict=True) if not same(a, b)]
    if not all(same(size, 1) for size, _ in pairs):
        raise CannotGroupError("broadcasts at some sizes and not at others")
    return any(varies(size) for _, size in pairs)


def _broadcast_operands(call: PaddedCall) -> list[bool]:
    """For each operand, whether its gradient is a sum over a padded axis."""
    return [
        _is_broadcast(sizes, call.results[0])
        and not literal
        and jnp.issubdtype(x.dtype, jnp.inexact)
        for x, sizes, literal in zip(call.operands, call.sizes, call.is_literal, strict=True)
    ]


def elementwise(call: PaddedCall) -> Sequence[Array]:
    operands = [
        masked(jnp.broadcast_to(x, call.shape), call.results[0]) if is_broadcast else x
        for x, is_broadcast in zip(call.operands, _broadcast_operands(call), strict=True)
    ]
    return call.bind(*operands)


def custom_elementwise(call: PaddedCall) -> Sequence[Array]:
    """Its rule sums for a broadcast operand, so padding repeats real entries, with no weight."""
    if not all(
        len(y) == len(call.results[0]) and all(map(same, y, call.results[0])) for y in call.results
    ):
        raise CannotGroupError("has results of several shapes")
    if not any(_broadcast_operands(call)):
        return call.bind()
    operands = []
    for x, sizes in zip(call.operands, call.sizes, strict=True):
        for axis, size in enumerate(sizes):
            x = taken(x, axis, jnp.minimum(np.arange(x.shape[axis]), size - 1))
        operands.append(x)
    return call.mask_results(call.bind(*operands))


@_rule("transpose squeeze stack unstack")
@_rule("iota", "shape")
def _unmixed(call: PaddedCall) -> Sequence[Array]:
    return call.bind()


@_rule("broadcast_in_dim", "shape")
def _broadcast(call: PaddedCall) -> Sequence[Array]:
    # This is called for its error, if an axis is broadcast only at some sizes.
    _is_broadcast(call.sizes[0], [call.results[0][axis] for axis in call["broadcast_dimensions"]])
    return call.mask_results(call.bind())


def _merge_fixed(sizes: Sequence[Size]) -> list[Size]:
    """The shape with each run of fixed sizes multiplied: (2, 3, n, m) gives [6, n, 1, m, 1]."""
    runs: list[Size] = [1]
    for size in sizes:
        if varies(size):
            runs += [size, 1]
        else:
            runs[-1] *= size
    return runs


@_rule("reshape", "new_sizes")
def _reshape(call: PaddedCall) -> Sequence[Array]:
    x, sizes = call.operands[0], call.sizes[0]
    if (order := call["dimensions"]) is not None:
        x, sizes = x.transpose(order), [sizes[axis] for axis in order]
    before, after = _merge_fixed(sizes), _merge_fixed(call.results[0])
    if len(before) == len(after) and all(map(same, before[:-2], after[:-2])):
        return [x.reshape(call.shape)]  # the last padded axis leads all that follows it
    # Each entry is fetched from where its flat position lies in the operand's true shape.
    flat = jnp.zeros(call.shape, np.int32)
    for axis, size in enumerate(call.results[0]):
        flat = flat * size + positions(call.shape, axis)
    index: list[Array] = []
    for size in reversed(sizes):
        index.insert(0, flat % size)
        flat = flat // size
    return call.mask_results([x[tuple(index)]])


@_rule("slice", "start_indices", "limit_indices")
def _slice(call: PaddedCall) -> Sequence[Array]:
    x = call.operands[0]
    for axis, start in enumerate(call["start_indices"]):
        x = window(
            x, axis, start, call.shape[axis], call["strides"][axis] if call["strides"] else 1
        )
    return call.mask_results([x])


@_rule("split", "sizes")
def _split(call: PaddedCall) -> Sequence[Array]:
    axis, sizes, counts = call["axis"], call["sizes"], call.eqn.params["sizes"]
    return call.mask_results(
        [window(call.operands[0], axis, sum(sizes[:i]), n) for i, n in enumerate(counts)]
    )


def _clamped(start: Array, size: Size, width: Size) -> Array:
    return jnp.clip(jnp.asarray(start).astype(int), 0, size - width).astype(np.int32)


@_rule("dynamic_slice", "slice_sizes")
def _dynamic_slice(call: PaddedCall) -> Sequence[Array]:
    x, *starts = call.operands
    for axis, (start, size, width) in enumerate(
        zip(starts, call.sizes[0], call.results[0], strict=True)
    ):
        if not same(size, width):
            x = window(x, axis, _clamped(start, size, width), call.shape[axis])
    return call.mask_results([x])


@_rule("dynamic_update_slice")
def _update(call: PaddedCall) -> Sequence[Array]:
    x, update, *starts = call.operands
    inside = jnp.ones(call.shape, bool)
    for axis, (start, size, width) in enumerate(zip(starts, *call.sizes[:2], strict=True)):
        if not same(size, width):
            start = _clamped(start, size, width)
            update = taken(update, axis, np.arange(call.shape[axis], dtype=np.int32) - start)
            offsets = positions(call.shape, axis) - start
            inside &= (offsets >= 0) & (offsets < width)
    return call.mask_results([lax.select(inside, update, x)])


@_rule("rev")
def _reverse(call: PaddedCall) -> Sequence[Array]:
    x = call.operands[0]
    for axis in call["dimensions"]:
        x = taken(x, axis, call.sizes[0][axis] - 1 - np.arange(x.shape[axis], dtype=np.int32))
    return call.mask_results([x])


@_rule("tile", "reps")
def _tile(call: PaddedCall) -> Sequence[Array]:
    x = call.operands[0]
    for axis, size in enumerate(call.sizes[0]):
        x = taken(x, axis, np.arange(call.shape[axis], dtype=np.int32) % size)
    return call.mask_results([x])


@_rule("pad", "padding_config")
def _pad(call: PaddedCall) -> Sequence[Array]:
    x, fill = call.operands
    for axis, (low, high, between) in enumerate(call["padding_config"]):
        if not all(same(amount, 0) for amount in (low, high, between)):
            x = spread(x, axis, call.sizes[0][axis], low, between + 1, call.shape[axis], fill)
    return call.mask_results([x])


@_rule("concatenate")
def _concatenate(call: PaddedCall) -> Sequence[Array]:
    axis = call["dimension"]
    sizes = [shape[axis] for shape in call.sizes]
    if not varies(*sizes[:-1]):
        return call.bind()
    whole: Any = 0
    for i, x in enumerate(call.operands):
        whole = spread(x, axis, sizes[i], sum(sizes[:i]), 1, call.shape[axis], whole)
    return call.mask_results([whole])


def _reduction_kind(call: PaddedCall) -> str:
    """Such as "max", for `reduce_max`, `reduce_window_max`, `cummax` and `argmax`."""
    return call.eqn.primitive.name.split("_")[-1].removeprefix("cum").removeprefix("arg")


@_rule("reduce_sum reduce_prod reduce_and reduce_or reduce_xor argmax argmin")
@_rule("cumsum cumprod cummax cummin cumlogsumexp")
def _reduction(call: PaddedCall) -> Sequence[Array]:
    fill = neutral(_reduction_kind(call), call.operands[0].dtype)
    return call.mask_results(call.bind(call.masked_operand(0, fill)))


@_rule("reduce_max reduce_min")
def _extreme(call: PaddedCall) -> Sequence[Array]:
    """Ties share the gradient. If all entries are infinite, padding must not take a share."""
    x = call.masked_operand(0, neutral(_reduction_kind(call), call.operands[0].dtype))
    eqn, axes = call.eqn, call["axes"]
    if not jnp.issubdtype(x.dtype, jnp.floating) or not varies(*call.sizes[0]):
        return call.bind(x)
    extreme = jax.custom_jvp(lambda x, is_real: eqn.primitive.bind(x, **eqn.params))

    @extreme.defjvp
    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        x, is_real = primals
        x_tangent, _ = tangents
        y = extreme(x, is_real)
        chosen = ((x == jnp.expand_dims(y, axes)) & is_real).astype(x.dtype)
        return y, (x_tangent * chosen).sum(axes) / chosen.sum(axes)

    return [extreme(x, valid(x.shape, call.sizes[0]))]


@_rule("dot_general")
def _dot(call: PaddedCall) -> Sequence[Array]:
    return call.mask_results(call.bind(call.masked_operand(0), call.masked_operand(1)))


def _padded_for_windows(
    call: PaddedCall,
    axes: Sequence[int],
    window_counts: Sequence[int],
    extents: Sequence[int],
    dilations: Sequence[int],
    fill: Any,
) -> Array:
    """The operand with its own padding and dilation applied, since they depend on its size."""
    x = call.masked_operand(0, fill)
    for i, axis in enumerate(axes):
        length = (window_counts[i] - 1) * call["window_strides"][i] + extents[i]
        low, _ = call["padding"][i]
        x = spread(x, axis, call.sizes[0][axis], low, dilations[i], length, fill)
    return x


def _extents(widths: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(width - 1) * step + 1 for width, step in zip(widths, dilations, strict=True)]


@_rule("conv_general_dilated", "padding")
def _convolution(call: PaddedCall) -> Sequence[Array]:
    numbers, kernel = call["dimension_numbers"], call.masked_operand(1)
    batch_axis, channel_axis, *spatial_axes = numbers.lhs_spec
    filter_axis, _, *kernel_axes = numbers.rhs_spec
    grouped = call["feature_group_count"] * call["batch_group_count"] > 1
    if grouped and varies(call.sizes[0][channel_axis], call.sizes[1][filter_axis]):
        raise CannotGroupError("groups a padded axis")
    if call["batch_group_count"] > 1 and varies(call.sizes[0][batch_axis]):
        raise CannotGroupError("groups a padded axis")
    if not varies(*(low for low, _ in call["padding"])):
        return call.mask_results(call.bind(call.masked_operand(0), kernel))
    extents = _extents([kernel.shape[axis] for axis in kernel_axes], call["rhs_dilation"])
    counts = [call.shape[axis] for axis in numbers.out_spec[2:]]
    x = _padded_for_windows(call, spatial_axes, counts, extents, call["lhs_dilation"], 0)
    rank = len(spatial_axes)
    return call.mask_results(
        call.bind(x, kernel, padding=((0, 0),) * rank, lhs_dilation=(1,) * rank)
    )


@_rule("reduce_window_sum reduce_window_max reduce_window_min", "padding")
def _pool(call: PaddedCall) -> Sequence[Array]:
    fill, rank = neutral(_reduction_kind(call), call.operands[0].dtype), len(call.shape)
    extents = _extents(call["window_dimensions"], call["window_dilation"])
    x = _padded_for_windows(call, range(rank), call.shape, extents, call["base_dilation"], fill)
    return call.mask_results(call.bind(x, padding=((0, 0),) * rank, base_dilation=(1,) * rank))


@_rule("sort")
def _sort(call: PaddedCall) -> Sequence[Array]:
    """An extra first key puts the padding last."""
    axis = call["dimension"]
    is_padding = positions(call.shape, axis) >= call.sizes[0][axis]
    _, *results = call.bind(is_padding, *call.operands, num_keys=call["num_keys"] + 1)
    return results


@_rule("top_k")
def _top(call: PaddedCall) -> Sequence[Array]:
    """Padding comes last, and so loses any tie. The least float of all is a negative NaN."""
    dtype = call.operands[0].dtype
    least = neutral("max", dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        least = np.array(-1, f"i{dtype.itemsize}").view(dtype)
    return call.bind(call.masked_operand(0, least))


@_rule("fft")
def _fourier(call: PaddedCall) -> Sequence[Array]:
    if varies(*call.sizes[0][-len(call["fft_lengths"]) :]):
        raise CannotGroupError("transforms a padded axis")
    return call.bind()


def _confined(call: PaddedCall, axes: Sequence[int], widths: Sequence[Size], mode: Any) -> Array:
    """Indices that stop at the true end of each axis if `mode` clips, or else are -1 past it."""
    if varies(*(widths[axis] for axis in axes)):
        raise CannotGroupError("indexes a window whose width depends on a size")
    index = call.operands[1].astype(int)
    last = jnp.stack([jnp.asarray(call.sizes[0][axis] - widths[axis], int) for axis in axes])
    last = jnp.broadcast_to(last, index.shape)
    return jnp.clip(index, 0, last) if mode == _MODES.CLIP else choose(index <= last, index, -1)


@_rule("gather", "slice_sizes")
def _gather(call: PaddedCall) -> Sequence[Array]:
    x, axes, mode = call.operands[0], call["dimension_numbers"].start_index_map, call["mode"]
    if not varies(
        *(sizes[axis] for axis in axes for sizes in (call.sizes[0], call["slice_sizes"]))
    ):
        return call.mask_results(call.bind(**_UNSORTED))
    index = partial(_confined, call, axes, call["slice_sizes"])
    if mode != _MODES.PROMISE_IN_BOUNDS:
        return call.mask_results(call.bind(x, index(mode), **_UNSORTED))
    # Where the promise is broken, JAX clips the index and drops the gradient.
    (y,) = call.bind(x, index(_MODES.CLIP), **_UNSORTED)
    dropping = _UNSORTED | {"mode": _MODES.FILL_OR_DROP, "fill_value": False}
    (kept,) = call.bind(jnp.ones(x.shape, bool), index(mode), **dropping)
    return call.mask_results([lax.select(kept, y, lax.stop_gradient(y))])


@_rule("scatter scatter-add scatter-sub scatter-min scatter-max")
def _scatter(call: PaddedCall) -> Sequence[Array]:
    numbers = call["dimension_numbers"]
    windows = iter(numbers.update_window_dims)
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    widths = [
        1 if axis in single else call.sizes[2][next(windows)] for axis in range(len(call.shape))
    ]
    axes = numbers.scatter_dims_to_operand_dims
    pairs = zip(widths, call.sizes[0], strict=True)
    if not axes or any(varies(width) and not same(width, size) for width, size in pairs):
        raise CannotGroupError("writes a window whose width depends on a size")
    index = masked(_confined(call, axes, widths, call["mode"]), call.sizes[1], -1)
    dropping = {"mode": _MODES.FILL_OR_DROP, "indices_are_sorted": False}
    return call.mask_results(
        call.bind(call.masked_operand(0), index, call.masked_operand(2), **dropping)
    )


def scan(
    length: Size, step: Any, carry: Any, xs: Sequence[Array], count: int, reverse: bool
) -> Any:
    """Steps past the true length are skipped."""
    if not varies(length):
        return lax.scan(step, carry, xs, count, reverse)
    _, outputs = jax.eval_shape(step, carry, [x[0] for x in xs])

    def skip(carry: Any, xs: Any) -> Any:
        return carry, [jnp.zeros(y.shape, y.dtype) for y in outputs]

    def guarded(carry: Any, numbered: Any) -> Any:
        index, slices = numbered
        return lax.cond(index < length, step, skip, carry, slices)

    return lax.scan(guarded, carry, (np.arange(count, dtype=np.int32), xs), count, reverse)
