"""Running PyTorch code in float64, whatever dtypes it asks for."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.check.stand_ins import ClosureStandIns
from derivant._backends.torch.core.calls import mapped
from derivant._backends.torch.core.sandbox import Sandbox

_WIDE_DTYPES = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
    torch.complex32: torch.complex128,
}
_CASTS = {
    getattr(Tensor, name): _WIDE_DTYPES[getattr(torch, name)]
    for name in ("float", "half", "bfloat16", "cfloat")
}
_DRAWS = (torch.rand, torch.randn)
"""Given float64 they would draw other numbers, so they are widened afterwards."""


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _WIDE_DTYPES:
        return value.to(_WIDE_DTYPES[value.dtype])
    return value


class WideStandIns(ClosureStandIns):
    """Widens every tensor that PyTorch is given or returns, and every dtype that is asked for."""

    def __init__(
        self, sandbox: Sandbox, choose: Callable[[Tensor], Tensor], closed_over: Container[int]
    ) -> None:
        super().__init__(sandbox, lambda tensor: _widened(choose(tensor)), closed_over)

    def keeps(self, tensor: Tensor) -> bool:
        return super().keeps(tensor) and tensor.dtype not in _WIDE_DTYPES

    def replace(self, value: Any) -> Any:
        if type(value) is torch.dtype:
            return _WIDE_DTYPES.get(value, value)
        return super().replace(value)

    def call(self, func: Any, args: Any, kwargs: Any, *, custom: bool) -> Any:
        if custom:
            return func(*args, **kwargs)
        if func in _CASTS:
            return args[0].to(_CASTS[func])
        return mapped(_widened, func(*args, **kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DRAWS:
            return _widened(func(*args, **(kwargs or {})))
        return super().__torch_function__(func, types, args, kwargs)
