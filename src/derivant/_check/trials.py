"""Running one backward pass in unusual circumstances, and comparing it with the usual one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from derivant._check.differences import Vector, rms
from derivant._check.evidence import number
from derivant._check.findings import Fault, Finding, Mode, Outcome, entry
from derivant._check.options import Options
from derivant._check.problem import Direction, Problem
from derivant._ir.specs import Array


class Trial(NamedTuple):
    situation: str
    found: Sequence[Vector]
    expected: Sequence[Vector]


class Control:
    """The usual backward pass, at a random cotangent."""

    def __init__(self, problem: Problem, options: Options, rng: np.random.Generator) -> None:
        self.problem, self.options, self.rng = problem, options, rng
        self.cotangent, self.other = (problem.random_cotangent(rng) for _ in range(2))

    @cached_property
    def gradients(self) -> list[Vector]:
        return self.problem.pull(self.cotangent)

    def margin(self, result: Vector, at: Callable[[Direction], Vector]) -> Vector:
        """How much of a gap in `result` its rounding error could explain."""
        epsilon = self.problem.user_epsilon
        size = min(64 * epsilon, max(4 * epsilon, 1e-5))
        # So many, because a result that is all rounding error is often exactly zero.
        return 8 * reduce(np.fmax, self.problem.moves(result, at, size, 24))

    @cached_property
    def margins(self) -> list[Vector]:
        """Those of the gradients."""
        problem = self.problem
        margin = self.margin(
            np.concatenate(self.gradients),
            lambda at: np.concatenate(problem.pull(self.cotangent, at)),
        )
        return [part + rms(part) for part in np.split(margin, problem.inputs.starts[1:-1])]

    def run(
        self, program: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
    ) -> Sequence[Array]:
        """On the inputs and the cotangents."""
        problem, count = self.problem, len(self.problem.x)
        run = problem.prepare(lambda xs: program(xs[:count], xs[count:]), *problem.outputs.specs)
        return run([*problem.arrays(), *problem.outputs.split(self.cotangent, dual=True)])

    def judge(self, kind: str, trials: Iterable[Trial], hint: str) -> Outcome:
        tolerance = self.problem.user_epsilon**0.5
        for trial in trials:
            for leaf in self.problem.leaves:
                expected = trial.expected[leaf]
                gap = np.nan_to_num(np.abs(trial.found[leaf] - expected), nan=np.inf)
                size = max(rms(expected), rms(self.gradients[leaf])) + np.abs(expected)
                excess = gap - tolerance * size
                if (excess > 0).any() and (excess > self.margins[leaf]).any():
                    fault = self.fault(kind, trial, leaf, int(excess.argmax()), hint)
                    return Outcome([fault], tested=[kind])
        return Outcome(tested=[kind])

    def fault(self, kind: str, trial: Trial, leaf: int, position: int, hint: str) -> Fault:
        place = self.problem.inputs.place(leaf, position)
        a, b = float(trial.found[leaf][position]), float(trial.expected[leaf][position])
        message = (
            f"{trial.situation}, the gradient of {entry(place)} is {number(a, b)}, "
            f"not {number(b, a)}"
        )
        finding = Finding(kind, message, self.problem.subject.title(Mode.REVERSE), hint=hint)
        finding = replace(finding, input=place.name, index=place.indices, analytic=a, numeric=b)
        return Fault(finding, Mode.REVERSE, leaf)
