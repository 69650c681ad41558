"""What a derivative has to satisfy besides matching differences.

Each test runs it in unusual circumstances, and compares the result with that of the usual run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from derivant._check.baseline import Baseline, Trial
from derivant._check.batching import check_forward_vmap, check_reverse_vmap
from derivant._check.coordinates import dot
from derivant._check.differences import norm, rms
from derivant._check.evidence import format_number
from derivant._check.findings import Fault, Finding, Mode, Outcome, RunError
from derivant._check.problem import widened
from derivant._check.strides import check_strides
from derivant._ir.specs import Array, epsilon
from derivant._util.text import described

_MOST_UNDEFINED = 4
"""How many outputs are each tested with no cotangent."""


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
        # A value near zero may be left from a sum with 1, as a confident cross-entropy is.
        is_below_rounding = terms < problem.precision.epsilon * norm(u)
        if is_below_rounding or excess <= 256 * problem.user_epsilon * norm(u * problem.y):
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
        check_strides, {Mode.REVERSE}, "with non-contiguous tensors, the backward pass"
    ),
    "vmap": _PropertyTest(check_reverse_vmap, {Mode.REVERSE}),
    "forward vmap": _PropertyTest(check_forward_vmap, {Mode.FORWARD}),
    "modes": _PropertyTest(_modes_agree, {Mode.REVERSE, Mode.FORWARD}),
}
