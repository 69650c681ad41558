"""Whether a derivative is the same under vmap."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from derivant._backends.check import FlatFunction
from derivant._check.differences import rms
from derivant._check.evidence import number
from derivant._check.findings import Fault, Finding, Mode, Outcome, entry
from derivant._check.problem import Problem
from derivant._check.trials import Control, Trial
from derivant._ir.specs import Array, Spec


def _stacked(
    problem: Problem, program: FlatFunction, *members: Sequence[Array]
) -> list[list[Array]]:
    """Run a program of the inputs and then `members` stacked, and take its results apart."""
    calculus = problem.calculus
    specs = [Spec((len(members), *s.shape), s.dtype) for s in map(calculus.core.spec, members[0])]
    stacks = [
        calculus.from_host(
            np.stack(list(map(calculus.core.to_numpy, arrays))), spec.dtype, arrays[0]
        )
        for spec, *arrays in zip(specs, *members, strict=True)
    ]
    results = problem.prepare(program, *specs)([*problem.arrays(), *stacks])
    return [[result[i] for result in results] for i in range(len(members))]


def reverse(control: Control) -> Outcome:
    problem, subject = control.problem, control.problem.subject
    vmap, count = problem.calculus.vmap, len(problem.x)
    if not problem.calculus.transforms:
        return Outcome()
    seeds = [problem.outputs.split(u, dual=True) for u in (control.other, control.cotangent)]

    def trials() -> Iterator[Trial]:
        found = _stacked(problem, lambda xs: vmap(subject.pullback(xs[:count]))(xs[count:]), *seeds)
        situation = "under vmap over cotangents"
        yield Trial(situation, problem.gradients(found[0]), problem.pull(control.other))
        yield Trial(situation, problem.gradients(found[1]), control.gradients)
        # The point goes second, because a faulty batching rule often gets the first right.
        points = problem.arrays(problem.nearby(1 / 64, 0)), problem.arrays()
        members = ([*x, *u] for x, u in zip(points, seeds, strict=True))
        mapped = vmap(subject.derivative(Mode.REVERSE))
        try:
            found = _stacked(problem, lambda xs: mapped(xs[count:]), *members)
        except Exception:
            return  # f itself cannot be mapped
        yield Trial("under vmap over inputs", problem.gradients(found[1]), control.gradients)

    return control.judge("vmap", trials(), "A batching rule mixes up the samples.")


def forward(control: Control) -> Outcome:
    problem, count = control.problem, len(control.problem.x)
    if not problem.calculus.transforms:
        return Outcome()
    directions = [problem.random_direction(control.rng) for _ in range(2)]
    push = problem.subject.derivative(Mode.FORWARD)
    found = _stacked(
        problem,
        lambda xs: problem.calculus.vmap(lambda vs: push([*xs[:count], *vs]))(xs[count:]),
        *map(problem.tangents, directions),
    )
    for tangents, direction in zip(found, directions, strict=True):
        a, b = problem.outputs.join(tangents), problem.push(direction)
        excess = np.abs(a - b) - problem.user_epsilon**0.5 * (np.abs(b) + rms(b))
        if (excess <= 0).all():
            continue
        margin = control.margin(b, partial(problem.push, direction))
        if not (fine := excess <= margin + rms(margin)).all():
            row = int(fine.argmin())
            message = (
                f"under vmap over tangents, that of {entry(problem.outputs.place_of(row))} "
                f"is {number(a[row], b[row])}, not {number(b[row], a[row])}"
            )
            finding = Finding("vmap", message, problem.subject.title(Mode.FORWARD))
            return Outcome([Fault(finding, Mode.FORWARD)], tested=["vmap"])
    return Outcome(tested=["vmap"])
