"""The SVD of one NumPy matrix, by the quickest method that is as accurate as LAPACK's.

The eigenvectors of AᴴA are the right singular vectors, but forming it squares the condition
number. That is harmless in two cases: if single precision is asked for and double is used, or if
the values that are wanted are all close to the largest.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from derivant._ir.specs import Spec, wide_dtype
from derivant._ragged.svd.eigen import leading_eigenvectors

DIRECT, GRAM, WIDE_GRAM = "LAPACK", "Gram matrix", "Gram matrix in double precision"
_SMALL = 32
"""Up to this many columns, no shortcut pays."""
_MOST_SPREAD = 4.0
"""The largest σ₁/σₖ at which a Gram matrix in the input's own precision will do."""
_RELIABLE = 2e-4
"""Below this share of σ₁, Av/σ is not orthogonal to single precision."""
_BLOCK = 512
"""Rows that are widened at a time."""


class Factored(NamedTuple):
    u: Any
    s: Any
    vh: Any
    method: str


def working_bytes(spec: Spec, rank: int | None, full: bool) -> int:
    """A bound for any method, beside the input and the result."""
    short, long = sorted(spec.shape)
    is_single = spec.dtype in ("float32", "complex64")
    if rank is not None and rank < short and short > _SMALL and is_single:
        entries = short * (long + _BLOCK) + 5 * short**2 + 4 * long * rank
    else:
        entries = 5 * short * long + 5 * short**2
        if full:
            entries += 2 * long**2
    return Spec((entries,), wide_dtype(spec.dtype)).nbytes


def _adjoint(a: Any) -> Any:
    return a.conj().T if a.dtype.kind == "c" else a.T


def _direct(a: Any, full: bool = False) -> tuple[Any, Any, Any]:
    try:
        return np.linalg.svd(a, full)
    except np.linalg.LinAlgError:  # divide and conquer may not converge where QR iteration does
        return linalg.svd(a, full, lapack_driver="gesvd")


def _gram(a: Any, dtype: Any) -> Any:
    if a.dtype == dtype:
        return _adjoint(a) @ a
    total, step = np.zeros((a.shape[1],) * 2, dtype), max(_BLOCK, a.shape[1])
    for start in range(0, len(a), step):
        block = a[start : start + step].astype(dtype)
        total += _adjoint(block) @ block
    return total


def _blockwise_product(a: Any, v: Any) -> Any:
    product = np.empty((len(a), v.shape[1]), v.dtype)
    for start in range(0, len(a), _BLOCK):
        rows = slice(start, start + _BLOCK)
        np.matmul(a[rows].astype(v.dtype, copy=False), v, out=product[rows])
    return product


def svd_in_subspace(a: Any, v: Any) -> tuple[Any, Any, Any]:
    """Given orthonormal columns `v`, both factors are orthonormal, whatever the spectrum."""
    u, s, rotation = _direct(_blockwise_product(a, v))
    return u, s, rotation @ _adjoint(v)


def _truncated_by_gram(a: Any, rank: int, dtype: Any) -> tuple[Any, Any, Any]:
    eigenvectors = leading_eigenvectors(_gram(a, dtype), rank)
    v, _ = np.linalg.qr(eigenvectors.astype(wide_dtype(a.dtype.name)))
    return svd_in_subspace(a, v)


def _thin_by_gram(a: Any) -> tuple[Any, Any, Any]:
    """All the singular values of a single-precision matrix, from a Gram matrix in double."""
    squares, v = np.linalg.eigh(_gram(a, wide_dtype(a.dtype.name)))
    squares, v = squares[::-1], np.ascontiguousarray(v[:, ::-1])
    if squares[0] < _MOST_SPREAD**2 * squares[-1]:
        s = np.sqrt(squares)
        return a @ (v / s).astype(a.dtype), s, _adjoint(v)
    u = _blockwise_product(a, v)
    s = np.sqrt(np.einsum("ij,ij->j", u.conj() if u.dtype.kind == "c" else u, u).real)
    if (np.diff(s) > 0).any():
        order = np.argsort(-s, kind="stable")
        u, s, v = u[:, order], s[order], v[:, order]
    reliable = int(np.count_nonzero(s > _RELIABLE * s[0]))
    u[:, :reliable] /= s[:reliable]
    if reliable < len(s):
        u[:, reliable:] = _orthonormal_beside(u[:, :reliable], u[:, reliable:], 1e-10 * s[0])
    return u, s, _adjoint(v)


def _orthonormal_beside(basis: Any, columns: Any, noise: float) -> Any:
    """`columns`, made orthonormal and orthogonal to `basis`.

    Noise far below single precision gives a direction to a column that is zero.
    """
    columns = columns + np.random.default_rng(0).normal(0, noise / len(basis) ** 0.5, columns.shape)
    for _ in range(2):
        columns, r = np.linalg.qr(columns - basis @ (_adjoint(basis) @ columns))
        columns *= np.where(np.diagonal(r).real < 0, -1, 1)
    return columns


def _looks_flat(a: Any, spread: float) -> bool:
    """Whether σ₁ seems near the typical singular value. It only decides what is tried first."""
    most = 0.6 * spread**2 / a.shape[1]  # for σ₁², as a share of the squared norm
    if most > 1:
        return True
    v = np.random.default_rng(0).standard_normal(a.shape[1]).astype(a.dtype)
    for _ in range(3):
        v = _adjoint(a) @ (a @ (v / np.linalg.norm(v)))
    return bool(np.linalg.norm(v) < most * np.linalg.norm(a) ** 2)


def _factor_tall(a: Any, rank: int, full: bool, spread: float, *, is_zero: bool) -> Factored:
    columns, single = a.shape[1], a.dtype.name in ("float32", "complex64")
    if not full and not is_zero and rank and columns > _SMALL:
        with suppress(np.linalg.LinAlgError):
            if rank <= columns // 2 and _looks_flat(a, spread):
                u, s, vh = _truncated_by_gram(a, rank, a.dtype)
                if s[0] <= spread * s[-1]:
                    return Factored(u, s, vh, GRAM)
            if single and rank <= columns // 2:
                return Factored(*_truncated_by_gram(a, rank, wide_dtype(a.dtype.name)), WIDE_GRAM)
            if single:
                return Factored(*_thin_by_gram(a), WIDE_GRAM)
    return Factored(*_direct(a, full), DIRECT)


def _phases(columns: Any) -> Any:
    """The sign or phase of each column's first entry that is within 1% of its largest."""
    sizes, each = abs(columns), np.arange(columns.shape[1])
    is_large = sizes >= 0.99 * sizes[sizes.argmax(0), each]
    first = (is_large * 1).argmax(0)  # as integers, because PyTorch has no argmax of Booleans
    return columns[first, each] / sizes[first, each]


def canonical(u: Any, vh: Any, rank: int, join: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Signs that depend on the matrix alone, for any framework's arrays. `join` stacks rows."""
    paired, extra = vh[:rank], vh[rank:]
    if 0 not in u.shape:
        phases = _phases(u)
        u, paired = u * phases.conj(), paired * phases[:rank, None]
    if 0 in extra.shape:
        return u, paired
    return u, join([paired, extra * _phases(extra.T).conj()[:, None]])


def factor(a: Any, rank: int | None, full: bool, spread: float = _MOST_SPREAD) -> Factored | None:
    """`None` if the matrix is not finite. The error in ulps of σ₁ grows with `spread`."""
    parts = (a.real, a.imag) if a.dtype.kind == "c" else (a,)
    largest = np.max([(x.max(initial=0), -x.min(initial=0)) for x in parts])
    if not np.isfinite(largest):
        return None
    # A matrix of extreme size is scaled, so that no square overflows or vanishes. That takes two
    # steps, because the whole factor may itself overflow.
    _, exponent = math.frexp(largest)
    if abs(exponent) > 8:
        a = a * 2.0 ** -(exponent // 2) * 2.0 ** -(exponent - exponent // 2)
    else:
        exponent = 0
    rank = min(a.shape) if rank is None else min(*a.shape, rank)
    is_wide = a.shape[0] < a.shape[1]
    u, s, vh, method = _factor_tall(a.T if is_wide else a, rank, full, spread, is_zero=largest == 0)
    if is_wide:
        u, vh = vh.T, u.T
    if not full:
        u, vh = u[:, :rank], vh[:rank]
    u, vh = np.ascontiguousarray(u, a.dtype), np.ascontiguousarray(vh, a.dtype)
    u, vh = canonical(u, vh, rank, np.concatenate)
    return Factored(u, np.ldexp(s[:rank], exponent).astype(a.real.dtype), vh, method)
