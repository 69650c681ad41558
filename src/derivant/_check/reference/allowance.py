"""How far a result may be from a reference's, given the error that the reference itself makes.

The result under test never enters the allowance, since its bug would widen it. It is held to three
limits: on the norm of its error, on the part of that error that is a common factor, and on each
entry.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from derivant._check.comparison import WORST_SENSITIVITY, reference_norms, worst_ratio
from derivant._check.differences import Vector, norm, rms
from derivant._ir.specs import epsilon

_MARGIN = 3.0
"""A sound kernel may make this many times the reference's error."""
_NEGLIGIBLE = 1e-14
"""Beside a typical entry, this is the rounding error of float64."""


class FourWays(NamedTuple):
    """One value, gradient or tangent at one point, computed in four ways."""

    checked: Vector
    exact: Vector
    """By the reference, in float64 if it allows that."""
    rounded: Vector
    """By the reference at the precision of f, or `exact` if it does not run at that precision."""
    moved: Vector
    """Like `exact`, with each input moved by about its rounding error."""

    @property
    def gap(self) -> Vector:
        return np.nan_to_num(self.checked - self.exact, nan=np.inf, posinf=np.inf, neginf=-np.inf)

    @property
    def reference_gap(self) -> Vector:
        return _finite(self.rounded - self.exact)

    @property
    def movement(self) -> Vector:
        return _finite(self.moved - self.exact)


class Rounding(NamedTuple):
    """What is known of the precision of f before anything is run."""

    epsilon: float
    tiniest: float
    least: float
    """The relative error that any sound kernel may have."""
    is_shared: bool
    """Whether the reference computes at this precision too, so that its error can be measured."""

    @property
    def is_half(self) -> bool:
        return self.epsilon > epsilon("float32")


def least_error(precision: float) -> float:
    """The relative error that a sound kernel may have, however exact the reference is.

    Half precision allows a few roundings. Kernels in single precision also sum long rows in order,
    work with logarithms and use short series. Those in double precision hold float32 constants.
    """
    single = epsilon("float32")
    if precision > single:
        return 2 * precision
    return 1024 * single if precision == single else 4 * single


class Excess(NamedTuple):
    """A limit that the result breaks, and the entry that shows it best."""

    limit: Literal["norm", "factor", "entry"]
    position: int
    error_bar: float
    """The rounding error of that entry."""


class Judgement(NamedTuple):
    error: float
    """The norm of the result's error, relative to that of the exact result."""
    reference_error: float | None
    allowed: float
    factor: float
    """The multiple of the exact result that is closest to the checked one."""
    sensitivity: float
    excess: Excess | None


def judge(
    results: FourWays, nearby: Callable[[], Sequence[FourWays]], rounding: Rounding, typical: float
) -> Judgement:
    """`nearby` gives the same at points where values round differently. Only a suspect needs it.

    A limit has to be broken there as well, because rounding is sometimes unlucky and a bug stays.
    If the exact result is zero, errors are measured against entries of the size `typical`.
    """
    points = [results]
    limits = _Limits(points, rounding, typical)
    if limits.excess():
        points = [results, *nearby()]
        limits = _Limits(points, rounding, typical)
    size = limits.size
    return Judgement(
        error=norm(results.gap) / size,
        reference_error=norm(results.reference_gap) / size if rounding.is_shared else None,
        allowed=limits.of_norm / size,
        factor=1 + _share(results.gap, results.exact),
        sensitivity=limits.sensitivity(),
        excess=limits.excess(),
    )


class _Limits:
    def __init__(self, points: Sequence[FourWays], rounding: Rounding, typical: float) -> None:
        self._points, self._rounding = points, rounding
        self._exact = exact = points[0].exact
        self._reference_gaps = _pooled([point.reference_gap for point in points])
        self._movements = _pooled([point.movement for point in points])
        self._remainder = rounding.least * typical
        noise = min(4 * rms(self._movements), self._remainder)
        self._is_zero = rms(exact) <= max(noise, _NEGLIGIBLE * typical)
        self._sizes = reference_norms(np.abs(exact))
        if self._is_zero:
            self._sizes = np.full_like(exact, typical)
        self.size = (typical if self._is_zero else rms(exact)) * len(exact) ** 0.5
        underflow = rounding.tiniest * len(exact) ** 0.5

        # An error that is measured on a few entries is itself uncertain.
        count = _effective_count(exact)
        self._margin = _MARGIN + 4 / count
        # Half precision leaves no room between rounding and a bug, so the reference's own error
        # decides. Only a few entries can be small by chance, with the errors of large ones.
        is_strict = rounding.is_half and rounding.is_shared
        self._movement_margin = 4 / count if is_strict else self._margin
        # In half precision, a reference that loses much itself would hide as large a bug.
        norm_margin = self._margin / 2 if rounding.is_half else self._margin
        self.of_norm = max(
            rounding.least * self.size + underflow,
            norm_margin * norm(self._reference_gaps),
            self._movement_margin * norm(self._movements),
        )
        self._of_entries = (
            1.5 * rounding.least * self._sizes
            + rounding.tiniest
            + 2 * np.fmax(self._reference_gaps, self._movements)
            + 4 * max(rms(self._reference_gaps), rms(self._movements))
        )

    @property
    def _of_factor(self) -> float:
        """Rounding errors of many entries average out, so a common factor shows far below them."""

        def chance(gaps: Sequence[Vector], pooled: Vector) -> float:
            shares = [_share(gap, p.exact) for gap, p in zip(gaps, self._points, strict=True)]
            return rms(np.array(shares)) + norm(pooled / self.size * (self._exact / self.size))

        reference_gaps = [point.reference_gap for point in self._points]
        movements = [point.movement for point in self._points]
        return max(
            0.75 * self._rounding.least + self._rounding.tiniest / rms(self._exact),
            self._margin * chance(reference_gaps, self._reference_gaps),
            self._movement_margin * chance(movements, self._movements),
        )

    def excess(self) -> Excess | None:
        gaps = [point.gap for point in self._points]
        signs = np.sign(gaps[0])
        persistent = np.min([np.where(signs == 0, 0, gap * signs) for gap in gaps], axis=0)
        shares = [_share(point.gap, point.exact) for point in self._points]
        if self._is_lost(shares):
            return None
        limit = np.inf if self._is_zero else self._of_factor
        if _mostly([np.sign(shares[0]) * share > limit for share in shares]):
            return self._best_shown("factor", np.abs(gaps[0]))
        if (persistent > self._of_entries).any():
            return self._best_shown("entry", np.where(persistent > self._of_entries, persistent, 0))
        if _mostly([norm(gap) > self.of_norm for gap in gaps]):
            return self._best_shown("norm", np.abs(gaps[0]))
        return None

    def _is_lost(self, shares: Sequence[float]) -> bool:
        """Whether a result that is what remains when larger terms cancel has drowned in noise.

        That is neither right nor wrong. A bug would be off by the same factor at every point.
        """
        gap = rms(self._points[0].gap)
        is_drowned = WORST_SENSITIVITY * rms(self._exact) < gap <= self._remainder
        is_steady = np.ptp(shares) < abs(shares[0]) / 8
        return is_drowned and not self._is_zero and len(shares) > 1 and not is_steady

    def _best_shown(self, limit: Literal["norm", "factor", "entry"], gaps: Vector) -> Excess:
        bars = np.fmax(self._reference_gaps, rms(self._reference_gaps))
        bars = np.fmax(bars, self._rounding.epsilon / 2 * np.abs(self._exact))
        position = int((gaps - 2 * bars).argmax())
        return Excess(limit, position, float(bars[position]))

    def sensitivity(self) -> float:
        return worst_ratio(self._of_entries + np.abs(self._points[0].gap), self._sizes)


def _finite(vector: Vector) -> Vector:
    """A reference that overflows at the precision of f earns f no allowance."""
    return np.where(np.isfinite(vector), vector, 0)


def _pooled(samples: Sequence[Vector]) -> Vector:
    """The root mean square of each entry."""
    return np.hypot.reduce(np.abs(samples), axis=0) / len(samples) ** 0.5


def _share(gap: Vector, exact: Vector) -> float:
    """The multiple of `exact` that is closest to `gap`."""
    size = norm(exact)
    return float((gap / size) @ (exact / size)) if size else 0.0


def _effective_count(vector: Vector) -> float:
    """How many entries make up the norm."""
    size = norm(vector)
    return float(1 / np.sum((vector / size) ** 4)) if size else float(len(vector))


def _mostly(broken: Sequence[bool]) -> bool:
    """Whether a limit is broken at the point itself, and at most of all the points."""
    return bool(broken[0]) and 2 * sum(map(bool, broken)) > len(broken)
