"""Keys that are equal for parameters, and jaxprs, that mean the same."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from derivant._backends.jax.core.internals import (
    CUSTOM,
    called,
    is_jaxpr,
    is_literal,
    is_tracer,
    opened,
    rule_of,
    rule_source,
)
from derivant._backends.jax.core.jaxprs import equations, walk
from derivant._backends.jax.core.values import is_floating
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


class Rule(NamedTuple):
    """The forward rule of a `custom_jvp_call`."""

    jaxpr: Any
    others: list[Any]
    """Its equations, but for the call by which it gets the function's own value."""


def read_rule(eqn: Any, callers: tuple[str | None, ...] = ()) -> Rule | None:
    """`None` unless the rule, with those that it calls, can be read to the end.

    That of `sinc` calls itself with a higher order, so two orders with one body may differ only
    many derivatives later. `callers` are the sources of the rules that have led here.
    """
    source = rule_source(eqn.params)
    if source in callers:
        return None
    operands = range(eqn.params["num_consts"], len(eqn.invars))
    try:
        jaxpr = rule_of(eqn, [i for i in operands if is_floating(eqn.invars[i].aval)])
    except Exception:  # it is the user's code, and may be unable to run if nothing has needed it
        return None
    others = [inner for top in opened(jaxpr)[0].eqns for inner in equations(top)]
    first, *rest = _makers(jaxpr)[: len(eqn.outvars)]
    if all(maker is first for maker in rest) and _is_same_function(first, eqn):
        others.pop(next(i for i, inner in enumerate(others) if inner is first))
    for inner in others:
        if inner.primitive.name in CUSTOM and (
            inner.primitive is not eqn.primitive or read_rule(inner, (*callers, source)) is None
        ):
            return None
    return Rule(jaxpr, others)


def _makers(jaxpr: Any, inputs: Sequence[Any] | None = None) -> list[Any]:
    """The equation that gives each result, looking through plain calls."""

    def step(eqn: Any, operands: list[Any]) -> list[Any]:
        body = called(eqn)
        return [eqn] * len(eqn.outvars) if body is None else _makers(body, operands)

    inputs = [None] * len(opened(jaxpr)[0].invars) if inputs is None else inputs
    return walk(jaxpr, inputs, step, lambda var, array: None)


def _is_same_function(inner: Any, eqn: Any) -> bool:
    return (
        inner is not None
        and inner.primitive is eqn.primitive
        and rule_source(inner.params) == rule_source(eqn.params)
        and structure(inner.params, bodies_only=True) == structure(eqn.params, bodies_only=True)
    )


def equation_key(eqn: Any) -> Hashable:
    """Each call of a function with a custom rule has new parameters, so the rule itself is read."""
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive, structure(eqn.params)
    rule = read_rule(eqn)
    if rule is None:
        return object()
    return (
        rule_source(eqn.params),
        structure(eqn.params, bodies_only=True),
        structure({"call_jaxpr": rule.jaxpr}, bodies_only=True),
        tuple(equation_key(inner) for inner in rule.others if inner.primitive is eqn.primitive),
    )
