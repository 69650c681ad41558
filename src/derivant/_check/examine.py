"""All that is checked of one function at one order, short of finding the operation at fault."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from derivant._check.baseline import Baseline
from derivant._check.constraints import constrained, constraint_of
from derivant._check.differences import Vector, rms
from derivant._check.findings import (
    MISMATCHES,
    Fault,
    Finding,
    MalformedError,
    Mode,
    Outcome,
    RunError,
    ShapeChangedError,
)
from derivant._check.problem import Problem
from derivant._check.properties import check_property
from derivant._check.reference.compare import against_reference
from derivant._check.request import Options
from derivant._check.trusted import at_best_precision
from derivant._util.text import described

_REPEATABLE = 1e-3
"""Two calls of f may differ by this fraction."""


def examine(problem: Problem, options: Options) -> Outcome:
    rng = np.random.default_rng([options.seed, len(problem.function.nesting)])
    outcome = _check_values(problem)
    if outcome.doubts:
        return outcome
    wanted = [mode for mode in problem.function.modes if mode in options.modes]
    modes = [mode for mode in wanted if _mode_works(problem, mode, rng, outcome)]
    if not modes:
        return outcome
    baseline = Baseline(problem, options, rng)
    outcome.absorb(check_property("determinism", baseline, modes))
    if not outcome.has("determinism"):
        outcome.absorb(check_property("linearity", baseline, modes))
    numerics = _check_numbers(problem, modes, options, rng)
    outcome.absorb(numerics)
    outcome.tested = [*map(problem.function.title, modes), *outcome.tested]
    if outcome.has("determinism", "linearity"):
        return outcome
    properties = ["undefined"]
    # At a kink, each way to compute a derivative may choose another side.
    if not numerics.has("kink", "jump"):
        properties += ["strides", "vmap"]
    if not numerics.faults:
        properties += ["forward vmap", "modes"]
    for name in properties:
        outcome.absorb(check_property(name, baseline, modes))
    return outcome


def _check_values(problem: Problem) -> Outcome:
    """Whether f itself is finite, and the same on a second call."""
    row = _first_nonfinite(problem.y)
    if row is not None:
        place = problem.outputs.place_of(row)
        message = f"{place} is {problem.y[row]}"
        finding = Finding("nonfinite", message, output=place.name, output_index=place.indices)
        return Outcome([Fault(finding)], doubts=["the value of f is not finite"])
    change = rms(np.nan_to_num(problem.value() - problem.y, nan=np.inf)) / (rms(problem.y) or 1.0)
    if change > max(_REPEATABLE, 4 * problem.user_epsilon):
        return Outcome(
            doubts=[
                "f gives other values on each call, even with the random state replayed. "
                "Seed its randomness, or reset its state, inside f."
            ]
        )
    return Outcome(notes=[f"jitter: two calls of f differ by {change:.1g}"] if change else [])


def _first_nonfinite(vector: Vector) -> int | None:
    finite = np.isfinite(vector)
    return None if finite.all() else int(finite.argmin())


def _mode_works(problem: Problem, mode: Mode, rng: np.random.Generator, outcome: Outcome) -> bool:
    """Whether a mode gives finite, well-formed results. If not, `outcome` is told why."""
    title = problem.function.title(mode)
    try:
        finding = _nonfinite_derivative(problem, mode, rng)
    except RunError as failure:
        error = failure.cause
        if isinstance(error, ShapeChangedError):
            raise
        uses_forward = Mode.FORWARD in (mode, *problem.function.nesting)
        is_unsupported = problem.backend.is_unsupported(error, forward=uses_forward)
        if isinstance(error, MalformedError):
            fault = Fault(Finding(error.kind, str(error), title, input=error.name), mode)
        elif is_unsupported and not problem.function.uses_given_rules:
            outcome.skipped[title] = error
            return False
        else:
            fault = Fault(_finding_for_error(problem, error, title), mode, cause=error)
    else:
        if finding is None:
            return True
        if outcome.has("nonfinite"):
            return False  # already reported for the other mode
        fault = Fault(finding, mode)
    outcome.faults.append(fault)
    outcome.doubts.append(f"{title} gives nothing to compare")
    return False


def _finding_for_error(problem: Problem, error: Exception, title: str) -> Finding:
    if problem.backend.is_escape(error):
        message = (
            f"a differentiated value leaves the framework, which raises {type(error).__name__}"
        )
        return Finding("cut", message, title)
    # The frameworks catch some malformed gradients themselves, before `Problem` sees them.
    text, kind = str(error), "raises"
    if "number of gradients" in text or "same container (pytree) structure" in text:
        kind = "size"
    elif "returned an invalid gradient" in text or "must produce an output" in text:
        kind = "device" if "expected device" in text else "shape"
    return Finding(kind, f"differentiating raises {described(error)}", title)


def _nonfinite_derivative(problem: Problem, mode: Mode, rng: np.random.Generator) -> Finding | None:
    title = problem.function.title(mode)
    if mode is Mode.FORWARD:
        tangent = problem.jvp(problem.random_direction(rng))
        row = _first_nonfinite(tangent)
        if row is None:
            return None
        place = problem.outputs.place_of(row)
        message = f"the tangent of {place} is {tangent[row]}"
        finding = Finding("nonfinite", message, title, analytic=float(tangent[row]))
        return replace(finding, output=place.name, output_index=place.indices)
    for leaf, gradient in enumerate(problem.vjp(problem.random_cotangent(rng))):
        position = _first_nonfinite(gradient)
        if position is not None:
            place, value = problem.inputs.place(leaf, position), float(gradient[position])
            message = f"the gradient of {place} is {abs(value)}"
            finding = Finding("nonfinite", message, title, analytic=value)
            return replace(finding, input=place.name, index=place.indices)
    return None


def _check_numbers(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    """An input that fails, and lies on a known constraint, is tried again along that alone."""
    compare = at_best_precision if problem.function.reference is None else against_reference
    outcome = compare(problem, modes, options, rng)
    wrong = {fault.leaf for fault in outcome.faults if fault.finding.kind in MISMATCHES}
    if not wrong or problem.function.project is not None:
        return outcome
    constraints = {
        leaf: constraint
        for leaf in range(problem.function.primal_count)
        if leaf in wrong and (constraint := constraint_of(problem, leaf))
    }
    if not constraints:
        return outcome
    second = compare(Problem(constrained(problem.function, constraints)), modes, options, rng)
    if second.doubts or any(fault.leaf in constraints for fault in second.faults):
        return outcome
    for leaf, constraint in constraints.items():
        fault = next(fault for fault in outcome.faults if fault.leaf == leaf)
        finding = fault.finding
        message = (
            f"the rule holds on {constraint.directions} of {finding.input} only: {finding.message}"
        )
        finding = replace(finding, kind="constraint", message=message, hint=constraint.hint)
        second.faults.append(Fault(finding, fault.mode, leaf))
    return second
