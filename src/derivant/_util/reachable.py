"""What a function can reach in Python."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from derivant._util.source import is_plumbing

_DEPTH = 3


def reachable(roots: Mapping[str, Any]) -> dict[str, Any]:
    """By name: the roots, the variables that functions among them read, and their attributes."""
    reached: dict[str, Any] = {}
    seen: set[int] = set()
    level = list(roots.items())
    for depth in range(_DEPTH + 1):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) not in seen:
                seen.add(id(value))
                unique_name = f"{name} ({len(reached)})" if name in reached else name
                reached[unique_name] = value
                if depth < _DEPTH:
                    deeper += _neighbours(name, value).items()
        level = deeper
    return reached


def _neighbours(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, partial):
        return {f"{name}.func": value.func, **value.keywords} | {
            f"{name}.args[{i}]": item for i, item in enumerate(value.args)
        }
    if inspect.ismethod(value):
        return {f"{name}.__func__": value.__func__, "self": value.__self__}
    if inspect.isfunction(value):
        code = value.__code__
        if is_plumbing(code.co_filename):
            return {f"{name}.__wrapped__": getattr(value, "__wrapped__", None)}
        names = (name for each in codes_within(code) for name in each.co_names)
        variables = {n: value.__globals__[n] for n in names if n in value.__globals__}
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[variable] = cell.cell_contents
        return variables
    if isinstance(value, type | ModuleType):
        return {}
    return {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}


def codes_within(code: CodeType) -> list[CodeType]:
    """This code, and that of the functions and comprehensions that it defines."""
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [code, *(nested for const in inner for nested in codes_within(const))]
