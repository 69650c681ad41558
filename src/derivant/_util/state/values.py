"""What kind of thing a Python value is, as far as its state goes."""

from collections import OrderedDict, deque
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from derivant._util.state.code import names_in_methods
from derivant._util.state.reads import SameObject, is_trusted_module

Token: TypeAlias = Any
"""Hashable, and equal for equal state."""
ABSENT = object()
PLAIN = frozenset({type(None), bool, int, str, bytes})
_CONCURRENCY = {
    "queue",
    "_queue",
    "concurrent",
    "asyncio",
    "multiprocessing",
    "socket",
    "subprocess",
}
_TRANSPARENT = {object, SimpleNamespace, dict, OrderedDict, list, tuple, set, frozenset, deque}


def in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT


def as_token(value: Any) -> Token:
    """Equal for values that no program can tell apart, without looking inside any."""
    kind: Any = type(value)
    if kind in PLAIN:
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # which tells 0.0 from -0.0, and takes NaN for itself
    if isinstance(value, tuple):
        return kind, tuple(map(as_token, value))
    return (kind, value) if is_value(kind) else SameObject(value)


@lru_cache(maxsize=4096)
def is_value(kind: Any) -> bool:
    """Whether its instances never change, and compare by what they are."""
    if issubclass(kind, float | complex | np.generic | Enum | PurePath | np.dtype):
        return True
    compares = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return compares and not kind.__dictoffset__ and not slots_of(kind)


@lru_cache(maxsize=4096)
def slots_of(kind: Any) -> tuple[str, ...]:
    written = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in written for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


@lru_cache(maxsize=4096)
def inherited_names(kind: Any) -> frozenset[str]:
    """What trusted code may read of an instance, since that code is not listened to."""
    trusted = (base for base in kind.__mro__ if is_trusted_module(str(base.__module__)))
    return frozenset().union(*map(names_in_methods, trusted))


@lru_cache(maxsize=4096)
def hides_state(kind: Any) -> bool:
    """Whether a base is written in C, as a generator's is. Its state belongs to the very object."""
    in_c = (base for base in kind.__mro__ if getattr(base.__new__, "__self__", None) is base)
    return not _TRANSPARENT.issuperset(in_c)


@lru_cache(maxsize=4096)
def is_shared_with_others(kind: Any) -> bool:
    """Whether using an instance acts on other threads or processes, and so cannot be undone."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return not packages.isdisjoint(_CONCURRENCY)


def is_mutable(value: Any) -> bool:
    return isinstance(as_token(value), SameObject)
