"""A cache in memory, with a limit on its number of entries, and a key for caches."""

import threading
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_WRITING = threading.RLock()
"""One for all caches, so that an object that holds a cache can still be copied and pickled."""


class Hashed(tuple[Any, ...]):
    """A long tuple that computes its hash once."""

    _hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = super().__hash__()
        return self._hash


class BoundedCache(Generic[K, V]):
    """When it is full, the entry that was put longest ago is dropped. Threads may share it.

    Reading is a plain dictionary lookup. To keep an entry for longer, put it again.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[K, V] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def values(self) -> list[V]:
        return list(self._entries.values())

    def put(self, key: K, value: V) -> None:
        with _WRITING:
            self._entries.pop(key, None)
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                oldest = next(iter(self._entries))
                del self._entries[oldest]

    def discard(self, key: K) -> None:
        with _WRITING:
            self._entries.pop(key, None)
