"""Recording an eager run in the form of a jaxpr, for a function that branches on values."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import ref

import jax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array

_NO_CONTEXT = SimpleNamespace(manager=nullcontext())


class _Var:
    def __init__(self, array: Array) -> None:
        self.aval = jax.typeof(array)


class _Binding(NamedTuple):
    array: Callable[[], Any]
    """A weak reference for a JAX array, which is freed as usual, and whose id may be reused."""
    var: _Var


def _without_donation(params: dict[str, Any]) -> dict[str, Any]:
    """A jitted call would delete the arguments that it is allowed to reuse."""
    if "donated_invars" not in params:
        return params
    return params | {"donated_invars": (False,) * len(params["donated_invars"])}


def record_eagerly(function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> Any:
    """Gives an object with those attributes of a closed jaxpr that `jaxprs.walk` reads."""
    bindings: dict[int, _Binding] = {}
    constvars: list[_Var] = []
    consts: list[Array] = []
    eqns: list[Any] = []

    def define(array: Array) -> _Var:
        var = _Var(array)
        reference = ref(array) if isinstance(array, jax.Array) else lambda: array
        bindings[id(array)] = _Binding(reference, var)
        return var

    def read(array: Array) -> Any:
        binding = bindings.get(id(array))
        if binding is not None and binding.array() is array:
            return binding.var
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
            results = primitive.bind(*operands, **_without_donation(params))
        outvars = list(map(define, results if primitive.multiple_results else [results]))
        eqn = SimpleNamespace(
            primitive=primitive,
            params=params,
            invars=invars,
            outvars=outvars,
            source_info=source,
            ctx=_NO_CONTEXT,
        )
        eqns.append(eqn)
        return results

    invars = list(map(define, inputs))
    trace = internals.Listening(listen)
    with trace.installed():
        outvars = list(map(read, function(*inputs)))
    jaxpr = SimpleNamespace(constvars=constvars, invars=invars, eqns=eqns, outvars=outvars)
    return SimpleNamespace(jaxpr=jaxpr, consts=consts)
