"""Following a replacement of some objects into the containers and callables that refer to them."""

import gc
from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ref

from derivant._util.closures import with_variables

_ATOMS = frozenset({type(None), bool, int, float, str})
_MUTABLE = frozenset({list, dict, OrderedDict})
_CONTAINERS = _MUTABLE | {tuple}


class Substitution:
    """What refers to a replaced object is copied. All else is shared, so writes to it are seen."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """`pairs` are objects and their replacements."""
        # Each object is held, so that its identity is not reused.
        self._known = {id(old): (old, new) for old, new in pairs}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._known:
            self._known[id(value)] = value, value  # for one that holds itself
            self._known[id(value)] = value, self._rebuilt(value)
        return self._known[id(value)][1]

    def among(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The replacements of those values that have one."""
        replaced = {}
        for name, value in attributes.items():
            kind = type(value)
            if kind in _ATOMS or (kind in _CONTAINERS and not value):
                continue
            if (new := self(value)) is not value:
                replaced[name] = new
        return replaced

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._container(value)
        if kind is FunctionType:
            return with_variables(value, self._variable)
        if kind is MethodType:
            owner = self(value.__self__)
            return value if owner is value.__self__ else MethodType(value.__func__, owner)
        if kind is ref:
            target = self._variable(value())
            return value if target is value() else ref(target)
        if kind is partial:
            parts = value.func, value.args, value.keywords
            function, args, keywords = rebuilt = self._container(parts)
            return value if rebuilt is parts else partial(function, *args, **keywords)
        return value

    def _container(self, container: Any) -> Any:
        items = container.values() if isinstance(container, dict) else container
        if _ATOMS.issuperset(map(type, items)):
            return container
        substituted = list(map(self, items))
        if all(new is old for new, old in zip(substituted, items, strict=True)):
            return container
        if isinstance(container, dict):
            return type(container)(zip(container, substituted, strict=True))
        return type(container)(substituted)

    def _variable(self, value: Any) -> Any:
        """A list or dict in a closure stays shared: it is how a hook hands on what it collects."""
        return value if type(value) in _MUTABLE else self(value)


def first_held(roots: Iterable[Any], identities: Collection[int], opaque: type) -> Any:
    """An object with one of these identities that `roots` hold at any depth, or `None`.

    It does not look at globals, or into classes and instances of `opaque`.
    """
    stack, seen = list(roots), set[int]()
    while stack:
        value = stack.pop()
        if id(value) in identities:
            return value
        if id(value) in seen or isinstance(value, type | ModuleType | opaque):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            stack += value.__closure__, value.__defaults__, value.__kwdefaults__
        elif isinstance(value, ref):
            stack.append(value())
        else:
            stack += gc.get_referents(value)
    return None
