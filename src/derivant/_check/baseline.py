"""The usual backward pass, and the judging of unusual ones against it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from derivant._check.coordinates import Direction
from derivant._check.differences import Vector, rms
from derivant._check.evidence import format_number
from derivant._check.findings import Fault, Finding, Mode, Outcome
from derivant._check.problem import Problem
from derivant._check.request import Options
from derivant._ir.specs import Array


class Trial(NamedTuple):
    """The gradients of one unusual backward pass."""

    situation: str
    actual: Sequence[Vector]
    expected: Sequence[Vector]


class Baseline:
    """The usual backward pass at a random cotangent, and a second cotangent for trials."""

    def __init__(self, problem: Problem, options: Options, rng: np.random.Generator) -> None:
        self.problem, self.options, self.rng = problem, options, rng
        self.cotangent, self.other_cotangent = (problem.random_cotangent(rng) for _ in range(2))

    @cached_property
    def gradients(self) -> list[Vector]:
        return self.problem.vjp(self.cotangent)

    def margin(self, result: Vector, at: Callable[[Direction], Vector]) -> Vector:
        """How much of a gap in `result` its rounding error could explain."""
        epsilon = self.problem.user_epsilon
        size = min(64 * epsilon, max(4 * epsilon, 1e-5))
        # So many, because a result that is all rounding error is often exactly zero.
        return 8 * reduce(np.fmax, self.problem.changes_nearby(result, at, size, 24))

    @cached_property
    def margins(self) -> list[Vector]:
        """The margin of each input's gradient."""
        problem = self.problem
        margin = self.margin(
            np.concatenate(self.gradients),
            lambda at: np.concatenate(problem.vjp(self.cotangent, at)),
        )
        return [part + rms(part) for part in np.split(margin, problem.inputs.starts[1:-1])]

    def run(
        self, program: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
    ) -> Sequence[Array]:
        """Run a program of the primals and the cotangents."""
        problem, count = self.problem, len(self.problem.x)
        run = problem.prepare(lambda xs: program(xs[:count], xs[count:]), *problem.outputs.specs)
        return run([*problem.arrays(), *problem.outputs.split(self.cotangent, dual=True)])

    def trial(self, situation: str, results: Sequence[Array]) -> Trial:
        """For gradients that should equal the usual ones."""
        return Trial(situation, self.problem.read_gradients(results), self.gradients)

    def judge(self, kind: str, trials: Iterable[Trial], hint: str, name: str = "") -> Outcome:
        """A fault for the first trial whose gap rounding cannot explain.

        The trials are listed as tested under `name`, or else under their `kind`.
        """
        tolerance = self.problem.user_epsilon**0.5
        for trial in trials:
            for leaf in self.problem.leaves:
                expected = trial.expected[leaf]
                gap = np.nan_to_num(np.abs(trial.actual[leaf] - expected), nan=np.inf)
                size = max(rms(expected), rms(self.gradients[leaf])) + np.abs(expected)
                excess = gap - tolerance * size
                if (excess > 0).any() and (excess > self.margins[leaf]).any():
                    fault = self.fault(kind, trial, leaf, int(excess.argmax()), hint)
                    return Outcome([fault], tested=[name or kind])
        return Outcome(tested=[name or kind])

    def fault(self, kind: str, trial: Trial, leaf: int, position: int, hint: str) -> Fault:
        place = self.problem.inputs.place(leaf, position)
        actual = float(trial.actual[leaf][position])
        expected = float(trial.expected[leaf][position])
        message = (
            f"{trial.situation}, the gradient of {place} is {format_number(actual, expected)}, "
            f"not {format_number(expected, actual)}"
        )
        finding = Finding(kind, message, self.problem.function.title(Mode.REVERSE), hint=hint)
        finding = replace(
            finding, input=place.name, index=place.indices, analytic=actual, numeric=expected
        )
        return Fault(finding, Mode.REVERSE, leaf)
