"""Everything that reads JAX's unstable or version-dependent structures."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from derivant._graph.specs import Array
from derivant._source import Line, first_users, is_users

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "eval_jaxpr")


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_literal(var: Any) -> bool:
    return isinstance(var, core.Literal)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Array]]:
    """A jaxpr and its constants, whether or not this version wraps it in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def called(eqn: Any) -> Any | None:
    """The body of an equation that only calls it. Never that of a custom derivative rule."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))


def bind(primitive: Any, params: dict[str, Any], inputs: Sequence[Array]) -> Sequence[Array]:
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def users_line(eqn: Any) -> Line | None:
    traceback = eqn.source_info.traceback
    frames = () if traceback is None else traceback.frames
    return first_users(Line(frame.file_name, frame.line_num) for frame in frames)


def in_custom_rule(eqn: Any) -> bool:
    traceback = eqn.source_info.traceback
    frames = () if traceback is None else traceback.frames
    return any(frame.function_name.startswith(("custom_vjp.", "custom_jvp.")) for frame in frames)


def is_users_function(jaxpr: Any) -> bool:
    """Whether the user wrote it. A library's cached jaxpr remembers its first caller's lines."""
    file = opened(jaxpr)[0].debug_info.func_filename
    return file is not None and is_users(file)


def scopes(eqn: Any) -> list[str]:
    return [e.name for e in eqn.source_info.name_stack.stack if type(e).__name__ == "Scope"]


def is_backward(eqn: Any) -> bool:
    stack = eqn.source_info.name_stack.stack
    return any(type(e).__name__ == "Transform" and e.name == "transpose" for e in stack)


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def structure(value: Any) -> Hashable:
    """A key that is equal for parameters that mean the same, such as two traces of one body."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _jaxpr_structure(*opened(value))
    if isinstance(value, dict):
        return tuple((name, structure(item)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(structure, value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    typed: Any = type(value), value
    return typed


def _jaxpr_structure(jaxpr: Any, consts: Sequence[Array]) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if not is_literal(var):
            return numbers.setdefault(var, len(numbers)), var.aval
        scalar = var.aval.shape == () and not is_tracer(var.val)
        return (np.asarray(var.val).tobytes() if scalar else _Identity(var.val)), var.aval

    def atoms(variables: Sequence[Any]) -> Hashable:
        return tuple(map(atom, variables))

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    eqns = tuple(
        (eqn.primitive, structure(eqn.params), atoms(eqn.invars), atoms(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, eqns, atoms(jaxpr.outvars), tuple(map(_Identity, consts))
