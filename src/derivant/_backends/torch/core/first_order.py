"""Results whose first derivative is right, and whose second would not be."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


class _Undifferentiable(torch.autograd.Function):
    """A one that depends on `x`, and raises in a backward pass that is bound for it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, error: Callable[[], Exception]) -> Tensor:
        return torch.ones_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.error = inputs[1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> NoReturn:
        raise ctx.error()


class _FirstOrder(torch.autograd.Function):
    """The identity. `once_differentiable` would let a constant cotangent pass unmarked."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, error: Callable[[], Exception]) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.error = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if not torch.is_grad_enabled():
            return cotangent, None
        return cotangent * _Undifferentiable.apply(*ctx.saved_tensors, ctx.error), None


def differentiable_once(array: Tensor, error: Callable[[], Exception]) -> Tensor:
    result: Tensor = _FirstOrder.apply(array, error)
    return result
