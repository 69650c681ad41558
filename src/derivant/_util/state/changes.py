"""Copies of mutable things, to tell whether a run has changed them and to put them back."""

import random
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from operator import is_
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from derivant._util.state.values import ABSENT, as_token, in_cell
from derivant._util.state.walk import Namespace


class Saved(NamedTuple):
    change: Callable[[], str | None]
    """`None` if it is as it was, and otherwise what to add to its name, such as `.ema`."""
    restore: Callable[[], None]
    discarded: Callable[[], list[Any]] = list
    """The containers that were empty, and in whose place there now is another empty one."""


def _is_unchanged(new: Any, old: Any) -> bool:
    return new is old or as_token(new) == as_token(old)


def _saved(read: Callable[[], Any], write: Callable[[Any], Any], same: Callable[..., Any]) -> Saved:
    before = read()

    def restore() -> None:
        if not same(read(), before):
            write(before)

    return Saved(lambda: None if same(read(), before) else "", restore)


def _same_items(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and (all(map(is_, new, old)) or all(map(_is_unchanged, new, old)))


def _assign(owner: Any, members: Any, name: Any, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif value is ABSENT:
        del members[name]
    else:
        members[name] = value


def saved_variable(name: str, holder: dict[str, Any] | CellType) -> Saved:
    if isinstance(holder, dict):
        return _saved(
            lambda: holder.get(name, ABSENT),
            lambda x: _assign(None, holder, name, x),
            _is_unchanged,
        )

    def write(value: Any) -> None:
        if value is ABSENT:
            del holder.cell_contents
        else:
            holder.cell_contents = value

    return _saved(lambda: in_cell(holder), write, _is_unchanged)


def saved_slot(owner: Any, name: str) -> Saved:
    def write(value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(owner, name)
        else:
            object.__setattr__(owner, name, value)

    saved = _saved(lambda: getattr(owner, name, ABSENT), write, _is_unchanged)
    return saved._replace(change=lambda: None if saved.change() is None else f".{name}")


def saved_attributes(
    namespace: Namespace, matters: Callable[[str], bool], is_cache: Callable[[str], bool]
) -> Saved:
    """Those that do not matter are left alone.

    A cache is put back, but counts as no change. Nor does a new empty container for an empty one.
    """
    owner, members, before = namespace.owner, namespace.members, dict(namespace.members)

    empty = [name for name, value in before.items() if _is_empty(value)]

    def renewed() -> list[str]:
        pairs = ((name, members.get(name), before[name]) for name in empty)
        return [
            name
            for name, new, old in pairs
            if new is not old and type(new) is type(old) and not new
        ]

    def changed() -> list[str]:
        return [name for name in _changed_keys(members, before) if matters(name)]

    def restore() -> None:
        for name in changed():
            _assign(owner, members, name, before.get(name, ABSENT))

    def change() -> str | None:
        names = (name for name in changed() if not is_cache(name) and name not in renewed())
        return next((f".{name}" for name in names), None)

    return Saved(change, restore, lambda: [before[name] for name in renewed()])


def _is_empty(value: Any) -> bool:
    return type(value) in (dict, list, set) and not value


def _changed_keys(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> list[Any]:
    keys = dict.fromkeys([*before, *now])
    return [k for k in keys if not _is_unchanged(now.get(k, ABSENT), before.get(k, ABSENT))]


def _saved_dict(items: dict[Any, Any]) -> Saved:
    # A subclass may compute its items, or keep an order of its own.
    kind: Any = OrderedDict if isinstance(items, OrderedDict) else dict
    before = dict(kind.items(items))

    def change() -> str | None:
        now = dict(kind.items(items))
        if keys := _changed_keys(now, before):
            return f"[{keys[0]!r}]" if isinstance(keys[0], str | int) else "[…]"
        return None if all(map(_is_unchanged, now, before)) else ""

    def restore() -> None:
        if change() is None:
            return
        for key in _changed_keys(dict(kind.items(items)), before):
            _assign(None, items, key, before.get(key, ABSENT))
        if change() is not None:
            for key in before:
                kind.__setitem__(items, key, kind.pop(items, key))

    return Saved(change, restore)


def _refill(items: Any, contents: list[Any]) -> None:
    if isinstance(items, array):
        del items[:]
    else:
        items.clear()
    items.update(contents) if isinstance(items, set) else items.extend(contents)


def saved_contents(value: Any) -> Saved | None:
    """`None` for what has no contents that can change."""
    if isinstance(value, dict):
        return _saved_dict(value)
    if isinstance(value, list | set | deque | bytearray | array):
        return _saved(lambda: list(value), lambda items: _refill(value, items), _same_items)
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return _saved(
            value.copy, lambda x: np.copyto(value, x), lambda x, y: x.tobytes() == y.tobytes()
        )
    return None


def saved_generator(value: Any) -> Saved | None:
    """`None` for what is no generator of Python's or NumPy's."""
    if isinstance(value, random.SystemRandom):
        return Saved(lambda: "", lambda: None)  # it has no state to compare
    if isinstance(value, random.Random):
        return _saved(value.getstate, value.setstate, tuple.__eq__)
    if isinstance(value, np.random.RandomState):
        return _saved(lambda: value.get_state(legacy=False), value.set_state, _same_state)
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return _saved(lambda: bits.state, lambda x: setattr(bits, "state", x), _same_state)
    return None


def _same_state(new: Any, old: Any) -> bool:
    if isinstance(new, dict):
        return all(_same_state(new[key], old[key]) for key in new)
    return bool(np.array_equal(new, old))
