"""What a derivative has to satisfy besides matching differences.

Each test runs it in unusual circumstances, and compares the result with that of the usual run.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from derivant._backends.check import FlatFunction
from derivant._check.coordinates import Direction, dot
from derivant._check.differences import Vector, norm, rms
from derivant._check.evidence import format_number
from derivant._check.findings import Fault, Finding, Mode, Outcome, RunError
from derivant._check.problem import Problem, widened
from derivant._check.request import Options
from derivant._ir.specs import Array, Spec, epsilon
from derivant._util.text import described

_MOST_UNDEFINED = 4
"""How many outputs are each tested with no cotangent."""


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

    def judge(self, kind: str, trials: Iterable[Trial], hint: str) -> Outcome:
        """A fault for the first trial whose gap rounding cannot explain."""
        tolerance = self.problem.user_epsilon**0.5
        for trial in trials:
            for leaf in self.problem.leaves:
                expected = trial.expected[leaf]
                gap = np.nan_to_num(np.abs(trial.actual[leaf] - expected), nan=np.inf)
                size = max(rms(expected), rms(self.gradients[leaf])) + np.abs(expected)
                excess = gap - tolerance * size
                if (excess > 0).any() and (excess > self.margins[leaf]).any():
                    fault = self.fault(kind, trial, leaf, int(excess.argmax()), hint)
                    return Outcome([fault], tested=[kind])
        return Outcome(tested=[kind])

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


def check_property(name: str, baseline: Baseline, modes: Sequence[Mode]) -> Outcome:
    """The outcome is empty if the property does not apply."""
    problem, test = baseline.problem, _TESTS[name]
    if name not in baseline.options.properties or not set(modes) >= test.modes:
        return Outcome()
    try:
        return test.run(baseline)
    except RunError as failure:
        error = failure.cause
    if "vmap" in name or problem.backend.is_unsupported(error, forward=False):
        return Outcome(skipped={name: error})
    message = f"{test.what_raises} raises {described(error)}"
    finding = Finding(name, message, problem.function.title(Mode.REVERSE))
    return Outcome([Fault(finding, Mode.REVERSE, cause=error)])


def _determinism(baseline: Baseline) -> Outcome:
    problem, count = baseline.problem, len(baseline.problem.x)
    rounding, typical = problem.user_epsilon, problem.typical_sizes

    def twice(inputs: Sequence[Array], cotangents: Sequence[Array]) -> Sequence[Array]:
        pullback = problem.function.pullback(inputs)
        first = [g + 0 for g in pullback(cotangents)]  # copies, as a rule may reuse its buffer
        return [*first, *pullback(cotangents)]

    outcome = Outcome(tested=["determinism"])
    try:
        results = baseline.run(twice)
        first = problem.read_gradients(results[:count])
        second = problem.read_gradients(results[count:])
    except RunError as error:
        outcome.notes.append(f"a second backward pass of one graph raises {described(error.cause)}")
        first, second = baseline.gradients, problem.vjp(baseline.cotangent)
    # An input whose gradient is all rounding error is measured against the others.
    largest = max(np.abs(first[leaf]).max() * typical[leaf] for leaf in problem.leaves)
    jitter = 0.0
    for leaf in problem.leaves:
        gap = np.nan_to_num(np.abs(second[leaf] - first[leaf]), nan=np.inf)
        size = max(np.abs(first[leaf]).max(), largest / typical[leaf] * rounding ** (1 / 3))
        if gap.max() > rounding ** (2 / 3) * size + baseline.options.nondet_tol:
            trial = Trial("on a second backward pass", second, first)
            hint = "The backward pass changes what it saved, keeps state, or draws random numbers."
            fault = baseline.fault("determinism", trial, leaf, int(gap.argmax()), hint)
            return replace(outcome, faults=[fault])
        if gap.any():
            jitter = max(jitter, gap.max() / size)
    if jitter:
        outcome.notes.append(f"jitter: two backward passes differ by {jitter:.1g} of the gradient")
    return outcome


def _linearity(baseline: Baseline) -> Outcome:
    outcome = _linearity_as_given(baseline)
    if not outcome.faults or baseline.problem.precision.epsilon <= epsilon():
        return outcome
    # Rounding can depend on the cotangent alone, as where a rule takes its logarithm.
    wide = next(widened(baseline.problem.function), None)
    if wide is None:
        return outcome
    try:
        in_float64 = _linearity_as_given(Baseline(wide, baseline.options, baseline.rng))
    except RunError:  # the rule insists on its dtype
        return outcome
    return outcome if in_float64.faults else in_float64


def _linearity_as_given(baseline: Baseline) -> Outcome:
    problem, u, gradients = baseline.problem, baseline.cotangent, baseline.gradients
    least = min((size for size in map(rms, gradients) if size), default=1.0)

    def trials() -> Iterator[Trial]:
        yield Trial("with a zero cotangent", problem.vjp(0 * u), [0 * g for g in gradients])
        other = baseline.other_cotangent
        expected = [g - h for g, h in zip(gradients, problem.vjp(other), strict=True)]
        yield Trial("with a difference of cotangents", problem.vjp(u - other), expected)
        factors = (-1024, 2.0**-20) if problem.user_epsilon < 1e-5 else (-4,)
        for factor in factors:
            scaled = [g / factor for g in problem.vjp(factor * u)]
            underflows = least * abs(factor) * problem.precision.epsilon < problem.precision.tiniest
            if not underflows and all(np.isfinite(g).all() for g in scaled):
                situation = f"per unit of a cotangent {factor:.3g} times as large"
                yield Trial(situation, scaled, gradients)

    hint = "A backward pass has to be linear in its cotangent: multiply by it, and do not clip."
    return baseline.judge("linearity", trials(), hint)


def _undefined(baseline: Baseline) -> Outcome:
    problem = baseline.problem
    checked, backend = problem.function, problem.backend
    leaves = range(len(problem.outputs.specs))
    chosen: list[Sequence[int]] = []  # the outputs that have no cotangent, in each trial
    if backend.has_strides:
        chosen.append(leaves)
    if len(leaves) > 1:
        chosen += [[leaf] for leaf in leaves[:_MOST_UNDEFINED]]
    if not chosen or checked.uses_given_rules:
        return Outcome()

    def trial(absent: Sequence[int]) -> Trial:
        def function(inputs: Sequence[Array]) -> Sequence[Array]:
            outputs = enumerate(checked.value(inputs))
            return [backend.without_cotangent(y) if leaf in absent else y for leaf, y in outputs]

        def backward(inputs: Sequence[Array], cotangents: Sequence[Array]) -> Sequence[Array]:
            _, pullback = backend.vjp(function, inputs, nested=False)
            return pullback(cotangents)

        results = baseline.run(backward)
        zeroed = baseline.cotangent.copy()
        for leaf in absent:
            zeroed[problem.outputs.window(leaf)] = 0
        names = ", ".join(problem.outputs.names[leaf] for leaf in absent)
        situation = f"with no cotangent for {names}"
        return Trial(situation, problem.read_gradients(results), problem.vjp(zeroed))

    hint = "An undefined cotangent has to act as zeros."
    return baseline.judge("undefined", map(trial, chosen), hint)


def _strides(baseline: Baseline) -> Outcome:
    problem, checked = baseline.problem, baseline.problem.function
    if not problem.backend.has_strides:
        return Outcome()

    def with_gaps(arrays: Sequence[Array]) -> Sequence[Array]:
        return list(map(problem.backend.noncontiguous, arrays))

    def trials() -> Iterator[Trial]:
        results = baseline.run(lambda xs, us: checked.pullback(xs)(with_gaps(us)))
        yield baseline.trial("with a non-contiguous cotangent", results)
        try:
            value = problem.read_outputs(baseline.run(lambda xs, _: checked.value(with_gaps(xs))))
        except RunError:
            return  # f itself wants its own layout
        if norm(value - problem.y) <= 16 * problem.user_epsilon * norm(problem.y):
            results = baseline.run(lambda xs, us: checked.pullback(with_gaps(xs))(us))
            yield baseline.trial("with non-contiguous inputs", results)

    hint = "The backward pass assumes a memory layout. Call .contiguous() first."
    return baseline.judge("strides", trials(), hint)


def _modes_agree(baseline: Baseline) -> Outcome:
    problem, u, title = baseline.problem, baseline.cotangent, baseline.problem.function.title
    outcome = Outcome(tested=["agreement of modes"])
    for leaf in problem.leaves:
        direction = problem.random_direction(baseline.rng, leaf)
        tangent = problem.jvp(direction)
        forward, reverse = float(u @ tangent), dot(baseline.gradients, direction)
        terms = norm(u * tangent) + norm(baseline.gradients[leaf] * direction[leaf])
        tolerance = (problem.user_epsilon**0.5 + baseline.options.rtol) * terms
        excess = abs(forward - reverse) - tolerance
        if excess <= 256 * problem.user_epsilon * norm(u * problem.y):
            continue
        margin = baseline.margin(forward, partial(problem.bilinear, Mode.FORWARD, u, direction))
        if excess > margin + norm(baseline.margins[leaf] * direction[leaf]):
            name = problem.inputs.names[leaf]
            message = (
                f"a random projection in {name} "
                f"is {format_number(forward, reverse)} in {title(Mode.FORWARD)}, "
                f"but {format_number(reverse, forward)} in {title(Mode.REVERSE)}"
            )
            finding = Finding("modes", message, input=name, analytic=forward, numeric=reverse)
            return replace(outcome, faults=[Fault(finding, None, leaf)])
    return outcome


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


def _reverse_vmap(baseline: Baseline) -> Outcome:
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

    def trials() -> Iterator[Trial]:
        first, second = _run_stacked(problem, over_cotangents, *seeds)
        situation = "under vmap over cotangents"
        yield Trial(situation, problem.read_gradients(first), problem.vjp(other))
        yield baseline.trial(situation, second)
        points = problem.arrays(problem.nearby(1 / 64, seed=0)), problem.arrays()
        members = ([*x, *u] for x, u in zip(points, seeds, strict=True))
        try:
            _, second = _run_stacked(problem, over_inputs, *members)
        except RunError:
            return  # f itself cannot be mapped
        yield baseline.trial("under vmap over inputs", second)

    return baseline.judge("vmap", trials(), "A batching rule mixes up the samples.")


def _forward_vmap(baseline: Baseline) -> Outcome:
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
            return Outcome([Fault(finding, Mode.FORWARD)], tested=["vmap"])
    return Outcome(tested=["vmap"])


class _PropertyTest(NamedTuple):
    run: Callable[[Baseline], Outcome]
    modes: set[Mode]
    """Those that it needs."""
    what_raises: str = "the rule"


_TESTS = {
    "determinism": _PropertyTest(_determinism, {Mode.REVERSE}),
    "linearity": _PropertyTest(_linearity, {Mode.REVERSE}),
    "undefined": _PropertyTest(
        _undefined, {Mode.REVERSE}, "with an undefined cotangent, the backward pass"
    ),
    "strides": _PropertyTest(
        _strides, {Mode.REVERSE}, "with non-contiguous tensors, the backward pass"
    ),
    "vmap": _PropertyTest(_reverse_vmap, {Mode.REVERSE}),
    "forward vmap": _PropertyTest(_forward_vmap, {Mode.FORWARD}),
    "modes": _PropertyTest(_modes_agree, {Mode.REVERSE, Mode.FORWARD}),
}
