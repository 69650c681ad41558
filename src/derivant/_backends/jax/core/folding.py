"""Finding the value of a tracer that `jit` computes from constants alone, such as a fixed index."""

from collections.abc import Sequence
from typing import Any

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import evaluate
from derivant._ir.specs import Array


def folded(array: Array) -> Array | None:
    values: dict[int, Array | None] = {}

    def fold(x: Array) -> Array | None:
        if not internals.is_tracer(x):
            return x
        if id(x) not in values:
            values[id(x)] = None
            if (constant := internals.constant_in(x)) is not None:
                values[id(x)] = fold(constant)
            elif making := internals.making_of(x):
                eqn, operands, position = making
                values[id(x)] = _partly(eqn, list(map(fold, operands)))[position]
        return values[id(x)]

    try:
        return fold(array)
    except RecursionError:
        return None


def _partly(eqn: Any, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
    """Those results of an equation that follow from the inputs that are not `None`."""
    if (body := internals.called(eqn)) is not None:
        return evaluate(*internals.opened(body), inputs, _partly)
    unknown = eqn.effects or any(x is None or internals.is_tracer(x) for x in inputs)
    return [None] * len(eqn.outvars) if unknown else internals.bind_equation(eqn, inputs)
