"""What `simplify` or `derivative` was asked to make of a function."""

from collections.abc import Callable, Hashable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple


class StagingRequest(NamedTuple):
    call: str
    f: Callable[..., Any]
    orders: tuple[tuple[int, int], ...] | None
    """Pairs of an argument's position and an order. `None` for `simplify`."""
    exact: bool
    native: bool

    @property
    def family(self) -> Hashable:
        """Equal for requests that one line of a program makes again and again."""
        f = self.f
        while isinstance(f, partial | MethodType):
            f = f.func if isinstance(f, partial) else f.__func__
        return self.call, getattr(f, "__code__", type(f)), self.orders, self.exact, self.native
