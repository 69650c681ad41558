"""What Derivant's own calls ask of a trace that they run in, as inside `dv.simplify`.

Most of their work is operators, which the trace sees by itself. Tests of values, chunk loops and
work on the host are not.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.torch.core import internals
from derivant._ir.specs import Shape


class EnclosingTrace(Protocol):
    def note_operators(self, *request: Any) -> None:
        """As `StagingBackend.note_operators`."""

    def is_hearing(self) -> bool: ...

    def paused(self) -> AbstractContextManager[Any]:
        """What runs meanwhile is left out."""

    def is_fixed(self, tensors: Sequence[Tensor]) -> bool:
        """Whether their values are the same at every call."""

    def assume(self, condition: Tensor, outcome: bool) -> None:
        """The trace holds only for calls in which the test comes out so."""

    def tries_fast_routes(self) -> bool: ...

    def accepts(self, sound: Tensor) -> bool:
        """Whether to go on with a fast route's result. If so, each call will test `sound`."""

    def whole(self, function: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
        """`function(*args)` as one operation."""

    def loop(
        self, loop: ChunkLoop, operands: Sequence[Tensor], totals: Sequence[Tensor]
    ) -> list[Tensor]: ...

    def within_budget(self, peak: float, budget: float, batch: int | None) -> None:
        """A plan for a batch of this size, if it has one, needs `peak` bytes."""

    def reveal(self, shapes: Sequence[Shape]) -> None:
        """The user's code gets these shapes, as plain numbers."""


class _Enclosing(threading.local):
    trace: EnclosingTrace | None = None


_thread = _Enclosing()


def enclosing() -> EnclosingTrace | None:
    trace = _thread.trace
    return trace if trace is not None and trace.is_hearing() else None


@contextmanager
def enclosed_by(trace: EnclosingTrace) -> Iterator[None]:
    before, _thread.trace = _thread.trace, trace
    try:
        yield
    finally:
        _thread.trace = before


def unseen() -> AbstractContextManager[Any]:
    """For work on which no result depends."""
    trace = enclosing()
    return nullcontext() if trace is None else trace.paused()


def whole(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """For a function that works on the host."""
    trace = enclosing()
    return function(*args) if trace is None else trace.whole(function, args)


def peek(condition: Tensor) -> bool:
    """Whether it holds now. Under `vmap`, for all the samples."""
    with unseen():
        return bool(internals.unwrapped(condition).all())
