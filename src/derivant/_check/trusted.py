"""A rule against a more trusted computation: the same function in float64, or a reference.

Two results may differ by rounding. That changes from one point to the next, and a bug does not.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from derivant._check import evidence
from derivant._check.comparison import WORST_SENSITIVITY, Comparator, reference_norms, worst_ratio
from derivant._check.coordinates import Direction, unit_vector
from derivant._check.differences import SIGNIFICANCE, Vector, rms
from derivant._check.evidence import format_number
from derivant._check.findings import MISMATCHES, Fault, Finding, Mode, Outcome, RunError
from derivant._check.numerics import against_differences
from derivant._check.problem import CheckedFunction, Problem, widened
from derivant._check.projections import bisect
from derivant._check.request import Options
from derivant._ir.specs import epsilon

TwoResults = Callable[[int], tuple[Vector, Vector]]
"""Gives the checked and the trusted result, at the point with this number: see `_shift`."""

_NEARBY_SHIFTS = ((-4, 0), (4, 0), (-256, 1), (256, 1))
"""Each size in units of epsilon, and its seed. The long ones serve where f is nearly flat."""


class Gap(NamedTuple):
    bound: float
    """The largest difference, as a sensitivity."""
    position: int | None
    """The entry that rounding explains least, if there is one that it does not explain."""
    error: float = 0.0
    """The rounding error there."""


class RuleGap(NamedTuple):
    """Between two rules, in the product of one input's Jacobian with `seed`."""

    leaf: int
    gap: Gap
    seed: Vector
    """The cotangent or the tangent."""


def _shift(problem: Problem, point: int) -> Direction | None:
    """Point 0 is the problem's own. At the others, near it, values round differently."""
    if point == 0:
        return None
    epsilons, seed = _NEARBY_SHIFTS[point - 1]
    return problem.nearby(np.clip(epsilons * problem.user_epsilon, -1 / 32, 1 / 32), seed)


def _gap_between(results_at: TwoResults, epsilon: float, floor: float = 0.0) -> Gap:
    checked, trusted = results_at(0)
    gap = np.nan_to_num(checked - trusted, nan=np.inf)
    sizes = reference_norms(np.abs(trusted))
    error = epsilon * sizes / 2 + floor / SIGNIFICANCE
    if (np.abs(gap) > SIGNIFICANCE * error).any():
        changes = np.zeros_like(gap)
        for point in range(1, len(_NEARBY_SHIFTS) + 1):
            try:
                nearby_gap = np.subtract(*results_at(point))
            except RunError:  # outside the domain
                continue
            changes = np.fmax(changes, np.nan_to_num(np.abs(nearby_gap - gap), posinf=0))
        error = error + changes + rms(changes)
    bound = worst_ratio(2 * np.abs(gap) + 2 * epsilon * sizes, sizes)
    excess = np.where(np.abs(gap) > SIGNIFICANCE * error, np.abs(gap), 0)
    if excess.any():
        position = int(excess.argmax())
        return Gap(bound, position, float(error[position]))
    # Where both are mere rounding error, they agree that the result is zero.
    both_are_zero = rms(trusted) <= epsilon**0.5 * rms(gap)
    return Gap(2 * epsilon if both_are_zero else bound, None)


def _compare_rules(
    problem: Problem,
    trusted: Problem,
    mode: Mode,
    rng: np.random.Generator,
    *,
    lenient: bool = False,
) -> Iterator[RuleGap]:
    """For each input, one VJP or JVP by both rules, compared entry by entry.

    If `lenient`, a rule may also lose what the rounding of f's own value hides, as 1 − tanh² does.
    """
    cotangent, epsilon = problem.random_cotangent(rng), problem.user_epsilon
    hidden = 32 * rms(epsilon * problem.y) + 32 * rms(problem.y - trusted.y) if lenient else 0.0

    @cache
    def gradients(side: Problem, point: int) -> Direction:
        """Only their part along the constraint means anything."""
        return side.projected(dict(enumerate(side.vjp(cotangent, _shift(problem, point)))))

    def vjps(leaf: int, point: int) -> tuple[Vector, Vector]:
        return gradients(problem, point)[leaf], gradients(trusted, point)[leaf]

    def jvps(direction: Direction, point: int) -> tuple[Vector, Vector]:
        shift = _shift(problem, point)
        return problem.jvp(direction, shift), trusted.jvp(direction, shift)

    for leaf in problem.leaves:
        direction, typical = problem.random_direction(rng, leaf), problem.typical_sizes[leaf]
        floor = hidden / max(typical, 1.0)
        if mode is Mode.REVERSE:
            yield RuleGap(leaf, _gap_between(partial(vjps, leaf), epsilon, floor), cotangent)
        else:
            gap = _gap_between(partial(jvps, direction), epsilon, floor * typical)
            yield RuleGap(leaf, gap, direction[leaf])


def at_best_precision(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    """Against differences, in float64 as far as that is known to be the same function."""

    def compare(rules: Problem, values: Problem) -> Outcome:
        return against_differences(Comparator(rules, values, options), modes, rng)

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
        gaps = [
            compared.gap
            for mode in modes
            for compared in _compare_rules(problem, wide, mode, rng, lenient=True)
        ]
    except RunError:  # the rule insists on its dtype
        return None
    if any(gap.position is not None for gap in gaps):
        return None
    return max(gap.bound for gap in gaps)


def _with_rounding(outcome: Outcome, rounding: float) -> Outcome:
    outcome.sensitivity = max(outcome.sensitivity, rounding)
    if rounding > WORST_SENSITIVITY:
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


def against_reference(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    """Against the reference's own rule, or its differences in a mode that it lacks."""
    assert problem.function.reference is not None
    trusted, outcome = _reference_problem(problem.function.reference, rng), Outcome()
    if not problem.function.nesting and (fault := _wrong_value(problem, trusted)):
        return Outcome([fault], doubts=["f and the reference are different functions"])
    for mode in modes:
        if not _has_derivative(trusted, mode, rng):
            outcome.absorb(against_differences(Comparator(problem, trusted, options), [mode], rng))
            continue
        for compared in _compare_rules(problem, trusted, mode, rng):
            if compared.gap.position is not None:
                outcome.faults.append(_wrong_entry(problem, trusted, mode, compared))
                continue
            outcome.sensitivity = max(outcome.sensitivity, compared.gap.bound)
            if compared.gap.bound > WORST_SENSITIVITY:
                outcome.doubts.append(
                    f"rounding changes the derivative in {problem.inputs.names[compared.leaf]} by "
                    f"up to {min(compared.gap.bound / 2, 9.99):.0%}, which could hide a bug"
                )
    return outcome


def _reference_problem(reference: CheckedFunction, rng: np.random.Generator) -> Problem:
    """In float64, unless it has a derivative only at its own precision."""
    plain = Problem(reference)
    for wide in widened(reference):
        if _has_derivative(wide, Mode.REVERSE, rng) or not _has_derivative(
            plain, Mode.REVERSE, rng
        ):
            return wide
    return plain


def _has_derivative(problem: Problem, mode: Mode, rng: np.random.Generator) -> bool:
    try:
        cotangent, direction = problem.random_cotangent(rng), problem.random_direction(rng)
        return bool(np.isfinite(problem.bilinear(mode, cotangent, direction)))
    except RunError:
        return False


def _wrong_value(problem: Problem, trusted: Problem) -> Fault | None:
    def values(point: int) -> tuple[Vector, Vector]:
        shift = _shift(problem, point)
        return problem.value(shift), trusted.value(shift)

    # A kernel may approximate the function a little. Its derivative has to be closer.
    row = _gap_between(values, max(problem.user_epsilon, 1e-5)).position
    if row is None:
        return None
    place, value, expected = problem.outputs.place_of(row), problem.y[row], trusted.y[row]
    message = (
        f"{place} is {format_number(value, expected)}, "
        f"but the reference gives {format_number(expected, value)}"
    )
    return Fault(Finding("value", message, output=place.name, output_index=place.indices))


def _wrong_entry(problem: Problem, trusted: Problem, mode: Mode, compared: RuleGap) -> Fault:
    """A wrong VJP shows the column, and a wrong JVP the row. Bisecting the seed gives the other."""
    leaf, gap, seed = compared
    known = gap.position
    assert known is not None
    row_count, column_count = problem.outputs.size, problem.inputs.sizes[leaf]

    def by_both_rules(part: Vector) -> list[float]:
        if mode is Mode.REVERSE:
            cotangent, vector = part, unit_vector(column_count, known)
        else:
            cotangent, vector = unit_vector(row_count, known), part
        direction = problem.projected({leaf: vector})
        return [side.bilinear(mode, cotangent, direction) for side in (problem, trusted)]

    def gap_in(part: Vector) -> float:
        value, expected = by_both_rules(part)
        return abs(value - expected)

    other = bisect(seed, lambda first, second: gap_in(first) >= gap_in(second))
    row, position = (other, known) if mode is Mode.REVERSE else (known, other)
    analytic, numeric = by_both_rules(unit_vector(len(seed), other))
    error = gap.error / abs(seed[other])
    finding = evidence.at_entry(problem, "mismatch", leaf, position, row)
    finding = evidence.with_numbers(finding, analytic, numeric, error, "the reference gives")
    finding = replace(finding, mode=problem.function.title(mode))
    tangent = unit_vector(column_count, position, problem.typical_sizes[leaf])
    return Fault(
        finding, mode, leaf, unit_vector(row_count, row), problem.projected({leaf: tangent})
    )
