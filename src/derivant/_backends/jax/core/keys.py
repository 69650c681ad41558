"""Keys that are equal for parameters, and jaxprs, that mean the same."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from derivant._backends.jax.core.internals import called, is_jaxpr, is_literal, is_tracer, opened
from derivant._ir.specs import Array


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def structure(value: Any, *, bodies_only: bool = False) -> Hashable:
    """A key that is equal for parameters that mean the same, such as two traces of one body.

    With `bodies_only`, the custom rule that they hold is left out, and so are those inside.
    """
    if bodies_only:
        return _jaxpr_structure(*opened(value["call_jaxpr"]), bodies_only=True)
    if is_jaxpr(value):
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


def _jaxpr_structure(jaxpr: Any, consts: Sequence[Array], *, bodies_only: bool = False) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        aval = var.aval.strip_weak_type() if bodies_only else var.aval
        if not is_literal(var):
            return numbers.setdefault(var, len(numbers)), aval
        scalar = var.aval.shape == () and not is_tracer(var.val)
        return (np.asarray(var.val).tobytes() if scalar else _Identity(var.val)), aval

    def atoms(variables: Sequence[Any]) -> Hashable:
        return tuple(map(atom, variables))

    def params(eqn: Any) -> Hashable:
        body = called(eqn) or (eqn.params.get("call_jaxpr") if bodies_only else None)
        if body is None or not bodies_only:
            return structure(eqn.params)
        return _jaxpr_structure(*opened(body), bodies_only=True)

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    eqns = tuple(
        (eqn.primitive, params(eqn), atoms(eqn.invars), atoms(eqn.outvars)) for eqn in jaxpr.eqns
    )
    return inputs, eqns, atoms(jaxpr.outvars), tuple(map(_Identity, consts))
