"""A result that can be differentiated, but whose graph is built only if that happens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from derivant._backends.arrays import T, Tested
from derivant._backends.compiler import outside_compiler
from derivant._backends.torch.core import following, internals, tracing
from derivant._backends.torch.core.precision import full_precision


def is_differentiated(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def can_defer(tensors: Sequence[Tensor]) -> bool:
    """A trace, a transform and an operator round this one each need to see the whole graph."""
    is_watched = tracing.enclosing() is not None or internals.in_functorch()
    return not is_watched and not following.is_followed(tensors)


def with_late_graph(
    fast: Tested[T], differentiable: Tested[T], tensors: Sequence[Tensor]
) -> tuple[T, Tensor]:
    with torch.no_grad():
        result, passed = fast(tensors)
    leaves, tree = internals.flatten(result)
    return tree.unflatten(list(_Late.apply((differentiable, leaves), *tensors))), passed


class _Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Any, *tensors: Tensor) -> Any:
        ctx.differentiable, results = work
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        # Views could not be changed in place, as an optimiser may do to a gradient.
        return tuple(y.detach() for y in results)

    @staticmethod
    @outside_compiler
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        create_graph, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad(), full_precision():
            # Aliases, so that a tensor computed from another does not pass its gradient on twice.
            aliases = [x.view_as(x) for x in ctx.saved_tensors]
            results = internals.flatten(ctx.differentiable(aliases)[0])[0]
        pairs = [
            (y, u)
            for y, u in zip(results, cotangents, strict=True)
            if u is not None and y.requires_grad
        ]
        inputs = {i: alias for i, alias in enumerate(aliases) if wanted[i]}
        gradients: Sequence[Tensor | None] = [None] * len(inputs)
        if pairs:
            outputs, seeds = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(
                outputs, list(inputs.values()), seeds, create_graph=create_graph, allow_unused=True
            )
        by_input = dict(zip(inputs, gradients, strict=True))
        return None, *(by_input.get(i) for i in range(len(aliases)))
