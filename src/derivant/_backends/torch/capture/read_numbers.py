"""Which Python numbers may depend on a value that a custom Function has read from a tensor.

Arithmetic on a Python number cannot be followed. But a number is an object, so a literal, or one
that the Function held before the read, is known by its identity. Any other may depend on the read.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import dropwhile, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

import numpy as np
from torch.autograd.function import FunctionCtx

from derivant._util.source import in_package, is_plumbing


class ValueRead:
    """Is made at a Function's first read."""

    def __init__(self) -> None:
        self.in_backward = False
        # They are kept, so that no later number takes the identity of one.
        self._earlier = {id(number): number for number in _numbers_in_scope()}

    def may_have_given(self, arguments: Iterable[Any], ctx: Any = None) -> bool:
        """Whether a number among a call's `arguments` may depend on it. A backward gives `ctx`."""
        later = self._later(arguments)
        if not later:
            return False
        if ctx is not None and not self.in_backward and not self._later(_attributes(ctx)):
            return False  # the forward has handed no such number on
        literals = {id(value) for frame in _own_frames() for value in frame.f_code.co_consts}
        return any(id(number) not in literals for number in later)

    def _later(self, values: Iterable[Any]) -> list[Any]:
        return [number for number in _numbers(values) if id(number) not in self._earlier]


def _numbers(values: Iterable[Any]) -> Iterator[Any]:
    """Those that may have a slope, in nested containers too."""
    seen, stack = set(), list(values)
    while stack:
        value = stack.pop()
        if isinstance(value, float | complex | np.inexact):
            yield value
        elif isinstance(value, tuple | list | dict) and id(value) not in seen:
            seen.add(id(value))
            stack += value.values() if isinstance(value, dict) else value


def _attributes(ctx: Any) -> list[Any]:
    return list(getattr(ctx, "__dict__", {}).values())


def _numbers_in_scope() -> Iterator[Any]:
    for frame in _own_frames():
        variables = list(frame.f_locals.values())
        kept = [_attributes(value) for value in variables if isinstance(value, FunctionCtx)]
        yield from _numbers([variables, kept, frame.f_code.co_consts])
        yield from (value for value in list(frame.f_globals.values()) if isinstance(value, float))


def _own_frames() -> Iterator[FrameType]:
    """The frames of the running Function: those between our hook and our call that led to it."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    outside = dropwhile(lambda frame: is_plumbing(frame.f_code.co_filename), frames)
    return takewhile(lambda frame: not in_package(frame.f_code.co_filename, "derivant"), outside)
