"""Running a jaxpr one equation at a time, opening its control flow, and folding its constants."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array

T = TypeVar("T")
CONTROL_FLOW = ("scan", "while", "cond")
EquationRunner = Callable[[Any, Sequence[Array]], Sequence[Array]]
"""Takes an equation, or a closed jaxpr, and its operands."""


def walk(
    closed: Any,
    inputs: Sequence[T],
    step: Callable[[Any, list[T]], Sequence[T]],
    given: Callable[[Any, Array], T],
) -> list[T]:
    """Run a jaxpr on values of any kind. `given(var, array)` stands for a constant or literal."""
    jaxpr, consts = internals.opened(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, array in zip(jaxpr.constvars, consts, strict=True):
        values[var] = given(var, array)

    def read(var: Any) -> T:
        return given(var, var.val) if internals.is_literal(var) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, step(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def evaluate(
    jaxpr: Any, consts: Sequence[Array], inputs: Sequence[Array], step: EquationRunner
) -> list[Array]:
    return walk(SimpleNamespace(jaxpr=jaxpr, consts=consts), inputs, step, lambda var, array: array)


def equations(eqn: Any) -> Iterator[Any]:
    """An equation and all inside it, but not the bodies of functions with custom rules."""
    stack = [eqn]
    while stack:
        yield (eqn := stack.pop())
        if not eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            stack += [inner for body in internals.bodies(eqn.params) for inner in body.eqns]


class Flow(NamedTuple):
    scan: Callable[..., Any]
    while_loop: Callable[..., Any]
    switch: Callable[..., Any]


def _scan(body: Any, carry: Any, xs: Sequence[Array], length: int, reverse: bool) -> Any:
    if not length:
        return jax.lax.scan(body, carry, xs, length)
    ys: list[Any] = [None] * length
    for i in reversed(range(length)) if reverse else range(length):
        carry, ys[i] = body(carry, [jax.lax.dynamic_index_in_dim(x, i, 0, False) for x in xs])
    return carry, [jnp.stack(parts) for parts in zip(*ys, strict=True)]


def _while_loop(condition: Any, body: Any, state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


TRACED = Flow(jax.lax.scan, jax.lax.while_loop, jax.lax.switch)
UNROLLED = Flow(_scan, _while_loop, lambda index, branches, xs: branches[int(index)](xs))


def open_up(
    name: str, params: dict[str, Any], operands: Sequence[Array], run: EquationRunner, flow: Flow
) -> Sequence[Array] | None:
    """Compute a call, scan, loop or branch by giving its bodies to `run`. `None` for any other."""
    operands = list(operands)
    if (body := internals.body_of(name, params)) is not None:
        return run(body, operands)
    if name == "cond":
        branches = [lambda xs, body=body: run(body, xs) for body in params["branches"]]
        return flow.switch(operands[0], branches, operands[1:])
    if name == "while":
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        if internals.opened(params["cond_jaxpr"])[0].outvars[0].aval.shape:
            return None  # under vmap, where each element stops at its own time
        return flow.while_loop(
            lambda state: run(params["cond_jaxpr"], operands[:first] + state)[0],
            lambda state: list(run(params["body_jaxpr"], operands[first:second] + state)),
            operands[second:],
        )
    if name == "scan":
        fixed, carried = internals.scan_counts(params)

        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = list(run(params["jaxpr"], operands[:fixed] + carry + xs))
            return results[:carried], results[carried:]

        start, xs = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, ys = flow.scan(step, start, xs, params["length"], params["reverse"])
        return [*carry, *ys]
    return None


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
