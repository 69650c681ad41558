"""A product with a constant sparse matrix, as a gather and a scatter, whose pattern is known."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.core.tensors import is_plain

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.mv.default)
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def is_sparse_product(func: Any, args: Sequence[Any]) -> bool:
    """A matrix that is learned does not count: below autograd, its values have no history."""
    if func not in _PRODUCTS:
        return False
    matrix, dense = args[::-1] if is_plain(args[0]) else args
    constant = matrix.layout in _LAYOUTS and not matrix.requires_grad
    return constant and not matrix.dense_dim() and is_plain(dense)


def sparse_product(a: Tensor, b: Tensor) -> Tensor:
    if a.layout is torch.strided:
        return sparse_product(b.t(), a.t()).t()
    matrix = a.to_sparse_coo().coalesce()
    rows, columns = matrix.indices()
    values = matrix.values() if b.ndim == 1 else matrix.values()[:, None]
    terms = b.index_select(0, columns) * values
    return values.new_zeros(a.shape[0], *b.shape[1:]).index_add(0, rows, terms)
