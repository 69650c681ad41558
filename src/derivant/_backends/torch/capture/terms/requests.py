"""Noting the derivatives that a traced function asks for.

Autograd differentiates in a tensor, and a term stands for a value. So wherever two tensors could
share a term, and a gradient could be taken in one of them, that one gets an `alias`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.capture.terms.aliases import Aliases
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import spec_of
from derivant._ir.differential import Differential
from derivant._ir.requests import DerivativeRequest
from derivant._ir.terms import Term, aliased, filled
from derivant._util.source import calling_line

_PLAIN_NODES = ("torch::autograd::AccumulateGrad", "torch::autograd::Copy")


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

    def gradient(
        self, args: Any, kwargs: dict[str, Any], results: Sequence[Tensor | None], since: int
    ) -> None:
        """After `torch.autograd.grad`, which began at the term id `since`.

        It has put its first two arguments in tuples.
        """
        outputs, inputs = args[:2]
        given = kwargs.get("grad_outputs")
        given = [given] * len(outputs) if given is None or isinstance(given, Tensor) else given
        if kwargs.get("is_grads_batched") or internals.in_functorch():
            return
        if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (*outputs, *inputs)):
            return
        found = [(x, g) for x, g in zip(inputs, results, strict=True) if g is not None]
        # Autograd may hand back a cotangent itself, whose other uses are no derivative.
        if any(self._aliases.find(g).first.id < since for _, g in found):
            return
        # Such a node, as of TorchScript, joins tensors that the terms show no gradient between.
        names = (node.name() for node in autograd.walk(outputs, 0))
        if any("::" in name and not name.startswith(_PLAIN_NODES) for name in names):
            return
        pairs = zip(outputs, given, strict=True)
        cotangents = [filled(1, spec_of(y)) if u is None else self._read(u) for y, u in pairs]
        request = DerivativeRequest(
            self._terms(outputs),
            self._terms([x for x, _ in found]),
            [self._result(g) for _, g in found],
            calling_line(),
            cotangents=cotangents,
            is_stopped=not kwargs.get("create_graph"),
        )
        self.requests.append(request)

    def operators(
        self,
        outputs: Sequence[Tensor],
        variables: Sequence[Tensor],
        results: Sequence[Tensor],
        operators: Sequence[Differential],
    ) -> None:
        if torch.is_grad_enabled() and not internals.in_functorch():
            terms = self._terms(outputs), self._terms(variables), list(map(self._result, results))
            self.requests.append(DerivativeRequest(*terms, calling_line(), operators=operators))
