"""The state that a trace was made in, and a quick test of whether it still stands."""

from collections.abc import Hashable, Sequence
from numbers import Number
from operator import call, is_
from typing import Any

from derivant._util.cache import Hashed
from derivant._util.state.paths import path_of
from derivant._util.state.reads import Habits, Reads
from derivant._util.state.values import PLAIN, as_token
from derivant._util.state.walk import Walk


class StateSnapshot:
    """It keeps the containers that it looks into, but not the arrays in them."""

    def __init__(self, habits: Habits, roots: Sequence[Any], reads: Reads) -> None:
        walk = Walk(habits, roots, reads)
        self.reads, self._roots, self._array_types = reads, tuple(roots), habits.array_types
        self.key: Hashable = Hashed([*walk.tokens, *walk.labels])
        """Equal for states in which the function does the same with its arrays."""
        self.tokens, self._origins = walk.tokens, walk.origins
        self.pinned = [walk.objects[place] for place in reads.pinned if place < len(walk.objects)]
        self._array_places = {walk.places[id(array)] for array in walk.arrays}
        self._arrays, self._repeats, self._empty = walk.array_getters, walk.repeats, walk.empty
        self._attributes = frozenset(walk.attributes) if habits.arrays_have_attributes else None
        self._named = [self._named_in(array) for array in walk.arrays]
        """The attributes of each array that code names."""
        self._has_named = any(self._named)
        for namespace, getter in zip(walk.array_namespaces, walk.array_getters, strict=False):
            if namespace.taken:
                walk.same.append((getter, namespace.owner))
        self._same, self._objects = [get for get, _ in walk.same], [x for _, x in walk.same]
        self._equal, self._values = [get for get, _ in walk.equal], [x for _, x in walk.equal]

    def arrays(self) -> list[Any]:
        """Those that are in its places now."""
        return list(map(call, self._arrays))

    def current_arrays(self, roots: Sequence[Any]) -> list[Any] | None:
        """`None` if something else may have changed. Only a new snapshot's key can tell."""
        if len(roots) != len(self._roots) or not (
            all(map(is_, roots, self._roots)) or all(map(_is_same, roots, self._roots))
        ):
            return None
        try:
            # Lengths come first, since an item of a list is read by its position.
            if self._equal and (list(map(call, self._equal)) != self._values):
                return None
        except (RuntimeError, ValueError):  # a new key is an array, which compares entry by entry
            return None
        if any(self._empty) or not all(map(is_, map(call, self._same), self._objects)):
            return None
        if not self._arrays:
            return []
        arrays, kinds = self.arrays(), self._array_types
        for array in arrays:
            if not isinstance(array, kinds):
                return None
        has_attributes = self._attributes is not None and (
            self._has_named or any(map(vars, arrays))
        )
        if has_attributes and list(map(self._named_in, arrays)) != self._named:
            return None
        for getter, position in self._repeats:
            if getter() is not arrays[position]:
                return None
        return arrays

    def _named_in(self, array: Any) -> frozenset[str]:
        return (
            frozenset() if self._attributes is None else self._attributes.intersection(vars(array))
        )

    def differences(self, tokens: Sequence[Hashable]) -> list[int]:
        """The places in which the tokens of an earlier snapshot differ."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return [place for place, (ours, theirs) in pairs if ours != theirs]

    def path(self, place: int, roots: Sequence[str]) -> str:
        return path_of(self._origins, place, roots)

    def holds_number(self, place: int) -> bool:
        token = self.tokens[place]
        kind: Any = token[0] if isinstance(token, tuple) else None
        return isinstance(kind, type) and kind is not bool and issubclass(kind, Number)

    def holds_array(self, place: int) -> bool:
        return place in self._array_places


def _is_same(new: Any, old: Any) -> bool:
    is_plain = type(new) in PLAIN or type(new) is float
    return new is old or (is_plain and as_token(new) == as_token(old))
