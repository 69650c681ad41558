"""Gradients of fused kernels that can be differentiated again, any number of times.

The forward pass has run the kernel, which is what the fast routes want. For the length of one
backward pass, a hook on the kernel's autograd node swaps its gradients for those of the same layer
in elementary operations.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from derivant._backends.torch.core import internals, tracing
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import is_alias
from derivant._backends.torch.ops import distances, elementary
from derivant._backends.torch.ops.attention import attention_weights
from derivant._backends.torch.ops.matrix_functions import determinant, exponential
from derivant._backends.torch.ops.recurrent import outside_checkpoint

Gradients = Sequence[Tensor | None]
Saved = Callable[[str], Any]
"""Reads what a node has saved, by name. A tensor can be read only once."""


class Respelled(NamedTuple):
    output: Tensor
    inputs: Sequence[Tensor | None]
    """In the order of the node's gradients."""


def _zero_bias(like: Tensor, shape: Sequence[int]) -> Tensor:
    """No gradient depends on the value of a bias, so most nodes do not save it."""
    return like.new_zeros(shape, requires_grad=True)


def _layer_norm(saved: Saved) -> Respelled:
    x, weight, bias = saved("input"), saved("weight"), saved("bias")
    axes = tuple(range(-len(saved("normalized_shape")), 0))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(axes, True)
    scale = elementary.inverse_deviation((centred * centred).mean(axes, True), saved("result2"))
    return Respelled(elementary.affine(centred * scale, x, weight, bias), [x, weight, bias])


def _batch_norm(saved: Saved, training: bool | None = None, eps: str = "eps") -> Respelled:
    x, weight = saved("input"), saved("weight")
    bias = _zero_bias(x if weight is None else weight, x.shape[1:2])
    training = saved("training") if training is None else training
    mean, variance = (None, None) if training else (saved("running_mean"), saved("running_var"))
    y = elementary.batch_norm(x, mean, variance, weight, bias, training, eps=saved(eps))
    return Respelled(y, [x, weight, bias])


def _weight_norm(saved: Saved) -> Respelled:
    v, g = saved("v"), saved("g")
    return Respelled(elementary.weight_norm(v, g, saved("dim")), [v, g])


def _padded_transposed_convolution(saved: Saved) -> Respelled | None:
    """PyTorch raises at the third derivative of one with `output_padding`."""
    if not saved("transposed") or not any(extra := saved("output_padding")):
        return None
    x, weight, groups = saved("input"), saved("weight"), saved("groups")
    spatial = x.ndim - 2
    none = [0] * spatial
    options = saved("stride"), none, saved("dilation"), True, none, groups
    whole = torch.convolution(x, weight, None, *options)
    cuts, extras = (
        np.broadcast_to(option, spatial).tolist() for option in (saved("padding"), extra)
    )
    margins = [side for i in reversed(range(spatial)) for side in (-cuts[i], extras[i] - cuts[i])]
    bias = _zero_bias(x, whole.shape[1:2])
    y = elementary.affine(torch.constant_pad_nd(whole, margins), x, None, bias, spatial)
    return Respelled(y, [x, weight, bias])


def _hard_sigmoid(saved: Saved) -> Respelled:
    x = saved("self")
    # The kernel's own slope, which holds 1/6 in float32.
    slope = torch.ops.aten.hardsigmoid_backward(torch.ones_like(x), x.detach())
    return Respelled((x * slope).masked_fill(slope == 0, 0), [x])


def _bessel_i1(saved: Saved) -> Respelled:
    x = saved("self")
    return Respelled(elementary.bessel_i1(x), [x])


def _log_cumulative_sum(saved: Saved) -> Respelled:
    x = saved("self")
    return Respelled(elementary.log_cumulative_sum(x, saved("dim")), [x])


def _attention(saved: Saved, mask: str | None) -> Respelled | None:
    if saved("dropout_p"):
        return None  # the mask that the kernel drew is not at hand
    inputs: list[Any] = [saved(name) for name in ("query", "key", "value")]
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    query, key, value = (x.to(wide) for x in inputs)
    bias = saved(mask) if mask else None
    key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    # CUDA's flash kernel, the one that takes no mask, lines a causal mask up with the last key.
    shift = 0 if mask else key.size(-2) - query.size(-2)
    diagonal = shift if saved("is_causal") else None
    weights = attention_weights(query, key, saved("scale"), bias, diagonal)
    return Respelled((weights @ value).to(inputs[0].dtype), [*inputs, bias])


def _cdist(saved: Saved) -> Respelled:
    x1, x2 = saved("x1"), saved("x2")
    same = x1.requires_grad == x2.requires_grad and is_alias(*map(internals.unwrapped, (x1, x2)))
    return Respelled(distances.cdist(x1, x2, saved("p"), same=same), [x1, x2])


def _determinant(saved: Saved, blind: bool = False) -> Respelled:
    matrices = saved("A")
    return Respelled(determinant(matrices, blind=blind), [matrices])


def _exponential(saved: Saved) -> Respelled | None:
    if tracing.enclosing() is not None:
        return None  # the number of squarings depends on the values
    matrices = saved("self")
    return Respelled(exponential(matrices), [matrices])


def _pdist(saved: Saved) -> Respelled:
    x = saved("self")
    return Respelled(distances.pdist(x, saved("p")), [x])


Spelling = Callable[[Saved], Respelled | None]


class _Kernel(NamedTuple):
    """How a kernel is spelled, and what is amiss with PyTorch's own backward pass of it."""

    spelling: Spelling
    has_lowering: bool = True
    """Whether the table has a lowering for what its node runs."""
    silently_wrong: bool = False
    """Whether PyTorch gives wrong derivatives of its gradients, and does not raise."""
    always: bool = False
    """Whether even a pass that builds no graph needs the spelling."""
    blind_spelling: Spelling | None = None
    """One that reads no value, if `spelling` does."""


def _normalisation(spelling: Spelling, **options: Any) -> _Kernel:
    return _Kernel(partial(spelling, **options), silently_wrong=True)


_KERNELS = {
    # Its backward gives wrong gradients under `vmap`.
    "CdistBackward0": _Kernel(_cdist, has_lowering=False, always=True),
    # Its backward loops under `vmap`.
    "PdistBackward0": _Kernel(_pdist, has_lowering=False, always=True),
    # Its backward takes the exponential of the cotangent, which is right, if slow.
    "LinalgMatrixExpBackward0": _Kernel(_exponential, has_lowering=False, always=True),
    "LinalgDetBackward0": _Kernel(
        _determinant,
        has_lowering=False,
        silently_wrong=True,
        blind_spelling=partial(_determinant, blind=True),
    ),
    "LogcumsumexpBackward0": _Kernel(_log_cumulative_sum, has_lowering=False, silently_wrong=True),
    "SpecialI1Backward0": _Kernel(_bessel_i1, silently_wrong=True),
    "WeightNormInterfaceBackward0": _Kernel(_weight_norm, has_lowering=False, silently_wrong=True),
    "NativeLayerNormBackward0": _normalisation(_layer_norm),
    "NativeBatchNormBackward0": _normalisation(_batch_norm),
    "NativeBatchNormLegitBackward0": _normalisation(_batch_norm),
    "NativeBatchNormLegitBackward1": _normalisation(_batch_norm),
    "NativeBatchNormLegitNoTrainingBackward0": _normalisation(_batch_norm, training=False),
    "BatchNormWithUpdateBackward0": _normalisation(_batch_norm, training=True),
    "BatchNormNoUpdateBackward0": _normalisation(_batch_norm, training=False),
    "CudnnBatchNormBackward0": _normalisation(_batch_norm, eps="epsilon"),
    "MiopenBatchNormBackward0": _normalisation(_batch_norm, eps="epsilon"),
    "ConvolutionBackward0": _Kernel(_padded_transposed_convolution),
    "HardsigmoidBackward0": _Kernel(_hard_sigmoid),
    "ScaledDotProductFlashAttentionForCpuBackward0": _Kernel(partial(_attention, mask="attn_mask")),
    "ScaledDotProductFlashAttentionBackward0": _Kernel(partial(_attention, mask=None)),
    "ScaledDotProductEfficientAttentionBackward0": _Kernel(partial(_attention, mask="attn_bias")),
    "ScaledDotProductCudnnAttentionBackward0": _Kernel(partial(_attention, mask="attn_bias")),
}
"""By the name of the autograd node."""


def has_spelling(node_name: str) -> bool:
    return node_name in _KERNELS


# These three choose among the nodes that have a spelling.


def is_always_spelled(node: Any) -> bool:
    return _KERNELS[node.name()].always


def is_silently_wrong(node: Any) -> bool:
    return _KERNELS[node.name()].silently_wrong


def lacks_rule(node: Any) -> bool:
    """Whether a recording of this node would hold a kernel that no route can differentiate."""
    if "Attention" in node.name():
        return any(parent is not None for parent, _ in node.next_functions[3:])  # a learned mask
    return not _KERNELS[node.name()].has_lowering


class Respelling:
    """Spells each node once, so that all the chunks of a loop share one graph."""

    def __init__(self, *, blind: bool = False, same_bits: bool = False) -> None:
        """If `blind`, it never branches on a value, so that one trace serves for all.

        With `same_bits`, gradients keep the kernel's values, and only their derivatives change.
        """
        self._blind, self._same_bits = blind, same_bits
        self._spelled: dict[Any, Respelled | None] = {}

    @contextmanager
    def of(self, nodes: Iterable[Any], only: Callable[[Any], bool] | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for node in nodes:
                if has_spelling(node.name()) and (only is None or only(node)):
                    stack.enter_context(autograd.first_hook(node, partial(self._swap, node)))
            yield

    def _swap(self, node: Any, gradients: Gradients, cotangents: Gradients) -> Gradients | None:
        wanted = [i for i, gradient in enumerate(gradients) if gradient is not None]
        if not wanted:
            return None
        if node not in self._spelled:
            kernel = _KERNELS[node.name()]
            spelling = kernel.blind_spelling if self._blind else None
            self._spelled[node] = _respell(node, spelling or kernel.spelling)
        if (spelled := self._spelled[node]) is None:
            return None
        inputs: list[Any] = [spelled.inputs[i] for i in wanted]
        cotangent: Any = cotangents[0]
        ours = autograd.backward([spelled.output], [cotangent], inputs, (), torch.is_grad_enabled())
        if self._same_bits:
            ours = [_with_value(g, gradients[i]) for i, g in zip(wanted, ours, strict=True)]
        by_position = dict(zip(wanted, ours, strict=True))
        return tuple(by_position.get(i) for i in range(len(gradients)))


def _with_value(ours: Tensor | None, theirs: Tensor | None) -> Tensor | None:
    """The value of `theirs` with the derivatives of `ours`. An infinity would become NaN."""
    if ours is None or theirs is None:
        return ours
    return torch.where(ours.isfinite(), theirs.detach() + (ours - ours.detach()), ours)


def _respell(node: Any, spelling: Spelling) -> Respelled | None:
    def saved(name: str) -> Any:
        value = autograd.saved(node, name)
        # An alias, so that an argument which is computed from another gets only its own gradient.
        return value.view_as(value) if isinstance(value, Tensor) else value

    # The graph outlives the chunk, so it stays out of the checkpoint that a chunk runs in.
    with (
        outside_checkpoint(),
        autograd.unpacking_again(),
        internals.no_autocast(),
        torch.enable_grad(),
    ):
        return spelling(saved)
