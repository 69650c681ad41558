"""Where the NaN or infinity that reaches the result was born.

Operations are healed, so that they give finite values and gradients, and bisection finds the one
that has to be. Those whose NaN is masked later never need it.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

import numpy as np

from derivant._backends.check import InterceptedCall
from derivant._check.culprit import Culprit
from derivant._check.findings import Mode
from derivant._check.problem import Problem
from derivant._check.tape import Key, tampered, watch
from derivant._ir.specs import Array

_MASKED = (
    "Its value is not finite, and a later `where` or mask hides that from the result but not from "
    "the gradient. Make its input safe first."
)


def birthplace(problem: Problem, mode: Mode | None) -> Culprit | None:
    """For a value if `mode` is `None`, and otherwise for a first derivative in reverse mode."""
    calculus, calls, births, carriers = problem.calculus, dict[Key, InterceptedCall](), [], []

    def is_finite(arrays: Sequence[Array]) -> bool:
        return all(np.isfinite(calculus.core.to_numpy(x)).all() for x in arrays)

    def note(key: Key, call: InterceptedCall) -> Sequence[Array]:
        calls[key], clean = call._replace(inputs=()), is_finite(call.inputs)
        outputs = call.run(call.inputs)
        if not is_finite(outputs):
            carriers.append(key)
            births.extend([key] if clean else [])
        return outputs

    watch(problem, note)

    def cured(values: Collection[Key], gradients: Collection[Key] = ()) -> bool:
        values, gradients = set(values), set(gradients)

        def heal(key: Key, call: InterceptedCall) -> Sequence[Array]:
            inputs = call.inputs
            outputs = call.run(
                list(map(calculus.heal_gradient, inputs)) if key in gradients else inputs
            )
            return list(map(calculus.heal, outputs)) if key in values else outputs

        if mode is None:
            return is_finite(watch(problem, heal))
        healed = Problem(tampered(problem.subject, heal))
        cotangent = healed.random_cotangent(np.random.default_rng(0))
        return all(np.isfinite(gradient).all() for gradient in healed.pull(cotangent))

    if mode is None:
        # Failing a clean birth, the first operation that has to be healed.
        key = _needed(births[::-1], cured) or _needed(carriers, cured)
        return key and Culprit.of(calls[key], "Its result is the first that is not finite.")
    if key := _needed(births[::-1], lambda keys: cured(keys, keys)):
        return Culprit.of(calls[key], _MASKED)
    backward = [key for key, call in reversed(calls.items()) if any(call.active)]
    key = _needed(backward, lambda keys: cured(births, keys))
    return key and Culprit.of(calls[key], "Its derivative is not finite at the values that it saw.")


def _needed(keys: Sequence[Key], cured: Callable[[Sequence[Key]], bool]) -> Key | None:
    """The last of the fewest leading keys that cure the result."""
    if not keys or not cured(keys):
        return None
    count = bisect_left(range(len(keys)), True, key=lambda count: cured(keys[:count]))
    return keys[count - 1] if count else None
