"""The names that compiled code can look up, read from its instructions."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from derivant._util.reachable import codes_within

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_ASSIGNING = {
    f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF", "NAME")
}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTIVE = {
    *("vars", "dir", "globals", "__dict__", "__getattribute__", "attrgetter", "methodcaller"),
    *("asdict", "astuple", "fields", "deepcopy", "getmembers"),
}
"""Each can read an attribute that the code does not name."""


class CodeNames(NamedTuple):
    attributes: frozenset[str]
    """With every string in the code that could name one."""
    variables: tuple[str, ...]
    """The globals and built-ins."""
    imports: tuple[str, ...]
    assigned: frozenset[str]
    """The attributes, globals and free variables that it assigns or deletes."""
    members: frozenset[tuple[str, str]]
    """Each use of a global or a free variable, with the attribute taken of it, or else `""`."""
    reflects: bool
    """Whether it may read attributes that it does not name."""


@lru_cache(maxsize=8192)
def names_in(code: CodeType) -> CodeNames:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    attributes = {step.argval for step in steps if step.opname in _ATTRIBUTE}
    attributes |= {step.argval for step in steps if step.opname == "LOAD_SUPER_ATTR"}
    variables = dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL)
    # Two instructions before an import, its level is loaded.
    imports = tuple(
        "." * steps[i - 2].argval + step.argval
        for i, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    )
    assigned = frozenset(step.argval for step in steps if step.opname in _ASSIGNING)
    reflects = not _REFLECTIVE.isdisjoint([*attributes, *variables]) or any(
        step.opname == "MATCH_CLASS"
        or (step.opname in _GLOBAL and step.argval in _BY_NAME and not _is_spelled(steps[i + 1 :]))
        for i, step in enumerate(steps)
    )
    # `from dataclasses import replace` copies every field, but `text.replace` is harmless.
    reflects |= "replace" in variables or ("replace" in attributes and "dataclasses" in variables)
    strings = frozenset(_identifiers(code.co_consts))
    members = frozenset(
        (step.argval, after.argval if after.opname in _ATTRIBUTE else "")
        for step, after in pairwise(steps)
        if step.opname in (*_GLOBAL, "LOAD_DEREF")
    )
    return CodeNames(strings | attributes, tuple(variables), imports, assigned, members, reflects)


def _identifiers(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _identifiers(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _is_spelled(arguments: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions load `a.b, "name"`, at most one more value, and then call."""
    kinds = [step.opname for step in arguments[:12] if step.opname != "PUSH_NULL"]
    if "LOAD_CONST" not in kinds:
        return False
    position = kinds.index("LOAD_CONST")
    before, after = kinds[:position], kinds[position + 1 :]
    is_object = bool(before) and all(kind == "LOAD_ATTR" for kind in before[1:])
    calls = [kind in ("PRECALL", "CALL") for kind in after[:2]]
    return is_object and any(calls) and (calls[0] or after[0].startswith("LOAD_"))


def functions_of(member: Any) -> list[Any]:
    """Those behind an attribute of a class."""
    if isinstance(member, property):
        return [f for f in (member.fget, member.fset) if f is not None]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    return [member] if isinstance(member, FunctionType) else []


@lru_cache(maxsize=1024)
def names_in_methods(cls: type) -> frozenset[str]:
    """The attributes that the methods of this very class name."""
    functions = (f for member in list(vars(cls).values()) for f in functions_of(member))
    codes = (c for f in functions if isinstance(f, FunctionType) for c in codes_within(f.__code__))
    names: set[str] = set()
    for code in codes:
        names.update(code.co_names, _identifiers(code.co_consts))
    return frozenset(names)
