"""Thick-restart Lanczos, for the top eigenvector of each of a batch of semidefinite matrices.

A cycle starts from the best Ritz vectors so far and the one direction in which all their residuals
lie. It adds Lanczos vectors, solves the small projected problem, and keeps the best again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeVar

from derivant._backends.arrays import Arrays
from derivant._ir.specs import Array, epsilon, is_complex, with_size

T = TypeVar("T")
_BREAKDOWN = 4
"""A new direction this many roundings long is noise: the basis spans an invariant subspace."""


class Stage(NamedTuple):
    steps: int
    """Of each cycle."""
    cycles: int


class _Ritz(NamedTuple):
    """What a restart keeps. Arrays begin with the samples, and the best pair comes last."""

    cycle: Any
    values: Array
    vectors: Array
    direction: Array
    residuals: Array
    """The residual of each pair is this multiple of `direction`."""


class _Krylov(NamedTuple):
    size: Any
    basis: Array
    projected: Array
    """The lower triangle of the matrix in that basis. An extra row has the last residual."""
    direction: Array


def conjugate(xp: Arrays, array: Array) -> Array:
    return array.real - 1j * array.imag if is_complex(xp.spec(array).dtype) else array


def _length(xp: Arrays, vectors: Array) -> Array:
    return (vectors * conjugate(xp, vectors)).real.sum(1) ** 0.5


def _padded(xp: Arrays, array: Array, axis: int, count: int) -> Array:
    shape, dtype = xp.spec(array)
    return xp.concatenate([array, xp.full(with_size(shape, axis, count), 0, dtype)], axis)


def normalised(xp: Arrays, vectors: Array) -> tuple[Array, Array]:
    """Unit vectors and the lengths, with no square that could overflow. Zero stays zero."""
    peak = xp.largest(abs(vectors), 1)
    vectors = vectors / xp.where(peak == 0, 1, peak)[:, None]
    length = _length(xp, vectors)
    return vectors / xp.where(peak == 0, 1, length)[:, None], peak * length


def top_eigenpairs(xp: Arrays, matrices: Array, count: int) -> tuple[Array, Array]:
    """Of lower triangles. A matrix that is not finite gives NaN, and does not stop the others."""
    finite = (abs(matrices).sum((1, 2)) < inf)[:, None, None]
    values, vectors = xp.eigh(xp.where(finite, matrices, 0))
    nan = float("nan")
    return (
        xp.where(finite[:, 0], values[:, -count:], nan),
        xp.where(finite, vectors[:, :, -count:], nan),
    )


@dataclass(frozen=True)
class Lanczos:
    """Vectors are samples × entries. The matrices are scaled to norms of about 1."""

    xp: Arrays
    times: Callable[[Array], Array]
    kept: int
    tolerance: float
    traceable: bool
    """Whether `times` can be the body of a compiled loop."""

    def __call__(self, start: Array, stages: Sequence[Stage]) -> tuple[Array, Array]:
        """The top eigenvectors, and the lengths of their residuals beside their eigenvalues."""
        xp, shape = self.xp, start.shape
        # Zeros that come from `start` are mapped as it is by `vmap`, so steps can add to them.
        vectors = xp.broadcast(0 * start[:, None], (shape[0], self.kept, shape[1]))
        zeros = vectors[:, :, 0].real
        # Places that hold no vector yet have a value below every eigenvalue.
        ritz = _Ritz(0, zeros - 1, vectors, start, zeros)
        last = 0
        for steps, cycles in stages:
            last += cycles
            ritz = self._loop(partial(self._proceeds, last), partial(self._cycle, steps), ritz)
        return ritz.vectors[:, -1], self._residual(ritz)

    def _residual(self, ritz: _Ritz) -> Array:
        value = ritz.values[:, -1]
        return abs(ritz.residuals[:, -1]) / self.xp.where(value == 0, 1, abs(value))

    def _proceeds(self, last: int, ritz: _Ritz) -> Any:
        """A sample that has met a NaN is finished."""
        unfinished = (self._residual(ritz) > self.tolerance).any()
        return (unfinished | (ritz.cycle == 0)) & (ritz.cycle < last)

    def _loop(self, proceeds: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
        if self.traceable:
            return self.xp.while_loop(proceeds, body, state)
        while proceeds(state):
            state = body(state)
        return state

    def _cycle(self, steps: int, ritz: _Ritz) -> _Ritz:
        xp, kept, size = self.xp, self.kept, self.kept + steps
        dtype, places = xp.spec(ritz.direction).dtype, xp.arange(0, kept)
        diagonal = xp.where(places[:, None] == places, ritz.values[:, None], 0)
        arrow = xp.concatenate([diagonal, ritz.residuals[:, None]], 1)
        projected = _padded(xp, _padded(xp, arrow, 1, steps), 2, steps)
        krylov = _Krylov(kept, _padded(xp, ritz.vectors, 1, steps), projected, ritz.direction)
        krylov = self._loop(lambda krylov: krylov.size < size, self._step, krylov)

        values, weights = top_eigenpairs(xp, krylov.projected[:, :size], kept)
        factors = [(xp.cast(weights, dtype), tuple("bjr")), (krylov.basis, tuple("bjn"))]
        vectors = xp.einsum(factors, tuple("brn"))
        residuals = krylov.projected[:, size, -1:] * weights[:, -1]
        return _Ritz(ritz.cycle + 1, values, vectors, krylov.direction, residuals)

    def _step(self, krylov: _Krylov) -> _Krylov:
        xp, (size, basis, projected, vector) = self.xp, krylov
        basis = xp.add_at(basis, (0, size, 0), vector[:, None])
        filled = basis[:, : size + 1] if isinstance(size, int) else basis
        image = self.times(vector)
        alpha = (conjugate(xp, vector) * image).real.sum(1)
        # Rounding spoils orthogonality as soon as a pair converges. Twice is enough to keep it.
        rest = self._orthogonal(self._orthogonal(image, filled), filled)
        beta = _length(xp, rest)
        broken = beta <= _BREAKDOWN * epsilon(xp.spec(beta).dtype) * _length(xp, image)
        direction = rest / xp.where(broken, inf, beta)[:, None]
        column = xp.concatenate([x[:, None, None] for x in (alpha, xp.where(broken, 0, beta))], 1)
        return _Krylov(size + 1, basis, xp.add_at(projected, (0, size, size), column), direction)

    def _orthogonal(self, vector: Array, basis: Array) -> Array:
        xp, vectors = self.xp, (basis, tuple("bjn"))
        along = xp.einsum([(conjugate(xp, vector), tuple("bn")), vectors], tuple("bj"))
        return vector - xp.einsum([(conjugate(xp, along), tuple("bj")), vectors], tuple("bn"))
