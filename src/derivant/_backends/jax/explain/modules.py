"""Scopes for the modules of Flax NNX, which leaves none itself.

NNX's transforms work on copies of a model, and a module does not know its owner. So when an unknown
module is called, its owner is looked for among the variables of the calls in progress.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from traceback import walk_stack
from typing import Any, NamedTuple

from derivant._backends.jax.core import markers
from derivant._util.patch import Patch

_lock = threading.Lock()
_patches: dict[type, Patch] = {}
_users = Counter[type]()


class _Membership(NamedTuple):
    module: Any
    """Kept alive, so that no other gets its id."""
    model: Any
    path: tuple[str, ...]


def call_with_scopes(function: Callable[[], Any], reached: Iterable[Any]) -> Any:
    """Each module that `function` calls on this thread is a scope, named by its attribute path."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return function()
    scopes = _ModuleScopes(nnx, reached)
    with ExitStack() as stack:
        for kind in set(_subclasses(nnx.Module)):
            method = vars(kind).get("__call__")
            if method is not None and not isinstance(method, staticmethod | classmethod):
                stack.enter_context(_listening(kind, scopes.call))
        return function()


def _subclasses(kind: type[object]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@contextmanager
def _listening(kind: type, listener: Callable[..., Any]) -> Iterator[None]:
    """Threads share a patch. None is kept for later, when the class may have a new `__call__`."""
    with _lock:
        if not _users[kind]:
            _patches[kind] = Patch(kind, "__call__")
        _users[kind] += 1
    try:
        with _patches[kind].listening(listener):
            yield
    finally:
        with _lock:
            _users[kind] -= 1
            if not _users[kind]:
                del _patches[kind], _users[kind]


class _ModuleScopes:
    def __init__(self, nnx: Any, reached: Iterable[Any]) -> None:
        self._nnx = nnx
        self._places: dict[int, _Membership] = {}
        """By identity."""
        self._running: list[_Membership] = []
        self._learn(reached)

    def _learn(self, values: Iterable[Any]) -> None:
        """A module belongs to the outermost model that holds it."""
        for model in values:
            if issubclass(type(model), self._nnx.Module) and id(model) not in self._places:
                for path, module in self._nnx.iter_modules(model):
                    known = self._places.get(id(module))
                    if known is None or len(known.path) < len(path):
                        self._places[id(module)] = _Membership(module, model, tuple(map(str, path)))

    def _place_of(self, module: Any) -> _Membership:
        if id(module) not in self._places:
            frames = (frame for frame, _ in walk_stack(sys._getframe()))
            inside = takewhile(lambda frame: frame.f_code is not call_with_scopes.__code__, frames)
            for frame in reversed(list(inside)):
                self._learn(list(frame.f_locals.values()))
        return self._places.get(id(module)) or _Membership(module, module, ())

    def call(self, proceed: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        place = self._place_of(module)
        path, is_part = place.path, True
        if self._running and (outer := self._running[-1]).model is place.model:
            is_part = path[: len(outer.path)] == outer.path
            path = path[len(outer.path) :] if is_part else path
        with ExitStack() as stack:
            if path:  # a whole model has none, nor has a call of `super().__call__`
                name = markers.ModuleName(".".join(path), type(module).__name__, is_part)
                stack.enter_context(markers.in_module(name))
            self._running.append(place)
            stack.callback(self._running.pop)
            return proceed(module, *args, **kwargs)
