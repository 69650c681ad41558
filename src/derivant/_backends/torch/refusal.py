"""Refusing a derivative that PyTorch lacks, or would silently take to be zero."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from derivant._backends.torch import internals
from derivant._errors import BadStateError
from derivant._text import first_line

REWRITE_THE_BACKWARD = (
    "write that backward in differentiable PyTorch operations, or detach the result."
)
REWRITE_THE_OPERATION = (
    "write that operation in elementary PyTorch operations, or detach the result."
)


class Refusal(NamedTuple):
    why: str
    fix: str
    sources: Sequence[Tensor]
    """The tensors in which the derivative is missing."""

    def error(self, call: str) -> BadStateError:
        problem = f"the result cannot be differentiated, because {self.why}"
        return BadStateError._at(call, problem, self.fix)


class _Refusing(torch.autograd.Function):
    """A zero that depends on the sources, and raises in a backward pass that is bound for one."""

    @staticmethod
    def forward(ctx: Any, call: str, refusal: Refusal, like: Tensor, *sources: Tensor) -> Tensor:
        ctx.call, ctx.refusal = call, refusal
        return like.new_zeros(())

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> NoReturn:
        raise ctx.refusal.error(ctx.call)


def refusing(call: str, refusals: Iterable[Refusal], result: Tensor) -> Tensor:
    """`result`, whose derivative in a source of any refusal raises and gives no silent zero."""
    for refusal in refusals:
        with torch.enable_grad():
            result = result + _Refusing.apply(call, refusal, result.detach(), *refusal.sources)
    return result


def refusals_among(custom_nodes: Iterable[Any]) -> Iterator[Refusal]:
    """Those that a nested call has left in the graph."""
    return (node.refusal for node in custom_nodes if internals.function_of(node) is _Refusing)


_DIFFERENTIABLE: set[tuple[str, tuple[bool, ...]]] = set()
"""Kinds of autograd node that have been seen to work: the name, and which gradients are wanted."""


def without_derivative(nodes: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """The built-in nodes that would raise for want of a formula, each with PyTorch's message.

    Nothing marks such a node, so each kind is run once.
    """
    for node in nodes:
        kind = node.name(), tuple(parent is not None for parent, _ in node.next_functions)
        if kind in _DIFFERENTIABLE or not any(kind[1]) or internals.is_custom(node):
            continue
        try:
            with internals.at_top_level(), torch.no_grad():
                internals.run_on_zeros(node)
        except RuntimeError as error:
            if lacks_formula(error):
                yield node, first_line(error)
                continue
        _DIFFERENTIABLE.add(kind)


def lacks_formula(error: RuntimeError) -> bool:
    message = str(error)
    return ("derivative for" in message and "not implemented" in message) or (
        "@once_differentiable" in message
    )
