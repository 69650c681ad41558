"""Following a wrong or kinked projection down to one entry of the Jacobian."""

from collections.abc import Callable, Sequence

import numpy as np

from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction, dot, unit_vector
from derivant._check.differences import SIGNIFICANCE, Difference, Vector, norm, weighted_sum
from derivant._check.findings import Mode, RunError

_SHORT_STEP = 2.0**-17
"""In float64, one central difference at this step has about ten digits."""
_MANY_COLUMNS = 1000


def masked(vector: Vector, positions: Vector) -> Vector:
    """`vector`, with zeros outside `positions`."""
    part = np.zeros_like(vector)
    part[positions] = vector[positions]
    return part


def bisect(vector: Vector, is_in_first: Callable[[Vector, Vector], bool]) -> int:
    """Halve the non-zero entries until one is left. `is_in_first` is given both halves."""
    positions = np.flatnonzero(vector)
    while len(positions) > 1:
        first, second = np.array_split(positions, 2)
        positions = first if is_in_first(masked(vector, first), masked(vector, second)) else second
    return int(positions[0])


def projected_gap(
    comparator: Comparator,
    cotangent: Vector,
    gradients: Sequence[Vector],
    direction: Direction,
    difference: Difference,
) -> tuple[float, float]:
    """The gap between reverse mode and differences in one projection, and its error bar."""
    analytic = dot(gradients, direction)
    floor = comparator.rounding(sum(norm(gradients[leaf] * v) for leaf, v in direction.items()))
    gap, bar = np.inf, floor
    for estimate in (difference.derivative, difference.trend):
        value, error = weighted_sum(cotangent, estimate)
        if gap > SIGNIFICANCE * bar and abs(analytic - value) / (error + floor) < gap / bar:
            gap, bar = abs(analytic - value), error + floor
    return gap, bar


def wrong_row(
    comparator: Comparator, cotangent: Vector, direction: Direction, difference: Difference
) -> int:
    gradients = comparator.rules.vjp(cotangent)

    def excess(part: Vector, gradients: Sequence[Vector]) -> float:
        gap, bar = projected_gap(comparator, part, gradients, direction, difference)
        return gap - SIGNIFICANCE * bar

    def is_in_first(first: Vector, second: Vector) -> bool:
        nonlocal gradients
        of_first = comparator.rules.vjp(first)
        of_second = [whole - part for whole, part in zip(gradients, of_first, strict=True)]
        chosen = excess(first, of_first) >= excess(second, of_second)
        gradients = of_first if chosen else of_second
        return chosen

    return bisect(cotangent, is_in_first)


def wrong_column(
    comparator: Comparator, mode: Mode, leaf: int, vector: Vector, row: int, thorough: bool
) -> int:
    rules = comparator.rules
    gradients = rules.vjp(unit_vector(rules.outputs.size, row)) if mode is Mode.REVERSE else None

    def by_rule(direction: Direction) -> float:
        return float(rules.jvp(direction)[row] if gradients is None else dot(gradients, direction))

    def careful_gap(part: Vector) -> float:
        """The signed error along `part`, or 0 if it is not significant."""
        direction = comparator.values.projected({leaf: part})
        analytic = by_rule(direction)
        difference = comparator.difference_along(direction, thorough=thorough, rows=[row])
        gap, bar = comparator.compare(np.array([analytic]), difference)
        is_significant = gap[0] > SIGNIFICANCE * bar[0]
        return float(analytic - difference.derivative.value[0]) if is_significant else 0.0

    def quick_gap(part: Vector) -> float:
        """The same from two runs of f, where the careful way takes eight or more."""
        direction = comparator.values.projected({leaf: part})
        try:
            right, left = (comparator.values.value(direction, s * _SHORT_STEP) for s in (1, -1))
        except RunError:  # outside the domain
            return np.nan
        return by_rule(direction) - float(right[row] - left[row]) / (2 * _SHORT_STEP)

    total, gap_of = careful_gap(vector), careful_gap
    # The quick way has to resolve one column's share of the gap, if all columns have a part in it.
    share = abs(total) / len(vector) ** 0.5
    if len(vector) > _MANY_COLUMNS and abs(quick_gap(vector) - total) < share / 100:
        gap_of = quick_gap

    def is_in_first(first: Vector, second: Vector) -> bool:
        nonlocal total
        gap = gap_of(first)  # the second half has the rest
        chosen = abs(gap) > abs(total - gap)
        total = gap if chosen else total - gap
        return chosen

    return bisect(vector, is_in_first)


def kinked_column(comparator: Comparator, leaf: int, vector: Vector, row: int) -> int:
    """A kink keeps central differences from converging, so follow the larger error bar."""

    def error_bar(part: Vector) -> float:
        return float(
            comparator.difference_along(
                comparator.values.projected({leaf: part}), rows=[row]
            ).derivative.error[0]
        )

    return bisect(vector, lambda first, second: error_bar(first) >= error_bar(second))
