"""A whole check: each order and nesting, and the causes of what is found."""

from dataclasses import replace

import numpy as np

from derivant._check import tape
from derivant._check.blame import Blame
from derivant._check.examine import examine
from derivant._check.findings import Mode, Outcome
from derivant._check.options import Options
from derivant._check.problem import Problem
from derivant._check.report import Report
from derivant._check.subject import Subject
from derivant._ir.specs import Array
from derivant._util.errors import BadValueError
from derivant._util.text import described

_EXPLAINED = 6
"""How many faults are searched for a cut. One cut spoils the gradient of all that precedes it."""


def run(subject: Subject, options: Options, notes: list[str]) -> Report:
    total, rng = Outcome(notes=notes), np.random.default_rng(options.seed)
    with np.errstate(all="ignore"):
        problems = [Problem(subject)]
        for order in range(1, options.orders.stop):
            if order in options.orders:
                outcomes = [_examined(problem, options) for problem in problems]
                problems = [problem for problem, _ in outcomes]
                for _, outcome in outcomes:
                    total.absorb(outcome)
                if not any(outcome.tested or outcome.doubts for _, outcome in outcomes):
                    total.doubts.append(_nothing_ran(order, total))
            if order + 1 == options.orders.stop:
                break
            if total.doubts or any(fault.finding.kind != "cut" for fault in total.faults):
                total.doubts.append(f"order {order + 1} was not tested, since order {order} fails")
                break
            problems = [
                deeper for problem in problems for deeper in _deeper(problem, options, rng, total)
            ]
    return Report(total, subject.input_names)


def _deeper(
    problem: Problem, options: Options, rng: np.random.Generator, total: Outcome
) -> list[Problem]:
    found = []
    for mode in problem.subject.modes:
        if mode in options.inner_modes and problem.subject.title(mode) not in total.skipped:
            subject = problem.differentiated(mode, rng)
            if options.cotangents is not None:
                subject = problem.subject.differentiated(mode, _cotangents(problem, options))
            try:
                found.append(Problem(subject))
            except Exception as error:
                total.skipped |= {subject.title(outer): error for outer in Mode}
    return found


def _cotangents(problem: Problem, options: Options) -> list[Array]:
    calculus, given = problem.calculus, options.cotangents or ()
    shapes = [calculus.core.spec(u).shape if calculus.core.owns(u) else None for u in given]
    if shapes != (wanted := [spec.shape for spec in problem.outputs.specs]):
        raise BadValueError._at(
            options.call,
            f"grad_outputs has shapes {shapes}, and the differentiable outputs have {wanted}",
            "give one tensor like each such output, or leave grad_outputs out.",
        )
    pairs = zip(given, problem.outputs.specs, strict=True)
    return [calculus.from_host(calculus.core.to_numpy(u), spec.dtype, u) for u, spec in pairs]


def _nothing_ran(order: int, total: Outcome) -> str:
    reason = "".join(f": {described(error)}" for error in list(total.skipped.values())[:1])
    advice = " If an argument is not meant to be differentiated, name the others in wrt=."
    return f"f has no derivative of order {order} to check{reason}" + advice * (order == 1)


def _examined(problem: Problem, options: Options, *, cuts: bool = True) -> tuple[Problem, Outcome]:
    """Also gives the problem to go on with, in which the cuts are held if any is at fault."""
    outcome, blame = examine(problem, options), Blame(problem, options)
    first, rest = outcome.faults[:_EXPLAINED], outcome.faults[_EXPLAINED:]
    faults = [found for fault in first for found in blame.explain(fault, cuts=cuts)]
    if not any(fault.finding.kind == "cut" and not fault.cause for fault in faults):
        faults += [found for fault in rest for found in blame.explain(fault, cuts=False)]
        return problem, replace(outcome, faults=faults, notes=outcome.notes + blame.notes)
    # What remains once the cuts are constants, so that an intended cut hides no bug.
    lost = [fault for fault in faults if fault.finding.kind == "cut"]
    try:
        held = Problem(tape.holding(problem.subject, blame.cuts))
        held, second = _examined(held, options, cuts=False)
    except Exception as error:
        doubt = f"the rest of the derivative could not be tested: {described(error)}"
        return problem, replace(outcome, faults=faults + rest, doubts=[doubt])
    return held, replace(second, faults=lost + second.faults, skipped=outcome.skipped)
