"""Which Python numbers may depend on a value that a custom Function has read from a tensor.

Arithmetic on a Python number cannot be followed, but two things clear a number. A literal, or one
that the Function held before the read, is known by its identity. And the Function's source may show
that nothing leads from the read to the line that uses the number, as when the read is only logged.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import dropwhile, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

import numpy as np
from torch.autograd.function import FunctionCtx

from derivant._util import name_flow
from derivant._util.name_flow import ProgramPoint
from derivant._util.source import in_package, is_plumbing


class ValueReads:
    """Those of one Function. It is made at the first."""

    def __init__(self) -> None:
        self._in_forward: set[ProgramPoint] = set()
        self._in_backward: set[ProgramPoint] = set()
        # They are kept, so that no later number takes the identity of one.
        self._earlier = {id(number): number for number in _numbers_in_scope()}

    def note(self, in_forward: bool) -> None:
        (self._in_forward if in_forward else self._in_backward).update(_own_points())

    def may_have_given(self, arguments: Iterable[Any], ctx: Any) -> bool:
        """Whether a number among a call's `arguments` may depend on one. A backward gives `ctx`."""
        later = self._later(arguments)
        if not later:
            return False
        literals = {id(value) for frame in _own_frames() for value in frame.f_code.co_consts}
        return any(id(number) not in literals for number in later) and self.may_reach_here(ctx)

    def may_reach_here(self, ctx: Any) -> bool:
        """Whether the running line may use what was read."""
        reads, here = self._in_forward | self._in_backward, _own_points()
        kept = _attributes(ctx) if self._in_forward else {}
        handed_on = {name for name, value in kept.items() if self._later([value])}
        if not name_flow.has_source([*reads, *here]):
            return ctx is None or bool(self._in_backward or handed_on)
        # What a helper or `setattr` has put on `ctx` has no line that could clear it.
        unexplained = {name for name in handed_on if name not in name_flow.assigned_near(reads)}
        # A call that is still running has returned nothing to its caller.
        return name_flow.reaches(reads - set(here[1:]), here, unexplained)

    def _later(self, values: Iterable[Any]) -> list[Any]:
        return [number for number in _numbers(values) if id(number) not in self._earlier]


def _numbers(values: Iterable[Any]) -> Iterator[Any]:
    """Those that may have a slope, and arrays of them, in nested containers too."""
    seen, stack = set(), list(values)
    while stack:
        value = stack.pop()
        is_array = isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.inexact)
        if is_array or isinstance(value, float | complex | np.inexact):
            yield value
        elif isinstance(value, tuple | list | dict) and id(value) not in seen:
            seen.add(id(value))
            stack += value.values() if isinstance(value, dict) else value


def _attributes(ctx: Any) -> dict[str, Any]:
    return getattr(ctx, "__dict__", {})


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


def _own_points() -> list[ProgramPoint]:
    """The running calls, from the innermost out to the Function's forward or backward."""
    frames = takewhile(lambda frame: not _runs_functions(frame.f_code.co_filename), _own_frames())
    return [ProgramPoint.of(frame) for frame in frames if not is_plumbing(frame.f_code.co_filename)]


def _runs_functions(file: str) -> bool:
    return in_package(file, "torch.autograd") and file.endswith("function.py")
