"""Whether two computations of one thing differ by more than rounding, entry by entry."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from derivant._check.differences import CLEARLY, Vector, rms
from derivant._check.findings import Mode
from derivant._check.problem import Direction, Problem
from derivant._check.sensitivity import relative, yardsticks

Pair = Callable[[int], tuple[Vector, Vector]]
"""Both results, at the point for 0, and at fixed nearby points for other numbers."""

_NEARBY = range(1, 5)


class Gap(NamedTuple):
    bound: float
    """The largest difference, as a sensitivity."""
    position: int | None
    """The entry that rounding explains least, if there is one that it does not explain."""
    error: float = 0.0
    """The rounding error there."""


def shift(problem: Problem, number: int) -> Direction | None:
    """Far enough to change how values round, even where f is nearly flat."""
    if not number:
        return None
    size = min(problem.user_epsilon * (4 if number <= 2 else 256), 1 / 32)
    return problem.nearby(size * (-1) ** number, (number - 1) // 2)


def gap_between(pair: Pair, epsilon: float, floor: float = 0.0) -> Gap:
    """Rounding error changes from one point to the next, and a bug does not."""
    first, second = pair(0)
    gap, sizes = np.nan_to_num(first - second, nan=np.inf), yardsticks(np.abs(second))
    error = epsilon * sizes / 2 + floor / CLEARLY
    if (np.abs(gap) > CLEARLY * error).any():
        changes = np.zeros_like(gap)
        for number in _NEARBY:
            try:
                moved = np.subtract(*pair(number))
            except Exception:  # outside the domain
                continue
            changes = np.fmax(changes, np.nan_to_num(np.abs(moved - gap), posinf=0))
        error = error + changes + rms(changes)
    bound = relative(2 * np.abs(gap) + 2 * epsilon * sizes, sizes)
    excess = np.where(np.abs(gap) > CLEARLY * error, np.abs(gap), 0)
    if excess.any():
        position = int(excess.argmax())
        return Gap(bound, position, float(error[position]))
    # Where both are mere rounding error, they agree that the result is zero.
    return Gap(2 * epsilon if rms(second) <= epsilon**0.5 * rms(gap) else bound, None)


class Compared(NamedTuple):
    leaf: int
    gap: Gap
    seed: Vector
    """The cotangent, or the direction's vector before projection."""


def compare_rules(
    rules: Problem, trusted: Problem, mode: Mode, rng: np.random.Generator, *, lenient: bool = False
) -> Iterator[Compared]:
    """For each input, one product with the Jacobian both ways. Its size does not blur it.

    If `lenient`, a rule may also lose what the rounding of f's own value hides, as 1 − tanh² does.
    """
    cotangent, epsilon = rules.random_cotangent(rng), rules.user_epsilon
    hidden = 32 * rms(epsilon * rules.y) + 32 * rms(rules.y - trusted.y) if lenient else 0.0

    @cache
    def pulled(number: int) -> tuple[list[Vector], ...]:
        return tuple(_pulled(side, cotangent, shift(rules, number)) for side in (rules, trusted))

    for leaf in rules.leaves:
        direction, typical = rules.random_direction(rng, leaf), rules.typical[leaf]

        def pair(number: int, leaf: int = leaf, v: Direction = direction) -> tuple[Vector, Vector]:
            if mode is Mode.REVERSE:
                return pulled(number)[0][leaf], pulled(number)[1][leaf]
            at = shift(rules, number)
            return rules.push(v, at), trusted.push(v, at)

        floor = hidden / max(typical, 1.0) * (1 if mode is Mode.REVERSE else typical)
        seed = cotangent if mode is Mode.REVERSE else direction[leaf]
        yield Compared(leaf, gap_between(pair, epsilon, floor), seed)


def _pulled(problem: Problem, cotangent: Vector, at: Direction | None) -> list[Vector]:
    """Gradients, of which only the part along the constraint means anything."""
    return list(problem.projected(dict(enumerate(problem.pull(cotangent, at)))).values())
