"""Telling the user's source lines from those of Derivant and the frameworks."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from traceback import walk_tb
from types import FrameType
from typing import NamedTuple

_PLUMBING = ("derivant", "jax", "jaxlib", "torch", "flax", "equinox", "einops", "opt_einsum")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def in_package(file: str, package: str) -> bool:
    """Whether `file` belongs to `package`, which counts only once it is imported."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


@cache
def is_users(file: str) -> bool:
    if file.startswith("<frozen") or os.path.dirname(file) == _STANDARD_LIBRARY:
        return False
    return not any(in_package(file, package) for package in _PLUMBING)


def first_users(lines: Iterable[Line]) -> Line | None:
    return next((line for line in lines if is_users(line.file)), None)


def calling_line() -> Line | None:
    """The innermost line of the user's on the current stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def raised_in(error: BaseException) -> tuple[str, Line] | None:
    """The innermost function of the user's that `error` passed through, and the line in it."""
    for frame, number in reversed(list(walk_tb(error.__traceback__))):
        if is_users((code := frame.f_code).co_filename):
            return code.co_qualname, Line(code.co_filename, number)
    return None


def raised_at(error: BaseException) -> Line | None:
    return (place := raised_in(error)) and place[1]


def definition(function: object) -> Line | None:
    """Where a function was written."""
    function = getattr(function, "func", function)
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return None if code is None else Line(code.co_filename, code.co_firstlineno)
