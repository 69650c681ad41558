"""Pairwise distances in elementary operations. The kernels have no second derivative."""

import torch
from torch import Tensor

_MOST_ROWS_WITHOUT_A_PRODUCT = 25
"""Above this, PyTorch's default is to compute Euclidean distances by a matrix product."""


def uses_product(
    x1: Tensor, x2: Tensor, p: float = 2, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> bool:
    """Whether `torch.cdist` would take a matrix product, which has derivatives of every order."""
    is_large = max(x1.size(-2), x2.size(-2)) > _MOST_ROWS_WITHOUT_A_PRODUCT
    by_mode = {"use_mm_for_euclid_dist": True, "use_mm_for_euclid_dist_if_necessary": is_large}
    return p == 2 and by_mode.get(compute_mode, False)


def cdist(x1: Tensor, x2: Tensor, p: float = 2, *, same: bool = False) -> Tensor:
    """If both hold the `same` points, the diagonal is a constant zero, and not a norm's kink."""
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    if not same:
        return _lengths(differences, p)
    diagonal = torch.eye(x1.size(-2), dtype=torch.bool, device=x1.device)
    differences = differences.masked_fill(diagonal.unsqueeze(-1), 1)
    return _lengths(differences, p).masked_fill(diagonal, 0)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    differences = input.index_select(0, first) - input.index_select(0, second)
    return _lengths(differences, p)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if p != torch.inf:
        return torch.linalg.vector_norm(differences, p, -1)
    # The kernels give each tied entry the whole slope, where a norm would share it out.
    sizes = differences.abs()
    largest = sizes.detach().amax(-1, True)
    return largest.squeeze(-1) + (sizes - largest).where(sizes == largest, 0).sum(-1)
