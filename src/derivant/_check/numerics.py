"""A rule against finite differences, in every input.

A small Jacobian is checked here, entry by entry. A large one is left to `projections`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from derivant._check import evidence
from derivant._check.comparison import (
    WORST_SENSITIVITY,
    Bounds,
    Comparator,
    reference_norms,
    worst_ratio,
)
from derivant._check.coordinates import Direction, unit_vector
from derivant._check.differences import SIGNIFICANCE, Difference, Vector, rms
from derivant._check.findings import Fault, Mode, Outcome, RunError
from derivant._check.problem import Problem
from derivant._check.projections import ProjectionCheck
from derivant._util.progress import progress_bar
from derivant._util.text import described

_MOST_COLUMNS, _MOST_ROWS = 100, 256
_RUNS_PER_INPUT = 30
"""A guess, for the progress bar."""
_MOST_CONFIRMATIONS = 8
"""How many suspect entries of one input are confirmed. Others count against the sensitivity."""


def _is_small(problem: Problem) -> bool:
    if problem.function.is_long:
        return False
    return problem.inputs.size <= _MOST_COLUMNS and problem.outputs.size <= _MOST_ROWS


def against_differences(
    comparator: Comparator, modes: Sequence[Mode], rng: np.random.Generator
) -> Outcome:
    rules, explain = comparator.rules, comparator.options.explain
    outcome = Outcome(sensitivity=comparator.least_sensitivity)
    checker: _EntrywiseCheck | ProjectionCheck
    if _is_small(rules):
        checker = _EntrywiseCheck(comparator, modes)
    else:
        checker = ProjectionCheck(comparator, modes, rng)
    start = perf_counter()
    comparator.values.value()
    seconds = (perf_counter() - start) * _RUNS_PER_INPUT * len(rules.leaves)
    show_progress = None if explain else False  # `None` leaves it to the duration
    zero_inputs, saturations = [], []
    with progress_bar(show_progress, "checking gradients", len(rules.leaves), seconds) as tick:
        for leaf in rules.leaves:
            faults, bounds = checker.check(leaf)
            sensitivity, name = bounds.sensitivity, rules.inputs.names[leaf]
            is_coarse = sensitivity > comparator.target_sensitivity
            is_saturated = False
            if is_coarse and _is_zero(comparator, modes[0], leaf, rng):
                sensitivity = worst_ratio(bounds.errors, natural_size(rules, leaf))
                is_excused = bounds.errors.max() <= comparator.options.atol
                is_saturated = not (faults or is_excused) and _is_saturated(comparator.values, leaf)
                if not faults and not is_saturated:
                    zero_inputs.append(name)
            if is_saturated:
                saturations.append(_saturation(name, bounds))
            if sensitivity > WORST_SENSITIVITY:
                outcome.unresolved = True
                outcome.doubts.append(_doubt(comparator, name, bounds))
            outcome.faults += faults
            outcome.sensitivity = max(outcome.sensitivity, sensitivity)
            if tick:
                tick()
    if saturations and len(saturations) + len(zero_inputs) == len(rules.leaves):
        outcome.doubts += saturations
        outcome.sensitivity = np.inf
    else:  # a closed gate does not spoil the check of all the rest
        outcome.notes += saturations
    if zero_inputs and not rules.function.nesting:
        outcome.notes.append(
            f"the derivative is zero in: {', '.join(zero_inputs)}. "
            "Errors there are relative to the value of f"
        )
        unused = len(zero_inputs) == len(rules.leaves) and not rules.function.harness.connected
        if unused and explain and _is_constant(comparator.values):
            outcome.doubts.append(
                "the result of f does not depend on the inputs, so there is nothing to check"
            )
    return outcome


def _is_zero(comparator: Comparator, mode: Mode, leaf: int, rng: np.random.Generator) -> bool:
    """Whether the rule gives nothing but zeros or its own rounding error."""
    rules = comparator.rules
    cotangent, direction = rules.random_cotangent(rng), rules.random_direction(rng, leaf)

    def at(shift: Direction | None) -> np.ndarray:
        if mode is Mode.REVERSE:
            return rules.vjp(cotangent, shift)[leaf]
        return rules.jvp(direction, shift)

    result = at(None)
    return not result.any() or rms(result) <= SIGNIFICANCE * rms(
        comparator.rounding_noise(result, at)
    )


def natural_size(problem: Problem, leaf: int) -> float:
    """The size against which errors are measured when the derivative itself is zero."""
    return max(rms(problem.y), 1.0) / max(problem.typical_sizes[leaf], 1.0)


def _is_saturated(problem: Problem, leaf: int) -> bool:
    """Whether f is in a tail, such as that of tanh, and not on a plateau, such as that of clip.

    Both look flat here. On the way to zero, a tail leaves its value by the last digits first.
    """
    x, changes = np.nan_to_num(problem.x[leaf], posinf=0, neginf=0), []
    for fraction in np.arange(1, 16) / 16:
        try:
            changes.append(
                np.abs(problem.value(problem.projected({leaf: -fraction * x})) - problem.y).max()
            )
        except RunError:
            return False
    moved = [change for change in changes if change]
    if len(moved) < 3 or moved != sorted(moved):
        return False
    return bool(moved[1] < problem.precision.epsilon**0.25 * moved[-1])


def _saturation(name: str, bounds: Bounds) -> str:
    return (
        f"differences cannot resolve the derivative in {name}: f is saturated here, and a slope "
        f"below {bounds.errors.max():.1g} is lost in the rounding of its value. Check at a point "
        "nearer to zero."
    )


def _is_constant(problem: Problem) -> bool:
    """Whether f has the same value far away, which tells an unused input from a step function."""
    for step in (-3, 3):
        shift = {leaf: step * (np.abs(x) + 1) for leaf, x in enumerate(problem.x)}
        try:
            value = problem.value(shift)
        except RunError:
            return False
        if not np.array_equal(value, problem.y):
            return False
    return True


def _doubt(comparator: Comparator, name: str, bounds: Bounds) -> str:
    if not np.isfinite(bounds.errors).all():
        reason = (
            "is not finite"
            if comparator.failure is None
            else f"raises ({described(comparator.failure)})"
        )
        return (
            f"some entries of {name} cannot be differenced: f {reason} or is not smooth on both "
            "sides. If it takes only constrained values, pass project=."
        )
    advice = "Check at a point where f is better conditioned"
    if comparator.values.precision.epsilon > 1e-10:
        advice = "Let f accept float64"
    return (
        f"the derivative in {name}, of size {rms(bounds.norms):.1g}, is lost in an uncertainty of "
        f"{bounds.errors.max():.1g}. {advice}, or pass reference=."
    )


def jacobian_blocks(vjp: Callable[[Vector], Sequence[Vector]], row_count: int) -> list[Vector]:
    """The Jacobian's block for each input, from any function from a cotangent to gradients."""
    rows = [vjp(unit_vector(row_count, row)) for row in range(row_count)]
    return [np.stack(parts) for parts in zip(*rows, strict=True)]


class _EntrywiseCheck:
    def __init__(self, comparator: Comparator, modes: Sequence[Mode]) -> None:
        self._comparator, self._modes = comparator, modes
        self._row_count = comparator.rules.outputs.size
        if Mode.REVERSE in modes:
            self._blocks = jacobian_blocks(comparator.rules.vjp, self._row_count)
        self._confirmations = 0

    def check(self, leaf: int) -> tuple[list[Fault], Bounds]:
        """The first fault of each mode in one input, its first kink, and bounds for the rest."""
        comparator = self._comparator
        positions = range(comparator.rules.inputs.sizes[leaf])
        directions, lengths = zip(*(comparator.column(leaf, j) for j in positions), strict=True)
        differences = [comparator.difference_along(direction) for direction in directions]
        analytic = {mode: [self._by_rule(mode, v) for v in directions] for mode in self._modes}
        first_mode = self._modes[0]
        norms = np.array([rms(c) * self._row_count**0.5 for c in analytic[first_mode]]) / lengths
        sizes = reference_norms(norms) * lengths
        faults: dict[Mode, Fault] = {}
        kink: Fault | None = None
        errors = np.zeros(len(positions))
        self._confirmations = 0
        for j in positions:
            if not any(v.any() for v in directions[j].values()):
                continue  # the constraint fixes this entry
            columns = {mode: analytic[mode][j] for mode in self._modes if mode not in faults}
            if any(self._is_unclear(c, differences[j], sizes[j]) for c in columns.values()):
                differences[j] = comparator.difference_along(directions[j], thorough=True)
            if kink is None and differences[j].kinks.any():
                row = int(differences[j].kinks.argmax())
                entry = differences[j].restricted([row])
                kink = evidence.kinked_entry(comparator, first_mode, leaf, j, row, entry)
            for mode, column in columns.items():
                fault_or_bound = self._judge(mode, leaf, j, column, differences[j])
                if isinstance(fault_or_bound, Fault):
                    faults[mode] = fault_or_bound
                else:
                    errors[j] = max(errors[j], fault_or_bound / lengths[j])
        reported, rows = [], range(self._row_count)
        for mode in self._modes:
            if mode in faults:
                excerpt = evidence.excerpt(
                    comparator, leaf, rows, positions, analytic[mode], differences
                )
                reported.append(replace(faults[mode], excerpt=excerpt))
        if kink:
            reported.append(kink)
        return reported, Bounds(errors, norms)

    def _by_rule(self, mode: Mode, direction: Direction) -> Vector:
        if mode is Mode.FORWARD:
            return self._comparator.rules.jvp(direction)
        return sum(self._blocks[leaf] @ vector for leaf, vector in direction.items())

    def _is_unclear(self, column: Vector, difference: Difference, size: float) -> bool:
        """Whether quick differences disagree with the rule, or are too coarse to confirm it."""
        gap, bar = self._comparator.compare(column, difference)
        is_coarse = SIGNIFICANCE * bar.max() > self._comparator.target_sensitivity * size
        return bool((gap > SIGNIFICANCE * bar).any() or is_coarse)

    def _judge(
        self, mode: Mode, leaf: int, position: int, column: Vector, difference: Difference
    ) -> Fault | float:
        """A fault, or the most by which an entry of the column can be off."""
        comparator = self._comparator
        has_tolerance = comparator.options.atol or comparator.options.rtol
        gap, bar = comparator.compare(column, difference)
        bounds = np.where(difference.kinks, 0, np.fmax(gap, SIGNIFICANCE * bar) + bar)
        suspects = np.flatnonzero((gap > SIGNIFICANCE * bar) & ~difference.jumps)
        worst_first = suspects[np.argsort(-gap[suspects] / bar[suspects] ** 0.5)]
        for row in map(int, worst_first):
            is_glaring = gap[row] > 1e3 * bar[row]
            if self._confirmations >= _MOST_CONFIRMATIONS and not (has_tolerance or is_glaring):
                continue
            self._confirmations += 1
            direction = comparator.column(leaf, position).direction
            cotangent = unit_vector(self._row_count, row)
            comparison = comparator.confirm(
                mode, cotangent, direction, difference.restricted([row])
            )
            if comparison.wrong:
                return evidence.wrong_entry(comparator, mode, leaf, position, row, comparison)
            bounds[row] = comparison.bound
        return float(bounds.max())
