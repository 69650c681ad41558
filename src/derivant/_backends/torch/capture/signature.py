"""What decides a backward pass, read from the forward pass and its autograd graph.

A built-in node runs a fixed formula on what it has saved. So two graphs have the same backward
pass if their nodes, edges, saved settings and shapes agree. The settings are read from the nodes,
and not from the calls, because a call may take an axis or an index from a tensor's value, and may
choose its kernel by a flag. A Python float that is only a factor is saved as a tensor, and so is
no part of the signature. Formulas also look at strides, and a recording gives a tensor one slot
however many nodes have saved it, so the signature has both.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import is_plain
from derivant._util.cache import Hashed

_FAMILIES = (
    # Arithmetic
    "Abs Acos Add Addcdiv Addcmul Asin Atan Atan2 Clamp ClampMax ClampMin Cos Cosh Div Erf Exp "
    "Expm1 Lerp Log Log1P Logaddexp MaskedFill Maximum Minimum Mul Neg Pow Reciprocal Rsqrt Rsub "
    "Sin Sinh Sqrt Sub Tan Where "
    # Activations
    "Celu Elu Gelu Glu Hardsigmoid Hardswish Hardtanh LeakyRelu LogSigmoid LogSoftmax Mish "
    "NativeDropout PreluKernel Relu SafeSoftmax Sigmoid Silu Softmax Softplus Tanh Threshold "
    # Products and reductions
    "Addmm Addmv Amax Amin Baddbmm Bmm Cumsum Dot LinalgVectorNorm Logsumexp Max Mean Min Mm Mv "
    "Std Sum Var "
    # Views and indices
    "Alias Cat Clone ConstantPadNd Diagonal Embedding Expand Flip Gather Index IndexAdd "
    "IndexSelect Permute Repeat ReshapeAlias Roll ScatterAdd Select Slice Split SplitWithSizes "
    "Squeeze Stack T ToCopy Transpose Tril Triu Unbind Unfold UnsafeSplit UnsafeView Unsqueeze "
    "View "
    # Layers
    "AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AvgPool2D AvgPool3D Convolution "
    "CudnnBatchNorm FusedRmsNorm MaxPool2DWithIndices MaxPool3DWithIndices MiopenBatchNorm "
    "MkldnnRnnLayer NativeBatchNorm NativeGroupNorm NativeLayerNorm PixelShuffle ReflectionPad1D "
    "ReflectionPad2D ReplicationPad1D ReplicationPad2D ScaledDotProductCudnnAttention "
    "ScaledDotProductEfficientAttention ScaledDotProductFlashAttention "
    "ScaledDotProductFlashAttentionForCpu UpsampleBilinear2D UpsampleLinear1D UpsampleNearest1D "
    "UpsampleNearest2D "
    # Losses
    "BinaryCrossEntropy BinaryCrossEntropyWithLogits HuberLoss MseLoss NllLoss NllLoss2D "
    "SmoothL1Loss"
)
_FIXED = frozenset(f"{name}Backward{i}" for name in _FAMILIES.split() for i in range(6))
"""The nodes whose formulas take the same steps whatever their tensors hold, and whose settings
show in the node or in its call. `prod` and packed sequences branch on values, and a write through
a view hides its node. Any other node only costs its function a recording at each call.
"""
_CONSTANT = -1
"""In place of the number of a node that does not lead to the inputs."""


class Signature(NamedTuple):
    key: Hashed
    """It holds no tensor."""
    saved: list[Tensor]
    """What the backward pass can read, each tensor once and with its history."""
    positions: dict[Any, list[int]]
    """For each node, where in `saved` its own are."""


def signature_of(
    calls: Sequence[Hashable],
    nodes: Sequence[Any],
    numbers: range,
    anchors: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> Signature | None:
    """`nodes` are those behind the outputs, and the forward pass made those with `numbers`.

    `calls` have what a node may keep to itself, such as the shapes of a concatenation.
    """
    with internals.no_function_modes():
        known = {autograd.edge_of(x)[0]: i for i, x in enumerate(anchors)}
        own = {autograd.sequence_number(node): node for node in nodes if node not in known}
        if _hides_a_path(nodes, numbers, known):
            return None
        parts: list[Hashable] = [*calls, *[(x.shape, x.dtype, x.device) for x in anchors]]
        saved: list[Tensor] = []
        places: dict[int, int] = {}
        positions: dict[Any, list[int]] = {}
        for number in sorted(number for number in own if number in numbers):
            node = own[number]
            edges = [
                None if parent is None else (known.get(parent, _CONSTANT), position)
                for parent, position in node.next_functions
            ]
            if all(edge is None or edge[0] == _CONSTANT for edge in edges):
                continue
            if (name := node.name()) not in _FIXED:
                return None
            known[node] = len(known)
            parts += name, tuple(edges), autograd.settings_of(node)
            for result in autograd.results_of(node):
                parts += tuple(result.shape), result.dtype
            try:
                tensors = autograd.saved_tensors_of(node)
            except RuntimeError:
                return None  # `f` has overwritten one, which a recording reports if it matters
            positions[node] = []
            for role, tensor in tensors:
                if tensor is None:
                    parts.append(None)
                    continue
                place = places.setdefault(id(tensor), len(saved))
                if place == len(saved):
                    if not is_plain(tensor):
                        return None
                    saved.append(tensor)
                    parts += _form(tensor)
                parts += place, _literal(role, tensor)
                positions[node].append(place)
        for y in outputs:
            end, position = autograd.edge_of(y) if y.requires_grad else (None, 0)
            parts += known.get(end, _CONSTANT), position, y.shape, y.dtype, y.device
    return Signature(Hashed(parts), saved, positions)


def _form(x: Tensor) -> tuple[Hashable, ...]:
    flags = x.requires_grad, x.is_conj(), x.is_neg(), is_python_float(x)
    return x.shape, x.stride(), x.dtype, x.device, *flags


def is_python_float(saved: Tensor) -> bool:
    """Autograd saves one as a float64 tensor, which differs from others only in how it promotes."""
    if saved.ndim or saved.dtype is not torch.float64:
        return False
    return torch.result_type(saved, _single_precision()) is torch.float32


@cache
def _single_precision() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _literal(role: str, tensor: Tensor) -> complex | None:
    """A Python integer is saved as a tensor, but a recording holds it as a setting."""
    is_operand = role in ("self", "other") and not tensor.ndim and tensor.is_cpu
    return tensor.item() if is_operand and not tensor.is_floating_point() else None


def _hides_a_path(nodes: Sequence[Any], numbers: range, inputs: dict[Any, int]) -> bool:
    """Whether `f` may have made nodes on another thread, which numbers them by itself."""
    inner = [node for node in nodes if node.next_functions and node not in inputs]
    own = [n for n in map(autograd.sequence_number, inner) if n in numbers]
    if len(own) == len(inner):
        return len(set(own)) < len(own)
    others = [node for node in inner if autograd.sequence_number(node) not in numbers]
    return len(set(own)) < len(own) or not inputs.keys().isdisjoint(autograd.walk_from(others, 0))
