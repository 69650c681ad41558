"""The determinant, the exponential and solves, spelled so that their derivatives are right."""

import torch
from torch import Tensor

from derivant._backends.torch.core import internals, tracing

_TAYLOR_DEGREE = 18
"""Up to a norm of 1, the series is then exact in float64."""


def exponential(matrices: Tensor) -> Tensor:
    """By scaling and squaring. PyTorch's own backward pass is linear, but not step by step."""
    if not matrices.numel():
        return matrices * 1
    norms = matrices.detach().abs().sum(-2, True).amax(-1, True)
    halvings = norms.nan_to_num(1, 1).clamp(min=1).log2().ceil()
    scaled = matrices * torch.exp2(-halvings)
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    result = identity + scaled / _TAYLOR_DEGREE
    for degree in range(_TAYLOR_DEGREE - 1, 0, -1):
        result = identity + scaled @ result / degree
    for squarings in range(int(internals.unwrapped(halvings).max())):
        result = result @ result.where(squarings < halvings, identity)
    return result


def determinant(matrices: Tensor, depth: int = 3, *, blind: bool = False) -> Tensor:
    """With derivatives that hold near a singular matrix, where those through the inverse cancel.

    A determinant is affine in each entry, so it is the mean of two with one entry moved either
    way. Each such move lifts one small singular value. After three, what is left is of fourth
    order. If `blind`, no value is read to skip a move that is not needed.
    """
    lift = _lift(matrices.detach(), blind) if depth and matrices.numel() else None
    if lift is None:
        return _by_logarithm(matrices, blind)
    both = torch.stack([matrices + lift, matrices - lift], -3)
    return determinant(both, depth - 1, blind=blind).mean(-1)


def _by_logarithm(matrices: Tensor, blind: bool) -> Tensor:
    """PyTorch differentiates `det` itself by an SVD, which fails at equal singular values."""
    value = torch.linalg.det(matrices.detach())
    remainder: Tensor | float = 0.0
    if blind or _any(value == 0):
        # What is still singular is of fourth order. That derivative is NaN, and not a silent zero.
        change = (matrices - matrices.detach()).sum((-2, -1)).real
        remainder = (change.where(value == 0, 1).abs() ** 3.5).where(value == 0, 0)
        identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
        matrices = matrices.where((value != 0)[..., None, None], identity)
    sign, logarithm = torch.linalg.slogdet(matrices)
    one = torch.exp(logarithm - logarithm.detach())
    return value * (one * sign / sign.detach() if sign.is_complex() else one) + remainder


def _lift(matrices: Tensor, blind: bool) -> Tensor | None:
    """One entry for each matrix that is nearly singular, in the scale of its row and column."""
    sizes = matrices.abs().nan_to_num(0, 0)
    rows = sizes.amax(-1, True)
    rows = rows.where(rows > 0, 1)
    columns = (sizes / rows).amax(-2, True)
    scales = rows * columns.where(columns > 0, 1)
    u, values, vh = torch.linalg.svd((matrices / scales).nan_to_num(0, 0, 0))
    effects = (u[..., -1:] * vh[..., -1:, :]).abs().flatten(-2)
    effect, entry = effects.max(-1, True)
    singular = 30 * values[..., -1:] < effect
    chosen = singular & (entry == torch.arange(effects.shape[-1], device=entry.device))
    return chosen.view_as(scales) * scales if blind or _any(singular) else None


def _any(condition: Tensor) -> bool:
    """Under `vmap`, of all the samples, since one sample's value cannot be read."""
    if (trace := tracing.enclosing()) is not None:
        return not trace.accepts(~condition.any())
    return bool(internals.unwrapped(condition).any())


def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, **options: bool) -> Tensor:
    """Right under `vmap`, where PyTorch's own can be right for the first sample only.

    Its kernel misreads column-major factors to which `vmap` has added an axis of size 1. It copies
    row-major ones, correctly.
    """
    return torch.linalg.lu_solve(LU.contiguous(), pivots, B, **options)


def solve(A: Tensor, B: Tensor, *, left: bool) -> Tensor:
    """For matrices `B`. The backward pass of PyTorch's own has the fault of its `lu_solve`."""
    LU, pivots, _ = torch.linalg.lu_factor_ex(A)
    return lu_solve(LU, pivots, B, left=left)
