"""Telling the user's source lines from those of libraries, the frameworks and Derivant.

Plumbing is Python's own code, a framework's or ours, and is never the user's. Any other package in
site-packages is a library, unless it is the one that called Derivant.
"""

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import NamedTuple

_PLUMBING = ("derivant", "jax", "jaxlib", "torch", "flax", "equinox", "einops", "opt_einsum")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_COMMANDS = sysconfig.get_path("scripts") + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\][^/\\]+")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class LibraryFrame(NamedTuple):
    """A call in progress, of a function that the user did not write."""

    function: str
    file: str
    called_at: int
    """The caller's instruction, which tells two calls on one line apart."""


def in_package(file: str, package: str) -> bool:
    """Whether `file` belongs to `package`, which must have been imported for that."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


@cache
def _installed_as(file: str) -> str | None:
    """The path of the installed package, module or command that holds `file`, if one does."""
    if package := _INSTALLED.match(file):
        return package[0]
    return file if file.startswith(_COMMANDS) else None


@cache
def _is_ours(file: str) -> bool:
    return in_package(file, "derivant") or file.startswith(_COMMANDS + "derivant")


@cache
def is_plumbing(file: str) -> bool:
    is_pythons = file.startswith(("<frozen", _STANDARD_LIBRARY)) and not _INSTALLED.match(file)
    is_generated = file.startswith("<eval_with_key>")  # by `torch.fx`
    is_frameworks = any(in_package(file, name) for name in _PLUMBING)
    return is_pythons or is_generated or is_frameworks or _is_ours(file)


@cache
def is_users(file: str, caller: str | None = None) -> bool:
    """Whether the user wrote `file`, given the file that called Derivant."""
    if is_plumbing(file):
        return False
    package = _installed_as(file)
    return package is None or (caller is not None and package == _installed_as(caller))


def first_users(lines: Iterable[Line]) -> Line | None:
    """The first line that is the user's, in a whole stack with its innermost line first."""
    stack = list(lines)
    innermost = next((line for line in stack if not is_plumbing(line.file)), None)
    if innermost is None or is_users(innermost.file):
        return innermost
    caller = _caller(stack)
    return next(line for line in stack if is_users(line.file, caller))


def _caller(stack: Sequence[Line]) -> str:
    """The file that called Derivant. If none did, as under our own command, the outermost file."""
    # Inner frames of ours do not count: a library's operations call our hooks.
    entry = max((i for i, line in enumerate(stack) if _is_ours(line.file)), default=len(stack))
    callers = chain(stack[entry:], reversed(stack))
    return next(line.file for line in callers if not is_plumbing(line.file))


def _stack(frame: FrameType | None) -> Iterator[Line]:
    while frame is not None:
        yield Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back


def calling_line() -> Line | None:
    """The innermost line of the user's on the current stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    # Recorders ask once for each operation, so the whole stack is read only inside a library.
    if frame is not None and is_users(frame.f_code.co_filename):
        return Line(frame.f_code.co_filename, frame.f_lineno)
    return first_users(_stack(sys._getframe(1)))


def innermost_file() -> str:
    """That of the nearest frame which is not Derivant's. It may be a framework's.

    A function mode, such as that of `torch.set_default_device`, only passes a call on.
    """
    codes = (frame.f_code for frame, _ in walk_stack(sys._getframe(1)))
    files = (code.co_filename for code in codes if code.co_name != "__torch_function__")
    return next((file for file in files if not _is_ours(file)), "")


def line_behind(lines: Sequence[Line]) -> Line | None:
    """The user's line that led to `lines`, the inner part of a stack, unless all are plumbing.

    They may all be a library's, so the current stack stands for the outer part.
    """
    if all(is_plumbing(line.file) for line in lines):
        return None
    return first_users(chain(lines, _stack(sys._getframe(1))))


def raised_at(error: BaseException) -> Line | None:
    """The user's line that led to `error`, unless the plumbing alone raised it."""
    frames = reversed(list(walk_tb(error.__traceback__)))
    return line_behind([Line(frame.f_code.co_filename, number) for frame, number in frames])


def raised_in(error: BaseException) -> tuple[str, Line] | None:
    """The function that raised `error`, the user's or a library's, and the user's line."""
    codes = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
    names = [code.co_qualname for code in codes if not is_plumbing(code.co_filename)]
    line = raised_at(error)
    return None if line is None else (names[-1], line)


def definition(function: object) -> Line | None:
    """Where a function was written."""
    function = getattr(function, "func", function)
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return None if code is None else Line(code.co_filename, code.co_firstlineno)


def library_frames(
    line: Line | None, stack: Iterable[tuple[CodeType, int]] | None = None
) -> tuple[LibraryFrame, ...]:
    """The calls that lead from the user's `line` to an operation, outermost first.

    `stack` has each frame's code and current instruction, innermost first. By default it is the
    current one. No frame object is kept, since that would keep its arrays alive.
    """
    if line is None:
        return ()
    if stack is None:
        stack = _instructions(sys._getframe(1))
    frames = []
    for (code, _), (caller, instruction) in pairwise(stack):
        if code.co_filename == line.file:
            break
        if not _is_ours(code.co_filename):
            frames.append(LibraryFrame(code.co_qualname, code.co_filename, instruction))
        if caller.co_filename == line.file:
            return tuple(reversed(frames))
    return ()


def _instructions(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def current_text(file: str) -> list[str]:
    """The lines of a file or a notebook's cell. `linecache` alone would give those of before."""
    linecache.checkcache(file)
    return linecache.getlines(file)
