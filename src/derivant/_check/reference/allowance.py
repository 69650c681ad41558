"""How far a result may be from a reference's, given the error that the reference itself makes.

The result under test never enters the allowance, since its bug would widen it. It is held to three
limits: on the norm of its error, on the part of that error that is a common factor, and on each
entry.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from derivant._check.comparison import WORST_SENSITIVITY, reference_norms, worst_ratio
from derivant._check.differences import Vector, norm, rms
from derivant._ir.specs import epsilon

_MARGIN = 3.0
"""A sound kernel may make this many times the reference's error."""
_FEW = 8
"""So few entries can all be small by chance, and carry the rounding errors of large ones."""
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
    exact_epsilon: float
    """The precision of `FourWays.exact`."""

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
    is_resolved: bool
    """Without an excess: whether the error is small enough to call the result correct."""


def judge(
    results: FourWays, nearby: Callable[[], Sequence[FourWays]], rounding: Rounding, typical: float
) -> Judgement:
    """`nearby` gives the same at points where values round differently. Only a suspect needs it.

    A limit has to be broken there as well, because rounding is sometimes unlucky and a bug stays.
    If the exact result is zero, errors are measured against entries of the size `typical`.
    """
    here = _Limits(results, rounding, typical)
    excess = None
    if here.is_suspect:
        excess = _excess([here, *(_Limits(other, rounding, typical) for other in nearby())])
    error, allowed = norm(results.gap) / here.size, here.allowed / here.size
    # Rounding may be unlucky at this point alone, most of all in a single number.
    most = here.most_excused if len(results.gap) <= _FEW else 0.0
    return Judgement(
        error=error,
        reference_error=norm(results.reference_gap) / here.size if rounding.is_shared else None,
        allowed=min(allowed, WORST_SENSITIVITY),
        factor=1 + here.share,
        sensitivity=worst_ratio(here.of_entries + np.abs(results.gap), here.sizes),
        excess=excess,
        is_resolved=error <= min(max(allowed, most), WORST_SENSITIVITY),
    )


class _Limits:
    """What the reference allows at one point."""

    def __init__(self, results: FourWays, rounding: Rounding, typical: float) -> None:
        self.results, self._rounding, self._typical = results, rounding, typical
        self.share = _share(results.gap, results.exact)
        # An error that is measured on a few entries is itself uncertain.
        self._margin = _MARGIN + 4 / _effective_count(results.exact)
        self.most_excused = 0.1 if rounding.is_half else 0.01
        """The relative error up to which bad conditioning still leaves a result correct."""

    @cached_property
    def _is_zero(self) -> bool:
        """Whether the exact result is nothing but the reference's own rounding error."""
        most_noise = self._typical * min(self._rounding.least, self._rounding.exact_epsilon**0.5)
        noise = min(4 * rms(self.results.movement), most_noise)
        return rms(self.results.exact) <= max(noise, _NEGLIGIBLE * self._typical)

    @cached_property
    def sizes(self) -> Vector:
        """What the error of each entry is relative to."""
        exact = self.results.exact
        return np.full_like(exact, self._typical) if self._is_zero else reference_norms(abs(exact))

    @cached_property
    def size(self) -> float:
        """What the norm of the error is relative to."""
        return norm(self.sizes if self._is_zero else self.results.exact)

    @cached_property
    def _by_reference(self) -> float:
        rounding, gap = self._rounding, self.results.reference_gap
        # In half precision, a reference that loses much itself would hide as large a bug.
        margin = self._margin / 2 if rounding.is_half else self._margin
        underflow = rounding.tiniest * len(gap) ** 0.5
        return max(rounding.least * self.size + underflow, margin * norm(gap))

    @cached_property
    def _by_conditioning(self) -> float:
        movement = self.results.movement
        # Half precision has no room for this between rounding and a bug, so the reference's own
        # error decides wherever it is known.
        if self._rounding.is_half and self._rounding.is_shared:
            return 4 / len(movement) * norm(movement) if len(movement) <= _FEW else 0.0
        return self._margin * norm(movement)

    @property
    def allowed(self) -> float:
        """The norm of an error that is correct."""
        return max(self._by_reference, min(self._by_conditioning, self.most_excused * self.size))

    @property
    def breaks_norm(self) -> bool:
        return norm(self.results.gap) > max(self._by_reference, self._by_conditioning)

    @cached_property
    def breaks_factor(self) -> bool:
        """Rounding errors of many entries average out, so a common factor shows far below them."""
        if self._is_zero:
            return False
        exact, gap = self.results.exact, self.results.reference_gap
        by_chance = abs(_share(gap, exact)) + norm(gap / self.size * (exact / self.size))
        least = 0.75 * self._rounding.least + self._rounding.tiniest / rms(exact)
        return abs(self.share) > max(least, self._margin * by_chance)

    @cached_property
    def of_entries(self) -> Vector:
        noise = np.abs([self.results.reference_gap, self.results.movement])
        least = 1.5 * self._rounding.least * self.sizes + self._rounding.tiniest
        return least + 2 * noise.max(axis=0) + 4 * max(map(rms, noise))

    @property
    def is_suspect(self) -> bool:
        breaks_entry = (np.abs(self.results.gap) > self.of_entries).any()
        return bool(self.breaks_factor or self.breaks_norm or breaks_entry)

    @property
    def is_drowned(self) -> bool:
        """Whether the result is what remains when larger terms cancel, and is lost in noise."""
        gap, remainder = rms(self.results.gap), self._rounding.least * self._typical
        return not self._is_zero and WORST_SENSITIVITY * rms(self.results.exact) < gap <= remainder

    def shown_by(self, limit: Literal["norm", "factor", "entry"], gaps: Vector) -> Excess:
        """With the entry of `gaps` that lies farthest outside its error bar."""
        reference_gap = self.results.reference_gap
        bars = np.fmax(np.abs(reference_gap), rms(reference_gap))
        bars = np.fmax(bars, self._rounding.epsilon / 2 * np.abs(self.results.exact))
        position = int((gaps - 2 * bars).argmax())
        return Excess(limit, position, float(bars[position]))


def _excess(points: Sequence[_Limits]) -> Excess | None:
    """The first point is the one that is checked."""
    here, gap = points[0], points[0].results.gap
    is_steady = np.ptp([point.share for point in points]) < abs(here.share) / 2
    if is_steady and _mostly([point.breaks_factor for point in points]):
        return here.shown_by("factor", np.abs(gap))
    if here.is_drowned:
        return None
    is_always_off = np.all([p.results.gap * np.sign(gap) > p.of_entries for p in points], axis=0)
    if is_always_off.any():
        return here.shown_by("entry", np.where(is_always_off, np.abs(gap), 0))
    if _mostly([point.breaks_norm for point in points]):
        return here.shown_by("norm", np.abs(gap))
    return None


def _finite(vector: Vector) -> Vector:
    """A reference that overflows at the precision of f earns f no allowance."""
    return np.where(np.isfinite(vector), vector, 0)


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
