"""Something like a jaxpr, written down during an eager run. Python may branch on values."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from weakref import ref

import jax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array

_NO_CONTEXT = SimpleNamespace(manager=nullcontext())


class _Var:
    def __init__(self, array: Array) -> None:
        self.aval = jax.typeof(array)


def shadow(function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> Any:
    known: dict[int, tuple[Callable[[], Any], _Var]] = {}
    constvars, consts, eqns = [], [], list[Any]()

    def define(array: Array) -> _Var:
        var = _Var(array)
        known[id(array)] = ref(array) if isinstance(array, jax.Array) else lambda: array, var
        return var

    def read(array: Array) -> Any:
        if (entry := known.get(id(array))) and entry[0]() is array:
            return entry[1]
        if not isinstance(array, jax.Array) and not jax.typeof(array).shape:
            return internals.literal(array)
        consts.append(array)
        constvars.append(define(array))
        return constvars[-1]

    def listen(primitive: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
        if primitive.name.startswith("custom_") and "subfuns" in params:
            return params["subfuns"][0].call_wrapped(*operands)
        invars, source = list(map(read, operands)), internals.current_source()
        with trace.suspended():
            results = primitive.bind(*operands, **params)
        outvars = list(map(define, results if primitive.multiple_results else [results]))
        fields = {"primitive": primitive, "params": params, "invars": invars, "outvars": outvars}
        eqns.append(SimpleNamespace(**fields, source_info=source, ctx=_NO_CONTEXT))
        return results

    invars = list(map(define, inputs))
    trace = internals.Listening(listen)
    with trace.installed():
        outvars = list(map(read, function(*inputs)))
    jaxpr = SimpleNamespace(constvars=constvars, invars=invars, eqns=eqns, outvars=outvars)
    return SimpleNamespace(jaxpr=jaxpr, consts=consts)
