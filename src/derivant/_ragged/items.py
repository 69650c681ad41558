"""A list or mapping of items, read by position and named by index or key."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from derivant import _backends
from derivant._util.errors import BadTypeError


class ItemFailedError(Exception):
    """`f` raised an error on the item at `position`."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(position, reason)  # so that it can be pickled back from a worker
        self.position, self.reason = position, reason


class Items:
    def __init__(self, given: Any, call: str, name: str) -> None:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            problem = f"{name} is a {type(given).__name__}"
            raise BadTypeError._at(call, problem, "pass a list or a dict.")
        self.call, self._name = call, name
        self._is_mapping = isinstance(given, Mapping)
        source: Any = given if self._is_mapping else list(given)
        self._source = source
        self.keys: Sequence[Any] = [*given] if self._is_mapping else range(len(source))
        self.lazy = self._is_mapping and not isinstance(given, dict)
        """Whether reading a value may load it."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> Any:
        return self._source[self.keys[position]]

    def windows(self, nbytes: int) -> Iterator[list[Any]]:
        """All the items at once, or if they load lazily, about `nbytes` of them at a time."""
        if not self.lazy:
            yield list(self._source.values()) if self._is_mapping else self._source
            return
        window, held = [], 0
        for position in range(len(self)):
            window.append(self[position])
            held += array_bytes(window[-1])
            if held >= nbytes or position == len(self) - 1:
                yield window
                window.clear()
                held = 0

    def name(self, position: int) -> str:
        return f"{self._name}[{self.keys[position]!r}]"

    def with_keys(self, results: list[Any]) -> Any:
        """A dict if the items came as a mapping, and otherwise the list itself."""
        return dict(zip(self.keys, results, strict=True)) if self._is_mapping else results


def array_bytes(item: Any) -> int:
    backends = _backends.owners(item) or _backends.imported()
    leaves = backends[0].flatten(item)[0] if backends else [item]
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
