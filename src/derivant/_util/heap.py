"""Keeping the resident memory of a loop near what it really holds."""

import ctypes
import sys
from functools import cache
from typing import Any

import psutil

_SLACK = 8 * 2**20


@cache
def _malloc_trim() -> Any:
    """Only the GNU C library has it, and the need for it."""
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class HeapTrimmer:
    """Call it once for each chunk.

    A small object that outlives its chunk, such as a node of an autograd graph, is cut out of a
    block that the chunk has freed. The next chunk no longer fits that block and takes a new one,
    so the process grows by the size of all the chunks together, although they have been freed.
    """

    def __init__(self) -> None:
        self._calls = self._level = 0

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 1 or (trim := _malloc_trim()) is None:
            return
        if self._calls == 2:  # the heap now holds the blocks that one chunk needs
            self._level = _resident()
        elif _resident() > self._level + _SLACK:
            trim(0)
            self._level = max(self._level, _resident())


def _resident() -> int:
    return psutil.Process().memory_info().rss
