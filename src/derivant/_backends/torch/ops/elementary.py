"""Running fused layers as elementary operations, whose derivatives are right at every order.

The normalisation kernels save statistics that are cut off from autograd, which spoils their third
derivatives, and the second of weight normalisation. Fused attention, recurrent kernels, pairwise
distances and the hard sigmoid have no second. A few other rules lose a term at a zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import builtin_name
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.ops import distances
from derivant._backends.torch.ops.attention import attention
from derivant._backends.torch.ops.matrix_functions import determinant
from derivant._backends.torch.ops.recurrent import STEPWISE, has_dropout, outside_checkpoint

_BESSEL_TERMS = 12
"""Below 1, the series is then exact in float64."""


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
            axes = list(range(2, input.ndim))
            x = _standardised(input, [0, *axes] if over_batch else axes, eps)
        else:
            x = affine(input, running_mean, None, -running_mean, spatial)
            x = affine(x, x, torch.rsqrt(running_var + eps), None, spatial)
        return affine(x, input, weight, bias, spatial)

    return normalise


batch_norm = _by_channel(True)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _cdist(x1: Tensor, x2: Tensor, p: float = 2, **options: Any) -> Tensor:
    if x1 is not x2 and distances.uses_product(x1, x2, p, **options):
        return torch.cdist(x1, x2, p, **options)
    return distances.cdist(x1, x2, p, same=x1 is x2)


def _hard_sigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    y = functional.hardtanh(input + 3, 0, 6) / 6
    return input.copy_(y) if inplace else y


def bessel_i1(input: Tensor) -> Tensor:
    """By its series near 0, where PyTorch's rule divides by x, and holds the slope constant."""
    is_small = input.abs() < 1
    half = torch.where(is_small, input, 0) / 2
    series = torch.ones_like(half)
    for k in range(_BESSEL_TERMS, 0, -1):
        series = 1 + series * half * half / (k * (k + 1))
    return torch.where(is_small, half * series, torch.special.i1(torch.where(is_small, 1, input)))


def log_cumulative_sum(input: Tensor, dim: int) -> Tensor:
    """By a scan. PyTorch's rule takes the logarithm of the cotangent, which may be zero."""
    if input.is_complex() or not input.ndim:
        return torch.logcumsumexp(input, dim)
    y, shift = input.movedim(dim, 0).clamp(min=torch.finfo(input.dtype).min), 1
    while shift < len(y):
        later, earlier = y[shift:], y[:-shift]
        peak = torch.maximum(later, earlier).detach()
        total = peak + ((later - peak).exp() + (earlier - peak).exp()).log()
        y, shift = torch.cat([y[:shift], total]), 2 * shift
    exact = torch.logcumsumexp(input.detach(), dim)
    return torch.where(exact.isfinite(), y.movedim(0, dim), exact)


Spelling = Callable[..., Any]
_ATTENTION = "scaled_dot_product_attention"
_CHECKED: dict[Any, Spelling] = {
    **dict.fromkeys([functional.layer_norm, torch.layer_norm], _layer_norm),
    **dict.fromkeys([functional.rms_norm, torch.rms_norm], _rms_norm),
    **dict.fromkeys([functional.group_norm, torch.group_norm], _group_norm),
    functional.batch_norm: batch_norm,
    functional.instance_norm: _by_channel(False),
    internals.weight_norm: weight_norm,
    torch.cdist: _cdist,
    torch.pdist: distances.pdist,
}


class Elementary(TorchFunctionMode):
    def __init__(self, *, blind: bool = False) -> None:
        """If `blind`, it never branches on a value, so that one trace serves for all."""
        super().__init__()
        self._blind = blind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, builtin = kwargs or {}, builtin_name(func)
        if func is functional.multi_head_attention_forward:
            with self:  # to see the attention inside
                return redispatch_function(func, types, args, kwargs)
        if builtin == _ATTENTION and any(kind.__name__ == "CausalBias" for kind in types):
            return NotImplemented  # such a mask writes itself out, and then calls this again
        checked = self._checked_spelling(func, kwargs)
        spelling = checked or _unchecked_spelling(func, builtin)
        if spelling is None:
            return func(*args, **kwargs)
        if not self._blind and autograd.has_saved_tensor_hooks() and torch.is_grad_enabled():
            return _in_checkpoint(func, spelling, args, kwargs)
        if checked is None:
            return spelling(*args, **kwargs)
        with torch.no_grad():
            dtype = func(*args, **kwargs).dtype
        return checked(*args, **kwargs).to(dtype)

    def _checked_spelling(self, func: Any, kwargs: dict[str, Any]) -> Spelling | None:
        """These layers run too, to check their arguments and update their running statistics."""
        name = getattr(func, "__name__", "")
        if name.endswith(("_norm", "dist")):
            return _CHECKED.get(func)
        if "out" in kwargs:
            return None
        if name == "special_i1":
            return bessel_i1
        if name == "logcumsumexp" and "axis" not in kwargs:
            return log_cumulative_sum
        if name in ("det", "linalg_det"):
            return lambda *args, **named: determinant(*args, *named.values(), blind=self._blind)
        return None


def _unchecked_spelling(func: Any, builtin: str) -> Spelling | None:
    if func is functional.hardsigmoid:
        return _hard_sigmoid
    return attention if builtin == _ATTENTION else STEPWISE.get(builtin)


def _in_checkpoint(func: Any, spelling: Spelling, args: Any, kwargs: dict[str, Any]) -> Any:
    """A backward pass will recompute the fused layer, and expect what that saves."""
    builtin = builtin_name(func)
    if builtin == _ATTENTION:
        draws = bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    else:
        draws = builtin in STEPWISE and has_dropout(args)
    if draws:
        return func(*args, **kwargs)  # or the checkpoint would recompute other values than ours
    with internals.no_dispatch_modes():
        fused = func(*(args if not kwargs.get("inplace") else [args[0].clone()]), **kwargs)
    with outside_checkpoint():
        result = spelling(*args, **kwargs)
    return result.to(fused.dtype) if isinstance(fused, Tensor) else result
