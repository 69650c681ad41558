"""Strided, sparse and MKL-DNN tensors, as dense values and the way back."""

from collections.abc import Callable

import torch
from torch import Tensor

from derivant._backends.torch.core import internals


def copy(tensor: Tensor) -> Tensor:
    """A differentiable copy with the same strides, unless entries share memory."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or internals.in_functorch():
        return tensor.clone()
    return shaped_like(tensor, tensor.dtype).copy_(tensor)


def shaped_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor with the strides of `tensor`, and gaps of at most one entry's size."""
    strides, span, extent = [1] * tensor.ndim, 1, 1
    for axis in sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), -axis)):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        strides[axis] = span * 2 if size > 1 and stride > extent else span
        span, extent = strides[axis] * max(size, 1), max(stride * size, extent)
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device=tensor.device)


def scatter(tensor: Tensor) -> Tensor:
    """A leaf of the same values, with its axes in reverse order in memory and gaps between them."""
    axes = list(reversed(range(tensor.ndim)))
    spread = torch.stack([tensor.detach().permute(axes)] * 2, -1)[..., 0].permute(axes)
    return spread.detach().requires_grad_(tensor.requires_grad)


def split(tensor: Tensor, *, masked: bool = True) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    if internals.in_functorch() or tensor.is_meta:
        raise RuntimeError("it is a meta tensor or inside a torch.func transform, and has no value")
    with torch.inference_mode(False), torch.no_grad():
        tensor = tensor.detach()
        if tensor.layout is torch.strided:
            usable = tensor.is_contiguous() and not tensor.is_inference()
            return tensor if usable else copy(tensor), copy
        if tensor.is_mkldnn:
            return tensor.to_dense(), lambda values: values.to_mkldnn()
        if not masked:
            tensor = _with_every_entry(tensor)
        shape, layout = tensor.shape, tensor.layout
        if layout is torch.sparse_coo:
            tensor = tensor.coalesce()
            indices = tensor.indices()
            return tensor.values(), lambda values: torch.sparse_coo_tensor(
                indices, values.clone(), shape, is_coalesced=True, check_invariants=False
            )
        by_row = layout in (torch.sparse_csr, torch.sparse_bsr)
        outer = tensor.crow_indices() if by_row else tensor.ccol_indices()
        inner = tensor.col_indices() if by_row else tensor.row_indices()
        return tensor.values().clone(), lambda values: torch.sparse_compressed_tensor(
            outer, inner, values.clone(), shape, layout=layout, check_invariants=False
        )


def _with_every_entry(tensor: Tensor) -> Tensor:
    dense, dense_dim, blocksize = tensor.to_dense(), tensor.dense_dim(), None
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        end = tensor.values().ndim - dense_dim
        blocksize = tensor.values().shape[end - 2 : end]
    numbers = torch.arange(1, dense.numel() + 1, device=dense.device).reshape(dense.shape)
    pattern = numbers.to_sparse(layout=tensor.layout, blocksize=blocksize, dense_dim=dense_dim)
    full = pattern.to(dense.dtype)
    full.values().copy_(dense.flatten()[pattern.values() - 1])
    return full
