"""A truncated SVD for when the product of the factors matters, and not their last digits.

Each singular triplet is exact for a matrix within about `TOLERANCE`·σ₁ of the given one. In float32
that allows two methods, each with half the work of a Gram matrix in float64, or less.
"""

from typing import Any

import numpy as np

from derivant._ragged.svd import methods
from derivant._ragged.svd.methods import Factored

SUBSPACE = "subspace iteration"
TOLERANCE = 1e-4
_MOST_SPREAD = 1500.0
"""The largest σ₁/σₖ at which a Gram matrix in float32 reaches the tolerance."""
_STEEP_SAMPLE = 500.0
"""A sample of the rows shows about a third of the whole matrix's σ₁/σₖ."""
_EXTRA_COLUMNS = 16
_ITERATIONS = 4


def factor(a: Any, rank: int, norm: float) -> Factored | None:
    """`norm` is that of `a`. Gives `None` if the matrix is not finite."""
    is_wide = a.shape[0] < a.shape[1]
    tall, width = a.T if is_wide else a, rank + _EXTRA_COLUMNS
    is_worth_it = a.dtype == np.float32 and 4 * width <= tall.shape[1] and 1e-15 < norm < 1e15
    if not is_worth_it or not _looks_steep(tall, rank):
        return methods.factor(a, rank, False, _MOST_SPREAD)
    u, s, vh = _by_subspace_iteration(tall, rank, width)
    residuals = np.linalg.norm(u.T @ tall - s[:, None] * vh, axis=1)
    if residuals.max() > TOLERANCE * s[0]:
        return methods.factor(a, rank, False, _MOST_SPREAD)
    u, vh = methods.canonical(*((vh.T, u.T) if is_wide else (u, vh)), rank, np.concatenate)
    return Factored(u, s, vh, SUBSPACE)


def _looks_steep(a: Any, rank: int) -> bool:
    """As the change from a merged adapter is. It only decides what is tried first."""
    rows = np.random.default_rng(0).choice(len(a), 2 * rank, replace=False)
    sample = a[rows].astype(float)
    squares = np.linalg.eigvalsh(sample @ sample.T)
    return bool(squares[-1] >= _STEEP_SAMPLE**2 * squares[-rank])


def _by_subspace_iteration(a: Any, rank: int, width: int) -> tuple[Any, Any, Any]:
    v = np.random.default_rng(0).standard_normal((a.shape[1], width))
    for _ in range(_ITERATIONS):
        v, _ = np.linalg.qr(((a @ v.astype(a.dtype)).T @ a).T.astype(float))
    u, s, vh = methods.svd_in_subspace(a, v)
    return u[:, :rank].astype(a.dtype), s[:rank].astype(a.dtype), vh[:rank].astype(a.dtype)
