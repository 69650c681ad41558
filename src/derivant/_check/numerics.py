"""A rule against differences, in every input."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from derivant._check.differences import CLEARLY, rms
from derivant._check.findings import Mode, Outcome
from derivant._check.full import Full
from derivant._check.gauge import DECIDED, Gauge
from derivant._check.probes import Probes
from derivant._check.problem import Direction, Problem
from derivant._check.sensitivity import Bounds, relative
from derivant._util.progress import progress_bar
from derivant._util.text import described

_MOST_COLUMNS, _MOST_ROWS = 100, 256
_RUNS_PER_INPUT = 30


def is_small(problem: Problem) -> bool:
    return problem.inputs.size <= _MOST_COLUMNS and problem.outputs.size <= _MOST_ROWS


def against_differences(gauge: Gauge, modes: Sequence[Mode], rng: np.random.Generator) -> Outcome:
    rules, outcome = gauge.rules, Outcome(sensitivity=gauge.least_sensitivity)
    checker = Full(gauge, modes) if is_small(rules) else Probes(gauge, modes, rng)
    start = perf_counter()
    gauge.values.value()
    seconds = (perf_counter() - start) * _RUNS_PER_INPUT * len(rules.leaves)
    wanted, zeros = None if gauge.options.explain else False, []
    with progress_bar(wanted, "checking gradients", len(rules.leaves), seconds) as tick:
        for leaf in rules.leaves:
            faults, bounds = checker.check(leaf)
            sensitivity, name = bounds.sensitivity, rules.inputs.names[leaf]
            if sensitivity > gauge.sharp and _is_zero(gauge, modes[0], leaf, rng):
                sensitivity = relative(bounds.errors, _natural_size(rules, leaf))
                zeros += [] if faults else [name]
            if sensitivity > DECIDED:
                outcome.doubts.append(_doubt(gauge, name, bounds))
            outcome.faults += faults
            outcome.sensitivity = max(outcome.sensitivity, sensitivity)
            if tick:
                tick()
    if zeros and not rules.subject.nesting:
        outcome.notes.append(f"the derivative is zero in: {', '.join(zeros)}")
        unused = len(zeros) == len(rules.leaves) and not rules.subject.setting.connected
        if unused and gauge.options.explain and _is_constant(gauge.values):
            outcome.doubts.append(
                "the result of f does not depend on the inputs, so there is nothing to check"
            )
    return outcome


def _is_zero(gauge: Gauge, mode: Mode, leaf: int, rng: np.random.Generator) -> bool:
    """Whether the rule gives nothing but zeros or its own rounding error."""
    rules = gauge.rules
    cotangent, direction = rules.random_cotangent(rng), rules.random_direction(rng, leaf)

    def at(shift: Direction | None) -> np.ndarray:
        if mode is Mode.REVERSE:
            return rules.pull(cotangent, shift)[leaf]
        return rules.push(direction, shift)

    result = at(None)
    return not result.any() or rms(result) <= CLEARLY * rms(gauge.jitter(result, at))


def _natural_size(problem: Problem, leaf: int) -> float:
    """A stand-in for the size of a derivative that is zero."""
    return max(rms(problem.y), 1.0) / max(problem.typical[leaf], 1.0)


def _is_constant(problem: Problem) -> bool:
    """Even far away, which tells an unused argument from a step function."""
    try:
        return all(
            np.array_equal(problem.value(shift), problem.y)
            for step in (-3, 3)
            for shift in [{leaf: step * (np.abs(x) + 1) for leaf, x in enumerate(problem.x)}]
        )
    except Exception:
        return False


def _doubt(gauge: Gauge, name: str, bounds: Bounds) -> str:
    if not np.isfinite(bounds.errors).all():
        reason = (
            "is not finite" if gauge.failure is None else f"raises ({described(gauge.failure)})"
        )
        return (
            f"some entries of {name} cannot be differenced: f {reason} or is not smooth on both "
            "sides. If it takes only constrained values, pass project=."
        )
    advice = "Check at a point where f is better conditioned"
    if gauge.values.precision.epsilon > 1e-10:
        advice = "Let f accept float64"
    return (
        f"the derivative in {name}, of size {rms(bounds.norms):.1g}, is lost in an uncertainty of "
        f"{bounds.errors.max():.1g}. {advice}, or pass reference=."
    )
