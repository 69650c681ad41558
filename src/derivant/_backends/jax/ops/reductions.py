"""Sums, extrema, windows and Fourier transforms: primitives that mix along given axes."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.jax.ops.table import FACTS
from derivant._ir.axes import Labels, mixing_along, other_axes
from derivant._ir.operations import EITHER, FIRST, AnyCall
from derivant._ir.specs import Array
from derivant._linear.builder import Linear, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.reach import Backward, Bins, Separable, Span, Window
from derivant._linear.rules import LinearCall
from derivant._linear.steps import Use

_MOST_SLICES = 64
"""Patches take a slice for each offset of a filter. Larger filters are left to the kernel."""


def _along_named_axes(call: AnyCall) -> list[Labels]:
    rank, params = len(call.inputs[0].shape), call.arguments
    one = [params[name] for name in ("axis", "dimension") if name in params]
    labels = other_axes(rank, params.get("axes", one))
    reduced = tuple(label for label in labels if label is not None)
    return [labels if len(x.shape) == rank else reduced for x in call.arrays]


FACTS.declare(
    "reduce_max reduce_min cummax cummin sort", apart=_along_named_axes, flat=True, bounded=True
)
FACTS.declare("top_k", flat=True, bounded=True)
FACTS.declare("reduce_prod cumprod", apart=_along_named_axes, bounded=True, drops=False)
FACTS.declare("cumlogsumexp", apart=_along_named_axes, drops=False)
FACTS.declare(
    "cumsum", linear_in=FIRST, accumulates=True, apart=_along_named_axes, bounded=True, drops=False
)


@FACTS.lowering(
    "reduce_sum", linear_in=FIRST, sums=True, apart=_along_named_axes, bounded=True, drops=False
)
def _sum(call: LinearCall) -> Linear:
    return call.builder.reshape(call.builder.sum(call.x, call["axes"]), call.shape)


def _transformed_axes(call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, range(-len(call["fft_lengths"]), 0))


@FACTS.lowering("fft", linear_in=FIRST, apart=_transformed_axes, bounded=True)
def _fourier(call: LinearCall) -> list[Linear]:
    return call.native(work=20)


def _windows(call: AnyCall, sizes: Sequence[int], dilations: Any, spreads: Any) -> list[Window]:
    ones, lows = (1,) * len(sizes), [low for low, _ in call["padding"]]
    return list(
        map(Window, sizes, call["window_strides"], lows, dilations or ones, spreads or ones)
    )


def _window_axes(call: AnyCall) -> list[int]:
    """Those along which its window is more than the entry itself."""
    dilations = call.arguments.get("base_dilation") or (1,) * len(call.shape)
    sizes, strides, padding = call["window_dimensions"], call["window_strides"], call["padding"]
    geometry = zip(sizes, strides, dilations, padding, strict=True)
    return [axis for axis, (*steps, pad) in enumerate(geometry) if max(steps) > 1 or any(pad)]


def _outside_windows(call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, _window_axes(call))


FACTS.declare(
    "reduce_window_max reduce_window_min", apart=_outside_windows, flat=True, bounded=True
)


@FACTS.lowering(
    "reduce_window_sum select_and_scatter_add select_and_gather_add",
    linear_in=FIRST,
    apart=_outside_windows,
    bounded=True,
)
def _window(call: LinearCall) -> list[Linear]:
    sizes, params, mixed = call["window_dimensions"], call.arguments, _window_axes(call)
    windows = _windows(call, sizes, params.get("window_dilation"), params.get("base_dilation"))
    is_backward = call.op.name == "select_and_scatter_add"
    spans: list[Span] = [None] * len(windows)
    for axis in mixed:
        spans[axis] = Backward(windows[axis]) if is_backward else windows[axis]
    # JAX transposes max pooling by packing two values in a word, which rounds float64.
    exact = call.op.name == "reduce_window_sum"
    reach = Separable.trailing(len(spans), spans)
    return call.native(transposable=exact, work=prod(sizes), reach=reach)


def _convolution_axes(call: AnyCall) -> list[Labels]:
    left, right, out = call["dimension_numbers"]
    batch = "batch" if call["batch_group_count"] == 1 else None
    summed = "summed" if call["feature_group_count"] == 1 else None
    return [
        tuple(named.get(axis) for axis in range(len(out)))
        for named in ({left[0]: batch, left[1]: summed}, {right[1]: summed}, {out[0]: batch})
    ]


def _convolution_terms(call: AnyCall) -> list[int]:
    kernel = call.inputs[1].shape
    return [*call.shape, *(kernel[axis] for axis in call["dimension_numbers"].rhs_spec[1:])]


@FACTS.lowering(
    "conv_general_dilated",
    linear_in=EITHER,
    apart=_convolution_axes,
    multiply_adds=_convolution_terms,
    copied_under_vmap=True,
    bounded=True,
)
def _convolution(call: LinearCall) -> list[Linear]:
    (left, right, out), reach = call["dimension_numbers"], None
    if call["batch_group_count"] == 1 and isinstance(call.inputs[0], Linear):
        sizes = [call.inputs[1].shape[axis] for axis in right[2:]]
        windows = _windows(call, sizes, call["rhs_dilation"], call["lhs_dilation"])
        spans = zip(left, [None, Bins(call["feature_group_count"]), *windows], strict=True)
        reach = Separable(tuple(span for _, span in sorted(zip(out, spans, strict=True))))
    ungrouped = call["batch_group_count"] == call["feature_group_count"] == 1
    is_small = prod(call.shape[axis] for axis in out[2:]) <= _MOST_SLICES
    has_patches = ungrouped and is_small and call.is_real and isinstance(call.inputs[1], Linear)
    as_product = partial(_with_patches, call) if has_patches else None
    return call.native(selects=False, scratch=3, reach=reach, as_product=as_product)


def _with_patches(
    call: LinearCall, builder: ProgramBuilder, g: Linear, uses: Sequence[Use]
) -> Linear | None:
    """A filter's gradient is a convolution of the images, whose batch is its summed axis."""
    (left, right, out), ((images, samples),) = call["dimension_numbers"], uses
    if samples is not None and samples.axis != left[1]:
        return None
    offsets, positions = (
        [shape[axis] for axis in axes[2:]] for shape, axes in ((call.shape, out), (g.shape, right))
    )
    ones = (1,) * len(offsets)
    strides, steps = call["window_strides"], call["rhs_dilation"] or ones
    spreads = zip(call["padding"], call["lhs_dilation"] or ones, strict=True)
    padding = [(0, 0, 0), *((low, high, spread - 1) for (low, high), spread in spreads), (0, 0, 0)]

    def patches_of(xp: Any, images: Array) -> Array:
        channels_last = images.transpose(left[1], *left[2:], left[0])
        padded, slices = lax.pad(channels_last, np.zeros((), images.dtype), padding), []
        for offset in np.ndindex(*offsets):
            geometry = zip(offset, strides, positions, steps, strict=True)
            cuts = (slice(k * s, k * s + (n - 1) * step + 1, step) for k, s, n, step in geometry)
            slices.append(padded[:, *cuts])
        return jnp.stack(slices, -2).reshape(len(padded), *positions, *offsets, -1)

    shape = (images.shape[left[1]], *positions, *offsets, images.shape[left[0]])
    patches = Constant(
        shape,
        builder.dtype,
        compute=patches_of,
        args=(builder.working(images),),
        by_rows=left[1] == 0,
    )
    at, by = ([(name, axis) for axis in range(len(offsets))] for name in ("position", "offset"))
    before, after = (
        [label for _, label in sorted(zip(axes, labels, strict=True))]
        for axes, labels in ((right, ["out", "batch", *at]), (out, ["in", "out", *by]))
    )
    labels = ["batch", *at, *by, "in"]
    return builder.einsum(g, before, patches, labels, after, samples and samples._replace(axis=0))
