"""Changing a setting of the whole process, for as long as any thread needs it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class process_wide(Generic[T]):
    """Decorates a context manager, which the first thread enters and the last one leaves."""

    def __init__(self, change: Callable[..., AbstractContextManager[T]]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._users = 0
        self._restore = ExitStack()

    @contextmanager
    def __call__(self, *args: Any) -> Iterator[T]:
        with self._lock:
            if not self._users:
                self._value = self._restore.enter_context(self._change(*args))
            self._users += 1
        try:
            yield self._value
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._restore.close()


@process_wide
@contextmanager
def no_collection() -> Iterator[None]:
    """Pauses the garbage collector."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
