"""Finding the operation at which a NaN or an infinity arose."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

import numpy as np

from derivant._backends.check import InterceptedCall
from derivant._check import tape
from derivant._check.culprits import Culprit
from derivant._check.findings import Mode
from derivant._check.problem import Problem
from derivant._check.tape import CallId
from derivant._ir.specs import Array

_MASKED = (
    "Its value is not finite, and a later `where` or mask hides that from the result but not from "
    "the gradient. Make its input safe first."
)


def origin_of_nonfinite(problem: Problem, mode: Mode | None) -> Culprit | None:
    """Where a NaN or infinity arose: in the value if `mode` is `None`, or else in the gradient.

    Operations are repaired, so that they give finite values and gradients, and bisection finds the
    one that needs it. One whose NaN is masked later never does.
    """
    backend = problem.backend
    calls: dict[CallId, InterceptedCall] = {}
    nonfinite: list[CallId] = []  # the calls whose results are not finite
    sources: list[CallId] = []  # those of them whose inputs are finite

    def is_finite(arrays: Sequence[Array]) -> bool:
        return all(np.isfinite(backend.core.to_numpy(x)).all() for x in arrays)

    def note(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
        calls[call_id] = call._replace(inputs=())
        has_finite_inputs = is_finite(call.inputs)
        outputs = call.run(call.inputs)
        if not is_finite(outputs):
            nonfinite.append(call_id)
            if has_finite_inputs:
                sources.append(call_id)
        return outputs

    def is_cured(values: Collection[CallId], gradients: Collection[CallId] = ()) -> bool:
        """Whether the result is finite once these calls' values and gradients are repaired."""
        values, gradients = set(values), set(gradients)

        def repair(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
            inputs = call.inputs
            if call_id in gradients:
                inputs = list(map(backend.with_finite_gradient, inputs))
            outputs = call.run(inputs)
            return list(map(backend.with_finite_values, outputs)) if call_id in values else outputs

        if mode is None:
            return is_finite(tape.run_primal(problem, repair))
        repaired = Problem(tape.with_handler(problem.function, repair))
        cotangent = repaired.random_cotangent(np.random.default_rng(0))
        return all(np.isfinite(gradient).all() for gradient in repaired.vjp(cotangent))

    tape.run_primal(problem, note)
    if mode is None:
        origin = _last_needed(sources[::-1], is_cured) or _last_needed(nonfinite, is_cured)
        hint = "Its result is the first that is not finite."
    elif origin := _last_needed(sources[::-1], lambda ids: is_cured(ids, ids)):
        hint = _MASKED
    else:
        backward = [call_id for call_id, call in reversed(calls.items()) if any(call.active)]
        origin = _last_needed(backward, lambda ids: is_cured(sources, ids))
        hint = "Its derivative is not finite at the values that it saw."
    return Culprit.of(calls[origin], hint) if origin else None


def _last_needed(
    ids: Sequence[CallId], is_cured: Callable[[Sequence[CallId]], bool]
) -> CallId | None:
    """The last call in the shortest prefix of `ids` whose repair cures the result."""
    if not ids or not is_cured(ids):
        return None
    count = bisect_left(range(len(ids)), True, key=lambda count: is_cured(ids[:count]))
    return ids[count - 1] if count else None
