"""Bisection, from a projection that is wrong or kinked down to one entry."""

from collections.abc import Callable

import numpy as np

from derivant._check.differences import CLEARLY, Difference, Vector
from derivant._check.findings import Mode
from derivant._check.gauge import Gauge, norm, weighted
from derivant._check.problem import Direction, dot
from derivant._check.rows import unit


def only(vector: Vector, positions: Vector) -> Vector:
    part = np.zeros_like(vector)
    part[positions] = vector[positions]
    return part


def bisect(vector: Vector, holds_it: Callable[[Vector, Vector], bool]) -> int:
    """The non-zero position that is left once `holds_it` has chosen between all pairs of halves."""
    positions = np.flatnonzero(vector)
    while len(positions) > 1:
        first, second = np.array_split(positions, 2)
        positions = first if holds_it(only(vector, first), only(vector, second)) else second
    return int(positions[0])


def projected_gap(
    gauge: Gauge, cotangent: Vector, direction: Direction, difference: Difference
) -> tuple[float, float]:
    """The gap between reverse mode and differences in one projection, and its error bar."""
    gradients = gauge.rules.pull(cotangent)
    analytic = dot(gradients, direction)
    floor = gauge.rounding(sum(norm(gradients[leaf] * v) for leaf, v in direction.items()))
    gap, bar = np.inf, floor
    for estimate in (difference.slope, difference.trend):
        value, error = weighted(cotangent, estimate)
        if gap > CLEARLY * bar and abs(analytic - value) / (error + floor) < gap / bar:
            gap, bar = abs(analytic - value), error + floor
    return gap, bar


def wrong_row(gauge: Gauge, cotangent: Vector, direction: Direction, difference: Difference) -> int:
    def excess(part: Vector) -> float:
        gap, bar = projected_gap(gauge, part, direction, difference)
        return gap - CLEARLY * bar

    return bisect(cotangent, lambda first, second: excess(first) >= excess(second))


def wrong_column(
    gauge: Gauge, mode: Mode, leaf: int, vector: Vector, row: int, thorough: bool
) -> int:
    rules = gauge.rules
    gradients = rules.pull(unit(rules.outputs.size, row)) if mode is Mode.REVERSE else None

    def gap_of(part: Vector) -> float:
        direction = gauge.values.projected({leaf: part})
        analytic = rules.push(direction)[row] if gradients is None else dot(gradients, direction)
        difference = gauge.along(direction, thorough=thorough, rows=[row])
        gap, bar = gauge.compare(np.array([analytic]), difference)
        return float(analytic - difference.slope.value[0]) if gap[0] > CLEARLY * bar[0] else 0.0

    total = gap_of(vector)

    def holds_it(first: Vector, second: Vector) -> bool:
        nonlocal total
        gap = gap_of(first)  # the second half has the rest
        chosen = abs(gap) > abs(total - gap)
        total = gap if chosen else total - gap
        return chosen

    return bisect(vector, holds_it)


def kinked_column(gauge: Gauge, leaf: int, vector: Vector, row: int) -> int:
    def blur(part: Vector) -> float:
        return float(gauge.along(gauge.values.projected({leaf: part}), rows=[row]).slope.error[0])

    return bisect(vector, lambda first, second: blur(first) >= blur(second))
