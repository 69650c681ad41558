"""Derivatives by finite differences, with error bars, of any function from a number to a vector.

The function is sampled on both sides of 0, down a ladder of steps. Each four neighbouring steps
give two Richardson extrapolations to step 0. Their disagreement, in the odd and in the even part,
is the error bar: at long steps it measures truncation, and at short ones noise. Every entry keeps
the estimate with the smallest bar, so every entry gets its own step.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Vector: TypeAlias = Any

SIGNIFICANCE = 6.0
"""A gap counts once it is this many error bars wide."""

_WINDOW = 4
_MOST_STEPS = 64
_BLOCK = 8192
"""Entries are extrapolated this many at a time, which keeps them in the cache."""
_MANTISSAS = (127, 101, 113, 97, 119, 107, 109)
"""Short, so that adding a step is exact; and irregular, so that rounding errors do not line up."""
_RESOLVED = 1e-3
"""An error below this fraction of a quantity leaves it well determined."""
_ROUNDING = 1e-5
"""Noise up to this fraction of a value may be float32 rounding. So may that of a sum with 1."""


class Measurement(NamedTuple):
    value: Vector
    error: Vector


@dataclass(frozen=True)
class Difference:
    """A directional derivative, for each entry of the function's result."""

    derivative: Measurement
    """What the shortest usable steps show."""
    trend: Measurement
    """The same, except where rounding makes the function a staircase: there, its overall slope."""
    sides: tuple[Measurement, Measurement] | None = None
    """The left and right derivatives. Only a thorough run gives these and `jumps`."""
    jumps: Vector = np.False_

    @property
    def kinks(self) -> Vector:
        """Where the left and right derivatives differ, or the function jumps."""
        if self.sides is None:
            return np.zeros(len(self.derivative.value), bool)
        left, right = self.sides
        gap = np.abs(left.value - right.value)
        # A true kink also keeps central differences from converging.
        blurred = np.fmin(self.derivative.error, self.trend.error) > gap / 16
        sides_differ = gap > 4 * SIGNIFICANCE * (left.error + right.error)
        return (sides_differ & blurred) | self.jumps

    def restricted(self, rows: Vector) -> "Difference":
        def part(whole: Measurement) -> Measurement:
            return Measurement(whole.value[rows], whole.error[rows])

        if self.sides is None:
            return Difference(part(self.derivative), part(self.trend))
        left, right = map(part, self.sides)
        return Difference(part(self.derivative), part(self.trend), (left, right), self.jumps[rows])


class Precision(NamedTuple):
    epsilon: float
    tiniest: float
    largest: float = 0.0
    """A value whose rounding error may show in any of the others."""


def rms(vector: Vector) -> float:
    """The root mean square of the finite entries, safe from overflow."""
    finite = np.abs(vector[np.isfinite(vector)])
    largest = finite.max(initial=0.0)
    return float(largest * np.sqrt(np.mean((finite / largest) ** 2))) if largest else 0.0


def norm(vector: Vector) -> float:
    """The Euclidean norm, safe from overflow. It is infinite unless every entry is finite."""
    if not np.isfinite(vector).all():
        return np.inf
    return rms(vector) * len(vector) ** 0.5


def weighted_sum(weights: Vector, measurement: Measurement) -> Measurement:
    """Errors add in squares, because the weights have random signs."""
    used = weights != 0
    weights, value, error = weights[used], measurement.value[used], measurement.error[used]
    return Measurement(float(weights @ np.nan_to_num(value)), norm(weights * error))


def differentiate(
    function: Callable[[float], Vector],
    base: Vector,
    precision: Precision,
    span: tuple[float, float] | None = None,
) -> Difference:
    """The derivative at 0, where the value is `base`. A step of 1 should be the input's own scale.

    `function` gives NaN outside its domain. Without a `span`, the ladder stops as soon as every
    entry has settled. With one, it is thorough: it covers all scales from the first to the second.
    """
    ladders = {
        start: _Ladder(base[start : start + _BLOCK], precision, thorough=span is not None)
        for start in range(0, max(len(base), 1), _BLOCK)
    }
    for step in _steps(precision.epsilon, span):
        unsettled = {start: ladder for start, ladder in ladders.items() if not ladder.settled}
        if not unsettled:
            break
        right, left = function(step), function(-step)
        for start, ladder in unsettled.items():
            ladder.add(step, right[start : start + _BLOCK], left[start : start + _BLOCK])
    return _joined([ladder.result() for ladder in ladders.values()])


def _joined(parts: Sequence[Difference]) -> Difference:
    def join(measurements: Iterable[Measurement]) -> Measurement:
        values, errors = zip(*measurements, strict=True)
        return Measurement(np.concatenate(values), np.concatenate(errors))

    if len(parts) == 1:
        return parts[0]
    derivative = join(part.derivative for part in parts)
    trend = join(part.trend for part in parts)
    sides = [part.sides for part in parts if part.sides]
    if not sides:
        return Difference(derivative, trend)
    left, right = map(join, zip(*sides, strict=True))
    jumps = np.concatenate([part.jumps for part in parts])
    return Difference(derivative, trend, (left, right), jumps)


def _steps(epsilon: float, span: tuple[float, float] | None) -> Iterator[float]:
    if epsilon < 1e-10:  # double precision
        ratio, first = 4, 2.0**-8
    elif epsilon < 1e-5:  # single
        ratio, first = 2, 2.0**-3
    else:
        ratio, first = 2, 2.0**-2
    last = 16 * epsilon
    if span is not None:
        longest, shortest = span
        first, last = max(first, 2.0**-3) * longest, last * shortest
        while first > last * ratio**_MOST_STEPS:
            ratio *= 2
    for k in count():
        if k >= _WINDOW and first / ratio**k < last:
            return
        yield first / ratio**k * _MANTISSAS[k % len(_MANTISSAS)] / 128


def _extrapolations(nodes: Vector) -> tuple[Vector, Vector]:
    """Weights for the value at 0 from all but the last node, and for its change on moving on."""

    def lagrange(xs: Vector) -> list[float]:
        return [np.prod([other / (other - x) for other in xs if other != x]) for x in xs]

    coarse, fine = np.array([*lagrange(nodes[:-1]), 0]), np.array([0, *lagrange(nodes[1:])])
    return coarse, coarse - fine


@lru_cache(maxsize=256)
def _weights(relative: tuple[float, ...]) -> tuple[Vector, Vector, Vector]:
    """For the odd part, the even part and one side, with steps relative to the last."""
    steps = np.array(relative)
    central = np.stack(_extrapolations(steps**2))
    return (
        central / (2 * steps),
        central[1] / (2 * steps**2),
        np.stack(_extrapolations(steps)) / steps,
    )


class _Best:
    """For each entry, the best estimate so far, as estimates arrive from ever shorter steps."""

    def __init__(self, base: Vector, epsilon: float) -> None:
        self._rounding = _ROUNDING * np.abs(base) + 16 * epsilon
        self.value, self.error = np.full_like(base, np.nan), np.full_like(base, np.inf)
        self._step = np.ones_like(base)
        self.noisy = np.zeros(len(base), bool)
        """The entries for which shorter steps have only given larger errors."""
        self._trend = Measurement(self.value.copy(), self.error.copy())

    def offer(self, value: Vector, residual: Vector, floor: Vector, step: float) -> None:
        """`residual` is how far the extrapolations disagree, and `floor` the rounding error."""
        error = residual + floor
        valid = np.isfinite(error)
        # Noise that shows at a short step was there at the longer one too.
        np.fmax(self.error, residual * step / self._step, out=self.error, where=valid)
        noise = self.error * self._step
        # Finer structure has appeared, such as the slope of a fast wave.
        disagrees = np.abs(value - self.value) > SIGNIFICANCE * (error + self.error)
        finer = disagrees & (residual * step < _RESOLVED * noise)
        taken = valid & ((2 * error < self.error) | finer)
        # A better estimate after noisy ones may be one stair of a staircase, so keep the trend.
        stairs = taken & self.noisy
        if stairs.any():
            stairs &= (self.error < _RESOLVED * np.abs(self.value)) | (noise < self._rounding)
            stairs &= self.error < self._trend.error
            self._trend.value[stairs] = self.value[stairs]
            self._trend.error[stairs] = self.error[stairs]
        self.noisy = ~taken & (self.noisy | (valid & (error > 8 * self.error)))
        np.copyto(self.value, value, where=taken)
        np.copyto(self.error, error, where=taken)
        np.copyto(self._step, step, where=taken)

    def derivative(self) -> Measurement:
        return Measurement(self.value, self.error)

    def trend(self) -> Measurement:
        has_trend = np.isfinite(self._trend.error)
        if not has_trend.any():
            return self.derivative()
        return Measurement(*np.where(has_trend, self._trend, self.derivative()))


class _Ladder:
    """The extrapolations for one block of entries, from a window of the latest steps."""

    def __init__(self, base: Vector, precision: Precision, *, thorough: bool) -> None:
        self._base, self._precision = base, precision
        self._steps: deque[float] = deque(maxlen=_WINDOW)
        self._changes = np.zeros((2, _WINDOW, len(base)))
        """From `base`, on the left and on the right, at each step of the window."""
        best = partial(_Best, base, precision.epsilon)
        self._central = best()
        self._sides = (best(), best()) if thorough else None
        self.settled = False

    def add(self, step: float, right: Vector, left: Vector) -> None:
        self._steps.append(step)
        for position in range(_WINDOW - 1):
            self._changes[:, position] = self._changes[:, position + 1]
        self._changes[0, -1], self._changes[1, -1] = left - self._base, right - self._base
        if len(self._steps) == _WINDOW:
            self._extrapolate(step)

    def _extrapolate(self, step: float) -> None:
        relative_steps = tuple(s / step for s in self._steps)
        odd, even, one_sided = (weights / step for weights in _weights(relative_steps))
        left, right = self._changes
        epsilon, tiniest = self._precision.epsilon, self._precision.tiniest
        value, residual = odd @ (right - left)
        residual = np.abs(residual) + np.abs(even @ (right + left))
        floor = (epsilon * np.abs(self._base) + tiniest) / self._steps[-2]
        outside = ~np.isfinite(self._changes[:, -1])
        if self._sides or outside.any():
            for side, sign in enumerate((-1, 1)):
                side_value, side_residual = sign * one_sided @ self._changes[side]
                side_residual = np.abs(side_residual)
                if self._sides:
                    side_floor = 2 * floor + epsilon * abs(side_value)
                    self._sides[side].offer(side_value, side_residual, side_floor, step)
                # At the edge of the domain, one side has to do.
                other_is_outside = outside[1 - side]
                value = np.where(other_is_outside, side_value, value)
                residual = np.where(other_is_outside, side_residual, residual)
        floor += epsilon * np.abs(value)
        best = self._central
        best.offer(value, residual, floor, step)
        if not self._sides:
            size = np.abs(best.value) + rms(best.value)
            converged = (best.error <= epsilon**0.6 * size) | (residual <= 4 * floor)
            cannot_improve = best.noisy & (best.error < _RESOLVED * size)
            self.settled = bool((converged | cannot_improve).all())

    def result(self) -> Difference:
        derivative, trend = self._central.derivative(), self._central.trend()
        if not self._sides:
            return Difference(derivative, trend)
        # A jump keeps its height however short the step.
        height = np.abs(self._changes[:, -1])
        level = np.ptp(self._changes, axis=1) < height / 64
        epsilon, tiniest, largest = self._precision
        noise = 64 * (epsilon * np.fmax(np.abs(self._base), largest) + tiniest)
        jumps = (level & (height > noise)).any(0)
        left, right = (side.derivative() for side in self._sides)
        return Difference(derivative, trend, (left, right), jumps)
