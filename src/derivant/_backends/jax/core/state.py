"""How JAX's objects hold state, and which of the arrays in it can be inputs of a trace."""

import inspect
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array
from derivant._util.state.reads import Habits
from derivant._util.state.watch import Watch

_MODEL_LIBRARIES = ("flax.", "equinox.")


def _is_tree(value: Any) -> bool:
    bases = type(value).__mro__
    is_model = any(str(base.__module__).startswith(_MODEL_LIBRARIES) for base in bases)
    return is_model or jax.tree_util.is_tree_node(type(value))


def _argument(name: str) -> Callable[[FrameType], Any]:
    return lambda frame: frame.f_locals[name]


def _concrete_argument(name: str) -> Callable[[FrameType], Any]:
    def read(frame: FrameType) -> Any:
        value = frame.f_locals[name]
        return value if isinstance(value, jax.Array) and not internals.is_tracer(value) else None

    return read


_KEEPERS: dict[Any, str] = {
    jax.custom_jvp.__call__: "self",
    jax.custom_vjp.__call__: "self",
    jax.pure_callback: "callback",
    jax.debug.callback: "callback",
    io_callback: "callback",
}
"""Each keeps a function of the user's, to run after the trace has ended."""
HABITS = Habits(
    (jax.Array,),
    _is_tree,
    # NNX notes the transform in which each object was made, which is a new one at each step.
    derived=lambda _: ("_trace_state",),
    captures={inspect.unwrap(f).__code__: _argument(name) for f, name in _KEEPERS.items()}
    | {code: _concrete_argument(name) for code, name in internals.value_readers().items()},
)


def static_parts(tree: Any) -> list[Any]:
    """What the structure of a pytree holds beside its leaves."""
    node, children = tree.node_data(), tree.children()
    own = [] if node is None or node[1] is None else [node[1]]
    return [*own, *(part for child in children for part in static_parts(child))]


def pin_frozen_arrays(watch: Watch, closed: Any) -> None:
    """Pins those whose values may be in the jaxpr in another form than as its constants."""
    jaxpr, constants = internals.opened(closed)
    if watch.may_call_numpy() or "ensure_compile_time_eval" in watch.names:
        frozen: Iterable[Array] = list(watch.arrays)
    else:
        used = set(map(id, constants))
        frozen = [x for x in watch.arrays if id(x) not in used and _may_be_a_setting(x)]
    for array in frozen:
        if not internals.is_tracer(array):
            watch.pin(array)
    for array in _inner_constants(jaxpr):
        if watch.has_reached(array):
            watch.pin(array)


def _may_be_a_setting(array: Array) -> bool:
    """As the widths of a padding are. Counters of random streams are unsigned."""
    return jnp.issubdtype(array.dtype, jnp.signedinteger) or array.dtype == bool


def _inner_constants(jaxpr: Any) -> Iterable[Array]:
    for eqn in jaxpr.eqns:
        yield from (var.val for var in eqn.invars if internals.is_literal(var))
        for value in jax.tree.leaves(eqn.params):
            if internals.is_jaxpr(value):
                body, constants = internals.opened(value)
                yield from constants
                yield from _inner_constants(body)
