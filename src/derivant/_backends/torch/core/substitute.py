"""Running PyTorch code on stand-ins for the tensors that it closes over, in float64 if asked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped, name_of, works_in_place
from derivant._backends.torch.core.internals import functions

_NARROW = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
    torch.complex32: torch.complex128,
}
_NARROWINGS = {
    getattr(Tensor, name): _NARROW[getattr(torch, name)]
    for name in ("float", "half", "bfloat16", "cfloat")
}
_DRAWS = ("rand", "randn")
"""Given float64 they would draw other numbers, so they are widened afterwards."""


def widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _NARROW:
        return value.to(_NARROW[value.dtype])
    return value


class Substitution(TorchFunctionMode):
    """Replaces tensors wherever PyTorch is given them. The originals are never written to."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], *, wide: bool) -> None:
        """`stand_in` is asked once about each tensor that a call reads, and may return it."""
        super().__init__()
        self._stand_in, self._wide = stand_in, wide
        self.table: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self, functions.listening(self._apply):
            yield

    def replace(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _NARROW.get(value, value) if self._wide and type(value) is torch.dtype else value
        if id(value) not in self.table:
            with internals.no_function_modes():
                found = self._stand_in(value)
                found = widened(found) if self._wide else found
            if found is value:
                return value
            self.table[id(value)] = value, found
        return self.table[id(value)][1]

    def _apply(self, proceed: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped(self.replace, (args, kwargs)) if args else (args, kwargs)
        return self.observe(args, kwargs, proceed(cls, *args, **kwargs), custom=True)

    def observe(self, args: Any, kwargs: Any, result: Any, *, custom: bool) -> Any:
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == internals.SET_HOOKS:
            return func(*args)
        name, given = name_of(func), args
        if self._wide and name in _DRAWS:
            return widened(func(*args, **kwargs or {}))
        args, kwargs = mapped(self.replace, args), mapped(self.replace, kwargs or {})
        if self._wide and func in _NARROWINGS:
            return args[0].to(_NARROWINGS[func])
        result = self.observe(args, kwargs, func(*args, **kwargs), custom=False)
        if args and result is args[0] and works_in_place(name, kwargs):
            return given[0]  # so that `state += 1` keeps its name bound to the original
        return mapped(widened, result) if self._wide else result
