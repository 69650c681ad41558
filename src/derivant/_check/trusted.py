"""A rule of low precision against differences, by way of the same function in float64.

Two results may differ by rounding. That changes from one point to the next, and a bug does not.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from derivant._check.comparison import WORST_SENSITIVITY, Comparator, reference_norms, worst_ratio
from derivant._check.coordinates import Direction
from derivant._check.cuts import against_differences_by_cuts
from derivant._check.differences import SIGNIFICANCE, Vector, norm, rms
from derivant._check.findings import MISMATCHES, Mode, Outcome, RunError
from derivant._check.numerics import against_differences
from derivant._check.problem import NEARBY_POINTS, Problem, widened
from derivant._check.request import Options
from derivant._check.rounded_cuts import cuts_behind_rounding
from derivant._ir.specs import epsilon

TwoResults = Callable[[int], tuple[Vector, Vector]]
"""Gives the checked and the trusted result, at the point with this number: see `shift_to`."""


class Gap(NamedTuple):
    bound: float
    """The largest difference, as a sensitivity."""
    is_rounding: bool


def _gap_between(results_at: TwoResults, epsilon: float, floor: float) -> Gap:
    checked, trusted = results_at(0)
    gap = np.nan_to_num(checked - trusted, nan=np.inf)
    sizes = reference_norms(np.abs(trusted))
    error = epsilon * sizes / 2 + floor / SIGNIFICANCE
    if (np.abs(gap) > SIGNIFICANCE * error).any():
        changes = np.zeros_like(gap)
        for point in NEARBY_POINTS:
            try:
                nearby_gap = np.subtract(*results_at(point))
            except RunError:  # outside the domain
                continue
            changes = np.fmax(changes, np.nan_to_num(np.abs(nearby_gap - gap), posinf=0))
        error = error + changes + rms(changes)
    bound = worst_ratio(2 * np.abs(gap) + 2 * epsilon * sizes, sizes)
    if (np.abs(gap) > SIGNIFICANCE * error).any():
        return Gap(bound, is_rounding=False)
    # Where both are mere rounding error, they agree that the result is zero.
    both_are_zero = rms(trusted) <= epsilon**0.5 * rms(gap)
    return Gap(2 * epsilon if both_are_zero else bound, is_rounding=True)


def _compare_rules(
    problem: Problem, trusted: Problem, mode: Mode, rng: np.random.Generator
) -> Iterator[Gap]:
    """For each input, one VJP or JVP by both rules, compared entry by entry.

    A rule may also lose what the rounding of f's own value hides, as 1 − tanh² does.
    """
    cotangent, epsilon = problem.random_cotangent(rng), problem.user_epsilon
    hidden = 32 * rms(epsilon * problem.y) + 32 * rms(problem.y - trusted.y)

    @cache
    def gradients(side: Problem, point: int) -> Direction:
        """Only their part along the constraint means anything."""
        return side.projected(dict(enumerate(side.vjp(cotangent, problem.shift_to(point)))))

    def vjps(leaf: int, point: int) -> tuple[Vector, Vector]:
        return gradients(problem, point)[leaf], gradients(trusted, point)[leaf]

    def jvps(direction: Direction, point: int) -> tuple[Vector, Vector]:
        shift = problem.shift_to(point)
        return problem.jvp(direction, shift), trusted.jvp(direction, shift)

    for leaf in problem.leaves:
        direction, typical = problem.random_direction(rng, leaf), problem.typical_sizes[leaf]
        floor = hidden / max(typical, 1.0)
        if mode is Mode.REVERSE:
            yield _gap_between(partial(vjps, leaf), epsilon, floor)
        else:
            yield _gap_between(partial(jvps, direction), epsilon, floor * typical)


def at_best_precision(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    """Against differences, in float64 as far as that is known to be the same function."""

    def compare(rules: Problem, values: Problem) -> Outcome:
        comparator = Comparator(rules, values, options)
        if outcome := against_differences_by_cuts(comparator, modes, rng):
            return outcome
        outcome = against_differences(comparator, modes, rng)
        if not outcome.faults and not rules.function.nesting:
            outcome.faults += cuts_behind_rounding(comparator, modes[0], rng)
        return outcome

    same_values, other_values = None, None
    if problem.user_epsilon > epsilon():
        for wide in widened(problem.function):
            if not _has_same_values(problem, wide):
                other_values = other_values or wide
                continue
            same_values = same_values or wide
            rounding = _rounding_of_rules(problem, wide, modes, rng)
            if rounding is not None:
                return _with_rounding(compare(wide, wide), rounding)
    outcome = compare(problem, same_values or problem)
    if other_values and not same_values and (outcome.doubts or outcome.has(*MISMATCHES)):
        return _second_opinion(outcome, other_values, modes, options, rng)
    return outcome


def _has_same_values(problem: Problem, wide: Problem) -> bool:
    if wide.outputs.sizes != problem.outputs.sizes:
        return False
    tolerance, gaps = problem.user_epsilon**0.5, np.abs(problem.y - wide.y)
    windows = [wide.outputs.window(leaf) for leaf in range(len(wide.outputs.specs))]

    def within(sizes: Vector) -> bool:
        return all(gaps[w].max(initial=0) <= sizes[w].max(initial=0) for w in windows)

    if within(tolerance * np.abs(wide.y)):
        return True
    # A result that cancels is small beside its rounding error, which a small shift shows.
    try:
        nearby = wide.value(wide.nearby(tolerance / 4, seed=0))
    except RunError:
        return False
    return within(tolerance * np.abs(wide.y) + np.nan_to_num(np.abs(nearby - wide.y)))


def _rounding_of_rules(
    problem: Problem, wide: Problem, modes: Sequence[Mode], rng: np.random.Generator
) -> float | None:
    """How far the rules are from themselves in float64. `None` if rounding does not explain it."""
    try:
        gaps = [gap for mode in modes for gap in _compare_rules(problem, wide, mode, rng)]
    except RunError:  # the rule insists on its dtype
        return None
    if not all(gap.is_rounding for gap in gaps):
        return None
    return max(gap.bound for gap in gaps)


def relative_error(problem: Problem, mode: Mode, rng: np.random.Generator) -> float | None:
    """Roughly how far the worst input's derivative is from differences, if f runs in float64."""
    wide = next(widened(problem.function), None)
    if wide is None or not _has_same_values(problem, wide):
        return None
    comparator, worst = Comparator(problem, wide, Options()), 0.0
    for leaf in problem.leaves:
        direction = problem.random_direction(rng, leaf)
        tangent = comparator.difference_along(direction).trend
        if not norm(tangent.error) < problem.user_epsilon * norm(tangent.value):
            continue  # the derivative is zero, or differences are too coarse
        gaps, sizes = [], []
        for cotangent in (problem.random_cotangent(rng) for _ in range(8)):
            gaps.append(problem.bilinear(mode, cotangent, direction) - cotangent @ tangent.value)
            sizes.append(norm(cotangent * tangent.value))
        worst = max(worst, rms(np.array(gaps)) / rms(np.array(sizes)))
    return worst


def _with_rounding(outcome: Outcome, rounding: float) -> Outcome:
    outcome.sensitivity = max(outcome.sensitivity, rounding)
    if rounding > WORST_SENSITIVITY:
        outcome.unresolved = True
        outcome.doubts.append(
            f"the rule is right in float64, but at its own precision rounding changes it by up to "
            f"{min(rounding / 2, 9.99):.0%} here"
        )
    return outcome


def _second_opinion(
    outcome: Outcome,
    wide: Problem,
    modes: Sequence[Mode],
    options: Options,
    rng: np.random.Generator,
) -> Outcome:
    """From a float64 run whose values differ: f loses them to rounding, or draws other numbers."""
    try:
        second = against_differences(Comparator(wide, wide, options), modes, rng)
    except RunError:  # the rule insists on its dtype
        return outcome
    if second.doubts or second.has(*MISMATCHES):
        return outcome
    if outcome.has(*MISMATCHES):
        second.doubts.append(
            "the rule is right in float64, but at its own precision f has other values, and "
            f"{outcome.faults[0].finding.message}"
        )
    else:
        second.notes.append("checked in float64 only: at its own precision f has other values")
    return second
