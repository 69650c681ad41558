"""Setting a rule beside differences: along one direction, and with all care at one entry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from derivant._check.differences import CLEARLY, Difference, Estimate, Vector, differentiate, rms
from derivant._check.findings import Mode
from derivant._check.options import Options
from derivant._check.problem import Direction, Problem, power_of_two
from derivant._check.rows import unit
from derivant._ir.specs import epsilon
from derivant._util.errors import BadValueError

DECIDED = 0.2
"""The worst sensitivity that still counts as a check: it sees a lost term, a sign or a factor."""


class ShapeChangedError(BadValueError):
    """f's result has another structure at a nearby point."""


class Reading(NamedTuple):
    """One number, both ways."""

    analytic: float
    numeric: float
    error: float
    wrong: bool
    bound: float
    """If not wrong: the most by which `analytic` can be off."""
    tolerated: bool = False
    """Whether it is off, but by less than the user's own tolerance."""


@dataclass
class Gauge:
    rules: Problem
    values: Problem
    """The same function, at the same precision or a better one."""
    options: Options
    failure: Exception | None = field(default=None, init=False)
    """The last thing that f raised away from the point."""

    @property
    def sharp(self) -> float:
        """A sensitivity that is not worth improving."""
        return self.values.precision.epsilon**0.25

    @cached_property
    def _largest(self) -> float:
        return float(np.abs(self.values.y).max())

    def along(
        self, direction: Direction, *, thorough: bool = False, rows: Vector = slice(None)
    ) -> Difference:
        values, failures = self.values, list[Exception | None]()
        base = values.y[rows]

        def function(step: float) -> Vector:
            try:
                result = values.value(direction, step)[rows]
            except Exception as error:  # outside the domain
                self.failure = error.with_traceback(None)
                failures.append(error)
                return np.full_like(base, np.nan)
            failures.append(None)
            return result

        span = self._span(direction) if thorough else None
        precision = values.precision._replace(largest=self._largest)
        difference = differentiate(function, base, precision, span)
        for failure in failures[-2:]:
            if isinstance(failure, ShapeChangedError):
                if thorough:
                    raise failure
                return self.along(direction, thorough=True, rows=rows)
        return difference

    def _span(self, direction: Direction) -> tuple[float, float]:
        """Steps from about 1, if that is more than the scale, down to the smallest entry's own."""
        longest, shortest = 0.0, 1.0
        for leaf, vector in direction.items():
            moved = vector != 0
            lengths, sizes = np.abs(vector[moved]), np.abs(self.values.x[leaf][moved])
            longest = max(longest, lengths.max(initial=0))
            shortest = (np.where(sizes > 0, sizes, 1) / lengths).min(initial=shortest)
        reach = float(power_of_two(1 / longest)) if longest else 1.0
        return max(reach, 1.0), float(shortest)

    def column(self, leaf: int, position: int) -> tuple[Direction, float]:
        """The direction of one entry, and its length."""
        x = self.values.x[leaf]
        size = abs(x[position]) if np.isfinite(x[position]) else 0
        length = float(power_of_two(max(size, self.values.typical[leaf])))
        return self.values.projected({leaf: unit(len(x), position, length)}), length

    @property
    def leeway(self) -> float:
        """The relative error that any rule may have.

        Sound rules hold float32 constants and truncated series, whatever dtype they are given.
        """
        return 4 * max(self.rules.user_epsilon, epsilon("float32"))

    @property
    def _wobble(self) -> float:
        """The relative rounding error of the inputs of a rule's operations."""
        rules = self.rules
        return 4 * max(min(rules.user_epsilon, epsilon("float32")), rules.precision.epsilon)

    @property
    def least_sensitivity(self) -> float:
        """What `confirm` excuses in a well-conditioned rule."""
        return self.leeway + CLEARLY * min(self._wobble, 4 * epsilon("float32"))

    def rounding(self, size: Vector) -> Vector:
        """The error bar of a rule's result, before its noise has been measured."""
        return self.rules.precision.epsilon * size + self.rules.precision.tiniest

    def compare(self, analytic: Vector, difference: Difference) -> tuple[Vector, Vector]:
        """Gaps and error bars, each to the nearer of the slope and the trend."""
        floor = self.rounding(np.abs(analytic))
        (gap, bar), (other_gap, other_bar) = (
            (np.abs(analytic - np.nan_to_num(value)), error + floor)
            for value, error in (difference.slope, difference.trend)
        )
        switch = (gap > CLEARLY * bar) & (other_gap / other_bar < gap / bar)
        return np.where(switch, other_gap, gap), np.where(switch, other_bar, bar)

    def jitter(self, analytic: Vector, at: Callable[[Direction], Vector]) -> Vector:
        """How far a rule's result moves when the inputs move by their own rounding error."""
        moves = list(self.rules.moves(analytic, at, self._wobble, 6))
        return np.sort(moves, axis=0)[-2]  # one kink in the way does not count

    def confirm(
        self, mode: Mode, cotangent: Vector, direction: Direction, difference: Difference
    ) -> Reading:
        """The last word on ⟨cotangent, J direction⟩, given thorough differences of its rows."""
        rows = np.flatnonzero(cotangent)
        weights, rules = cotangent[rows], self.rules
        analytic = rules.pair(mode, cotangent, direction)
        slope, trend = (weighted(weights, e) for e in (difference.slope, difference.trend))
        terms = norm(weights * difference.slope.value)
        allowed = self.leeway * max(abs(analytic), terms) + rules.precision.tiniest
        nearest = min(slope, trend, key=lambda e: abs(analytic - e.value) - CLEARLY * e.error)
        numeric, error = nearest
        gap = abs(analytic - numeric)
        if gap <= CLEARLY * error + allowed:
            return Reading(analytic, numeric, error, False, 2 * gap + CLEARLY * error)
        length = max(np.abs(vector).max() for vector in direction.values())
        if gap <= self.options.atol * length + self.options.rtol * abs(numeric):
            return Reading(analytic, numeric, error, False, CLEARLY * error, tolerated=True)
        noise = self.jitter(analytic, lambda shift: rules.pair(mode, cotangent, direction, shift))
        noise += self._hidden_rounding(weights, rows, difference, length)
        allowed += self.leeway * self._neighbours(mode, cotangent, direction)
        wrong = gap > CLEARLY * (error + noise) + allowed
        if wrong:
            numeric, error = slope if slope.value or not trend.value else trend
        return Reading(analytic, numeric, error, wrong, 2 * gap + CLEARLY * error)

    def _neighbours(self, mode: Mode, cotangent: Vector, direction: Direction) -> float:
        """The typical entry in the same row and input. A small one may be what is left of those."""
        rules, rng = self.rules, np.random.default_rng(0)
        lengths = {
            leaf: np.fmin(np.abs(rules.x[leaf]), np.abs(vector).max()) / len(vector) ** 0.5
            for leaf, vector in direction.items()
        }
        others = (
            {leaf: sizes * rng.choice([-1, 1], len(sizes)) for leaf, sizes in lengths.items()}
            for _ in range(4)
        )
        return rms(np.array([rules.pair(mode, cotangent, rules.projected(v)) for v in others]))

    def _hidden_rounding(
        self, weights: Vector, rows: Vector, difference: Difference, length: float
    ) -> float:
        """What f's own rounding can hide from its rule, as in 1 − tanh², or from differences."""
        y, precise = self.rules.y[rows], self.values.y[rows]
        rounding = self.rules.precision.epsilon * np.abs(y) + np.abs(y - precise)
        # A value that never moved, and that float32 can hold, may have been computed in float32.
        still = (difference.trend.value == 0) & (precise == precise.astype(np.float32))
        rounding += np.where(still, epsilon("float32") * np.abs(y), 0)
        # Either may be what is left of a sum with 1, as in the tail of 1 + erf(x).
        one = np.where(difference.slope.value == 0, 1, min(self._largest, 1))
        lost = one * min(1024 * self.rules.precision.epsilon, 1e-6)
        return 4 * norm(weights * rounding) * min(length, 1.0) + norm(weights * lost)


def norm(vector: Vector) -> float:
    if not np.isfinite(vector).all():
        return np.inf
    return rms(vector) * len(vector) ** 0.5


def weighted(weights: Vector, estimate: Estimate) -> Estimate:
    """Errors add in squares, because the weights have random signs."""
    used = weights != 0
    weights, value, error = weights[used], estimate.value[used], estimate.error[used]
    return Estimate(float(weights @ np.nan_to_num(value)), norm(weights * error))


def restricted(difference: Difference, rows: Vector) -> Difference:
    def part(estimate: Estimate) -> Estimate:
        return Estimate(estimate.value[rows], estimate.error[rows])

    if difference.sides is None:
        return Difference(part(difference.slope), part(difference.trend))
    sides = part(difference.sides[0]), part(difference.sides[1])
    return Difference(part(difference.slope), part(difference.trend), sides, difference.jumps[rows])
