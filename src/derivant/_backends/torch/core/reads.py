"""Reading a call's tests back from a device all at once, since each read waits for the device.

The call first runs as if every test passed, as nearly always they do. If the one read at its end
says otherwise, it runs again, and then reads each test as it comes.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from derivant._backends.torch.core import tracing

T = TypeVar("T")


class _Assumptions(threading.local):
    assumed: list[Tensor] | None = None
    """The tests that have been taken to pass. `None` while each is read."""
    is_retrying = False


_thread = _Assumptions()


def attempt() -> object | None:
    """Stands for the present run, if it assumes that its tests pass."""
    return _thread.assumed


def holds(condition: Tensor) -> bool:
    if (trace := tracing.enclosing()) is not None:
        trace.assume(condition, outcome := tracing.peek(condition))
        return outcome
    if _thread.assumed is None or condition.is_cpu:
        return bool(condition)
    _thread.assumed.append(condition)
    return True


def _all_hold(conditions: list[Tensor]) -> bool:
    return not conditions or bool(
        torch.stack([x.to(conditions[0].device) for x in conditions]).all()
    )


def with_one_read(work: Callable[[], T]) -> T:
    """`work` must be safe to run twice."""
    if _thread.assumed is not None or _thread.is_retrying or tracing.enclosing():
        return work()
    assumed: list[Tensor] = []
    try:
        _thread.assumed = assumed
        result = work()
    except Exception:  # a false assumption may cause any error, and the second run settles it
        if _all_hold(assumed):
            raise
    else:
        if _all_hold(assumed):
            return result
        del result
    finally:
        _thread.assumed = None
    try:
        _thread.is_retrying = True
        return work()
    finally:
        _thread.is_retrying = False
