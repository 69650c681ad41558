"""Comparing a rule with differences: along a direction, and with all care at a single entry."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from derivant._check.coordinates import Direction, unit_vector
from derivant._check.differences import (
    SIGNIFICANCE,
    Difference,
    Measurement,
    Vector,
    differentiate,
    norm,
    rms,
    weighted_sum,
)
from derivant._check.findings import Mode, RunError, ShapeChangedError
from derivant._check.problem import Problem, power_of_two
from derivant._check.request import Options
from derivant._ir.specs import epsilon

WORST_SENSITIVITY = 0.2
"""The worst that still counts as a check: it sees a lost term, a sign or a factor."""


class Bounds(NamedTuple):
    """For each column of one input's Jacobian."""

    errors: Vector
    """The most by which any entry of it can be off."""
    norms: Vector

    @property
    def sensitivity(self) -> float:
        """How small a relative error in this input's derivative would have been seen."""
        return worst_ratio(self.errors, reference_norms(self.norms))


def reference_norms(norms: Vector) -> Vector:
    """An error is measured against its column's norm, or the typical norm if that is more."""
    return np.fmax(norms, rms(norms))


def worst_ratio(errors: Vector, sizes: Vector) -> float:
    ratios = np.where(errors == 0, 0, errors / sizes)
    return float(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf).max(initial=0))


class Column(NamedTuple):
    """The direction that picks out one column of the Jacobian, times `length`."""

    direction: Direction
    length: float


class Comparison(NamedTuple):
    """One number, by the rule and by differences."""

    analytic: float
    numeric: float
    error: float
    wrong: bool
    bound: float
    """If not wrong: the most by which `analytic` can be off."""
    tolerated: bool = False
    """Whether it is off, but by less than the user's own tolerance."""


@dataclass
class Comparator:
    rules: Problem
    """Its derivative rules are checked."""
    values: Problem
    """Its values are differenced. It is the same function, at the same or a better precision."""
    options: Options
    failure: Exception | None = field(default=None, init=False)
    """The last thing that f raised away from the point."""

    @property
    def target_sensitivity(self) -> float:
        """A sensitivity that is not worth improving."""
        return self.values.precision.epsilon**0.25

    @property
    def least_sensitivity(self) -> float:
        """What `confirm` excuses in a well-conditioned rule."""
        rounding = min(self._input_rounding, 4 * epsilon("float32"))
        return self.relative_tolerance + SIGNIFICANCE * rounding

    @property
    def relative_tolerance(self) -> float:
        """The relative error that any rule may have.

        Sound rules hold float32 constants and truncated series, whatever dtype they are given.
        """
        return 4 * max(self.rules.user_epsilon, epsilon("float32"))

    @property
    def _input_rounding(self) -> float:
        """The relative rounding error of the inputs of a rule's operations."""
        rules = self.rules
        return 4 * max(min(rules.user_epsilon, epsilon("float32")), rules.precision.epsilon)

    @cached_property
    def _largest_value(self) -> float:
        return float(np.abs(self.values.y).max())

    def column(self, leaf: int, position: int) -> Column:
        x = self.values.x[leaf]
        size = abs(x[position]) if np.isfinite(x[position]) else 0
        length = float(power_of_two(max(size, self.values.typical_sizes[leaf])))
        return Column(self.values.projected({leaf: unit_vector(len(x), position, length)}), length)

    def difference_along(
        self, direction: Direction, *, thorough: bool = False, rows: Vector = slice(None)
    ) -> Difference:
        """The directional derivative of some rows of f, by finite differences."""
        base = self.values.y[rows]
        last_failures: deque[Exception | None] = deque(maxlen=2)  # at the shortest step, each way

        def function(step: float) -> Vector:
            try:
                result = self.values.value(direction, step)
            except RunError as error:  # outside the domain
                self.failure = error.cause.with_traceback(None)
                last_failures.append(self.failure)
                return np.full_like(base, np.nan)
            last_failures.append(None)
            return result[rows]

        span = self._span(direction) if thorough else None
        precision = self.values.precision._replace(largest=self._largest_value)
        difference = differentiate(function, base, precision, span)
        for failure in last_failures:
            if isinstance(failure, ShapeChangedError):
                if thorough:  # no step is short enough to keep the shape
                    raise RunError(failure)
                return self.difference_along(direction, thorough=True, rows=rows)
        return difference

    def _span(self, direction: Direction) -> tuple[float, float]:
        """The scales of the longest and the shortest step, as multiples of `direction`.

        The longest moves an entry by at least about 1. The shortest suits the smallest entry.
        """
        largest_move, shortest = 0.0, 1.0
        for leaf, vector in direction.items():
            moved = vector != 0
            lengths, sizes = np.abs(vector[moved]), np.abs(self.values.x[leaf][moved])
            largest_move = max(largest_move, lengths.max(initial=0))
            shortest = (np.where(sizes > 0, sizes, 1) / lengths).min(initial=shortest)
        longest = float(power_of_two(1 / largest_move)) if largest_move else 1.0
        return max(longest, 1.0), float(shortest)

    def rounding(self, size: Vector) -> Vector:
        """The error bar of a rule's result, before its noise has been measured."""
        relative = self.rules.precision.epsilon
        if self.rules.function.is_long:  # too costly to follow up a gap that `confirm` excuses
            relative = max(relative, 4 * epsilon("float32") / SIGNIFICANCE)
        return relative * size + self.rules.precision.tiniest

    def rounding_noise(self, analytic: Vector, at: Callable[[Direction], Vector]) -> Vector:
        """How far a rule's result moves when the inputs move by their own rounding error."""
        changes = list(self.rules.changes_nearby(analytic, at, self._input_rounding, 6))
        return np.sort(changes, axis=0)[-2]  # not the largest: one kink in the way does not count

    def compare(self, analytic: Vector, difference: Difference) -> tuple[Vector, Vector]:
        """Gaps and error bars: to the derivative, or to the trend where only that may fit."""
        floor = self.rounding(np.abs(analytic))

        def gap_and_bar(numeric: Measurement) -> tuple[Vector, Vector]:
            return np.abs(analytic - np.nan_to_num(numeric.value)), numeric.error + floor

        gap, bar = gap_and_bar(difference.derivative)
        trend_gap, trend_bar = gap_and_bar(difference.trend)
        use_trend = (gap > SIGNIFICANCE * bar) & (trend_gap / trend_bar < gap / bar)
        return np.where(use_trend, trend_gap, gap), np.where(use_trend, trend_bar, bar)

    def confirm(
        self, mode: Mode, cotangent: Vector, direction: Direction, difference: Difference
    ) -> Comparison:
        """Whether ⟨cotangent, J direction⟩ is wrong, once all rounding is allowed for.

        `difference` is thorough, and has only the rows in which `cotangent` is not zero.
        """
        rows = np.flatnonzero(cotangent)
        weights, rules = cotangent[rows], self.rules
        analytic = rules.bilinear(mode, cotangent, direction)
        derivative = weighted_sum(weights, difference.derivative)
        trend = weighted_sum(weights, difference.trend)
        terms = norm(weights * difference.derivative.value)
        allowed = self.relative_tolerance * max(abs(analytic), terms) + rules.precision.tiniest
        numeric, error = min(
            derivative, trend, key=lambda m: abs(analytic - m.value) - SIGNIFICANCE * m.error
        )
        gap, margin = abs(analytic - numeric), SIGNIFICANCE * error
        if gap <= margin + allowed:
            return Comparison(analytic, numeric, error, wrong=False, bound=2 * gap + margin)
        length = max(np.abs(vector).max() for vector in direction.values())
        if gap <= self.options.atol * length + self.options.rtol * abs(numeric):
            return Comparison(analytic, numeric, error, wrong=False, bound=margin, tolerated=True)
        # Only a suspect is worth the further runs that measure the rule's own noise.
        noise = self.rounding_noise(analytic, partial(rules.bilinear, mode, cotangent, direction))
        noise += self._hidden_rounding(weights, rows, difference, length)
        allowed += self.relative_tolerance * self._typical_entry(mode, cotangent, direction)
        wrong = gap > SIGNIFICANCE * (error + noise) + allowed
        if wrong:
            is_on_a_stair = derivative.value == 0 and trend.value != 0
            numeric, error = trend if is_on_a_stair else derivative
        return Comparison(analytic, numeric, error, wrong, bound=2 * gap + SIGNIFICANCE * error)

    def _typical_entry(self, mode: Mode, cotangent: Vector, direction: Direction) -> float:
        """In the same row and input. A small entry may be what is left when such ones cancel."""
        rules, rng = self.rules, np.random.default_rng(0)
        lengths = {
            leaf: np.fmin(np.abs(rules.x[leaf]), np.abs(vector).max()) / len(vector) ** 0.5
            for leaf, vector in direction.items()
        }
        samples = []
        for _ in range(4):
            other = {leaf: v * rng.choice([-1, 1], len(v)) for leaf, v in lengths.items()}
            samples.append(rules.bilinear(mode, cotangent, rules.projected(other)))
        return rms(np.array(samples))

    def _hidden_rounding(
        self, weights: Vector, rows: Vector, difference: Difference, length: float
    ) -> float:
        """What f's own rounding can hide from its rule, as in 1 − tanh², or from differences."""
        y, precise = self.rules.y[rows], self.values.y[rows]
        rounding = self.rules.precision.epsilon * np.abs(y) + np.abs(y - precise)
        # A value that never moved, and that float32 can hold, may have been computed in float32.
        maybe_float32 = (difference.trend.value == 0) & (precise == precise.astype(np.float32))
        rounding += np.where(maybe_float32, epsilon("float32") * np.abs(y), 0)
        # The value or its derivative may be left from a sum with 1, as in the tail of 1 + erf(x).
        summand = np.where(difference.derivative.value == 0, 1, min(self._largest_value, 1))
        lost = summand * min(1024 * self.rules.precision.epsilon, 1e-6)
        return 4 * norm(weights * rounding) * min(length, 1.0) + norm(weights * lost)
