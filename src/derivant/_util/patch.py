"""Seeing calls of a method for which a framework offers no hook."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Listener = Callable[..., Any]
"""Called as `listener(proceed, *args, **kwargs)`."""


class Patch:
    """Wraps a method while any thread listens. Other threads' calls go straight through."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._original = vars(owner).get(name)
        """`None` if the owner inherits the method."""
        self._local = threading.local()
        self._lock = threading.Lock()
        self._users = 0

    def _wrapper(self) -> Any:
        def method(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            proceed = self._original or self._inherited
            for listener in getattr(self._local, "listeners", ()):
                proceed = partial(listener, proceed)
            return proceed(first, *args, **kwargs)

        return method

    def _inherited(self, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(self._owner, first), self._name)(*args, **kwargs)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """The latest listener is called first."""
        before = getattr(self._local, "listeners", ())
        with self._lock:
            if not self._users:
                setattr(self._owner, self._name, self._wrapper())
            self._users += 1
        try:
            self._local.listeners = (*before, listener)
            yield
        finally:
            self._local.listeners = before
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._restore()

    def _restore(self) -> None:
        if self._original is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)
