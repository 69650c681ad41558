"""Strided, sparse and MKL-DNN tensors, as dense values and the way back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.core import internals


def _has_strides_to_keep(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided
    return is_strided and not tensor.is_contiguous() and not internals.in_functorch()


def copy(tensor: Tensor) -> Tensor:
    """A differentiable copy with the same strides, unless entries share memory."""
    if not _has_strides_to_keep(tensor):
        return tensor.clone()
    return shaped_like(tensor, tensor.dtype).copy_(tensor)


def shaped_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor with its axes in the memory order of `tensor`, and gaps where that has gaps.

    A gap only doubles a stride, so a small slice of a large tensor stays small.
    """
    strides = [1] * tensor.ndim
    new_extent, old_extent = 1, 1  # the memory that the axes so far cover
    for axis in sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), -axis)):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        has_gaps = size > 1 and stride > old_extent
        strides[axis] = 2 * new_extent if has_gaps else new_extent
        new_extent = strides[axis] * max(size, 1)
        old_extent = max(stride * size, old_extent)
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device=tensor.device)


def noncontiguous(tensor: Tensor, *, gaps: bool) -> Tensor:
    """A leaf of the same values, with its axes in reverse order in memory, and maybe gaps."""
    axes = list(reversed(range(tensor.ndim)))
    values = tensor.detach().permute(axes).contiguous()
    if gaps:
        values = torch.stack([values, torch.zeros_like(values)], -1)[..., 0]
    return values.permute(axes).detach().requires_grad_(tensor.requires_grad)


def copy_with_zero_gaps(tensor: Tensor) -> Tensor:
    """Like `copy`, for code that may ignore strides: what it reads is the same in each run."""
    if not _has_strides_to_keep(tensor):
        return tensor.clone()
    blank = shaped_like(tensor, tensor.dtype)
    blank.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return blank.copy_(tensor)


def split(tensor: Tensor, *, masked: bool = True) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The dense values of `tensor`, and a function from such values to a tensor of its layout."""
    if internals.in_functorch() or tensor.is_meta:
        raise RuntimeError("it is a meta tensor or inside a torch.func transform, and has no value")
    with torch.inference_mode(False), torch.no_grad():
        tensor = tensor.detach()
        if tensor.layout is torch.strided:
            usable = tensor.is_contiguous() and not tensor.is_inference()
            return (tensor if usable else copy(tensor)), copy_with_zero_gaps
        if tensor.is_mkldnn:
            return tensor.to_dense(), lambda values: values.to_mkldnn()
        if not masked:
            tensor = _with_every_entry(tensor)
        shape, layout = tensor.shape, tensor.layout
        if layout is torch.sparse_coo:
            tensor = tensor.coalesce()
            return tensor.values(), lambda values: _WithValues.apply(values, tensor)
        by_row = layout in (torch.sparse_csr, torch.sparse_bsr)
        outer = tensor.crow_indices() if by_row else tensor.ccol_indices()
        inner = tensor.col_indices() if by_row else tensor.row_indices()
        return tensor.values().clone(), lambda values: torch.sparse_compressed_tensor(
            outer, inner, values.clone(), shape, layout=layout, check_invariants=False
        )


class _WithValues(torch.autograd.Function):
    """A COO tensor with other values. PyTorch's own constructor has no second derivative."""

    @staticmethod
    def forward(values: Tensor, pattern: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(
            pattern.indices(),
            values.clone(),
            pattern.shape,
            is_coalesced=True,
            check_invariants=False,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.pattern = inputs[1]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError("PyTorch has no forward mode for sparse tensors")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient.layout is torch.strided:
            return gradient[tuple(ctx.pattern.indices())], None
        return gradient.sparse_mask(ctx.pattern).coalesce().values(), None


def _with_every_entry(tensor: Tensor) -> Tensor:
    """The same sparse tensor, with the zeros that it leaves out stored as values."""
    dense, dense_dim, blocksize = tensor.to_dense(), tensor.dense_dim(), None
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        end = tensor.values().ndim - dense_dim
        blocksize = tensor.values().shape[end - 2 : end]
    numbers = torch.arange(1, dense.numel() + 1, device=dense.device).reshape(dense.shape)
    pattern = numbers.to_sparse(layout=tensor.layout, blocksize=blocksize, dense_dim=dense_dim)
    full = pattern.to(dense.dtype)
    full.values().copy_(dense.flatten()[pattern.values() - 1])
    return full
