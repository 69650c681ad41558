"""Convolutions, pooling, upsampling and padding: operators that slide over spatial axes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derivant._backends.torch.ops.operation import returned
from derivant._backends.torch.ops.table import BACKWARD_KERNEL, FACTS
from derivant._ir.axes import Labels, leading_axes, mixing_along, other_axes
from derivant._ir.operations import AnyCall, Facts
from derivant._ir.specs import Shape
from derivant._linear.builder import Linear, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet
from derivant._linear.jets.rules import JetCall
from derivant._linear.reach import Backward, Bins, Moves, Reach, Separable, Window
from derivant._linear.rules import LinearCall
from derivant._linear.steps import Use

aten = torch.ops.aten


def _convolution_terms(call: AnyCall, output: Shape) -> list[int]:
    """Each weight of a channel meets each position of the side that is not strided."""
    positions = call["input"].shape if call["transposed"] else output
    return [*positions, *call["weight"].shape[1:]]


def _forward_terms(call: AnyCall) -> list[int]:
    return _convolution_terms(call, call.shape)


def _backward_terms(call: AnyCall) -> list[int]:
    gradients = max(1, sum(call["output_mask"][:2]))
    return [gradients, *_convolution_terms(call, call["grad_output"].shape)]


def _batch_axis(call: AnyCall) -> list[Labels]:
    x, *parameters, y = (len(array.shape) for array in call.arrays)
    unlabelled = [(None,) * rank for rank in parameters]
    return [other_axes(x, range(1, x)), *unlabelled, other_axes(y, range(1, y))]


@FACTS.expansion("convolution", bounded=True, apart=_batch_axis, multiply_adds=_forward_terms)
def _convolution(call: JetCall) -> Sequence[Jet | None]:
    return call.opaque(flat=not isinstance(call["weight"], Jet))


@FACTS.lowering(
    "convolution_backward",
    BACKWARD_KERNEL,
    real_only=True,
    bounded=True,
    multiply_adds=_backward_terms,
)
def _convolution_backward(call: LinearCall) -> Sequence[Linear | None]:
    builder, g, x, weight = call.builder, call.x, call["input"], call["weight"]
    spatial = len(x.shape) - 2
    stride, padding, dilation, extra = (
        call[name] * (spatial // len(call[name]))
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    transposed, groups = call["transposed"], call["groups"]
    geometry = zip(
        x.shape[2:], g.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True
    )
    missing = [
        0 if transposed else n - ((m - 1) * s - 2 * p + d * (k - 1) + 1)
        for n, m, k, s, p, d in geometry
    ]

    def to_input(arrays: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        y = aten.convolution(
            *arrays, None, stride, padding, dilation, not transposed, missing, groups
        )
        return [y if y.shape == shapes[0] else y[tuple(map(slice, shapes[0]))]]

    def to_weight(arrays: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        options = stride, padding, dilation, transposed, extra, groups
        like = arrays[2].detach()
        return [
            aten.convolution_backward(*arrays[:2], like, None, *options, [False, True, False])[1]
        ]

    def patches_of(xp: Any, x: Tensor) -> Tensor:
        """Samples × groups × the entries of one filter × positions."""
        x = torch.constant_pad_nd(x, [side for p in reversed(padding) for side in (p, p)])
        for axis, (k, s, d) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
            x = x.unfold(2 + axis, d * (k - 1) + 1, s)[..., ::d]
        filters_first = x.permute(0, 1, *range(2 + spatial, x.ndim), *range(2, 2 + spatial))
        return filters_first.reshape(len(x), groups, prod(weight.shape[1:]), prod(g.shape[2:]))

    def as_product(builder: ProgramBuilder, g: Linear, uses: Sequence[Use]) -> Linear:
        positions = prod(g.shape[2:])
        shape = (x.shape[0], groups, prod(weight.shape[1:]), positions)
        patches = Constant(
            shape, builder.dtype, compute=patches_of, args=(builder.working(x),), by_rows=True
        )
        g = builder.reshape(g, (g.shape[0], groups, g.shape[1] // groups, positions))
        return builder.einsum(g, "ngot", patches, "ngkt", "gok", uses[0].samples)

    batch, none = other_axes(len(x.shape), range(1, len(x.shape))), (None,) * len(x.shape)
    flops = 2 * prod(_convolution_terms(call, g.shape))

    def traits(result: Constant) -> dict[str, Any]:
        work = flops / max(1, prod(g.shape) + prod(result.shape))
        return {"selects": False, "work": work, "scratch": 3}

    windows = map(Window, weight.shape[2:], stride, padding, dilation)
    spans = [Bins(groups), *(window if transposed else Backward(window) for window in windows)]
    reach = Separable.trailing(len(x.shape), spans)
    gradients = [
        *builder.native(
            to_input, [g, weight], [x.spec], [batch, none, batch], reach=reach, **traits(x)
        ),
        *builder.native(
            to_weight,
            [g, x, weight],
            [weight.spec],
            [batch, batch, none, none],
            as_product=None if transposed else as_product,
            **traits(weight),
        ),
        builder.reshape(builder.sum(g, [0, *range(2, len(g.shape))]), g.shape[1:2]),
    ]
    return returned(call, gradients)


def _before_spatial_axes(count: int, call: AnyCall) -> list[Labels] | None:
    return leading_axes(call.arrays, len(call.shape) - count)


def _along_spatial_axes(count: int, call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, range(-count, 0))


def _pooling_reach(count: int, call: AnyCall) -> Reach:
    """Of the backward pass."""
    if call["kernel_size"] is None:  # it is adaptive
        return Separable.trailing(len(call.shape), [Backward(Bins())] * count)
    size = call["kernel_size"]
    options = size, call["stride"] or size, call["padding"], call["dilation"] or 1
    geometry = (np.broadcast_to(option, count).tolist() for option in options)
    return Separable.trailing(len(call.shape), list(map(Backward, map(Window, *geometry))))


def _max_pool_backward(count: int, call: LinearCall) -> list[Linear]:
    def scatter(arrays: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        g, indices = (x.flatten(-count) for x in arrays)
        zeros = torch.zeros(shapes[0], dtype=g.dtype, device=g.device).flatten(-count)
        return [zeros.scatter_add(-1, indices, g).view(shapes[0])]

    axes = [other_axes(len(call.shape), range(-count, 0))] * 3
    operands, reach = [call.x, call["indices"]], _pooling_reach(count, call)
    return call.builder.native(scatter, operands, call.outputs, axes, reach=reach)


def _resampled(call: LinearCall, **traits: Any) -> list[Linear]:
    def resize(arrays: Sequence[Tensor], shape: Shape) -> dict[str, Any]:
        return {"input_size": shape}

    return call.native(resize if call["input_size"] else None, selects=False, work=4, **traits)


def _average_pool_backward(count: int, call: LinearCall) -> list[Linear]:
    return _resampled(call, reach=_pooling_reach(count, call))


def _rounds_unevenly(call: AnyCall) -> bool:
    """If so, the forward and backward kernels may round differently, and not be transposes."""
    before, after = call["input_size"] or call["self"].shape, call["output_size"]
    scales = [scale for name, scale in call.arguments.items() if name.startswith("scales")]
    return any(
        (m % n and n % m) or scale not in (None, m / n)
        for n, m, scale in zip_longest(before[-len(after) :], after, scales)
    )


def _rounding_backward(reach: Reach | None, call: LinearCall) -> list[Linear]:
    if _rounds_unevenly(call):
        return _resampled(call, transposable=False)
    return _resampled(call, reach=reach)


def _declare(names: str, count: int, lowering: Any, **facts: Any) -> None:
    """Operators on `count` spatial axes, and their backward kernels, which `lowering` spells."""
    forward = Facts(
        flat=True, bounded=True, drops=False, apart=partial(_before_spatial_axes, count)
    )
    backward = replace(BACKWARD_KERNEL, bounded=True, apart=partial(_along_spatial_axes, count))
    for name in names.split():
        FACTS.declare(name, forward, **facts)
        FACTS.declare(f"{name}_backward", backward, lowering=lowering)


for _count, _linear in (1, "linear"), (2, "bilinear"), (3, "trilinear"):
    _declare(f"upsample_{_linear}{_count}d", _count, _resampled)
    _declare(
        f"upsample_nearest{_count}d _upsample_nearest_exact{_count}d",
        _count,
        partial(_rounding_backward, Moves()),
        has_false_gradient=_rounds_unevenly,
    )
    _declare(
        f"reflection_pad{_count}d replication_pad{_count}d",
        _count,
        partial(_resampled, reach=Moves()),
    )
for _count in 2, 3:
    FACTS.declare(
        f"fractional_max_pool{_count}d max_unpool{_count}d",
        flat=True,
        bounded=True,
        apart=partial(_before_spatial_axes, _count),
    )
    _declare(
        f"avg_pool{_count}d _adaptive_avg_pool{_count}d",
        _count,
        partial(_average_pool_backward, _count),
    )
    _declare(
        f"max_pool{_count}d_with_indices adaptive_max_pool{_count}d",
        _count,
        partial(_max_pool_backward, _count),
        drops=True,
    )
_declare(
    "upsample_bicubic2d _upsample_bicubic2d_aa",
    2,
    partial(_rounding_backward, None),
    has_false_gradient=_rounds_unevenly,
)
_declare("_upsample_bilinear2d_aa", 2, _resampled)
