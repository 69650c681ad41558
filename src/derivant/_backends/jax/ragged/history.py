"""The state that a mapped function reads, which says whether its traces still stand."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax

from derivant._backends.jax.core.state import HABITS
from derivant._backends.ragged import CannotGroupError
from derivant._ir.specs import Array
from derivant._util.cache import BoundedCache
from derivant._util.state.patience import Patience, keeps_changing
from derivant._util.state.reads import CannotKeep, Reads
from derivant._util.state.snapshot import StateSnapshot
from derivant._util.state.watch import Watch, report

_MOST_FAMILIES, _MOST_STATES, _MOST_READS = 32, 16, 4
_FREE_TRACES = 3


@dataclass(frozen=True)
class StateSlot:
    """Stands in a trace for an array of the state, which is read at each call."""

    number: int


@dataclass(eq=False)
class KnownState:
    """Its identity is the key of what has been traced in it."""

    reads: Reads | None = None
    positions: list[int] = field(default_factory=list)
    """For each slot, the position of its array in a snapshot of those `reads`."""


class _History:
    """Of all the functions that share some code."""

    def __init__(self) -> None:
        self.reads = BoundedCache[Reads, Reads](_MOST_READS)
        self.states = BoundedCache[Hashable, KnownState](_MOST_STATES)
        self.last_tokens: Sequence[Hashable] = ()
        self.patience = Patience()
        self.lock = threading.RLock()


_histories = BoundedCache[Hashable, _History](_MOST_FAMILIES)
_histories_lock = threading.Lock()


def _key(snapshot: StateSnapshot) -> Hashable:
    return snapshot.reads, snapshot.key, tuple(map(jax.typeof, snapshot.arrays()))


class PresentState:
    """For one map. Making it raises `CannotGroupError` if tracing does not pay."""

    def __init__(
        self, family: Hashable, roots: Sequence[Any], anchors: Sequence[Any], name: str
    ) -> None:
        with _histories_lock:
            self._history = history = _histories.get(family) or _History()
            _histories.put(family, history)
        self._roots, self._anchors = roots, anchors
        self.arrays: list[Array] = []
        """By slot."""
        try:
            with history.lock:
                self._snapshot, self.known = self._find()
            if self._snapshot is None:
                self.watch  # noqa: B018 (its walk may meet a limit)
        except CannotKeep as obstacle:
            history.patience.say(f"dv.ragged.map runs `{name}`", obstacle)
            raise CannotGroupError(obstacle.why) from None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Traces may be added meanwhile, by one thread at a time."""
        arrays = [] if self.known.reads is None else self._arrays_by(self.known.reads)
        self.arrays = [arrays[i] for i in self.known.positions]
        try:
            yield
        finally:
            if "watch" in vars(self):
                self._remember()

    def _arrays_by(self, reads: Reads) -> list[Array]:
        if self._snapshot is None or self._snapshot.reads != reads:
            self._snapshot = StateSnapshot(HABITS, self._roots, reads)  # another thread has traced
        return self._snapshot.arrays()

    def _find(self) -> tuple[StateSnapshot | None, KnownState]:
        history, latest = self._history, None
        for reads in reversed(history.reads.values()):
            snapshot = StateSnapshot(HABITS, self._roots, reads)
            if (known := history.states.get(_key(snapshot))) is not None:
                history.patience.rewarded()
                report(snapshot)
                return snapshot, known
            latest = latest or snapshot
        places = latest.differences(history.last_tokens) if latest else []
        if latest and places:
            # Other functions of the same code are no sign of a change, unless only values differ.
            is_array = latest.holds_array(places[0])
            if all(latest.holds_number(x) or latest.holds_array(x) for x in places):
                name = latest.path(places[0], ["f"])
                if not history.patience.allows(name, latest.key, _FREE_TRACES):
                    raise keeps_changing(name, is_array=is_array, is_number=not is_array)
        return None, KnownState()

    @cached_property
    def watch(self) -> Watch:
        watch = Watch(HABITS, self._roots, self._anchors)
        if self._snapshot is not None:
            watch.adopt(self._snapshot)
        return watch

    def slot_of(self, array: Array) -> StateSlot | None:
        if not isinstance(array, jax.Array) or not self.watch.has_reached(array):
            return None
        number = next((i for i, x in enumerate(self.arrays) if x is array), len(self.arrays))
        if number == len(self.arrays):
            self.arrays.append(array)
        return StateSlot(number)

    def _remember(self) -> None:
        """After new traces, which may have read more than the earlier ones."""
        history, snapshot = self._history, self.watch.snapshot()
        positions = {id(array): i for i, array in enumerate(snapshot.arrays())}
        with history.lock:
            if self._snapshot is not None:
                history.states.discard(_key(self._snapshot))
            self.known.positions = [positions[id(array)] for array in self.arrays]
            self.known.reads = snapshot.reads
            history.states.put(_key(snapshot), self.known)
            history.reads.put(snapshot.reads, snapshot.reads)
            history.last_tokens, self._snapshot = snapshot.tokens, snapshot
