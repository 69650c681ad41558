"""Whether a derivative is the same under vmap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from derivant._backends.check import FlatFunction
from derivant._check.baseline import Baseline, Trial
from derivant._check.differences import rms
from derivant._check.evidence import format_number
from derivant._check.findings import VMAP_OVER_INPUTS, Fault, Finding, Mode, Outcome, RunError
from derivant._check.problem import Problem
from derivant._ir.specs import Array, Spec


def _run_stacked(
    problem: Problem, program: FlatFunction, *members: Sequence[Array]
) -> list[list[Array]]:
    """Run a program of the inputs and of the stacked `members`. Gives the results of each."""
    backend = problem.backend
    specs, stacks = [], []
    for arrays in zip(*members, strict=True):
        values = np.stack([backend.core.to_numpy(array) for array in arrays])
        dtype = backend.core.spec(arrays[0]).dtype
        specs.append(Spec(values.shape, dtype))
        stacks.append(backend.from_host(values, dtype, arrays[0]))
    results = problem.prepare(program, *specs)([*problem.arrays(), *stacks])
    return [[result[i] for result in results] for i in range(len(members))]


def check_reverse_vmap(baseline: Baseline) -> Outcome:
    problem, checked = baseline.problem, baseline.problem.function
    if not problem.backend.has_transforms:
        return Outcome()
    vmap, count, other = problem.backend.vmap, len(problem.x), baseline.other_cotangent
    # The usual case goes second, because a faulty batching rule often gets the first right.
    seeds = [problem.outputs.split(u, dual=True) for u in (other, baseline.cotangent)]

    def over_cotangents(arrays: Sequence[Array]) -> Sequence[Array]:
        return vmap(checked.pullback(arrays[:count]))(arrays[count:])

    def over_inputs(arrays: Sequence[Array]) -> Sequence[Array]:
        return vmap(checked.derivative(Mode.REVERSE))(arrays[count:])

    first, second = _run_stacked(problem, over_cotangents, *seeds)
    situation, name, skipped = "under vmap over cotangents", "vmap", {}
    trials = [
        Trial(situation, problem.read_gradients(first), problem.vjp(other)),
        baseline.trial(situation, second),
    ]
    points = problem.arrays(problem.nearby(1 / 64, seed=0)), problem.arrays()
    members = ([*x, *u] for x, u in zip(points, seeds, strict=True))
    try:
        _, second = _run_stacked(problem, over_inputs, *members)
    except RunError as error:  # f itself cannot be mapped
        name, skipped = "vmap over cotangents", {VMAP_OVER_INPUTS: error.cause}
    else:
        trials.append(baseline.trial("under vmap over inputs", second))
    outcome = baseline.judge("vmap", trials, "A batching rule mixes up the samples.", name)
    return replace(outcome, skipped=skipped)


def check_forward_vmap(baseline: Baseline) -> Outcome:
    problem, count = baseline.problem, len(baseline.problem.x)
    if not problem.backend.has_transforms:
        return Outcome()
    directions = [problem.random_direction(baseline.rng) for _ in range(2)]
    jvp = problem.function.derivative(Mode.FORWARD)

    def mapped(arrays: Sequence[Array]) -> Sequence[Array]:
        primals, tangents = arrays[:count], arrays[count:]
        return problem.backend.vmap(lambda vs: jvp([*primals, *vs]))(tangents)

    results = _run_stacked(problem, mapped, *map(problem.tangents, directions))
    for tangents, direction in zip(results, directions, strict=True):
        actual, expected = problem.read_outputs(tangents), problem.jvp(direction)
        tolerance = problem.user_epsilon**0.5 * (np.abs(expected) + rms(expected))
        excess = np.abs(actual - expected) - tolerance
        if (excess <= 0).all():
            continue
        margin = baseline.margin(expected, partial(problem.jvp, direction))
        agrees = excess <= margin + rms(margin)
        if not agrees.all():
            row = int(agrees.argmin())
            message = (
                f"under vmap over tangents, that of {problem.outputs.place_of(row)} "
                f"is {format_number(actual[row], expected[row])}, "
                f"not {format_number(expected[row], actual[row])}"
            )
            finding = Finding("vmap", message, problem.function.title(Mode.FORWARD))
            return Outcome([Fault(finding, Mode.FORWARD)], tested=["forward vmap"])
    return Outcome(tested=["forward vmap"])
