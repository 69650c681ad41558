"""Which Python numbers may depend on a value that a custom Function has read from a tensor.

Arithmetic on a Python number cannot be followed, but two things clear a number. A literal, or one
that the Function held before the read, is known by its identity. And the Function's source may show
that nothing leads from the read to the line that uses the number, as when the read is only logged.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, takewhile
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.function import FunctionCtx

from derivant._util import name_flow
from derivant._util.name_flow import Name, ProgramPoint
from derivant._util.source import in_package, is_plumbing

_MOST_VALUES = 1000
"""A data set that happens to be in scope is not searched to its end."""
_NO_STORES = (Tensor, ModuleType, FunctionCtx, int, float, str)
"""A call leaves no number in these, or leaves it where it is found by other means."""


class ValueReads:
    """One Function's reads of tensor values, from the first of them on."""

    def __init__(self) -> None:
        self._in_forward: set[ProgramPoint] = set()
        self._in_backward: set[ProgramPoint] = set()
        self._immutable: set[Name] = set()
        # They are kept, so that no later number takes the identity of one.
        self._earlier = {id(number): number for number in _numbers_in_scope()}

    def note(self, in_forward: bool) -> None:
        reads = self._in_forward if in_forward else self._in_backward
        if not reads.issuperset(points := _own_points()):
            reads.update(points)
            self._immutable.update(_immutable_names())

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
        handed_on = {name: value for name, value in kept.items() if self._later([value])}
        if not name_flow.has_source([*reads, *here]):
            # All that can be told then is that a forward has left its backward no new number.
            return ctx is None or bool(self._in_backward or handed_on)
        # No line can clear what a helper has put on `ctx`, or a container that has other names.
        assigned = name_flow.assigned_near(reads)
        unexplained = [
            name
            for name, value in handed_on.items()
            if name not in assigned or isinstance(value, list | dict)
        ]
        # A call that is still running has returned nothing to its caller.
        sources = reads - set(here[1:])
        return name_flow.reaches(
            sources, here, unexplained, {*self._immutable, *_immutable_names()}
        )

    def may_be_in_a_tensor(self) -> bool:
        """Whether the forward may have turned one into a tensor unheard, and saved that."""
        return name_flow.reaches_a_call(self._in_forward, "from_numpy", self._immutable)

    def _later(self, values: Iterable[Any]) -> list[Any]:
        return [number for number in _numbers(values) if id(number) not in self._earlier]


def _numbers(values: Iterable[Any]) -> Iterator[Any]:
    """Those that may have a slope, and arrays of them, in nested containers too."""
    queue = list(values)
    for value in islice(queue, _MOST_VALUES):
        is_array = isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.inexact)
        if is_array or isinstance(value, float | complex | np.inexact):
            yield value
        elif isinstance(value, tuple | list | dict) and len(queue) < _MOST_VALUES:
            queue += islice(
                value.values() if isinstance(value, dict) else value, _MOST_VALUES // 10
            )


def _attributes(ctx: Any) -> dict[str, Any]:
    return getattr(ctx, "__dict__", {})


def _numbers_in_scope() -> Iterator[Any]:
    for frame in _own_frames():
        variables = list(frame.f_locals.values())
        kept = [_attributes(value) for value in variables if isinstance(value, FunctionCtx)]
        yield from _numbers([variables, kept, frame.f_code.co_consts])
        yield from (value for value in list(frame.f_globals.values()) if isinstance(value, float))


def _immutable_names() -> Iterator[Name]:
    for frame in _own_frames():
        for variable, value in {**frame.f_globals, **frame.f_locals}.items():
            if isinstance(value, _NO_STORES):
                yield name_flow.name_of(variable, frame.f_code)


def _own_points() -> list[ProgramPoint]:
    return [ProgramPoint.of(frame) for frame in _own_frames()]


def _own_frames() -> list[FrameType]:
    """The user's running calls, from the innermost out to the Function's forward or backward."""
    stack = (frame for frame, _ in walk_stack(sys._getframe(1)))
    outside = dropwhile(lambda frame: is_plumbing(frame.f_code.co_filename), stack)
    inside = takewhile(lambda frame: not _runs_functions(frame.f_code.co_filename), outside)
    return [frame for frame in inside if not is_plumbing(frame.f_code.co_filename)]


def _runs_functions(file: str) -> bool:
    is_apply = in_package(file, "torch.autograd") and file.endswith("function.py")
    return is_apply or in_package(file, "derivant")
