"""What a derivative has to satisfy besides matching differences. Each compares it with itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from derivant._check import batching
from derivant._check.differences import rms
from derivant._check.evidence import number
from derivant._check.findings import Fault, Finding, Mode, Outcome
from derivant._check.gauge import norm
from derivant._check.problem import dot, widened
from derivant._check.trials import Control, Trial
from derivant._ir.specs import Array, epsilon
from derivant._util.text import described

_UNDEFINED_IN_TURN = 4


def holds(name: str, control: Control, modes: Sequence[Mode]) -> Outcome:
    """Empty if the property does not apply."""
    test, needed = _TESTS[name]
    problem = control.problem
    if name not in control.options.properties or not set(modes) >= set(needed):
        return Outcome()
    try:
        return test(control)
    except Exception as error:
        if "vmap" in name or problem.calculus.is_unsupported(error, forward=False):
            return Outcome(skipped={name: error})
        message = f"{_SITUATIONS.get(name, 'the rule')} raises {described(error)}"
        finding = Finding(name, message, problem.subject.title(Mode.REVERSE))
        return Outcome([Fault(finding, Mode.REVERSE, cause=error)])


def _determinism(control: Control) -> Outcome:
    problem, count = control.problem, len(control.problem.x)
    rounding, typical = problem.user_epsilon, problem.typical

    def twice(inputs: Sequence[Array], cotangents: Sequence[Array]) -> Sequence[Array]:
        pull = problem.subject.pullback(inputs)
        first = [g + 0 for g in pull(cotangents)]  # a rule may reuse its buffer
        return [*first, *pull(cotangents)]

    outcome = Outcome(tested=["determinism"])
    try:
        results = control.run(twice)
        first, second = problem.gradients(results[:count]), problem.gradients(results[count:])
    except Exception as error:
        outcome.notes.append(f"a second backward pass of one graph raises {described(error)}")
        first, second = control.gradients, problem.pull(control.cotangent)
    # An input whose gradient is all rounding error is measured against the others.
    size = max(np.abs(first[leaf]).max() * typical[leaf] for leaf in problem.leaves)
    jitter = 0.0
    for leaf in problem.leaves:
        gap = np.nan_to_num(np.abs(second[leaf] - first[leaf]), nan=np.inf)
        own = max(np.abs(first[leaf]).max(), size / typical[leaf] * rounding ** (1 / 3))
        if gap.max() > rounding ** (2 / 3) * own + control.options.jitter:
            trial = Trial("on a second backward pass", second, first)
            hint = "The backward pass changes what it saved, keeps state, or draws random numbers."
            fault = control.fault("determinism", trial, leaf, int(gap.argmax()), hint)
            return replace(outcome, faults=[fault])
        jitter = max(jitter, gap.max() / own if gap.any() else 0.0)
    if jitter:
        outcome.notes.append(f"jitter: two backward passes differ by {jitter:.1g} of the gradient")
    return outcome


def _linearity(control: Control) -> Outcome:
    outcome = _linearity_as_given(control)
    if outcome.faults and control.problem.precision.epsilon > epsilon():
        # Rounding can depend on the cotangent alone, as where a rule takes its logarithm.
        with suppress(Exception):
            wide = next(widened(control.problem.subject))
            if not (
                second := _linearity_as_given(Control(wide, control.options, control.rng))
            ).faults:
                return second
    return outcome


def _linearity_as_given(control: Control) -> Outcome:
    problem, u, gradients = control.problem, control.cotangent, control.gradients
    least = min((size for size in map(rms, gradients) if size), default=1.0)

    def trials() -> Iterator[Trial]:
        yield Trial("with a zero cotangent", problem.pull(0 * u), [0 * g for g in gradients])
        expected = [g - h for g, h in zip(gradients, problem.pull(control.other), strict=True)]
        yield Trial("with a difference of cotangents", problem.pull(u - control.other), expected)
        for factor in (-1024, 2.0**-20) if problem.user_epsilon < 1e-5 else (-4,):
            scaled = [g / factor for g in problem.pull(factor * u)]
            underflows = least * abs(factor) * problem.precision.epsilon < problem.precision.tiniest
            if not underflows and all(np.isfinite(g).all() for g in scaled):
                situation = f"per unit of a cotangent {factor:.3g} times as large"
                yield Trial(situation, scaled, gradients)

    hint = "A backward pass has to be linear in its cotangent: multiply by it, and do not clip."
    return control.judge("linearity", trials(), hint)


def _undefined(control: Control) -> Outcome:
    problem, subject, calculus = control.problem, control.problem.subject, control.problem.calculus
    every = range(len(problem.outputs.specs))
    chosen: list[Sequence[int]] = [every] if calculus.has_strides else []
    chosen += [[leaf] for leaf in every[:_UNDEFINED_IN_TURN] if len(every) > 1]
    if not chosen or (subject.rules and not subject.nesting):
        return Outcome()

    def trial(absent: Sequence[int]) -> Trial:
        def function(inputs: Sequence[Array]) -> Sequence[Array]:
            outputs = enumerate(subject.value(inputs))
            return [calculus.undefine(y) if leaf in absent else y for leaf, y in outputs]

        found = control.run(lambda xs, us: calculus.vjp(function, xs, nested=False)[1](us))
        zeroed = control.cotangent.copy()
        for leaf in absent:
            zeroed[problem.outputs.window(leaf)] = 0
        names = ", ".join(problem.outputs.names[leaf] for leaf in absent)
        situation = f"with no cotangent for {names}"
        return Trial(situation, problem.gradients(found), problem.pull(zeroed))

    hint = "An undefined cotangent has to act as zeros."
    return control.judge("undefined", map(trial, chosen), hint)


def _strides(control: Control) -> Outcome:
    problem, subject = control.problem, control.problem.subject
    if not problem.calculus.has_strides:
        return Outcome()

    def scattered(arrays: Sequence[Array]) -> Sequence[Array]:
        return list(map(problem.calculus.scatter, arrays))

    def trials() -> Iterator[Trial]:
        found = control.run(lambda xs, us: subject.pullback(xs)(scattered(us)))
        yield Trial("with a non-contiguous cotangent", problem.gradients(found), control.gradients)
        try:
            value = problem.outputs.join(control.run(lambda xs, _: subject.value(scattered(xs))))
        except Exception:
            return  # f itself wants its own layout
        if norm(value - problem.y) <= 16 * problem.user_epsilon * norm(problem.y):
            found = control.run(lambda xs, us: subject.pullback(scattered(xs))(us))
            yield Trial("with non-contiguous inputs", problem.gradients(found), control.gradients)

    hint = "The backward pass assumes a memory layout. Call .contiguous() first."
    return control.judge("strides", trials(), hint)


def _modes_agree(control: Control) -> Outcome:
    problem, u, title = control.problem, control.cotangent, control.problem.subject.title
    outcome = Outcome(tested=["agreement of modes"])
    for leaf in problem.leaves:
        direction = problem.random_direction(control.rng, leaf)
        tangent = problem.push(direction)
        forward, reverse = float(u @ tangent), dot(control.gradients, direction)
        terms = norm(u * tangent) + norm(control.gradients[leaf] * direction[leaf])
        excess = abs(forward - reverse) - (problem.user_epsilon**0.5 + control.options.rtol) * terms
        if excess <= 256 * problem.user_epsilon * norm(u * problem.y):
            continue
        margin = control.margin(forward, partial(problem.pair, Mode.FORWARD, u, direction))
        if excess > margin + norm(control.margins[leaf] * direction[leaf]):
            name = problem.inputs.names[leaf]
            message = (
                f"a random projection in {name} is {number(forward, reverse)} in "
                f"{title(Mode.FORWARD)}, but {number(reverse, forward)} in {title(Mode.REVERSE)}"
            )
            finding = Finding("modes", message, input=name, analytic=forward, numeric=reverse)
            return replace(outcome, faults=[Fault(finding, None, leaf)])
    return outcome


_REVERSE, _FORWARD = (Mode.REVERSE,), (Mode.FORWARD,)
_TESTS: dict[str, tuple[Callable[[Control], Outcome], tuple[Mode, ...]]] = {
    "determinism": (_determinism, _REVERSE),
    "linearity": (_linearity, _REVERSE),
    "undefined": (_undefined, _REVERSE),
    "strides": (_strides, _REVERSE),
    "vmap": (batching.reverse, _REVERSE),
    "forward vmap": (batching.forward, _FORWARD),
    "modes": (_modes_agree, _REVERSE + _FORWARD),
}
_SITUATIONS = {
    "undefined": "with an undefined cotangent, the backward pass",
    "strides": "with non-contiguous tensors, the backward pass",
}
