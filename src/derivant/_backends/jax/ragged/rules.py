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
from derivant._backends.ragged import Unsuited
from derivant._ir.functions import FUNCTIONS
from derivant._ir.specs import Array

MaskingRule = Callable[[PaddedCall], Sequence[Array]]
RULES: dict[str, MaskingRule] = {}
SETTINGS: dict[str, tuple[str, ...]] = {"scan": ("length",)}
"""The integer parameters that may change with a size. Any other must be the same for all items."""
ELEMENTWISE = {
    *FUNCTIONS,
    *("add_any", "integer_pow", "square", "cbrt", "exp2", "rem", "floor", "ceil", "round", "clamp"),
    *("select_n", "convert_element_type", "reduce_precision", "stop_gradient", "copy", "name"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("population_count", "clz", "is_finite", "nextafter", "real", "imag", "conj", "complex"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta", "erf_inv", "eq_to", "lt_to"),
    *("le_to", "bessel_i0e", "bessel_i1e", "regularized_incomplete_beta", "one_minus_square"),
}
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
        raise Unsuited("broadcasts at some sizes and not at others")
    return any(varies(size) for _, size in pairs)


def _broadcast_operands(c: PaddedCall) -> list[bool]:
    return [
        _is_broadcast(sizes, c.results[0]) and not fixed and jnp.issubdtype(x.dtype, jnp.inexact)
        for x, sizes, fixed in zip(c.operands, c.sizes, c.fixed, strict=True)
    ]


def elementwise(c: PaddedCall) -> Sequence[Array]:
    pairs = zip(c.operands, _broadcast_operands(c), strict=True)
    return c.bind(
        *(masked(jnp.broadcast_to(x, c.shape), c.results[0]) if wide else x for x, wide in pairs)
    )


def custom_elementwise(c: PaddedCall) -> Sequence[Array]:
    """Its rule sums for a broadcast operand, so padding repeats real entries, with no weight."""
    if not all(len(y) == len(c.results[0]) and all(map(same, y, c.results[0])) for y in c.results):
        raise Unsuited("has results of several shapes")
    if not any(_broadcast_operands(c)):
        return c.bind()
    operands = []
    for x, sizes in zip(c.operands, c.sizes, strict=True):
        for axis, size in enumerate(sizes):
            x = taken(x, axis, jnp.minimum(np.arange(x.shape[axis]), size - 1))
        operands.append(x)
    return c.sealed(c.bind(*operands))


@_rule("transpose squeeze stack unstack")
@_rule("iota", "shape")
def _unmixed(c: PaddedCall) -> Sequence[Array]:
    return c.bind()


@_rule("broadcast_in_dim", "shape")
def _broadcast(c: PaddedCall) -> Sequence[Array]:
    _is_broadcast(c.sizes[0], [c.results[0][axis] for axis in c["broadcast_dimensions"]])
    return c.sealed(c.bind())


def _runs(sizes: Sequence[Size]) -> list[Size]:
    """The sizes that vary, each after the product of the fixed ones before it."""
    runs: list[Size] = [1]
    for size in sizes:
        runs[-1:] = [runs[-1], size, 1] if varies(size) else [runs[-1] * size]
    return runs


@_rule("reshape", "new_sizes")
def _reshape(c: PaddedCall) -> Sequence[Array]:
    x, sizes = c.operands[0], c.sizes[0]
    if (order := c["dimensions"]) is not None:
        x, sizes = x.transpose(order), [sizes[axis] for axis in order]
    before, after = _runs(sizes), _runs(c.results[0])
    if len(before) == len(after) and all(map(same, before[:-2], after[:-2])):
        return [x.reshape(c.shape)]  # the last padded axis leads all that follows it
    flat, index = jnp.zeros(c.shape, np.int32), list[Array]()
    for axis, size in enumerate(c.results[0]):
        flat = flat * size + positions(c.shape, axis)
    for size in reversed(sizes):
        flat, index = flat // size, [flat % size, *index]
    return c.sealed([x[tuple(index)]])


@_rule("slice", "start_indices", "limit_indices")
def _slice(c: PaddedCall) -> Sequence[Array]:
    x = c.operands[0]
    for axis, start in enumerate(c["start_indices"]):
        x = window(x, axis, start, c.shape[axis], c["strides"][axis] if c["strides"] else 1)
    return c.sealed([x])


@_rule("split", "sizes")
def _split(c: PaddedCall) -> Sequence[Array]:
    axis, sizes, counts = c["axis"], c["sizes"], c.eqn.params["sizes"]
    return c.sealed([window(c.operands[0], axis, sum(sizes[:i]), n) for i, n in enumerate(counts)])


def _clamped(start: Array, size: Size, width: Size) -> Array:
    return jnp.clip(jnp.asarray(start).astype(int), 0, size - width).astype(np.int32)


@_rule("dynamic_slice", "slice_sizes")
def _dynamic_slice(c: PaddedCall) -> Sequence[Array]:
    x, *starts = c.operands
    for axis, (start, size, width) in enumerate(zip(starts, c.sizes[0], c.results[0], strict=True)):
        if not same(size, width):
            x = window(x, axis, _clamped(start, size, width), c.shape[axis])
    return c.sealed([x])


@_rule("dynamic_update_slice")
def _update(c: PaddedCall) -> Sequence[Array]:
    (x, update, *starts), inside = c.operands, jnp.ones(c.shape, bool)
    for axis, (start, size, width) in enumerate(zip(starts, *c.sizes[:2], strict=True)):
        if not same(size, width):
            start = _clamped(start, size, width)
            update = taken(update, axis, np.arange(c.shape[axis], dtype=np.int32) - start)
            offsets = positions(c.shape, axis) - start
            inside &= (offsets >= 0) & (offsets < width)
    return c.sealed([lax.select(inside, update, x)])


@_rule("rev")
def _reverse(c: PaddedCall) -> Sequence[Array]:
    x = c.operands[0]
    for axis in c["dimensions"]:
        x = taken(x, axis, c.sizes[0][axis] - 1 - np.arange(x.shape[axis], dtype=np.int32))
    return c.sealed([x])


@_rule("tile", "reps")
def _tile(c: PaddedCall) -> Sequence[Array]:
    x = c.operands[0]
    for axis, size in enumerate(c.sizes[0]):
        x = taken(x, axis, np.arange(c.shape[axis], dtype=np.int32) % size)
    return c.sealed([x])


@_rule("pad", "padding_config")
def _pad(c: PaddedCall) -> Sequence[Array]:
    x, fill = c.operands
    for axis, (low, high, between) in enumerate(c["padding_config"]):
        if not all(same(amount, 0) for amount in (low, high, between)):
            x = spread(x, axis, c.sizes[0][axis], low, between + 1, c.shape[axis], fill)
    return c.sealed([x])


@_rule("concatenate")
def _concatenate(c: PaddedCall) -> Sequence[Array]:
    axis = c["dimension"]
    sizes = [shape[axis] for shape in c.sizes]
    if not varies(*sizes[:-1]):
        return c.bind()
    whole: Any = 0
    for i, x in enumerate(c.operands):
        whole = spread(x, axis, sizes[i], sum(sizes[:i]), 1, c.shape[axis], whole)
    return c.sealed([whole])


def _kind(c: PaddedCall) -> str:
    return c.eqn.primitive.name.split("_")[-1].removeprefix("cum").removeprefix("arg")


@_rule("reduce_sum reduce_prod reduce_and reduce_or reduce_xor argmax argmin")
@_rule("cumsum cumprod cummax cummin cumlogsumexp")
def _reduction(c: PaddedCall) -> Sequence[Array]:
    return c.sealed(c.bind(c.masked(0, neutral(_kind(c), c.operands[0].dtype))))


@_rule("reduce_max reduce_min")
def _extreme(c: PaddedCall) -> Sequence[Array]:
    """Ties share the gradient. If all entries are infinite, padding must not take a share."""
    x, axes, bind = c.masked(0, neutral(_kind(c), c.operands[0].dtype)), c["axes"], c.bind
    if not jnp.issubdtype(x.dtype, jnp.floating) or not varies(*c.sizes[0]):
        return bind(x)
    extreme = jax.custom_jvp(lambda x, real: _reduced(c.eqn, x))

    @extreme.defjvp
    def slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (x, real), y = primals, extreme(*primals)
        chosen = ((x == jnp.expand_dims(y, axes)) & real).astype(x.dtype)
        return y, (tangents[0] * chosen).sum(axes) / chosen.sum(axes)

    return [extreme(x, valid(x.shape, c.sizes[0]))]


def _reduced(eqn: Any, x: Array) -> Array:
    return eqn.primitive.bind(x, **eqn.params)


@_rule("dot_general")
def _dot(c: PaddedCall) -> Sequence[Array]:
    return c.sealed(c.bind(c.masked(0), c.masked(1)))


def _for_windows(
    c: PaddedCall, axes: Sequence[int], extents: Sequence[int], steps: Sequence[int], fill: Any
) -> Array:
    """The operand with its own padding and dilation applied, since they depend on its size."""
    x, convolution = c.masked(0, fill), "dimension_numbers" in c.eqn.params
    counts = [c.shape[i] for i in (c["dimension_numbers"].out_spec[2:] if convolution else axes)]
    for i, axis in enumerate(axes):
        count = (counts[i] - 1) * c["window_strides"][i] + extents[i]
        x = spread(x, axis, c.sizes[0][axis], c["padding"][i][0], steps[i], count, fill)
    return x


def _extents(widths: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(width - 1) * step + 1 for width, step in zip(widths, dilations, strict=True)]


@_rule("conv_general_dilated", "padding")
def _convolution(c: PaddedCall) -> Sequence[Array]:
    (left, right, _), kernel = c["dimension_numbers"], c.masked(1)
    grouped = c["feature_group_count"] * c["batch_group_count"] > 1
    if grouped and varies(c.sizes[0][left[1]], c.sizes[1][right[0]], c["batch_group_count"]):
        raise Unsuited("groups a padded axis")
    if c["batch_group_count"] > 1 and varies(c.sizes[0][left[0]]):
        raise Unsuited("groups a padded axis")
    if not varies(*(low for low, _ in c["padding"])):
        return c.sealed(c.bind(c.masked(0), kernel))
    extents = _extents([kernel.shape[axis] for axis in right[2:]], c["rhs_dilation"])
    x, rank = _for_windows(c, left[2:], extents, c["lhs_dilation"], 0), len(extents)
    return c.sealed(c.bind(x, kernel, padding=((0, 0),) * rank, lhs_dilation=(1,) * rank))


@_rule("reduce_window_sum reduce_window_max reduce_window_min", "padding")
def _pool(c: PaddedCall) -> Sequence[Array]:
    fill, rank = neutral(_kind(c), c.operands[0].dtype), len(c.shape)
    extents = _extents(c["window_dimensions"], c["window_dilation"])
    x = _for_windows(c, range(rank), extents, c["base_dilation"], fill)
    return c.sealed(c.bind(x, padding=((0, 0),) * rank, base_dilation=(1,) * rank))


@_rule("sort")
def _sort(c: PaddedCall) -> Sequence[Array]:
    axis = c["dimension"]
    last = positions(c.shape, axis) >= c.sizes[0][axis]
    return c.bind(last, *c.operands, num_keys=c["num_keys"] + 1)[1:]


@_rule("top_k")
def _top(c: PaddedCall) -> Sequence[Array]:
    """Padding comes last, and so loses any tie. The least float of all is a negative NaN."""
    dtype = c.operands[0].dtype
    least = neutral("max", dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        least = np.array(-1, f"i{dtype.itemsize}").view(dtype)
    return c.bind(c.masked(0, least))


@_rule("fft")
def _fourier(c: PaddedCall) -> Sequence[Array]:
    if varies(*c.sizes[0][-len(c["fft_lengths"]) :]):
        raise Unsuited("transforms a padded axis")
    return c.bind()


def _confined(c: PaddedCall, axes: Sequence[int], widths: Sequence[Size], mode: Any) -> Array:
    """Indices that stop at the true end of each axis if `mode` clips, or else are -1 past it."""
    if varies(*(widths[axis] for axis in axes)):
        raise Unsuited("indexes a window whose width depends on a size")
    index = c.operands[1].astype(int)
    last = jnp.stack([jnp.asarray(c.sizes[0][axis] - widths[axis], int) for axis in axes])
    last = jnp.broadcast_to(last, index.shape)
    return jnp.clip(index, 0, last) if mode == _MODES.CLIP else choose(index <= last, index, -1)


@_rule("gather", "slice_sizes")
def _gather(c: PaddedCall) -> Sequence[Array]:
    x, axes, mode = c.operands[0], c["dimension_numbers"].start_index_map, c["mode"]
    if not varies(*(sizes[axis] for axis in axes for sizes in (c.sizes[0], c["slice_sizes"]))):
        return c.sealed(c.bind(**_UNSORTED))
    index = partial(_confined, c, axes, c["slice_sizes"])
    if mode != _MODES.PROMISE_IN_BOUNDS:
        return c.sealed(c.bind(x, index(mode), **_UNSORTED))
    # Where the promise is broken, JAX clips the index and drops the gradient.
    (y,) = c.bind(x, index(_MODES.CLIP), **_UNSORTED)
    dropping = _UNSORTED | {"mode": _MODES.FILL_OR_DROP, "fill_value": False}
    (kept,) = c.bind(jnp.ones(x.shape, bool), index(mode), **dropping)
    return c.sealed([lax.select(kept, y, lax.stop_gradient(y))])


@_rule("scatter scatter-add scatter-sub scatter-min scatter-max")
def _scatter(c: PaddedCall) -> Sequence[Array]:
    numbers, windows = c["dimension_numbers"], iter(c["dimension_numbers"].update_window_dims)
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    widths = [1 if axis in single else c.sizes[2][next(windows)] for axis in range(len(c.shape))]
    axes = numbers.scatter_dims_to_operand_dims
    if not axes or any(
        varies(w) and not same(w, n) for w, n in zip(widths, c.sizes[0], strict=True)
    ):
        raise Unsuited("writes a window whose width depends on a size")
    index = masked(_confined(c, axes, widths, c["mode"]), c.sizes[1], -1)
    dropping = {"mode": _MODES.FILL_OR_DROP, "indices_are_sorted": False}
    return c.sealed(c.bind(c.masked(0), index, c.masked(2), **dropping))


def scan(
    length: Size, step: Any, carry: Any, xs: Sequence[Array], count: int, reverse: bool
) -> Any:
    """Steps past the true length are skipped."""
    if not varies(length):
        return lax.scan(step, carry, xs, count, reverse)
    blanks = jax.eval_shape(step, carry, [x[0] for x in xs])[1]

    def skip(carry: Any, xs: Any) -> Any:
        return carry, [jnp.zeros(y.shape, y.dtype) for y in blanks]

    def guarded(carry: Any, given: Any) -> Any:
        return lax.cond(given[0] < length, step, skip, carry, given[1])

    return lax.scan(guarded, carry, (np.arange(count, dtype=np.int32), xs), count, reverse)
