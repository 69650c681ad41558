"""Attention in elementary operations and as linear steps. Its kernels have no second derivative."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from derivant._backends.torch.core import internals
from derivant._backends.torch.ops.operation import returned
from derivant._backends.torch.ops.reductions import softmax_backward
from derivant._backends.torch.ops.table import BACKWARD_KERNEL, FACTS
from derivant._ir.operations import AnyCall
from derivant._linear.builder import Linear
from derivant._linear.constants import reshaped
from derivant._linear.rules import LinearCall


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


_KERNELS = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]


def _terms(call: AnyCall) -> list[int]:
    """Of the scores, and of their product with the values."""
    *queries, width = call["query"].shape
    return [*queries, call["key"].shape[-2], width + call["value"].shape[-1]]


FACTS.declare(" ".join(_KERNELS), multiply_adds=_terms)


@FACTS.lowering(
    " ".join(f"{kernel}_backward" for kernel in _KERNELS),
    BACKWARD_KERNEL,
    multiply_adds=lambda call: [2, *_terms(call)],
)
def _attention_backward(call: LinearCall) -> Sequence[Linear | None]:
    if call["dropout_p"] or (call["grad_input_mask"] or [False])[-1]:
        return call.native(transposable=False)
    builder, causal, dtype = call.builder, call["is_causal"], getattr(torch, call.builder.dtype)
    key, value, mask = call["key"], call["value"], call["attn_mask"] or call["attn_bias"]
    n, heads, length, width = call["query"].shape
    scale = width**-0.5 if call["scale"] is None else call["scale"]
    grouped = (n, key.shape[1], heads // key.shape[1], length)
    # CUDA's flash kernel alone lines its causal mask up with the last key, and not with the first.
    shift = key.shape[2] - length if call.op.name.endswith("flash_attention_backward") else 0
    diagonal = shift if causal else None

    def weights_of(query: Tensor, key: Tensor, mask: Tensor | None = None) -> Tensor:
        key = key.repeat_interleave(grouped[2], 1)
        weights = attention_weights(query.to(dtype), key.to(dtype), scale, mask, diagonal)
        return weights.view(*grouped, -1)

    masks = [] if mask is None else [mask]
    weights = builder.computed_from(
        weights_of, (*grouped, key.shape[2]), call["query"], key, *masks
    )
    query = reshaped(call["query"], (*grouped, width))
    g = builder.reshape(call.x, (*grouped, value.shape[3]))
    to_weights = builder.einsum(g, "nhgqd", value, "nhkd", "nhgqk")
    to_scores = builder.times(softmax_backward(builder, to_weights, weights, 4), scale)
    results: list[Linear | None] = [
        builder.reshape(
            builder.einsum(to_scores, "nhgqk", key, "nhkd", "nhgqd"), call["query"].shape
        ),
        builder.einsum(to_scores, "nhgqk", query, "nhgqd", "nhkd"),
        builder.einsum(g, "nhgqd", weights, "nhgqk", "nhkd"),
    ]
    return returned(call, results + [None] * (len(call.op.returned or call.outputs) - 3))
