"""Noting the derivatives that a traced function asks for.

Autograd differentiates in a tensor, and a term stands for a value. So wherever two tensors could
share a term, and a gradient could be taken in one of them, that one gets an `alias`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from derivant._backends.torch.capture.terms.aliases import Aliases
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import spec_of
from derivant._ir.differential import Differential
from derivant._ir.requests import DerivativeRequest, GradientRequest, OperatorRequest
from derivant._ir.terms import Term, aliased, filled
from derivant._util.source import calling_line


class RequestNotes:
    def __init__(self, aliases: Aliases, read: Callable[[Tensor], Term]) -> None:
        self._aliases, self._read = aliases, read
        self.requests: list[DerivativeRequest] = []
        self._leaves: dict[tuple[int, Term], tuple[Tensor, Term]] = {}

    def leaf(self, tensor: Tensor, term: Term, value: Term) -> Term:
        """For a tensor that `f` has made a leaf, while it holds `term`."""
        return self._leaves.setdefault((id(tensor), term), (tensor, aliased(value)))[1]

    def _terms(self, tensors: Sequence[Tensor]) -> list[Term]:
        return list(map(self._read, tensors))

    def _result(self, tensor: Tensor) -> Term:
        held = self._aliases.find(tensor)
        held.term = aliased(held.current())
        return held.term

    def gradient(self, args: Any, kwargs: dict[str, Any], results: Sequence[Tensor | None]) -> None:
        """After `torch.autograd.grad`, which has put its first two arguments in tuples."""
        outputs, inputs = args[:2]
        given = kwargs.get("grad_outputs")
        given = [given] * len(outputs) if given is None or isinstance(given, Tensor) else given
        if kwargs.get("is_grads_batched") or internals.in_functorch():
            return
        if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (*outputs, *inputs)):
            return
        found = [(x, g) for x, g in zip(inputs, results, strict=True) if g is not None]
        pairs = zip(outputs, given, strict=True)
        cotangents = [filled(1, spec_of(y)) if u is None else self._read(u) for y, u in pairs]
        request = GradientRequest(
            self._terms(outputs),
            cotangents,
            self._terms([x for x, _ in found]),
            [self._result(g) for _, g in found],
            not kwargs.get("create_graph"),
            calling_line(),
        )
        self.requests.append(request)

    def operators(
        self,
        outputs: Sequence[Tensor],
        closure: Sequence[Tensor],
        variables: Sequence[Tensor],
        results: Sequence[Tensor],
        operators: Sequence[Differential],
    ) -> None:
        if not internals.in_functorch():
            terms = self._terms(outputs), self._terms(closure), self._terms(variables)
            made = list(map(self._result, results))
            self.requests.append(OperatorRequest(*terms, made, operators, calling_line()))
