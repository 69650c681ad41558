"""Rules for the fused backward kernels of layers: each is spelled out in plain linear steps."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derivant._backends.torch.ops.attention import attention_weights
from derivant._backends.torch.ops.elementary import inverse_deviation
from derivant._backends.torch.ops.rules import LinearCall, rule
from derivant._ir.graph import Meaning
from derivant._ir.specs import Array, Shape, Spec, with_size
from derivant._linear import constants
from derivant._linear.builder import Linear, ProgramBuilder, other_axes
from derivant._linear.constants import Constant, reshaped
from derivant._linear.reach import Backward, Bins, Moves, Reach, Separable, Window

aten = torch.ops.aten


def _pointwise(b: ProgramBuilder, function: Callable[..., Array], *args: Constant) -> Constant:
    return constants.pointwise(lambda xp, *a: function(*a), b.dtype, *map(b.working, args))


def _computed(
    b: ProgramBuilder, function: Callable[..., Array], shape: Shape, *args: Constant
) -> Constant:
    return constants.computed(lambda xp, *a: function(*a), Spec(shape, b.dtype), *args)


def _minus(b: ProgramBuilder, x: Linear, y: Linear) -> Linear:
    return b.add(x, b.times(y, -1))


def _spread(b: ProgramBuilder, x: Linear, weight: Constant, shape: Shape) -> Linear:
    return b.times(b.broadcast(x, shape), weight)


@rule(Meaning.ELEMENTWISE, "log_sigmoid_backward")
def _log_sigmoid(c: LinearCall) -> Linear:
    return c.b.times(c.x, _pointwise(c.b, lambda x: torch.sigmoid(-x), c["self"]))


@rule(Meaning.ELEMENTWISE, "hardsigmoid_backward")
def _hard_sigmoid(c: LinearCall) -> Linear:
    """The kernel has no derivative, but its slope is piecewise constant."""

    def masked(g: Tensor, x: Tensor) -> Tensor:
        slope = aten.hardsigmoid_backward(torch.ones_like(x), x.detach())
        return torch.where(slope != 0, g * slope, 0)

    return c.b.elementwise(masked, c.inputs, c.shape, selects=True)


@rule(Meaning.ELEMENTWISE, "_prelu_kernel_backward")
def _prelu(c: LinearCall) -> list[Linear]:
    slope = _pointwise(c.b, lambda x, w: torch.where(x > 0, 1, w), c["self"], c["weight"])
    negative = _pointwise(c.b, lambda x: torch.where(x > 0, 0, x), c["self"])
    return [c.b.times(c.x, slope), c.b.times(c.x, negative)]


@rule(Meaning.ELEMENTWISE, "glu_backward")
def _glu(c: LinearCall) -> Linear:
    b, axis = c.b, c.axis()
    first, second = (
        constants.viewed(c["self"], c.x.shape, lambda x, half=half: x.chunk(2, axis)[half])
        for half in range(2)
    )
    gate = _pointwise(b, torch.sigmoid, second)
    slope = _pointwise(b, lambda x, s: x * s * (1 - s), first, gate)
    return b.concatenate([b.times(c.x, gate), b.times(c.x, slope)], axis)


def _softmax_backward(b: ProgramBuilder, g: Linear, softmax: Constant, axis: int) -> Linear:
    weighted = b.times(g, softmax)
    return _minus(b, weighted, _spread(b, b.sum(weighted, [axis]), softmax, g.shape))


@rule(Meaning.REDUCTION, "_softmax_backward_data")
def _softmax(c: LinearCall) -> Linear:
    return _softmax_backward(c.b, c.x, c["output"], c.axis())


@rule(Meaning.REDUCTION, "_log_softmax_backward_data")
def _log_softmax(c: LinearCall) -> Linear:
    softmax = _pointwise(c.b, torch.exp, c["output"])
    return _minus(c.b, c.x, _spread(c.b, c.b.sum(c.x, [c.axis()]), softmax, c.shape))


def _normalization(
    b: ProgramBuilder,
    g: Linear,
    x: Constant,
    saved: Constant,
    axes: Sequence[int],
    *,
    centred: bool = True,
) -> tuple[Linear, Constant]:
    """The input's gradient, and the normalised input. `saved` is the kernel's 1/deviation."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dims, dtype = list(axes), getattr(torch, b.dtype)

    def scale_of(x: Tensor, saved: Tensor) -> Tensor:
        x = x.to(dtype)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return saved.detach().to(dtype)
        power = x.var(dims, correction=0, keepdim=True) if centred else (x * x).mean(dims, True)
        return inverse_deviation(power, saved)

    scale = _computed(b, scale_of, shape, x, reshaped(saved, shape))
    if centred:
        mean = _computed(b, lambda x: x.mean(dims, True, dtype=dtype), shape, x)
        normal = _pointwise(b, lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    else:
        normal = _pointwise(b, torch.mul, x, scale)
    along = _spread(b, b.mean(b.times(g, normal), axes), normal, x.shape)
    if centred:
        along = b.add(along, b.broadcast(b.mean(g, axes), x.shape))
    return b.times(_minus(b, g, along), scale), normal


def _affine(
    b: ProgramBuilder, g: Linear, normal: Constant, axes: Sequence[int], shape: Shape
) -> list[Linear]:
    """The gradients of a normalisation's weight and bias."""
    return [b.reshape(b.sum(x, axes), shape) for x in (b.times(g, normal), g)]


def _weighted(b: ProgramBuilder, g: Linear, weight: Constant | None, shape: Shape) -> Linear:
    return g if weight is None else b.times(g, reshaped(weight, shape))


@rule(Meaning.REDUCTION, "native_layer_norm_backward _fused_rms_norm_backward")
def _layer_norm(c: LinearCall) -> list[Linear]:
    b, features, centred = c.b, tuple(c["normalized_shape"]), "layer" in c.op.name
    lead = len(c.x.shape) - len(features)
    g, axes = _weighted(b, c.x, c["weight"], features), range(lead, len(c.x.shape))
    gradient, normal = _normalization(b, g, c["input"], c["rstd"], axes, centred=centred)
    return [gradient, *_affine(b, c.x, normal, range(lead), features)[: 1 + centred]]


@rule(Meaning.REDUCTION, "native_group_norm_backward")
def _group_norm(c: LinearCall) -> list[Linear]:
    b, groups = c.b, c["group"]
    shape = (c["N"], groups, c["C"] // groups, c["HxW"])
    g = b.reshape(c.x, shape)
    weighted = _weighted(b, g, c["weight"], (*shape[1:3], 1))
    gradient, normal = _normalization(b, weighted, reshaped(c["input"], shape), c["rstd"], [2, 3])
    return [b.reshape(gradient, c.x.shape), *_affine(b, g, normal, [0, 3], (c["C"],))]


@rule(Meaning.REDUCTION, "native_batch_norm_backward batch_norm_backward")
@rule(Meaning.REDUCTION, "cudnn_batch_norm_backward miopen_batch_norm_backward", "grad_output")
def _batch_norm(c: LinearCall) -> list[Linear]:
    b, x, rank = c.b, c["input"], len(c.x.shape)
    channels, axes = (x.shape[1], *(1,) * (rank - 2)), [0, *range(2, rank)]
    g = _weighted(b, c.x, c["weight"], channels)
    if c.args.get("train", c.args.get("update", True)):
        gradient, normal = _normalization(b, g, x, c["save_invstd"] or c["save_var"], axes)
    else:
        eps, variance = c["eps"], reshaped(c["running_var"], channels)
        scale = _pointwise(b, lambda variance: torch.rsqrt(variance + eps), variance)
        mean = reshaped(c["running_mean"], channels)
        normal = _pointwise(b, lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
        gradient = b.elementwise(torch.mul, [g, scale], g.shape, bounded=True)
    return [gradient, *_affine(b, c.x, normal, axes, channels[:1])]


@rule(Meaning.WINDOW, "convolution_backward", real_only=True)
def _convolution(c: LinearCall) -> list[Linear]:
    b, g, x, weight = c.b, c.x, c["input"], c["weight"]
    spatial = len(x.shape) - 2
    stride, padding, dilation, extra = (
        c[name] * (spatial // len(c[name]))
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    transposed, groups = c["transposed"], c["groups"]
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

    batch, none = other_axes(len(x.shape), range(1, len(x.shape))), (None,) * len(x.shape)
    positions = prod((x if transposed else g).shape[2:]) * x.shape[0]
    flops = 2 * positions * prod(weight.shape)

    def traits(result: Constant) -> dict[str, Any]:
        work = flops / max(1, prod(g.shape) + prod(result.shape))
        return {"selects": False, "work": work, "scratch": 3}

    windows = map(Window, weight.shape[2:], stride, padding, dilation)
    spans = [Bins(groups), *(window if transposed else Backward(window) for window in windows)]
    reach = Separable.trailing(len(x.shape), spans)
    return [
        *b.native(to_input, [g, weight], [x.spec], [batch, none, batch], reach=reach, **traits(x)),
        *b.native(
            to_weight, [g, x, weight], [weight.spec], [batch, batch, none, none], **traits(weight)
        ),
        b.reshape(b.sum(g, [0, *range(2, len(g.shape))]), g.shape[1:2]),
    ]


def _spatial_axes(c: LinearCall) -> range:
    return range(-int(c.op.name[c.op.name.index("d_") - 1]), 0)


def _backward_reach(c: LinearCall) -> Reach | None:
    """Of the backward pass of a pooling, an upsampling or a padding."""
    count = len(_spatial_axes(c))
    if "pool" not in c.op.name:
        return None if "linear" in c.op.name or "cubic" in c.op.name else Moves()
    if "adaptive" in c.op.name:
        return Separable.trailing(len(c.shape), [Backward(Bins())] * count)
    options = c["kernel_size"], c["stride"] or c["kernel_size"], c["padding"], c["dilation"] or 1
    geometry = (np.broadcast_to(option, count).tolist() for option in options)
    return Separable.trailing(len(c.shape), list(map(Backward, map(Window, *geometry))))


@rule(
    Meaning.WINDOW,
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward",
)
def _max_pool(c: LinearCall) -> list[Linear]:
    first = _spatial_axes(c)[0]

    def scatter(arrays: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        g, indices = (x.flatten(first) for x in arrays)
        zeros = torch.zeros(shapes[0], dtype=g.dtype, device=g.device).flatten(first)
        return [zeros.scatter_add(-1, indices, g).view(shapes[0])]

    labels = other_axes(len(c.shape), _spatial_axes(c))
    return c.b.native(
        scatter, [c.x, c["indices"]], c.outputs, [labels] * 3, reach=_backward_reach(c)
    )


@rule(
    Meaning.WINDOW,
    "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
    "_adaptive_avg_pool3d_backward upsample_nearest1d_backward upsample_nearest2d_backward "
    "upsample_nearest3d_backward upsample_linear1d_backward upsample_bilinear2d_backward "
    "upsample_bicubic2d_backward upsample_trilinear3d_backward reflection_pad1d_backward "
    "reflection_pad2d_backward replication_pad1d_backward replication_pad2d_backward",
)
def _resample(c: LinearCall) -> list[Linear]:
    if resamples_unevenly(c.op.name, c.args, c.shape):
        return c.along(_spatial_axes(c), selects=False, work=4, transposable=False)
    return c.along(_spatial_axes(c), selects=False, work=4, reach=_backward_reach(c))


def resamples_unevenly(name: str, arguments: Mapping[str, Any], before: Sequence[int]) -> bool:
    """If so, the forward and backward kernels may round differently, and not be transposes."""
    if "upsample_nearest" not in name and "upsample_bicubic" not in name:
        return False
    after = arguments["output_size"]
    scales = [scale for key, scale in arguments.items() if key.startswith("scales")]
    return any(
        (m % n and n % m) or scale not in (None, m / n)
        for n, m, scale in zip_longest(before[-len(after) :], after, scales)
    )


@rule(
    Meaning.REDUCTION,
    "nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward "
    "huber_loss_backward binary_cross_entropy_backward soft_margin_loss_backward",
)
def _loss(c: LinearCall) -> Linear:
    """Each entry of the gradient is one entry of the cotangent, times the kernel's slope."""
    op, g = c.op, c.x
    rest: Any = c.inputs[1:]
    ones = constants.filled(Spec(g.shape, g.dtype), 1)
    slope = constants.computed(
        lambda xp, u, *a: op(u.contiguous(), *a)[0], c.outputs[0], ones, *rest
    )
    if g.shape and len(g.shape) < len(c.shape):
        g = c.b.reshape(g, with_size(c.shape, 1, 1))
    return _spread(c.b, g, slope, c.shape)


@rule(Meaning.INDEX, "embedding_dense_backward")
def _embedding(c: LinearCall) -> Linear | None:
    """A product with one-hot rows, so that per-sample gradients need not be formed."""
    if c["scale_grad_by_freq"]:
        return None
    indices, skipped, dtype = c["indices"], c["padding_idx"], c.b.dtype
    one_hot = constants.pointwise(
        lambda xp, index, row: xp.cast((index == row) & (row != skipped), dtype),
        dtype,
        reshaped(indices, (*indices.shape, 1)),
        constants.counting(c["num_weights"]),
    )
    tokens = tuple(range(len(indices.shape)))
    return c.b.einsum(c.x, (*tokens, "d"), one_hot, (*tokens, "v"), "vd")


@rule(
    Meaning.CONTRACTION,
    "_scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_flash_attention_backward "
    "_scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward",
)
def _attention(c: LinearCall) -> list[Linear | None] | None:
    if c["dropout_p"] or (c["grad_input_mask"] or [False])[-1]:
        return None
    b, causal, dtype = c.b, c["is_causal"], getattr(torch, c.b.dtype)
    key, value, mask = c["key"], c["value"], c["attn_mask"] or c["attn_bias"]
    n, heads, length, width = c["query"].shape
    scale = width**-0.5 if c["scale"] is None else c["scale"]
    grouped = (n, key.shape[1], heads // key.shape[1], length)
    # CUDA's flash kernel alone lines its causal mask up with the last key, and not with the first.
    shift = key.shape[2] - length if c.op.name.endswith("flash_attention_backward") else 0
    diagonal = shift if causal else None

    def weights_of(query: Tensor, key: Tensor, mask: Tensor | None = None) -> Tensor:
        key = key.repeat_interleave(grouped[2], 1)
        weights = attention_weights(query.to(dtype), key.to(dtype), scale, mask, diagonal)
        return weights.view(*grouped, -1)

    masks = [] if mask is None else [mask]
    weights = _computed(b, weights_of, (*grouped, key.shape[2]), c["query"], key, *masks)
    query = reshaped(c["query"], (*grouped, width))
    g = b.reshape(c.x, (*grouped, value.shape[3]))
    to_weights = b.einsum(g, "nhgqd", value, "nhkd", "nhgqk")
    to_scores = b.times(_softmax_backward(b, to_weights, weights, 4), scale)
    results: list[Linear | None] = [
        b.reshape(b.einsum(to_scores, "nhgqk", key, "nhkd", "nhgqd"), c["query"].shape),
        b.einsum(to_scores, "nhgqk", query, "nhgqd", "nhkd"),
        b.einsum(g, "nhgqd", weights, "nhgqk", "nhkd"),
    ]
    return results + [None] * (len(c.op.returned or c.outputs) - 3)
