"""The backward kernels of normalisation layers, spelled out in plain linear steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from derivant._backends.torch.ops.elementary import inverse_deviation
from derivant._backends.torch.ops.operation import returned
from derivant._backends.torch.ops.table import BACKWARD_KERNEL, FACTS
from derivant._ir.axes import Labels, other_axes
from derivant._ir.operations import AnyCall
from derivant._ir.specs import Shape
from derivant._linear.builder import Linear, ProgramBuilder
from derivant._linear.constants import Constant, reshaped
from derivant._linear.rules import LinearCall


def _normalisation(
    builder: ProgramBuilder,
    g: Linear,
    x: Constant,
    saved: Constant,
    axes: Sequence[int],
    *,
    centred: bool = True,
) -> tuple[Linear, Constant]:
    """The input's gradient, and the normalised input. `saved` is the kernel's 1/deviation."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dims, dtype = list(axes), getattr(torch, builder.dtype)

    def scale_of(x: Tensor, saved: Tensor) -> Tensor:
        x = x.to(dtype)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return saved.detach().to(dtype)
        power = x.var(dims, correction=0, keepdim=True) if centred else (x * x).mean(dims, True)
        return inverse_deviation(power, saved)

    scale = builder.computed_from(scale_of, shape, x, reshaped(saved, shape))
    if centred:
        mean = builder.computed_from(lambda x: x.mean(dims, True, dtype=dtype), shape, x)
        normal = builder.pointwise_of(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    else:
        normal = builder.pointwise_of(torch.mul, x, scale)
    projection = builder.mean(builder.times(g, normal), axes)
    along = builder.times(builder.broadcast(projection, x.shape), normal)
    if centred:
        along = builder.add(along, builder.broadcast(builder.mean(g, axes), x.shape))
    return builder.times(builder.subtract(g, along), scale), normal


def _affine(
    builder: ProgramBuilder, g: Linear, normal: Constant, axes: Sequence[int], shape: Shape
) -> list[Linear]:
    """The gradients of a normalisation's weight and bias."""
    return [builder.reshape(builder.sum(x, axes), shape) for x in (builder.times(g, normal), g)]


def _weighted(builder: ProgramBuilder, g: Linear, weight: Constant | None, shape: Shape) -> Linear:
    return g if weight is None else builder.times(g, reshaped(weight, shape))


def _before_features(call: AnyCall) -> list[Labels]:
    rank = len(call.shape)
    labels = other_axes(rank, range(rank - len(call["normalized_shape"]), rank))
    parameters = [(None,) * len(x.shape) for x in call.inputs[1:]]
    return [labels, *parameters, *[labels] * len(call.outputs)]


FACTS.declare("native_layer_norm", apart=_before_features, drops=False, bounded=True)


@FACTS.lowering("native_layer_norm_backward _fused_rms_norm_backward", BACKWARD_KERNEL)
def _layer_norm(call: LinearCall) -> Sequence[Linear | None]:
    builder, features, centred = (
        call.builder,
        tuple(call["normalized_shape"]),
        "layer" in call.op.name,
    )
    lead = len(call.x.shape) - len(features)
    g, axes = _weighted(builder, call.x, call["weight"], features), range(lead, len(call.x.shape))
    gradient, normal = _normalisation(
        builder, g, call["input"], call["rstd"], axes, centred=centred
    )
    to_weight, to_bias = _affine(builder, call.x, normal, range(lead), features)
    return returned(call, [gradient, to_weight, to_bias] if centred else [gradient, to_weight])


@FACTS.lowering("native_group_norm_backward", BACKWARD_KERNEL)
def _group_norm(call: LinearCall) -> Sequence[Linear | None]:
    builder, groups = call.builder, call["group"]
    shape = (call["N"], groups, call["C"] // groups, call["HxW"])
    g = builder.reshape(call.x, shape)
    weighted = _weighted(builder, g, call["weight"], (*shape[1:3], 1))
    gradient, normal = _normalisation(
        builder, weighted, reshaped(call["input"], shape), call["rstd"], [2, 3]
    )
    to_parameters = _affine(builder, g, normal, [0, 3], (call["C"],))
    return returned(call, [builder.reshape(gradient, call.x.shape), *to_parameters])


@FACTS.lowering("native_batch_norm_backward batch_norm_backward", BACKWARD_KERNEL)
@FACTS.lowering(
    "cudnn_batch_norm_backward miopen_batch_norm_backward", linear_in=(("grad_output",),)
)
def _batch_norm(call: LinearCall) -> Sequence[Linear | None]:
    builder, x, rank = call.builder, call["input"], len(call.x.shape)
    channels, axes = (x.shape[1], *(1,) * (rank - 2)), [0, *range(2, rank)]
    g = _weighted(builder, call.x, call["weight"], channels)
    if call.arguments.get("train", call.arguments.get("update", True)):
        gradient, normal = _normalisation(
            builder, g, x, call["save_invstd"] or call["save_var"], axes
        )
    else:
        eps, variance = call["eps"], reshaped(call["running_var"], channels)
        scale = builder.pointwise_of(lambda variance: torch.rsqrt(variance + eps), variance)
        mean = reshaped(call["running_mean"], channels)
        normal = builder.pointwise_of(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
        gradient = builder.elementwise(torch.mul, [g, scale], g.shape, bounded=True)
    return returned(call, [gradient, *_affine(builder, call.x, normal, axes, channels[:1])])
