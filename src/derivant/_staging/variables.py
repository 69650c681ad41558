"""Keeping the variables of a function's derivatives apart while equal terms become one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from derivant._ir.requests import DerivativeRequest
from derivant._ir.terms import LEAVES, Expression, Term, aliased, in_order
from derivant._symbolic.builder import TermBuilder


def with_distinct_variables(traced: Expression, builder: TermBuilder) -> Expression:
    """Each variable is a leaf or an alias, so that no rule merges it with another, or skips it."""
    requests: Sequence[DerivativeRequest] = traced.requests
    variables = {x for request in requests for x in request.variables}
    needed = variables.union(*(request.results for request in requests))
    swaps = {x: x.args[0] for x in _terms(traced) if x.op == "alias" and x not in needed}
    for x in variables:
        if x.op not in (*LEAVES, "alias"):
            swaps[x] = aliased(Term(x.op, x.args, x.spec, x.attr))
    distinct = _copied(traced, swaps, builder)
    return _copied(distinct, _shared_anchors(distinct.requests), builder)


def _shared_anchors(requests: Sequence[DerivativeRequest]) -> dict[Term, Term]:
    """Each call of ours has variables of its own. Calls at one point can share them.

    That holds unless the function of one closes over what another differentiates in.
    """
    alike: dict[tuple[Term, ...], list[DerivativeRequest]] = {}
    swaps: dict[Term, Term] = {}
    for request in requests:
        if not request.operators or any(x.op != "alias" for x in request.variables):
            continue
        earlier = alike.setdefault(tuple(x.args[0] for x in request.variables), [])
        if not any(_reads(request, other) or _reads(other, request) for other in earlier):
            if earlier:
                swaps.update(zip(request.variables, earlier[0].variables, strict=True))
            earlier.append(request)
    return swaps


def _reads(request: DerivativeRequest, other: DerivativeRequest) -> bool:
    return not set(other.variables).isdisjoint(in_order(request.outputs))


def _terms(expression: Expression) -> list[Term]:
    asked = [term for request in expression.requests for term in request.terms]
    return in_order([*expression.inputs, *expression.effects, *expression.outputs, *asked])


def _copied(expression: Expression, swaps: Mapping[Term, Term], builder: TermBuilder) -> Expression:
    made: dict[Term, Term] = {}
    builder.copy(_terms(expression), made, swaps)
    inputs, outputs, effects = (
        [made[x] for x in terms]
        for terms in (expression.inputs, expression.outputs, expression.effects)
    )
    requests = [request.with_terms(made.__getitem__) for request in expression.requests]
    return replace(expression, inputs=inputs, outputs=outputs, effects=effects, requests=requests)
