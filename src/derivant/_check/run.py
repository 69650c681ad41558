"""A whole check: each order and nesting of modes, and the causes of what is found."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from derivant import _backends
from derivant._check import evidence, tape
from derivant._check.blame import Blame
from derivant._check.examine import examine
from derivant._check.findings import Fault, Finding, Mode, Outcome, RunError
from derivant._check.problem import CheckedFunction, Problem
from derivant._check.report import Report
from derivant._check.request import CheckRequest, Options, checked_function
from derivant._ir.specs import Array
from derivant._util.errors import BadValueError
from derivant._util.randomness import Randomness
from derivant._util.text import described

_FAULTS_SEARCHED_FOR_CUTS = 6
"""A few are enough, since one cut spoils the gradient of all that precedes it."""
_MOST_ORDER = 4


def run_check(request: CheckRequest) -> Report:
    """All runs, a reference's too, start from one random state, whatever other threads draw."""
    options = request.options
    if (order := options.orders.stop - 1) > _MOST_ORDER:
        raise BadValueError._at(
            options.call,
            f"the order is {order:,}, and the limit is {_MOST_ORDER}, since each order doubles the "
            "nestings of the two modes and makes each cost more",
            "check a lower order.",
        )
    with ExitStack() as stack:
        stack.enter_context(Randomness([]).replay())
        for framework in _backends.owners(request.args) or _backends.imported():
            stack.enter_context(_backends.for_check(framework.name).checking(options.call))
        checked, notes = checked_function(request)
        if not checked.backend.has_transforms and options.orders.stop > 2:
            raise BadValueError._at(
                options.call,
                "a NumPy function has no derivative of higher order to check",
                "check the gradient as a function of its own, with its own vjp=.",
            )
        try:
            with np.errstate(all="ignore"):
                return Report(_check_orders(checked, options, notes), checked.input_names)
        except RunError as error:
            cause = error.cause
        raise cause  # no stage expected it, so the user gets the exception itself


def _check_orders(checked: CheckedFunction, options: Options, notes: list[str]) -> Outcome:
    total, rng = Outcome(notes=notes), np.random.default_rng(options.seed)
    problems = [Problem(checked)]  # one for each nesting of modes at the present order
    for order in range(1, options.orders.stop):
        if order in options.orders:
            examined = [_examine_and_blame(problem, options) for problem in problems]
            problems = [problem for problem, _ in examined]
            for _, outcome in examined:
                total.absorb(outcome)
            if not any(outcome.tested or outcome.doubts for _, outcome in examined):
                total.doubts.append(_why_nothing_ran(order, total))
        if order + 1 == options.orders.stop:
            break
        if total.doubts or any(fault.finding.kind != "cut" for fault in total.faults):
            total.doubts.append(f"order {order + 1} was not tested, since order {order} fails")
            break
        problems = [
            derivative
            for problem in problems
            for derivative in _derivatives(problem, options, rng, total)
        ]
    return total


def _derivatives(
    problem: Problem, options: Options, rng: np.random.Generator, total: Outcome
) -> Iterator[Problem]:
    """The problems of the next order. Those that do not run are added to `total.skipped`."""
    for mode in problem.function.modes:
        if mode not in options.inner_modes or problem.function.title(mode) in total.skipped:
            continue
        checked = problem.differentiated(mode, rng)
        if options.cotangents is not None:
            checked = problem.function.differentiated(mode, _given_cotangents(problem, options))
        try:
            derivative = Problem(checked)
        except RunError as error:
            total.skipped |= {checked.title(outer): error.cause for outer in Mode}
        else:
            yield derivative


def _given_cotangents(problem: Problem, options: Options) -> list[Array]:
    backend, given = problem.backend, options.cotangents or ()
    shapes = [backend.core.spec(u).shape if backend.core.owns(u) else None for u in given]
    wanted = [spec.shape for spec in problem.outputs.specs]
    if shapes != wanted:
        raise BadValueError._at(
            options.call,
            f"grad_outputs has shapes {shapes}, and the differentiable outputs have {wanted}",
            "give one tensor like each such output, or leave grad_outputs out.",
        )
    pairs = zip(given, problem.outputs.specs, strict=True)
    return [backend.from_host(backend.core.to_numpy(u), spec.dtype, u) for u, spec in pairs]


def _why_nothing_ran(order: int, total: Outcome) -> str:
    text = f"f has no derivative of order {order} to check"
    if total.skipped:
        text += f": {described(next(iter(total.skipped.values())))}"
    if order == 1:
        text += " If an argument is not meant to be differentiated, name the others in wrt=."
    return text


def _examine_and_blame(
    problem: Problem, options: Options, *, suspect_cuts: bool = True
) -> tuple[Problem, Outcome]:
    """Also gives the problem to go on with, in which the cuts are constants if any is at fault."""
    outcome, blame = examine(problem, options), Blame(problem, options)
    if outcome.unresolved and not outcome.faults and options.explain:
        return problem, _with_cause_of_doubt(outcome, blame)
    outcome.faults = [evidence.with_seeds(problem, fault) for fault in outcome.faults]
    suspect_cuts = suspect_cuts and not outcome.cuts_are_judged
    first = outcome.faults[:_FAULTS_SEARCHED_FOR_CUTS]
    rest = outcome.faults[_FAULTS_SEARCHED_FOR_CUTS:]
    faults = blame.explain(first, suspect_cuts=suspect_cuts)
    # A cut with a cotangent was found behind a mismatch, which may have other causes too.
    if not any(fault.finding.kind == "cut" and fault.cotangent is not None for fault in faults):
        faults += blame.explain(rest, suspect_cuts=False)
        return problem, replace(outcome, faults=faults, notes=outcome.notes + blame.notes)
    # Check what remains once the cuts are constants, so that an intended cut hides no bug.
    try:
        held = Problem(tape.with_constant_results(problem.function, blame.cuts))
        held, second = _examine_and_blame(held, options, suspect_cuts=False)
    except RunError as error:
        doubt = f"the rest of the derivative could not be tested: {described(error.cause)}"
        return problem, replace(outcome, faults=faults + rest, doubts=[doubt])
    cuts = [fault for fault in faults if fault.finding.kind == "cut"]
    return held, replace(second, faults=cuts + second.faults, skipped=outcome.skipped)


def _with_cause_of_doubt(outcome: Outcome, blame: Blame) -> Outcome:
    """A doubt becomes a finding if an operation can be named for it."""
    doubt = Fault(Finding("undecided", outcome.doubts[0]))
    faults = [fault for fault in blame.explain([doubt], suspect_cuts=False) if fault.culprit]
    return replace(outcome, faults=faults)
