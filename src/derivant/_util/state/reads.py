"""What says which part of the reachable state matters, and what a framework adds to that."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from derivant._util.errors import BadStateError
from derivant._util.source import in_package, is_plumbing


class SameObject:
    """Equal to another for the very same object, which it keeps alive only if it has to."""

    __slots__ = ("_id", "get")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self.get: Callable[[], Any]
        try:
            self.get = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is SameObject and self.get() is other.get() is not None


@dataclass(frozen=True)
class Reads:
    """What the code that ran in one trace can look up."""

    codes: tuple[tuple[CodeType, SameObject], ...] = ()
    """Each with its globals."""
    anchors: tuple[SameObject, ...] = ()
    """Objects that it reaches by other ways than the roots."""
    pinned: frozenset[int] = frozenset()
    """The places, as a walk numbers them, whose very objects the trace depends on."""

    def scopes_naming(self, variable: str) -> list[dict[str, Any]]:
        return [scope.get() for code, scope in self.codes if variable in code.co_names]


@dataclass(frozen=True)
class Habits:
    """How a framework's objects hold state."""

    array_types: tuple[type, ...]
    is_tree: Callable[[Any], bool]
    """Whether the framework may read all of this object's attributes."""
    registries: Callable[[Any], Mapping[str, Any]] = lambda _: {}
    """The framework's own containers that bear on this object."""
    derived: Callable[[Any], Iterable[str]] = lambda _: ()
    """The attributes of this object that the framework computes anew before each use."""
    hidden: Callable[[Any], Iterable[str]] = lambda _: ()
    """The attributes of this object that are kept in C."""
    is_machinery: Callable[[Any], bool] = lambda _: False
    """Whether this object, such as a compiler's, holds nothing that bears on a result."""
    arrays_have_attributes: bool = False
    captures: Mapping[CodeType, Callable[[FrameType], Any]] = field(default_factory=dict)
    """Functions of the framework that keep an argument or read its values, and that argument."""


class CannotKeep(BaseException):
    """No trace can stand for `f`. It passes through `f`, so it is no `Exception`."""

    def __init__(self, why: str, fix: str, *, may_pass: bool = False) -> None:
        """`may_pass` is for what a first call alone may do, such as filling a cache."""
        super().__init__(why)
        self.why, self.fix, self.may_pass = why, fix, may_pass

    def again(self) -> "CannotKeep":
        """The same, without the traceback that holds the frames of a call."""
        return CannotKeep(self.why, self.fix, may_pass=self.may_pass)

    def error(self, call: str) -> BadStateError:
        """For a call that has no plain way."""
        return BadStateError._at(call, f"f cannot be traced, because {self.why}", f"{self.fix}.")


@lru_cache(maxsize=4096)
def is_trusted(file: str) -> bool:
    """Whether code there reads no state that bears on a result, apart from its arguments."""
    return is_plumbing(file) or in_package(file, "numpy")


@lru_cache(maxsize=4096)
def is_trusted_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "__main__":  # which `python -m pdb` or `cProfile` may have started
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.builtin_module_names or (isinstance(file, str) and is_trusted(file))


def package_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]
