"""Replaying what a function draws from Python's and NumPy's generators."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from derivant._util.override import Override


def _state_of(source: Any) -> Any:
    """The state of a generator, or of the global one behind a module's functions."""
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    if source is np.random or isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return source.getstate()


def _real_states() -> list[bytes]:
    """The states of the real global generators, which a library can draw from in a replay too."""
    states = vars(random)["getstate"](), vars(np.random)["get_state"](legacy=False)
    return list(map(pickle.dumps, states))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _generator_like(module: ModuleType) -> Any:
    if module is random:
        return random.Random(0)
    kind = type(module.get_bit_generator())
    return np.random.RandomState(kind(0))


_SYNONYMS = {"sample": "random_sample", "ranf": "random_sample"}
"""Functions of `np.random` that its generators have under another name."""


def _method_name(module: ModuleType, name: str) -> str:
    return _SYNONYMS.get(name, name) if module is np.random else name


def _generator_functions(module: Any, kind: type) -> list[str]:
    """The names of the module's functions that are methods of its global generator."""
    return [name for name in module.__all__ if hasattr(kind, _method_name(module, name))]


_NAMES = {
    random: _generator_functions(random, random.Random),
    np.random: _generator_functions(np.random, np.random.RandomState),
}
_OVERRIDES = {module: Override(module, *names) for module, names in _NAMES.items()}
_TITLES = {random: "random", np.random: "np.random"}
_thread = threading.local()


class _Redirected:
    """Replaces a function such as `random.random`. Outside a replay, it calls the real one."""

    def __init__(self, module: ModuleType, name: str, real: Any) -> None:
        self._module, self.__name__, self.__wrapped__ = module, name, real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (replay := getattr(_thread, "replay", None)) is None:
            return self.__wrapped__(*args, **kwargs)
        generator = replay.copy_of(self._module)
        return getattr(generator, _method_name(self._module, self.__name__))(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == getattr(other, "__wrapped__", other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _redirect(module: ModuleType, name: str, real: Any) -> Any:
    return real if isinstance(real, _Redirected) else _Redirected(module, name, real)


_STAND_INS = {
    id(vars(module)[name]): _Redirected(module, name, vars(module)[name])
    for module, names in _NAMES.items()
    for name in names
}
"""The replacement for each real function, by the real function's identity."""
_GLOBAL_GENERATORS = [vars(random)["random"].__self__, vars(np.random)["rand"].__self__]


class _Alias(NamedTuple):
    """A variable that may hold a function such as `random.random`."""

    assign: Callable[[Any], None]
    value: Any


def _variables_of(owner: Any) -> Iterator[_Alias]:
    """A function's closure and globals, or another object's attributes."""
    variables = None
    if isinstance(owner, FunctionType):
        for cell in owner.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield _Alias(partial(setattr, cell, "cell_contents"), cell.cell_contents)
        variables = owner.__globals__
    elif not isinstance(owner, ModuleType):
        variables = getattr(owner, "__dict__", None)
    if isinstance(variables, dict):
        for name, value in list(variables.items()):
            yield _Alias(partial(variables.__setitem__, name), value)


def _aliases(objects: Sequence[Any]) -> list[_Alias]:
    if not any(id(x) in _STAND_INS for x in objects):
        return []
    return [alias for x in objects for alias in _variables_of(x) if id(alias.value) in _STAND_INS]


class Randomness:
    """The present state of the global generators, and of those among `objects`.

    Other threads draw from the global ones too, so those are never rewound. In a replay, this
    thread's `random.*` and `np.random.*` draw from copies, as do aliases of them among `objects`.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        owners = (x.__self__ if _is_bound(x) else x for x in objects)
        self._held = [x for x in owners if _is_generator(x) and not is_global_generator(x)]
        self._aliases = _aliases(objects)
        self._states = {source: _state_of(source) for source in (*_OVERRIDES, *self._held)}
        self._real = _real_states()
        self._copies: dict[ModuleType, Any] = {}

    def copy_of(self, module: ModuleType) -> Any:
        if module not in self._copies:
            self._copies[module] = _generator_like(module)
            _set_state(self._copies[module], self._states[module])
        return self._copies[module]

    def moved(self) -> str | None:
        """A global generator that may have drawn. Another thread's draw can look like ours."""
        for (module, name), now, before in zip(
            _TITLES.items(), _real_states(), self._real, strict=True
        ):
            if now != before or pickle.dumps(_state_of(module)) != pickle.dumps(
                self._states[module]
            ):
                return name
        return None

    def _rewind(self) -> None:
        self._copies.clear()
        for generator in self._held:
            _set_state(generator, self._states[generator])

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Every replay starts from the same state, and leaves the generators as they were."""
        with ExitStack() as stack:
            stack.callback(self._rewind)
            stack.callback(setattr, _thread, "replay", getattr(_thread, "replay", None))
            _thread.replay = self
            for override in _OVERRIDES.values():
                stack.enter_context(override.reading(_redirect))
            for assign, real in self._aliases:
                stack.callback(assign, real)
                assign(_STAND_INS[id(real)])
            yield

    def replaying(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(arrays: Any) -> Any:
            with self.replay():
                return function(arrays)

        return run


def is_global_generator(value: Any) -> bool:
    """Or what stands in for one of its functions during a replay."""
    return isinstance(value, _Redirected) or any(value is x for x in _GLOBAL_GENERATORS)


def _is_generator(value: Any) -> bool:
    is_numpys = isinstance(value, np.random.Generator | np.random.RandomState)
    return is_numpys or type(value) is random.Random


def _is_bound(value: Any) -> bool:
    return isinstance(value, BuiltinMethodType | MethodType)
