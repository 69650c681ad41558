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
    """Call it after each chunk.

    A small object that outlives its chunk, such as a node of an autograd graph, is cut out of a
    block that the chunk has freed. The next chunk no longer fits that block and takes a new one,
    so the process grows by the size of all the chunks together, although they have been freed.
    """

    def __init__(self) -> None:
        self._process, self._level = psutil.Process(), 0

    def __call__(self) -> None:
        resident = self._process.memory_info().rss
        if self._level and resident > self._level + _SLACK and (trim := _malloc_trim()):
            trim(0)
            self._level = max(self._level, self._process.memory_info().rss)
        self._level = self._level or resident
