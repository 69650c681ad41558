"""Attributes that read differently in one thread, where a library has only a shared switch."""

import copyreg
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from derivant._util.settings import process_wide

AttributeReader = Callable[[Any, str, Any], Any]
"""From an object, an attribute's name and its real value, to the value that this thread gets."""
_NO_DEFAULT = object()
"""For an attribute that only the instances of a class have."""


def module_class(attributes: dict[str, Any]) -> type:
    """A class to give a module, whose descriptors then come before the module's own variables."""
    subclass = type("module", (ModuleType,), attributes)
    # cloudpickle knows modules by their exact type.
    copyreg.pickle(subclass, lambda module: (import_module, (module.__name__,)))
    return subclass


class Override:
    """Lets a thread change what it reads from some attributes of a module, or of instances.

    Other threads get the very objects that they would get without it, and writes are not affected.
    """

    def __init__(self, owner: type | ModuleType, *names: str, of_instances: bool = False) -> None:
        """With `of_instances`, the class itself has no such attributes."""
        self._owner, self._local = owner, threading.local()
        self._attributes = {
            name: _OverriddenAttribute(
                name, _NO_DEFAULT if of_instances else getattr(owner, name), self
            )
            for name in names
        }
        if isinstance(owner, ModuleType):
            self._subclass = module_class(self._attributes)
        self._installed = process_wide[None](self._installing)

    @property
    def readers(self) -> tuple[AttributeReader, ...]:
        return getattr(self._local, "readers", ())

    @contextmanager
    def _installing(self) -> Iterator[None]:
        before: dict[str, Any] = {name: x.default for name, x in self._attributes.items()}
        during: dict[str, Any] = self._attributes
        if isinstance(self._owner, ModuleType):
            before, during = {"__class__": type(self._owner)}, {"__class__": self._subclass}
        try:
            for name, value in during.items():
                setattr(self._owner, name, value)
            yield
        finally:
            for name, value in before.items():
                if value is _NO_DEFAULT:
                    delattr(self._owner, name)
                else:
                    setattr(self._owner, name, value)

    @contextmanager
    def reading(self, reader: AttributeReader) -> Iterator[None]:
        """Apply `reader` in this thread. If readers nest, the outermost is applied last."""
        before = self.readers
        with self._installed():
            try:
                self._local.readers = (reader, *before)
                yield
            finally:
                self._local.readers = before


class _OverriddenAttribute:
    """A descriptor that passes the real value through the readers of the current thread."""

    def __init__(self, name: str, default: Any, override: Override) -> None:
        self._name, self.default, self._override = name, default, override

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self.default if instance is None else vars(instance).get(self._name, self.default)
        if value is _NO_DEFAULT:
            raise AttributeError(self._name)
        if instance is None:
            return value
        for reader in self._override.readers:
            value = reader(instance, self._name, value)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]
