"""Running fused layers as elementary operations, whose derivatives are right at every order.

The normalisation kernels save statistics that are cut off from autograd, which spoils their third
derivatives, and the second of weight normalisation. Fused attention, recurrent kernels, pairwise
distances and the hard sigmoid have no second.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from derivant._backends.torch import distances, internals
from derivant._backends.torch.attention import attention
from derivant._backends.torch.calls import builtin_name
from derivant._backends.torch.determinant import determinant
from derivant._backends.torch.recurrent import STEPWISE


def _standardised(x: Tensor, axes: Sequence[int], eps: float, *, centred: bool = True) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x - x.mean(tuple(axes), True) if centred else x
    return x * torch.rsqrt((x * x).mean(tuple(axes), True) + eps)


def inverse_deviation(variance: Tensor, saved: Tensor) -> Tensor:
    """A kernel's `saved` (variance + epsilon) ** -0.5, with derivatives. Epsilon is not at hand."""
    saved = saved.detach().to(variance.dtype)
    return saved * torch.rsqrt(1 + saved * saved * (variance - variance.detach()))


def affine(x: Tensor, like: Tensor, weight: Any, bias: Any, spatial: int = 0) -> Tensor:
    if weight is not None:
        x = x * weight[(..., *(None,) * spatial)]
    return (x if bias is None else x + bias[(..., *(None,) * spatial)]).to(like.dtype)


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
    **__: Any,
) -> Tensor:
    return affine(_standardised(input, range(-len(normalized_shape), 0), eps), input, weight, bias)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    axes = range(-len(normalized_shape), 0)
    return affine(_standardised(input, axes, eps, centred=False), input, weight, None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
    **__: Any,
) -> Tensor:
    grouped = _standardised(input.unflatten(1, (num_groups, -1)), range(2, input.ndim + 1), eps)
    return affine(grouped.flatten(1, 2), input, weight, bias, input.ndim - 2)


def _by_channel(over_batch: bool) -> Callable[..., Tensor]:
    def normalise(
        input: Tensor,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        use_input_stats: bool = False,
    ) -> Tensor:
        spatial = input.ndim - 2
        if training or use_input_stats:
            x = _standardised(input, [*[0] * over_batch, *range(2, input.ndim)], eps)
        else:
            x = affine(input, running_mean, None, -running_mean, spatial)
            x = affine(x, x, torch.rsqrt(running_var + eps), None, spatial)
        return affine(x, input, weight, bias, spatial)

    return normalise


batch_norm = _by_channel(True)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_NORMS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([functional.layer_norm, torch.layer_norm], _layer_norm),
    **dict.fromkeys([functional.rms_norm, torch.rms_norm], _rms_norm),
    **dict.fromkeys([functional.group_norm, torch.group_norm], _group_norm),
    functional.batch_norm: batch_norm,
    functional.instance_norm: _by_channel(False),
}
_NORMS[internals.weight_norm] = weight_norm


def _cdist(x1: Tensor, x2: Tensor, p: float = 2, **options: Any) -> Tensor:
    if x1 is not x2 and distances.uses_product(x1, x2, p, **options):
        return torch.cdist(x1, x2, p, **options)
    return distances.cdist(x1, x2, p, same=x1 is x2)


class Elementary(TorchFunctionMode):
    def __init__(self, *, blind: bool = False) -> None:
        """If `blind`, it never branches on a value, so that one trace serves for all."""
        super().__init__()
        self._blind = blind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.endswith("_norm") and func in _NORMS:
            # The layer itself checks its arguments, and updates its running statistics.
            with torch.no_grad():
                dtype = func(*args, **kwargs).dtype
            return _NORMS[func](*args, **kwargs).to(dtype)
        if name in ("det", "linalg_det") and "out" not in kwargs:
            with torch.no_grad():
                func(*args, **kwargs)
            return determinant([*args, *kwargs.values()][0], blind=self._blind)
        if func in (torch.cdist, torch.pdist):
            with torch.no_grad():
                dtype = func(*args, **kwargs).dtype
            spelling = _cdist if func is torch.cdist else distances.pdist
            return spelling(*args, **kwargs).to(dtype)
        if func is functional.hardsigmoid:
            y = functional.hardtanh(args[0] + 3, 0, 6) / 6
            return args[0].copy_(y) if kwargs.get("inplace") else y
        builtin = builtin_name(func)
        if builtin == "scaled_dot_product_attention":
            # A mask such as `causal_lower_right` writes itself out, and then calls this again.
            is_symbolic = any(kind.__name__ == "CausalBias" for kind in types)
            return NotImplemented if is_symbolic else attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            with self:  # to see the attention inside
                return redispatch_function(func, types, args, kwargs)
        if builtin in STEPWISE:
            return STEPWISE[builtin](*args, **kwargs)
        return func(*args, **kwargs)
