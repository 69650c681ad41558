"""What can be told from code that has not run, or that makes no Python calls to be heard."""

from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from derivant._util.reachable import codes_within
from derivant._util.source import is_users
from derivant._util.state.code import names_in
from derivant._util.state.reads import CannotKeep, Habits, Reads
from derivant._util.state.walk import Walk

_HOST_PACKAGES = ("numpy", "scipy")


class StaticWalk(Walk):
    """Takes every function of the user's that it meets to run."""

    def __init__(self, habits: Habits, root: Any) -> None:
        self._functions: list[FunctionType] = []
        super().__init__(habits, [root], Reads())
        self._follow_functions()

    def include(self, code: CodeType, scope: dict[str, Any]) -> None:
        self.learn(code, scope)
        self._follow_functions()

    def _follow_functions(self) -> None:
        while self._functions:
            function = self._functions.pop()
            for code in codes_within(function.__code__):
                self.learn(code, function.__globals__)

    def _met(self, place: int, value: Any) -> None:
        if isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
            self._functions.append(value)


def reaches_arrays(habits: Habits, roots: Any) -> bool:
    """Whether the framework's arrays are among what these may read. Nothing is run."""
    try:
        return bool(StaticWalk(habits, roots).arrays)
    except CannotKeep:
        return False


def may_call_numpy(walk: Walk) -> bool:
    """`np.pi` and `np.float32` are no calls. Nothing tells of a call when it is made."""
    used = [pair for code, _ in walk.codes.values() for pair in names_in(code).members]
    for value, (_, label) in zip(walk.objects, walk.origins, strict=True):
        if isinstance(value, ModuleType) and value.__name__.startswith(_HOST_PACKAGES):
            members = [getattr(value, name, value) for owner, name in used if owner == label]
            if not members or not all(isinstance(x, float | type | None) for x in members):
                return True
        elif isinstance(value, np.ndarray):
            if "dot" in walk.attributes:
                return True
        elif isinstance(value, np.ufunc) or _is_host_function(value):
            return True
    return False


def _is_host_function(value: Any) -> bool:
    owner = value if isinstance(value, FunctionType | BuiltinFunctionType) else type(value)
    return callable(value) and str(owner.__module__).startswith(_HOST_PACKAGES)
