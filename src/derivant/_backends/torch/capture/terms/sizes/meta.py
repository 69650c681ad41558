"""What a call of PyTorch does at other sizes, found on meta tensors, where nothing is computed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.quiet import quiet
from derivant._ir.specs import Shape


class TensorShape(NamedTuple):
    shape: Shape
    dtype: torch.dtype


class ShapedCall(NamedTuple):
    """A call of a function or an operator, with shapes in the places of its tensors."""

    func: Any
    args: Any
    kwargs: Any

    @staticmethod
    def of(func: Any, args: Any, kwargs: Any) -> "ShapedCall":
        with internals.no_function_modes():
            return ShapedCall(func, _shapes_only(args), _shapes_only(kwargs))


class SliceBounds(NamedTuple):
    start: Any
    stop: Any
    step: Any


def _shapes_only(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorShape(tuple(value.shape), value.dtype)
    if isinstance(value, slice):
        return SliceBounds(value.start, value.stop, value.step)
    if isinstance(value, dict):
        return {key: _shapes_only(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_shapes_only, value))
    return None if isinstance(value, torch.Generator) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, TensorShape):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, SliceBounds):
        return slice(*value)
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, dict):
        return {key: _on_meta(item) for key, item in value.items()}
    return type(value)(map(_on_meta, value)) if type(value) in (tuple, list) else value


def operators_behind(call: ShapedCall) -> list[tuple[ShapedCall, list[Shape]]] | None:
    """Those that it runs, each with the shapes of its results. `None` if it cannot be run so."""
    heard = []

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        shapes = [tuple(y.shape) for y in tensors_within(result)]
        heard.append((ShapedCall.of(func, args, kwargs), shapes))
        return result

    with internals.at_top_level(), internals.no_autocast(), quiet():
        args, kwargs = _on_meta((call.args, call.kwargs))
        try:
            with internals.Operators(handle):
                call.func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            return None
    return heard
