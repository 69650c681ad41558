"""Errors. Each names the call, the offending thing, the user's line and the fix."""

import warnings
from typing import Any, Self

from derivant._util.source import Line, calling_line
from derivant._util.text import for_stdout, printable

_WARNED: dict[Any, Any] = {}


def warn_at_callers_line(problem: str, registry: dict[Any, Any] = _WARNED) -> None:
    """Python's default filter then shows it once for each line, and notes that in `registry`."""
    file, number = calling_line() or (__file__, 0)
    message = printable(f"derivant: {problem}")
    warnings.warn_explicit(message, RuntimeWarning, file, number, registry=registry)


class DerivantError(Exception):
    """The base of every error that Derivant raises."""

    def __str__(self) -> str:
        return for_stdout(super().__str__())

    @classmethod
    def _at(cls, call: str, problem: str, fix: str) -> Self:
        return cls._called_at(calling_line(), call, problem, fix)

    @classmethod
    def _called_at(cls, line: Line | None, call: str, problem: str, fix: str) -> Self:
        place = "" if line is None else f"\n  Called at {printable(str(line))}"
        return cls(f"{call}: {printable(problem)}{place}\n  Fix: {fix}")


class MemoryBudgetError(DerivantError, MemoryError):
    """The work does not fit `memory=`, or the result does not fit the device."""


class CoupledBatchError(DerivantError, ValueError):
    """`batched=True` was given, but one sample's output depends on another's input."""


class BadValueError(DerivantError, ValueError):
    """An argument has the wrong shape or value."""


class BadTypeError(DerivantError, TypeError):
    """An argument, or what `f` returned, is the wrong kind of thing."""


class BadStateError(DerivantError, RuntimeError):
    """The call cannot give a right answer at this moment or under this transform."""


class ForeignFileError(DerivantError, FileExistsError):
    """The call would replace or delete something that Derivant did not make."""


class UnsupportedVersionError(DerivantError, RuntimeError):
    """The framework has changed an interface that the call relies on."""
