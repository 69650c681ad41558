"""Calls that read their tensors in Python or C++, spelled in operators that a trace can follow."""

from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.core import tracing
from derivant._backends.torch.core.calls import tensors_within

CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")


def listed_tensors(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The list that a constructor is given, if there are tensors in it. Otherwise `None`."""
    position = int(name == "new_tensor")
    data = args[position] if len(args) > position else kwargs.get("data")
    return data if isinstance(data, list | tuple) and tensors_within(data) else None


def stacked(data: Any, like: Tensor) -> Tensor:
    """What a constructor has made of `data`, as `like`. It keeps no history."""

    def built(item: Any, shape: tuple[int, ...]) -> Tensor:
        if isinstance(item, Tensor):
            return item.detach().to(like.device, like.dtype).reshape(shape)
        if not tensors_within(item):
            return torch.tensor(item, dtype=like.dtype, device=like.device)
        return torch.stack([built(inner, shape[1:]) for inner in item])

    return built(data, tuple(like.shape)).requires_grad_(like.requires_grad)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor | None:
    """`None` where PyTorch would raise, or the result's shape depends on the values."""
    trace = tracing.enclosing()
    if trace is None or num_classes < 1 or tensor.dtype != torch.long:
        return None
    in_range = ((tensor >= 0) & (tensor < num_classes)).all()
    if not tracing.peek(in_range):
        with trace.paused():
            torch.nn.functional.one_hot(tensor, num_classes)  # which raises
    trace.assume(in_range, True)
    return (tensor[..., None] == torch.arange(num_classes, device=tensor.device)).long()
