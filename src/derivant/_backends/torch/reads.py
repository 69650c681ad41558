"""Reading conditions back from a device. Each read waits for it, so they travel together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _Thread(threading.local):
    def __init__(self) -> None:
        self.waiting: list[tuple[Tensor, Callable[[], Exception]]] = []


_thread = _Thread()


def holds(condition: Tensor) -> bool:
    """Its value. This also reads the requirements that are waiting, and raises if one fails."""
    waiting, _thread.waiting = _thread.waiting, []
    if not waiting:
        return bool(condition)
    conditions = [condition, *(other.to(condition.device) for other, _ in waiting)]
    verdict, *verdicts = torch.stack(conditions).tolist()
    for passed, (_, error) in zip(verdicts, waiting, strict=True):
        if not passed:
            raise error()
    return verdict


def require_soon(condition: Tensor, error: Callable[[], Exception]) -> None:
    """Inside `together`. Raises at the next read, or else when that ends."""
    if not condition.is_cpu:
        _thread.waiting.append((condition, error))
    elif not condition:
        raise error()


@contextmanager
def together() -> Iterator[None]:
    before, _thread.waiting = _thread.waiting, []
    try:
        yield
        if _thread.waiting:
            condition, error = _thread.waiting.pop()
            if not holds(condition):
                raise error()
    finally:
        _thread.waiting = before
