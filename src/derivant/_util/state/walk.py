"""Visiting all that a function can read: variables, attributes and the items of containers.

An attribute is followed only if code that ran can name it. So a step counter beside a model costs
nothing, unless the loss reads it.
"""

import gc
import hashlib
import logging
import os
import sys
import threading
from array import array as typed_array
from collections import OrderedDict, deque
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping, Sequence, ValuesView
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from operator import getitem
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, cast
from weakref import ReferenceType

import numpy as np

from derivant._util.state.code import functions_of, names_in
from derivant._util.state.paths import NO_PARENT, path_of
from derivant._util.state.reads import (
    CannotKeep,
    Habits,
    Reads,
    SameObject,
    is_trusted,
    is_trusted_module,
)
from derivant._util.state.values import (
    ABSENT,
    PLAIN,
    Token,
    as_token,
    hides_state,
    in_cell,
    inherited_names,
    is_shared_with_others,
    is_value,
    slots_of,
)
from derivant._util.text import described

Getter = Callable[[], Any]
_ARRAY, _EMPTY = "array", "empty"
_MOST_PLACES, _MOST_HOST_BYTES = 200_000, 2**28
_DICT_VIEWS = (KeysView, ValuesView, ItemsView)
_HEAP_TYPE = 1 << 9


class Namespace(NamedTuple):
    """The attributes of an object, of which some are followed."""

    place: int
    owner: Any
    members: Mapping[str, Any]
    always: frozenset[str] | None
    """What is followed whether or not code names it. `None` is everything."""
    taken: set[str]


def _summary_of(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _identities(contents: Callable[[Any], Iterable[Any]], container: Any) -> list[int]:
    return list(map(id, contents(container)))


class Walk:
    """Numbers the places that it meets, and gives each a token. Equal tokens mean equal state.

    The tokens hold no array of the framework, and no container, so a copy of a model has the same.
    """

    def __init__(self, habits: Habits, roots: Sequence[Any], reads: Reads) -> None:
        self.habits, self._pinned = habits, reads.pinned
        self.tokens: list[Token] = []
        self.origins: list[tuple[int, Any]] = []
        """The parent of each place, and its name or key there."""
        self.labels: list[tuple[int, str]] = []
        """The attributes that were followed, each with the place of its owner."""
        self.places: dict[int, int] = {}
        """By identity, the place where each array and each mutable object was first met."""
        self.objects: list[Any] = []
        """What is in each place."""
        self.arrays: list[Any] = []
        self.array_getters: list[Getter] = []
        self.array_namespaces: list[Namespace] = []
        self.repeats: list[tuple[Getter, int]] = []
        """The further places of arrays, each with the array's position."""
        self.same: list[tuple[Getter, Any]] = []
        self.equal: list[tuple[Getter, Any]] = []
        """While the first give the same objects, and these equal ones, the tokens stand."""
        self.empty: list[Any] = []

        self.attributes: set[str] = set()
        self.variables: set[str] = set()
        self.assigned: set[str] = set()
        self.reflects = False
        self.codes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._running: set[int] = set()
        self._waiting: dict[int, list[tuple[int, FunctionType]]] = {}
        """Functions whose code has not run, by that code."""
        self._namespaces: list[Namespace] = []
        self._globals: set[tuple[int, str]] = set()
        self._positions: dict[int, int] = {}
        self._host_bytes = 0
        self._queue = deque[tuple[int, Any, Any, Getter | None]]()
        anchors = [anchor.get() for anchor in reads.anchors]
        self._queue.extend((NO_PARENT, i, x, None) for i, x in enumerate([*roots, *anchors]))
        for code, scope in reads.codes:
            self._note(code, scope.get())
        self._drain()

    def learn(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Follow what this code can read too."""
        if (id(code), id(scope)) not in self.codes:
            self._note(code, scope)
            for namespace in list(self._namespaces):
                self._select(namespace)
            self._drain()

    def path(self, place: int) -> str:
        return path_of(self.origins, place, ["f"])

    # Subclasses hear of what can change.

    def _met(self, place: int, value: Any) -> None:
        """A container, or an object that is not opened."""

    def _met_namespace(self, namespace: Namespace) -> None:
        pass

    def _met_variable(self, name: str, holder: dict[str, Any] | CellType) -> None:
        pass

    def _note(self, code: CodeType, scope: dict[str, Any]) -> None:
        names = names_in(code)
        self.codes[id(code), id(scope)] = code, scope
        self._running.add(id(code))
        self.attributes |= names.attributes
        self.variables.update(names.variables)
        self.assigned |= names.assigned
        self.reflects |= names.reflects
        for name in list(scope) if "globals" in names.variables else names.variables:
            # While sizes are followed, a trace puts its own `len` among the globals.
            if (id(scope), name) not in self._globals and name[:2] != "__" and name != "len":
                self._globals.add((id(scope), name))
                self._met_variable(name, scope)
                self._follow(NO_PARENT, name, partial(scope.get, name, ABSENT))
        for relative in names.imports:
            package = scope.get("__package__")
            name = resolve_name(relative, package) if package else relative
            self._follow(NO_PARENT, name, partial(sys.modules.get, name))
        for place, function in self._waiting.pop(id(code), ()):
            self._open_function(place, function)

    def _follow(self, parent: int, label: Any, getter: Getter) -> None:
        self._queue.append((parent, label, getter(), getter))

    def _drain(self) -> None:
        queue, tokens, array_types = self._queue, self.tokens, self.habits.array_types
        while queue:
            parent, label, value, getter = queue.popleft()
            place, kind = len(tokens), cast(Any, type(value))
            self.origins.append((parent, label))
            self.objects.append(value)
            tokens.append(None)
            is_array = kind not in PLAIN and isinstance(value, array_types)
            if getter is not None and (not is_array or place in self._pinned):
                self.same.append((getter, value))
            if kind in PLAIN:
                token: Token = kind, value
            elif is_array:
                token = self._array(place, value, getter or partial(getitem, (value,), 0))
            elif (first := self.places.get(id(value))) is not None:
                token = first
            else:
                token = self._visit(place, value)
            tokens[place] = (token, SameObject(value)) if place in self._pinned else token
            if place > _MOST_PLACES:
                raise CannotKeep(
                    f"f can reach more than {_MOST_PLACES:,} values, such as `{self.path(place)}`",
                    "give it only what it needs, or put those values in an array",
                )

    def _visit(self, place: int, value: Any) -> Token:
        try:
            return _visitor(cast(Any, type(value)))(self, place, value)
        except (AttributeError, TypeError, RuntimeError) as error:  # a proxy, or a thread's write
            why = f"`{self.path(place)}` cannot be looked into ({described(error)})"
            raise CannotKeep(why, "give f only what it needs of that", may_pass=True) from error

    def _array(self, place: int, array: Any, getter: Getter) -> Token:
        if (position := self._positions.get(id(array))) is not None:
            self.repeats.append((getter, position))
            return self.places[id(array)]
        self.places[id(array)], self._positions[id(array)] = place, len(self.arrays)
        self.arrays.append(array)
        self.array_getters.append(getter)
        if self.habits.arrays_have_attributes:
            self._namespaces.append(
                namespace := Namespace(place, array, vars(array), frozenset(), set())
            )
            self.array_namespaces.append(namespace)
            self._met_namespace(namespace)
            self._select(namespace)
        return _ARRAY

    def _value(self, place: int, value: Any) -> Token:
        return as_token(value)

    def _opaque(self, place: int, value: Any) -> Token:
        self._met(place, value)
        return SameObject(value)

    def _tuple(self, place: int, items: tuple[Any, ...]) -> Token:
        labels = [f".{name}" for name in getattr(items, "_fields", ())]
        self._queue.extend(
            (place, labels[i] if labels else (i,), x, None) for i, x in enumerate(items)
        )
        return self._kind(place, items), len(items)

    def _list(self, place: int, items: list[Any]) -> Token:
        self._enter(place, items)
        self.equal.append((partial(list.__len__, items), size := list.__len__(items)))
        for i in range(min(size, _MOST_PLACES)):
            self._follow(place, (i,), partial(list.__getitem__, items, i))
        return self._kind(place, items), size

    def _dict(self, place: int, items: dict[Any, Any]) -> Token:
        self._enter(place, items)
        if not items and type(items) in (dict, OrderedDict):
            self.empty.append(items)
            return _EMPTY
        # A subclass may compute its items, or keep an order of its own.
        keys_of = OrderedDict.keys if isinstance(items, OrderedDict) else dict.keys
        keys = tuple(view := keys_of(items))  # type: ignore[arg-type]
        self.equal.append((partial(tuple, view), keys))
        for key in keys[:_MOST_PLACES]:
            self._follow(place, (key,), partial(dict.get, items, key, ABSENT))
        return self._kind(place, items), tuple(map(as_token, keys))

    def _collection(self, place: int, items: Any) -> Token:
        if not items and type(items) is set:
            self._enter(place, items)
            self.empty.append(items)
            return _EMPTY, set
        return self._contents(place, items, tuple), self._kind(place, items)

    def _contents(self, place: int, holder: Any, contents: Callable[[Any], Any]) -> Token:
        """For what can be read only as a whole."""
        self._enter(place, holder)
        items = contents(holder)
        self.equal.append((partial(_identities, contents, holder), list(map(id, items))))
        self._queue.extend((place, (i,), x, None) for i, x in enumerate(items))
        return len(items)

    def _extension(self, place: int, value: Any) -> Token:
        """An object written in C, of which the garbage collector shows what it refers to."""
        return SameObject(value), self._contents(place, value, gc.get_referents)

    def _host_array(self, place: int, array: Any) -> Token:
        """NumPy computes on it unseen, so its entries are compared."""
        if array.dtype.hasobject:
            return array.shape, self._contents(place, array, lambda array: list(array.flat))
        self._host_bytes += array.nbytes
        if self._host_bytes > _MOST_HOST_BYTES:
            raise CannotKeep(
                f"`{self.path(place)}` is too large a NumPy array to compare at each call",
                "convert it to an array of the framework",
            )
        self._enter(place, array)
        summary = _summary_of(array)
        self.equal.append((partial(_summary_of, array), summary))
        return summary[:2], hashlib.sha256(summary[2]).digest()

    def _buffer(self, place: int, buffer: Any) -> Token:
        self._enter(place, buffer)
        self.equal.append((partial(bytes, buffer), bytes(buffer)))
        return type(buffer), bytes(buffer)

    def _enter(self, place: int, value: Any) -> None:
        self.places[id(value)] = place
        self._met(place, value)

    def _kind(self, place: int, container: Any) -> Token:
        """A subclass of a container may have attributes too."""
        kind: Any = type(container)
        return self._instance(place, container) if kind.__flags__ & _HEAP_TYPE else kind

    def _function(self, place: int, function: FunctionType) -> Token:
        self.places[id(function)], code = place, function.__code__
        self.same.append((partial(getattr, function, "__code__"), code))
        self._met(place, function)
        if id(code) in self._running or is_trusted(code.co_filename):
            self._open_function(place, function)
        else:
            self._waiting.setdefault(id(code), []).append((place, function))
        return code, id(function.__globals__)

    def _open_function(self, place: int, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._met_variable(name, cell)
            self._follow(NO_PARENT, name, partial(in_cell, cell))
        if is_trusted(code.co_filename):
            return
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self._follow(place, f".{name}", partial(getattr, function, name))
        if vars(function):
            self._namespace(place, function, vars(function), frozenset())

    def _method(self, place: int, method: Any) -> Token:
        if isinstance(method.__self__, ModuleType | None):
            return self._opaque(place, method)
        owner = (NO_PARENT, "self") if self.origins[place] == (NO_PARENT, 0) else (place, "")
        self._queue.append((*owner, method.__self__, None))
        if isinstance(method, BuiltinMethodType):
            return method.__name__
        self._queue.append((place, "", method.__func__, None))
        return MethodType

    def _parts(self, place: int, value: Any, names: Sequence[str]) -> Token:
        """For an object whose attributes cannot be assigned."""
        self._queue.extend((place, f".{name}", getattr(value, name), None) for name in names)
        return type(value)

    def _indirect(self, place: int, value: Any) -> Token:
        getter = value if isinstance(value, ReferenceType) else partial(value.get, ABSENT)
        self._follow(place, "", getter)
        return type(value)

    def _thread_local(self, place: int, local: Any) -> Token:
        self.same.append((partial(vars, local), vars(local)))
        return self._instance(place, local)

    def _module(self, place: int, module: ModuleType) -> Token:
        self._enter(place, module)
        if module is os and not self.attributes.isdisjoint(("environ", "getenv")):
            self.equal.append((os.environ.copy, os.environ.copy()))
            return tuple(os.environ.items())
        if not is_trusted_module(module.__name__):
            self._namespace(place, module, vars(module), frozenset())
        return SameObject(module)

    def _class(self, place: int, cls: type) -> Token:
        self._enter(place, cls)
        if not is_trusted_module(str(cls.__module__)):
            special = {name for name, x in vars(cls).items() if name[:2] == "__" and callable(x)}
            self._namespace(place, cls, vars(cls), inherited_names(cls) | special)
            self._queue.extend((place, "", base, None) for base in cls.__bases__)
        return SameObject(cls)

    def _instance(self, place: int, value: Any) -> Token:
        if self.habits.is_machinery(value):
            return SameObject(value)
        self._enter(place, value)
        kind: Any = type(value)
        if not is_trusted_module(str(kind.__module__)):
            self._follow(place, "", partial(type, value))
        for name, registry in self.habits.registries(value).items():
            if id(registry) not in self.places:
                self._queue.append((NO_PARENT, name, registry, None))
        always = None if self.habits.is_tree(value) else inherited_names(kind)
        for name in (*slots_of(kind), *self.habits.hidden(value)):
            if name not in self.habits.derived(value):
                self._follow(place, f".{name}", partial(getattr, value, name, ABSENT))
        if kind.__dictoffset__ or isinstance(value, threading.local):
            self._namespace(place, value, vars(value), always)
        return SameObject(value) if hides_state(kind) else kind

    def _ours(self, place: int, value: Any) -> Token:
        """One of Derivant's functions, whose caches are no part of the state."""
        self.places[id(value)] = place
        for name, part in value._state().items():
            self._queue.append((place, name, part, None))
        return type(value)

    def _namespace(
        self, place: int, owner: Any, members: Mapping[str, Any], always: frozenset[str] | None
    ) -> None:
        namespace = Namespace(place, owner, members, always, set(self.habits.derived(owner)))
        self._namespaces.append(namespace)
        self.equal.append((partial(tuple, members), tuple(members)))
        self._met_namespace(namespace)
        self._select(namespace)

    def wants(self, namespace: Namespace, name: str) -> bool:
        if namespace.always is None or name in namespace.always or name in self.attributes:
            return True
        if not self.reflects or str(name).startswith("__"):
            return False
        return name not in self.habits.derived(namespace.owner)

    def _has_run(self, member: Any) -> bool:
        return any(id(getattr(f, "__code__", None)) in self._running for f in functions_of(member))

    def _select(self, namespace: Namespace) -> None:
        place, owner, members, _, taken = namespace
        # Reflection is for data. With it, every method of every class would be followed.
        is_code = self.reflects and isinstance(owner, type | ModuleType)
        # Sorted, since a framework may take attributes out and put them back in another order.
        for name in sorted((x for x in list(members) if x not in taken), key=str):
            # C code may have called it, as autograd does the `backward` of a custom function.
            has_run = isinstance(owner, type) and self._has_run(members[name])
            if not has_run and not self.wants(namespace, name):
                continue
            is_named = has_run or name in self.attributes or name in (namespace.always or ())
            if is_code and not is_named and _is_definition(members[name]):
                continue
            taken.add(name)
            self.labels.append((place, name))
            self._follow(place, f".{name}", partial(members.get, name, ABSENT))


def _is_definition(member: Any) -> bool:
    return isinstance(member, type | ModuleType) or bool(functions_of(member))


@lru_cache(maxsize=4096)
def _visitor(kind: Any) -> Callable[[Walk, int, Any], Token]:
    visitors: list[tuple[Any, Callable[..., Token]]] = [
        (tuple, Walk._tuple),
        (list, Walk._list),
        (dict, Walk._dict),
        (set | frozenset | deque, Walk._collection),
        (_DICT_VIEWS, Walk._extension),
        (np.ndarray | np.void, Walk._host_array),
        (bytearray | typed_array | memoryview, Walk._buffer),
        (FunctionType, Walk._function),
        (MethodType | BuiltinMethodType, Walk._method),
        (partial, partial(Walk._parts, names=("func", "args", "keywords"))),
        (staticmethod | classmethod, partial(Walk._parts, names=("__func__",))),
        (property, partial(Walk._parts, names=("fget", "fset"))),
        (cached_property, partial(Walk._parts, names=("func",))),
        (slice, partial(Walk._parts, names=("start", "stop", "step"))),
        (MappingProxyType, Walk._extension),
        (ReferenceType | ContextVar, Walk._indirect),
        (threading.local, Walk._thread_local),
        (ModuleType, Walk._module),
        (type, Walk._class),
        (logging.Logger, Walk._opaque),
    ]
    for kinds, visitor in visitors:
        if issubclass(kind, kinds):
            return visitor
    if is_shared_with_others(kind):
        return Walk._opaque
    if is_value(kind):
        return Walk._value
    if str(kind.__module__).startswith("derivant."):
        return Walk._ours if hasattr(kind, "_state") else Walk._opaque
    if kind.__dictoffset__ or slots_of(kind):
        return Walk._instance
    return Walk._opaque if is_trusted_module(str(kind.__module__)) else Walk._extension
