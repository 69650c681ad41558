"""Everything that is checked of one subject, at one order, short of finding who is to blame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from derivant._check.differences import Vector, rms
from derivant._check.findings import MISMATCHES, Fault, Finding, Mode, Outcome, entry
from derivant._check.gauge import ShapeChangedError
from derivant._check.options import Options
from derivant._check.precision import at_best_precision
from derivant._check.problem import Problem
from derivant._check.properties import holds
from derivant._check.reference import against_reference
from derivant._check.rows import MalformedError
from derivant._check.trials import Control
from derivant._ir.specs import Array
from derivant._util.text import described

_REPEATABLE = 1e-3


def examine(problem: Problem, options: Options) -> Outcome:
    rng = np.random.default_rng([options.seed, len(problem.subject.nesting)])
    if (outcome := _values(problem)).doubts:
        return outcome
    modes = [mode for mode in problem.subject.modes if mode in options.modes]
    modes = [mode for mode in modes if _runs(problem, mode, rng, outcome)]
    if not modes:
        return outcome
    control = Control(problem, options, rng)
    outcome.absorb(holds("determinism", control, modes))
    if not outcome.has("determinism"):
        outcome.absorb(holds("linearity", control, modes))
    numerics = _numerics(problem, modes, options, rng)
    outcome.absorb(numerics)
    outcome.tested[:0] = map(problem.subject.title, modes)
    if outcome.has("determinism", "linearity"):
        return outcome
    # At a kink, each way to compute a derivative may choose another side.
    rest = ["undefined"] if numerics.has("kink", "jump") else ["undefined", "strides", "vmap"]
    for name in rest if numerics.faults else [*rest, "forward vmap", "modes"]:
        outcome.absorb(holds(name, control, modes))
    return outcome


def _values(problem: Problem) -> Outcome:
    if (row := _first_nonfinite(problem.y)) is not None:
        place = problem.outputs.place_of(row)
        message = f"{entry(place)} is {problem.y[row]}"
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


def _runs(problem: Problem, mode: Mode, rng: np.random.Generator, outcome: Outcome) -> bool:
    """Whether a mode gives finite, well-formed results. If not, `outcome` is told why."""
    title = problem.subject.title(mode)
    try:
        finding = _nonfinite_derivative(problem, mode, rng)
    except ShapeChangedError:
        raise
    except MalformedError as error:
        fault = Fault(Finding(error.kind, str(error), title, input=error.name), mode)
    except Exception as error:
        given = problem.subject.rules and not problem.subject.nesting
        if not given and problem.calculus.is_unsupported(error, forward=mode is Mode.FORWARD):
            outcome.skipped[title] = error
            return False
        fault = Fault(_raised(problem, error, title), mode, cause=error)
    else:
        if finding is None:
            return True
        if outcome.has("nonfinite"):
            return False  # the other mode has said it
        fault = Fault(finding, mode)
    outcome.faults.append(fault)
    outcome.doubts.append(f"{title} gives nothing to compare")
    return False


def _raised(problem: Problem, error: Exception, title: str) -> Finding:
    if problem.calculus.is_escape(error):
        message = (
            f"a differentiated value leaves the framework, which raises {type(error).__name__}"
        )
        return Finding("cut", message, title)
    # The frameworks make some of the checks of `require_alike` themselves.
    text, kind = str(error), "raises"
    if "number of gradients" in text or "same container (pytree) structure" in text:
        kind = "size"
    elif "returned an invalid gradient" in text or "must produce an output" in text:
        kind = "device" if "expected device" in text else "shape"
    return Finding(kind, f"differentiating raises {described(error)}", title)


def _nonfinite_derivative(problem: Problem, mode: Mode, rng: np.random.Generator) -> Finding | None:
    title = problem.subject.title(mode)
    if mode is Mode.FORWARD:
        tangent = problem.push(problem.random_direction(rng))
        if (row := _first_nonfinite(tangent)) is None:
            return None
        place = problem.outputs.place_of(row)
        message = f"the tangent of {entry(place)} is {tangent[row]}"
        finding = Finding("nonfinite", message, title, analytic=float(tangent[row]))
        return replace(finding, output=place.name, output_index=place.indices)
    for leaf, gradient in enumerate(problem.pull(problem.random_cotangent(rng))):
        if (position := _first_nonfinite(gradient)) is not None:
            place, value = problem.inputs.place(leaf, position), float(gradient[position])
            message = f"the gradient of {entry(place)} is {abs(value)}"
            finding = Finding("nonfinite", message, title, analytic=value)
            return replace(finding, input=place.name, index=place.indices)
    return None


def _numerics(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    compare = at_best_precision if problem.subject.reference is None else against_reference
    outcome = compare(problem, modes, options, rng)
    wrong = {fault.leaf for fault in outcome.faults if fault.finding.kind in MISMATCHES}
    count = len(problem.subject.undifferentiated().inputs)
    symmetric = [leaf for leaf in range(count) if leaf in wrong and _is_symmetric(problem, leaf)]
    if not symmetric or problem.subject.project is not None:
        return outcome

    def symmetrise(directions: Sequence[Array]) -> Sequence[Array]:
        return [
            (v + v.swapaxes(-1, -2).conj()) / 2 if leaf in symmetric else v
            for leaf, v in enumerate(directions)
        ]

    second = compare(Problem(replace(problem.subject, project=symmetrise)), modes, options, rng)
    if second.doubts or any(fault.leaf in symmetric for fault in second.faults):
        return outcome
    for leaf in symmetric:
        finding = next(fault.finding for fault in outcome.faults if fault.leaf == leaf)
        message = (
            f"the rule holds on symmetric directions of {finding.input} only: {finding.message}"
        )
        hint = "If f is meant for symmetric matrices, pass project=lambda v: (v + v.mT.conj()) / 2."
        second.faults.append(Fault(replace(finding, kind="constraint", message=message, hint=hint)))
    return second


def _is_symmetric(problem: Problem, leaf: int) -> bool:
    x = problem.inputs.values(leaf, problem.x[leaf])
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or x.shape[-1] < 2:
        return False
    gap = np.abs(x - x.swapaxes(-1, -2).conj()).max()
    return bool(gap <= 16 * problem.user_epsilon * np.abs(x).max())
