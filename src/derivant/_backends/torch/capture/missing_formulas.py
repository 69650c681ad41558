"""Finding the autograd nodes for which PyTorch has no formula.

Nothing marks such a node: it raises when it runs. So each kind of node is run once, on zeros.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.internals import autograd
from derivant._util.text import first_line

OF_BACKWARD_KERNELS = "BackwardBackward|GradBackward|NotImplemented"
"""Matches the nodes of a backward pass that may lack a formula."""

Kind = tuple[str, tuple[bool, ...]]
"""A node's name, and which of its gradients are wanted."""
_ONCE_DIFFERENTIABLE: set[Kind] = set()
_TWICE_DIFFERENTIABLE = {"torch::autograd::AccumulateGrad"}


def lacks_formula(error: RuntimeError) -> bool:
    message = str(error)
    is_missing = "derivative for" in message and "not implemented" in message
    return is_missing or "@once_differentiable" in message


def without_derivative(
    tensors: Sequence[Tensor], first: int, names: str = ""
) -> Iterator[tuple[Any, str]]:
    """Such nodes behind `tensors`, each with PyTorch's message.

    Only built-in nodes from number `first` on are tried, whose name matches the pattern `names`.
    """
    nodes, edges = _graph(tensors, first)
    for node in nodes:
        kind = node.name(), tuple(parent is not None for parent, _ in node.next_functions)
        if kind in _ONCE_DIFFERENTIABLE or not re.search(names, node.name()):
            continue
        try:
            _run(node, edges, create_graph=False)
        except RuntimeError as error:
            if lacks_formula(error):
                yield node, first_line(error)
                continue
        _ONCE_DIFFERENTIABLE.add(kind)


def without_second_derivative(
    tensors: Sequence[Tensor], nodes: Sequence[Any], first: int
) -> Iterator[Any]:
    """Those of `nodes`, which lie behind `tensors`, whose own gradients have no derivative."""
    untried = [node for node in nodes if node.name() not in _TWICE_DIFFERENTIABLE]
    if not untried:
        return
    own, edges = _graph(tensors, first)
    for node in set(untried).intersection(own):
        if node.name() in _TWICE_DIFFERENTIABLE:
            continue
        start = autograd.next_sequence_number()
        try:
            gradients = _run(node, edges, create_graph=True)
        except RuntimeError:
            continue  # a first derivative is missing, which is found if it is ever needed
        if any(without_derivative(gradients, start, OF_BACKWARD_KERNELS)):
            yield node
        else:
            _TWICE_DIFFERENTIABLE.add(node.name())


def _graph(tensors: Sequence[Tensor], first: int) -> tuple[list[Any], set[tuple[Any, int]]]:
    """The built-in nodes that have gradients to give, and the results of theirs that are used."""
    with internals.no_function_modes():
        nodes = [n for n in autograd.walk(tensors, first) if autograd.sequence_number(n) >= first]
        edges = {(y.grad_fn, y.output_nr) for y in tensors}
    edges.update(edge for node in nodes for edge in node.next_functions)
    return [node for node in nodes if node.next_functions and not autograd.is_custom(node)], edges


def _run(node: Any, edges: set[tuple[Any, int]], *, create_graph: bool) -> list[Tensor]:
    with internals.at_top_level(), torch.set_grad_enabled(create_graph):
        cotangents = [
            torch.zeros(y.shape, dtype=y.dtype, device=y.device, requires_grad=create_graph)
            if (node, position) in edges
            else None
            for position, y in enumerate(autograd.results_of(node))
        ]
        return tensors_within(node(*cotangents))
