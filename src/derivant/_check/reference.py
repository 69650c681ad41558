"""A rule against that of a trusted implementation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from derivant._check import evidence, locate
from derivant._check.agreement import Compared, compare_rules, gap_between, shift
from derivant._check.differences import Vector
from derivant._check.findings import Fault, Finding, Mode, Outcome, entry
from derivant._check.gauge import DECIDED, Gauge
from derivant._check.numerics import against_differences
from derivant._check.options import Options
from derivant._check.problem import Problem, widened
from derivant._check.rows import unit
from derivant._check.subject import Subject


def against_reference(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    assert problem.subject.reference is not None
    trusted, outcome = _trusted(problem.subject.reference, rng), Outcome()
    if not problem.subject.nesting and (fault := _other_value(problem, trusted)):
        return Outcome([fault], doubts=["f and the reference are different functions"])
    for mode in modes:
        if not _works(trusted, mode, rng):
            outcome.absorb(against_differences(Gauge(problem, trusted, options), [mode], rng))
            continue
        for compared in compare_rules(problem, trusted, mode, rng):
            if compared.gap.position is not None:
                outcome.faults.append(_fault(problem, trusted, mode, compared))
                continue
            outcome.sensitivity = max(outcome.sensitivity, compared.gap.bound)
            if compared.gap.bound > DECIDED:
                outcome.doubts.append(
                    f"rounding changes the derivative in {problem.inputs.names[compared.leaf]} by "
                    f"up to {min(compared.gap.bound / 2, 9.99):.0%}, which could hide a bug"
                )
    return outcome


def _trusted(subject: Subject, rng: np.random.Generator) -> Problem:
    """In float64, if that costs it no derivative."""
    plain = Problem(subject)
    for wide in widened(subject):
        if _works(wide, Mode.REVERSE, rng) or not _works(plain, Mode.REVERSE, rng):
            return wide
    return plain


def _works(problem: Problem, mode: Mode, rng: np.random.Generator) -> bool:
    try:
        cotangent, direction = problem.random_cotangent(rng), problem.random_direction(rng)
        return bool(np.isfinite(problem.pair(mode, cotangent, direction)))
    except Exception:
        return False


def _other_value(problem: Problem, trusted: Problem) -> Fault | None:
    def pair(number: int) -> tuple[Vector, Vector]:
        return problem.value(shift(problem, number)), trusted.value(shift(problem, number))

    # A kernel may approximate the function a little. Its derivative is held to more.
    row = gap_between(pair, max(problem.user_epsilon, 1e-5)).position
    if row is None:
        return None
    place, ours, theirs = problem.outputs.place_of(row), problem.y[row], trusted.y[row]
    message = (
        f"{entry(place)} is {evidence.number(ours, theirs)}, "
        f"but the reference gives {evidence.number(theirs, ours)}"
    )
    return Fault(Finding("value", message, output=place.name, output_index=place.indices))


def _fault(problem: Problem, trusted: Problem, mode: Mode, compared: Compared) -> Fault:
    leaf, (_, found, error), seed = compared
    assert found is not None

    def both(part: Vector) -> list[float]:
        """With `part` in the place of the seed, and a unit vector at `found` on the other side."""
        if mode is Mode.REVERSE:
            cotangent, vector = part, unit(problem.inputs.sizes[leaf], found)
        else:
            cotangent, vector = unit(problem.outputs.size, found), part
        direction = problem.projected({leaf: vector})
        return [side.pair(mode, cotangent, direction) for side in (problem, trusted)]

    def gap(part: Vector) -> float:
        ours, theirs = both(part)
        return abs(ours - theirs)

    other = locate.bisect(seed, lambda first, second: gap(first) >= gap(second))
    row, position = (other, found) if mode is Mode.REVERSE else (found, other)
    analytic, numeric = both(unit(len(seed), other))
    finding = evidence.at_entry(problem, "mismatch", leaf, position, row)
    error /= abs(seed[other])
    finding = evidence.with_numbers(finding, analytic, numeric, error, "the reference gives")
    direction = problem.projected(
        {leaf: unit(len(problem.x[leaf]), position, problem.typical[leaf])}
    )
    finding = replace(finding, mode=problem.subject.title(mode))
    return Fault(finding, mode, leaf, unit(problem.outputs.size, row), direction)
