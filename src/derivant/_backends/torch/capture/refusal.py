"""Refusing a derivative that PyTorch lacks, or would silently take to be zero."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from derivant._backends.torch.core.internals import autograd
from derivant._util.errors import BadStateError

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
    return (node.refusal for node in custom_nodes if autograd.function_of(node) is _Refusing)
