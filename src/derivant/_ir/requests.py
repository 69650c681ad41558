"""Derivatives that a traced function asked for. Its terms also hold how it computed them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from derivant._ir.differential import Differential
from derivant._ir.terms import Expression, Term
from derivant._util.source import Line


class GradientRequest(NamedTuple):
    """A call of `torch.autograd.grad`."""

    outputs: Sequence[Term]
    cotangents: Sequence[Term]
    variables: Sequence[Term]
    results: Sequence[Term]
    """One for each variable."""
    is_stopped: bool
    """Whether the results have no gradient."""
    line: Line | None


class OperatorRequest(NamedTuple):
    """A call of ours. Each result is its operator applied to its output."""

    outputs: Sequence[Term]
    closure: Sequence[Term]
    """What else the outputs were computed from. The call did not differentiate through these."""
    variables: Sequence[Term]
    results: Sequence[Term]
    operators: Sequence[Differential]
    line: Line | None


DerivativeRequest: TypeAlias = GradientRequest | OperatorRequest


def shows_its_derivatives(traced: Expression) -> bool:
    """Whether another trace of it could be differentiated. That may leave out an idle stop."""
    return not traced.effects and all(term.op != "stop" for term in traced.terms)


def terms_of(request: DerivativeRequest) -> list[Term]:
    return [term for terms in request[:4] for term in terms]


def with_terms(request: DerivativeRequest, change: Callable[[Term], Term]) -> DerivativeRequest:
    changed = [list(map(change, terms)) for terms in request[:4]]
    kind: Any = type(request)
    return kind(*changed, *request[4:])
