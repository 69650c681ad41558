"""Attention in elementary operations. The fused kernels have no second derivative."""

import torch
from torch import Tensor
from torch.nn import functional

from derivant._backends.torch.core import internals


def attention_weights(
    query: Tensor, key: Tensor, scale: float | None, mask: Tensor | None, diagonal: int | None
) -> Tensor:
    """With a `diagonal`, query i sees the keys up to i + `diagonal`. `mask` is added to scores."""
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if diagonal is not None:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1 + diagonal)
    if mask is None and (diagonal or 0) >= 0:
        return scores.softmax(-1)
    scores = scores if mask is None else scores + mask
    # A query that sees no key gets zeros, as in the fused kernels.
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`sdpa_kernel` would choose this for every thread. Half precision is summed in float32."""
    dtype, kind = query.dtype, query.device.type
    if internals.any_autocast() and torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    wide = torch.promote_types(dtype, torch.float32)
    with internals.no_autocast():
        query, key, value = (x.to(dtype).to(wide) for x in (query, key, value))
        if enable_gqa:
            heads = query.size(-3)
            key, value = (x.repeat_interleave(heads // x.size(-3), -3) for x in (key, value))
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        mask = None if attn_mask is None else attn_mask.to(wide)
        weights = attention_weights(query, key, scale, mask, 0 if is_causal else None)
        if dropout_p:
            weights = functional.dropout(weights, dropout_p)
        return (weights @ value).to(dtype)
