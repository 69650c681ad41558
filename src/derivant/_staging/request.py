"""What `simplify` or `derivative` was asked to make of a function."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from derivant._util.arguments import code_of


class StagingRequest(NamedTuple):
    call: str
    f: Callable[..., Any]
    orders: tuple[tuple[int, int], ...] | None
    """Pairs of an argument's position and an order. `None` for `simplify`."""
    exact: bool
    native: bool

    @property
    def family(self) -> Hashable:
        return self.call, code_of(self.f), self.orders, self.exact, self.native
