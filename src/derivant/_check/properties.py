"""What a derivative has to satisfy besides matching differences. Each compares it with itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from derivant._check.differences import CLEARLY, Vector, rms
from derivant._check.evidence import number
from derivant._check.findings import Fault, Finding, Mode, Outcome, entry, first_line
from derivant._check.gauge import Gauge, norm
from derivant._check.options import Options
from derivant._check.problem import Problem, dot
from derivant._graph.specs import Array, Spec

_UNDEFINED_IN_TURN = 4


class _Trial(NamedTuple):
    situation: str
    found: Sequence[Vector]
    expected: Sequence[Vector]


class Properties:
    def __init__(self, problem: Problem, options: Options, rng: np.random.Generator) -> None:
        self._problem, self._subject, self._options, self._rng = (
            problem,
            problem.subject,
            options,
            rng,
        )
        self._gauge = Gauge(problem, problem, options)
        self._calculus, self._count = problem.calculus, len(problem.x)
        self._u, self._other = (problem.random_cotangent(rng) for _ in range(2))

    def test(self, name: str, modes: Sequence[Mode]) -> Outcome:
        """Empty if the property does not apply."""
        test, needed = _TESTS[name]
        if name not in self._options.properties or not set(modes) >= set(needed):
            return Outcome()
        try:
            return test(self)
        except Exception as error:
            if "vmap" in name or self._calculus.is_unsupported(error, forward=False):
                return Outcome(skipped={name: error})
            message = f"{_SITUATIONS.get(name, 'the rule')} raises {first_line(error)}"
            finding = Finding(name, message, self._subject.title(Mode.REVERSE))
            return Outcome([Fault(finding, Mode.REVERSE, cause=error)])

    @cached_property
    def _gradients(self) -> list[Vector]:
        return self._problem.pull(self._u)

    @cached_property
    def _noise(self) -> list[Vector]:
        problem = self._problem
        jitter = self._gauge.jitter(
            np.concatenate(self._gradients), lambda at: np.concatenate(problem.pull(self._u, at))
        )
        parts = np.split(jitter, problem.inputs.starts[1:-1])
        return [part + rms(part) for part in parts]

    def _run(
        self, program: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
    ) -> Sequence[Array]:
        """On the inputs and the cotangents."""
        problem, count = self._problem, self._count
        run = problem.prepare(lambda xs: program(xs[:count], xs[count:]), *problem.outputs.specs)
        return run([*problem.arrays(), *problem.outputs.split(self._u, dual=True)])

    def _judge(self, name: str, trials: Iterator[_Trial], hint: str) -> Outcome:
        tolerance = self._problem.user_epsilon**0.5
        for situation, found, expected in trials:
            for leaf in self._problem.leaves:
                gap = np.nan_to_num(np.abs(found[leaf] - expected[leaf]), nan=np.inf)
                allowed = tolerance * max(rms(expected[leaf]), rms(self._gradients[leaf]))
                allowed = allowed + tolerance * np.abs(expected[leaf])
                if (gap > allowed).any() and (
                    gap > allowed + 4 * CLEARLY * self._noise[leaf]
                ).any():
                    position = int(np.argmax(gap - allowed))
                    fault = self._fault(name, situation, leaf, position, found, expected, hint)
                    return Outcome([fault], tested=[name])
        return Outcome(tested=[name])

    def _fault(
        self,
        kind: str,
        situation: str,
        leaf: int,
        position: int,
        found: Sequence[Vector],
        expected: Sequence[Vector],
        hint: str,
    ) -> Fault:
        place = self._problem.inputs.place(leaf, position)
        a, b = float(found[leaf][position]), float(expected[leaf][position])
        message = (
            f"{situation}, the gradient of {entry(place)} is {number(a, b)}, not {number(b, a)}"
        )
        finding = Finding(kind, message, self._subject.title(Mode.REVERSE), hint=hint)
        finding = replace(finding, input=place.name, index=place.index, analytic=a, numeric=b)
        return Fault(finding, Mode.REVERSE, leaf)

    def determinism(self) -> Outcome:
        problem, count = self._problem, self._count

        def twice(inputs: Sequence[Array], cotangents: Sequence[Array]) -> Sequence[Array]:
            pull = self._subject.pullback(inputs)
            first = [g + 0 for g in pull(cotangents)]  # a rule may reuse its buffer
            return [*first, *pull(cotangents)]

        outcome = Outcome(tested=["determinism"])
        try:
            results = self._run(twice)
            first, second = problem.gradients(results[:count]), problem.gradients(results[count:])
        except Exception as error:
            outcome.notes.append(f"a second backward pass of one graph raises {first_line(error)}")
            first, second = self._gradients, problem.pull(self._u)
        # An input whose gradient is all rounding error is measured against the others.
        size = max(np.abs(first[leaf]).max() * problem.typical[leaf] for leaf in problem.leaves)
        jitter = 0.0
        for leaf in problem.leaves:
            gap = np.nan_to_num(np.abs(second[leaf] - first[leaf]), nan=np.inf)
            own = max(
                np.abs(first[leaf]).max(),
                size / problem.typical[leaf] * problem.user_epsilon ** (1 / 3),
            )
            if gap.max() > problem.user_epsilon ** (2 / 3) * own + self._options.jitter:
                hint = (
                    "The backward pass changes what it saved, keeps state, or draws random numbers."
                )
                situation = "on a second backward pass"
                fault = self._fault(
                    "determinism", situation, leaf, int(gap.argmax()), second, first, hint
                )
                return replace(outcome, faults=[fault])
            jitter = max(jitter, gap.max() / own if gap.any() else 0.0)
        if jitter:
            outcome.notes.append(
                f"jitter: two backward passes differ by {jitter:.1g} of the gradient"
            )
        return outcome

    def linearity(self) -> Outcome:
        problem, gradients = self._problem, self._gradients

        def trials() -> Iterator[_Trial]:
            yield _Trial(
                "with a zero cotangent", problem.pull(0 * self._u), [0 * g for g in gradients]
            )
            expected = [g - h for g, h in zip(gradients, problem.pull(self._other), strict=True)]
            yield _Trial(
                "with a difference of cotangents", problem.pull(self._u - self._other), expected
            )
            for factor in (-1024, 2.0**-20) if problem.user_epsilon < 1e-5 else (-4,):
                scaled = [g / factor for g in problem.pull(factor * self._u)]
                if all(np.isfinite(g).all() for g in scaled) and _in_range(
                    gradients, factor, problem
                ):
                    yield _Trial(
                        f"per unit of a cotangent {factor:.3g} times as large", scaled, gradients
                    )

        hint = "A backward pass has to be linear in its cotangent: multiply by it, and do not clip."
        return self._judge("linearity", trials(), hint)

    def undefined(self) -> Outcome:
        problem, subject, calculus = self._problem, self._subject, self._calculus
        every = range(len(problem.outputs.specs))
        if subject.rules and not subject.nesting:
            return Outcome()
        chosen = [every] if calculus.has_strides else []
        chosen += [[leaf] for leaf in every[:_UNDEFINED_IN_TURN] if len(every) > 1]

        def trial(absent: Sequence[int]) -> _Trial:
            def function(inputs: Sequence[Array]) -> Sequence[Array]:
                outputs = enumerate(subject.value(inputs))
                return [calculus.undefine(y) if leaf in absent else y for leaf, y in outputs]

            found = self._run(lambda xs, us: calculus.vjp(function, xs, nested=False)[1](us))
            zeroed = self._u.copy()
            for leaf in absent:
                zeroed[problem.outputs.window(leaf)] = 0
            names = ", ".join(problem.outputs.names[leaf] for leaf in absent)
            return _Trial(
                f"with no cotangent for {names}", problem.gradients(found), problem.pull(zeroed)
            )

        hint = "An undefined cotangent has to act as zeros."
        return self._judge("undefined", map(trial, chosen), hint) if chosen else Outcome()

    def strides(self) -> Outcome:
        problem, subject, scatter = self._problem, self._subject, self._calculus.scatter
        if not self._calculus.has_strides:
            return Outcome()

        def trials() -> Iterator[_Trial]:
            found = self._run(lambda xs, us: subject.pullback(xs)(list(map(scatter, us))))
            yield _Trial(
                "with a non-contiguous cotangent", problem.gradients(found), self._gradients
            )
            try:
                value = problem.outputs.join(
                    self._run(lambda xs, _: subject.value(list(map(scatter, xs))))
                )
            except Exception:
                return  # f itself wants its own layout
            if norm(value - problem.y) <= 16 * problem.user_epsilon * norm(problem.y):
                found = self._run(lambda xs, us: subject.pullback(list(map(scatter, xs)))(us))
                yield _Trial(
                    "with non-contiguous inputs", problem.gradients(found), self._gradients
                )

        hint = "The backward pass assumes a memory layout. Call .contiguous() first."
        return self._judge("strides", trials(), hint)

    def _stacked(
        self, program: Callable[[Sequence[Array]], Sequence[Array]], *members: Sequence[Array]
    ) -> list[list[Array]]:
        """Run a program of the inputs and then `members` stacked, and take its results apart."""
        calculus, problem = self._calculus, self._problem
        specs = [
            Spec((len(members), *spec.shape), spec.dtype) for spec in map(calculus.spec, members[0])
        ]
        stacks = [
            calculus.from_host(np.stack(list(map(calculus.to_host, arrays))), spec.dtype, arrays[0])
            for spec, *arrays in zip(specs, *members, strict=True)
        ]
        results = problem.prepare(program, *specs)([*problem.arrays(), *stacks])
        return [[result[i] for result in results] for i in range(len(members))]

    def vmap(self) -> Outcome:
        problem, subject, calculus, count = (
            self._problem,
            self._subject,
            self._calculus,
            self._count,
        )
        if calculus.name == "numpy":
            return Outcome()
        seeds = [problem.outputs.split(u, dual=True) for u in (self._other, self._u)]

        def trials() -> Iterator[_Trial]:
            found = self._stacked(
                lambda xs: calculus.vmap(subject.pullback(xs[:count]))(xs[count:]), *seeds
            )
            situation = "under vmap over cotangents"
            yield _Trial(situation, problem.gradients(found[0]), problem.pull(self._other))
            yield _Trial(situation, problem.gradients(found[1]), self._gradients)
            # The point goes second, because a faulty batching rule often gets the first right.
            points = problem.arrays(problem.nearby(1 / 64, 0)), problem.arrays()
            mapped = calculus.vmap(subject.derivative(Mode.REVERSE))
            try:
                found = self._stacked(
                    lambda xs: mapped(xs[count:]),
                    *([*x, *u] for x, u in zip(points, seeds, strict=True)),
                )
            except Exception:
                return  # f itself cannot be mapped
            yield _Trial("under vmap over inputs", problem.gradients(found[1]), self._gradients)

        return self._judge("vmap", trials(), "A batching rule mixes up the samples.")

    def forward_vmap(self) -> Outcome:
        problem, count = self._problem, self._count
        if self._calculus.name == "numpy":
            return Outcome()
        directions = [problem.random_direction(self._rng) for _ in range(2)]
        push = self._subject.derivative(Mode.FORWARD)
        found = self._stacked(
            lambda xs: self._calculus.vmap(lambda vs: push([*xs[:count], *vs]))(xs[count:]),
            *map(problem.tangents, directions),
        )
        outcome = Outcome(tested=["vmap"])
        for tangents, direction in zip(found, directions, strict=True):
            a, b = problem.outputs.join(tangents), problem.push(direction)
            gap, allowed = np.abs(a - b), problem.user_epsilon**0.5 * (np.abs(b) + rms(b))
            if not (gap <= allowed).all():
                noise = self._gauge.jitter(b, lambda at, v=direction: problem.push(v, at))  # type: ignore[misc]
                if not (fine := gap <= allowed + 4 * CLEARLY * (noise + rms(noise))).all():
                    row = int(fine.argmin())
                    message = (
                        f"under vmap over tangents, that of {entry(problem.outputs.place_of(row))} "
                        f"is {number(a[row], b[row])}, not {number(b[row], a[row])}"
                    )
                    finding = Finding("vmap", message, self._subject.title(Mode.FORWARD))
                    return replace(outcome, faults=[Fault(finding, Mode.FORWARD)])
        return outcome

    def modes(self) -> Outcome:
        problem, outcome = self._problem, Outcome(tested=["agreement of modes"])
        for leaf in problem.leaves:
            direction = problem.random_direction(self._rng, leaf)
            tangent = problem.push(direction)
            forward, reverse = float(self._u @ tangent), dot(self._gradients, direction)
            terms = norm(self._u * tangent) + norm(self._gradients[leaf] * direction[leaf])
            allowed = problem.user_epsilon**0.5 * terms + self._options.rtol * terms
            if abs(forward - reverse) <= allowed:
                continue
            noise = self._gauge.jitter(
                forward, lambda at, v=direction: problem.pair(Mode.FORWARD, self._u, v, at)
            )  # type: ignore[misc]
            if abs(forward - reverse) > allowed + 4 * CLEARLY * (
                noise + norm(self._noise[leaf] * direction[leaf])
            ):
                name = problem.inputs.names[leaf]
                message = (
                    f"a random projection in {name} is {number(forward, reverse)} in "
                    f"{self._subject.title(Mode.FORWARD)}, but {number(reverse, forward)} in "
                    f"{self._subject.title(Mode.REVERSE)}"
                )
                finding = Finding("modes", message, input=name, analytic=forward, numeric=reverse)
                return replace(outcome, faults=[Fault(finding, None, leaf)])
        return outcome


def _in_range(gradients: Sequence[Vector], factor: float, problem: Problem) -> bool:
    """Whether scaling them underflows nothing that matters."""
    least = min((size for size in map(rms, gradients) if size), default=1.0)
    return least * abs(factor) * problem.precision.epsilon > problem.precision.tiniest


_REVERSE, _FORWARD = (Mode.REVERSE,), (Mode.FORWARD,)
_TESTS: dict[str, tuple[Callable[[Properties], Outcome], tuple[Mode, ...]]] = {
    "determinism": (Properties.determinism, _REVERSE),
    "linearity": (Properties.linearity, _REVERSE),
    "undefined": (Properties.undefined, _REVERSE),
    "strides": (Properties.strides, _REVERSE),
    "vmap": (Properties.vmap, _REVERSE),
    "forward vmap": (Properties.forward_vmap, _FORWARD),
    "modes": (Properties.modes, _REVERSE + _FORWARD),
}
_SITUATIONS = {
    "undefined": "with an undefined cotangent, the backward pass",
    "strides": "with non-contiguous tensors, the backward pass",
}
