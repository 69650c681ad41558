"""Checking in float64 where the function allows it, and tying the result to its own precision."""

from collections.abc import Sequence

import numpy as np

from derivant._check.agreement import compare_rules
from derivant._check.findings import MISMATCHES, Mode, Outcome
from derivant._check.gauge import DECIDED, Gauge
from derivant._check.numerics import against_differences
from derivant._check.options import Options
from derivant._check.problem import Problem, widened
from derivant._ir.specs import epsilon


def at_best_precision(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    def compare(rules: Problem, values: Problem) -> Outcome:
        return against_differences(Gauge(rules, values, options), modes, rng)

    same, other = None, None
    for wide in widened(problem.subject) if problem.user_epsilon > epsilon() else ():
        if not _same_values(problem, wide):
            other = other or wide
            continue
        same = same or wide
        if (rounding := _rounding_of_rules(problem, wide, modes, rng)) is not None:
            return _with_rounding(compare(wide, wide), rounding)
    outcome = compare(problem, same or problem)
    if same or not other or not (outcome.doubts or outcome.has(*MISMATCHES)):
        return outcome
    return _second_opinion(outcome, other, modes, options, rng)


def _same_values(problem: Problem, wide: Problem) -> bool:
    if wide.outputs.sizes != problem.outputs.sizes:
        return False
    tolerance = problem.user_epsilon**0.5
    windows = list(map(wide.outputs.window, range(len(wide.outputs.specs))))

    def within(sizes: np.ndarray) -> bool:
        gaps = np.abs(problem.y - wide.y)
        return all(gaps[w].max(initial=0) <= sizes[w].max(initial=0) for w in windows)

    if within(tolerance * np.abs(wide.y)):
        return True
    try:  # a result that cancels is small beside its rounding error
        change = np.nan_to_num(np.abs(wide.value(wide.nearby(tolerance / 4, 0)) - wide.y))
    except Exception:
        return False
    return within(tolerance * np.abs(wide.y) + change)


def _rounding_of_rules(
    problem: Problem, wide: Problem, modes: Sequence[Mode], rng: np.random.Generator
) -> float | None:
    """How far rounding takes the rules from themselves in float64. `None` if more than that."""
    try:
        gaps = [
            compared.gap
            for mode in modes
            for compared in compare_rules(problem, wide, mode, rng, lenient=True)
        ]
    except Exception:  # the rule insists on its dtype
        return None
    return None if any(gap.position is not None for gap in gaps) else max(g.bound for g in gaps)


def _with_rounding(outcome: Outcome, rounding: float) -> Outcome:
    outcome.sensitivity = max(outcome.sensitivity, rounding)
    if rounding > DECIDED:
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
        second = against_differences(Gauge(wide, wide, options), modes, rng)
    except Exception:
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
