"""A whole training step: a function that calls `jax.grad` itself, and applies the gradient."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax

from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.explain.arguments import arrays_in
from derivant._ir.dataflow import after_backward, sources
from derivant._ir.execution import BACKWARD, Buffer, Execution, Value
from derivant._ir.lifetimes import free_when_read

Caller = Callable[[Callable[[], Any]], Any]
"""Calls a function that is being differentiated."""


@contextmanager
def marking_passes(call: Caller) -> Iterator[None]:
    """Marks both passes of each outermost `jax.vjp`, of which `jax.grad` is made.

    One inside another, as in a physics-informed loss, is a part of the outer one's passes.
    """
    is_inside = False

    def within(marker: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        before, is_inside = is_inside, True
        try:
            with jax.named_scope(marker):
                return function(*args, **kwargs)
        finally:
            is_inside = before

    def vjp(proceed: Callable[..., Any], f: Any, *primals: Any, **options: Any) -> Any:
        if is_inside:
            return proceed(f, *primals, **options)
        value, pullback, *aux = within(
            markers.FORWARD, proceed, lambda *args: call(partial(f, *args)), *primals, **options
        )
        with jax.named_scope(markers.RESIDUAL):  # a pullback may hold what it never reads
            for residual in arrays_in(pullback):
                internals.marker(residual)
        return value, jax.tree_util.Partial(partial(within, markers.BACKWARD), pullback), *aux

    with internals.around_vjp(vjp), internals.retracing():
        yield


def complete(execution: Execution, results: Sequence[Value], donated: Sequence[Value]) -> None:
    """Works out the phases, roles and lifetimes. What no pass marked is in the update so far."""
    execution.is_step = True
    _find_preparation(execution)
    read_in_passes: set[Buffer] = set()
    read_in_update: set[Buffer] = set()
    for op in execution.ops:
        for x in op.inputs:
            (read_in_update if op.phase == "update" else read_in_passes).update(sources(x))
            maker = x.buffer.value.maker if x.buffer.value else None
            if op.phase in BACKWARD and (x.buffer.given or (maker and maker.phase == "forward")):
                x.buffer.saved = True
    for buffer in read_in_update | {y.buffer for y in results}:
        maker = buffer.value.maker if buffer.value else None
        if maker is not None and maker.phase in BACKWARD:
            buffer.role = "gradient"

    # Whatever only the update reads is the optimiser's, whether or not optax made it.
    only_updated = read_in_update - read_in_passes
    is_state = {x: x.buffer in only_updated for x in execution.inputs}
    state = [x.buffer for x in execution.inputs if is_state[x]]
    execution.inputs = [x for x in execution.inputs if not is_state[x]]
    for buffer in state:
        buffer.given, buffer.born, buffer.role = False, 0, "optimiser state"

    reusable = Counter(x.spec for x in donated)
    for y in dict.fromkeys(results):
        if not y.buffer.given and y.buffer.role != "optimiser state":
            y.buffer.role = y.buffer.role or "result"
            if reusable[y.spec]:  # it takes the memory of a donated argument
                reusable[y.spec] -= 1
                y.buffer.nbytes = 0
    free_when_read(execution, [*state, *(y.buffer for y in results)])


def _find_preparation(execution: Execution) -> None:
    """What only prepares the input of a forward pass counts as a part of that."""
    derived, needed = after_backward(execution), set[Buffer]()
    for op in reversed(execution.ops):
        made = {y.buffer for y in op.outputs}
        if op.phase == "update" and made & needed and not made & derived:
            op.phase = "forward"
        if op.phase == "forward":
            needed.update(buffer for x in op.inputs for buffer in sources(x))
