"""The traces that are kept: by the state of `f`, and then by the signature of a call's arrays.

The key of a state holds no array and no model. So a function that is made anew at each step, or a
copy of a model, finds the traces of its predecessors.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from derivant._backends.staging import Applies, SizeStudy
from derivant._ir.specs import Array
from derivant._staging.arguments import TracedArguments
from derivant._staging.outlines import Outlines
from derivant._staging.tracing import StagedTrace
from derivant._util.cache import BoundedCache
from derivant._util.state.patience import Patience
from derivant._util.state.reads import Reads
from derivant._util.state.snapshot import StateSnapshot

_MOST_SIGNATURES, _MOST_RESIZED, _MOST_GENERAL = 64, 512, 4
_MOST_STATES, _MOST_SHARED, _MOST_FAMILIES = 32, 64, 64
_MOST_RECENT = 4


@dataclass
class Resizing:
    study: SizeStudy
    general: deque[tuple[Applies, StagedTrace]] = field(
        default_factory=lambda: deque(maxlen=_MOST_GENERAL)
    )


class StateTraces:
    """Those of one state."""

    def __init__(self, reads: Reads, *, reads_modes: bool) -> None:
        self.reads, self.reads_modes = reads, reads_modes
        self.exact = BoundedCache[Hashable, StagedTrace](_MOST_SIGNATURES)
        self.resizings = BoundedCache[Hashable, Resizing](_MOST_SIGNATURES)
        """By the part of a signature that is no size."""
        self._resized = BoundedCache[Hashable, StagedTrace](_MOST_RESIZED)

    def resized(
        self, signature: tuple[Hashable, Hashable], arrays: Sequence[Array]
    ) -> StagedTrace | None:
        """One that was made at other sizes, and holds at these."""
        if (trace := self._resized.get(signature)) is not None:
            return trace
        resizing = self.resizings.get(signature[0])
        for applies, trace in list(resizing.general) if resizing else ():
            if applies(arrays):
                self._resized.put(signature, trace)
                return trace
        return None


class RecentState(NamedTuple):
    """A state that `f` has been in, with the very objects that it was made of."""

    structure: Hashable
    """Of the arguments."""
    snapshot: StateSnapshot
    traces: StateTraces


class SharedHistory:
    """What is known of all the functions that share some code."""

    def __init__(self) -> None:
        self.reads = BoundedCache[Reads, Reads](_MOST_RECENT)
        self.patience = Patience()
        self.plain_calls = 0
        """Since one was last traced."""
        self.last_tokens: Sequence[Hashable] | None = None
        """Of the state in which one was last traced."""
        self.anew = Outlines[StagedTrace](_MOST_RECENT)
        """For `anew.py`."""


_families = BoundedCache[Hashable, SharedHistory](_MOST_FAMILIES)
_shared = BoundedCache[Hashable, StateTraces](_MOST_SHARED)


class TraceStore:
    def __init__(self, family: Hashable) -> None:
        self._family_key = family
        self.family = _families.get(family) or SharedHistory()
        _families.put(family, self.family)
        self.recent: tuple[RecentState, ...] = ()
        """The latest first. A call tests these, which is quick, before it walks the state."""
        self._own = BoundedCache[Hashable, StateTraces](_MOST_STATES)

    def traces(self) -> list[StagedTrace]:
        return [trace for traces in self._own.values() for trace in traces.exact.values()]

    def walked(
        self, given: TracedArguments, roots: Sequence[Any]
    ) -> Iterator[tuple[StateSnapshot, StateTraces | None]]:
        """The present state, as each earlier trace read it, and any traces of that state."""
        known = [*(x.reads for x in self._own.values()), *self.family.reads.values()]
        for reads in dict.fromkeys([*(x.snapshot.reads for x in self.recent), *reversed(known)]):
            snapshot = StateSnapshot(given.backend.habits, roots, reads)
            key = self._key(given, snapshot)
            yield snapshot, self._own.get(key) or _shared.get(key)

    def bind(self, given: TracedArguments, snapshot: StateSnapshot, traces: StateTraces) -> None:
        self._own.put(self._key(given, snapshot), traces)
        others = [recent for recent in self.recent if recent.traces is not traces]
        self.recent = RecentState(given.structure, snapshot, traces), *others[: _MOST_RECENT - 1]

    def traces_for(
        self, given: TracedArguments, snapshot: StateSnapshot, *, reads_modes: bool, shares: bool
    ) -> StateTraces:
        """Where a new trace goes. It `shares` unless that would keep the user's arrays alive."""
        key = self._key(given, snapshot)
        traces = self._own.get(key) or _shared.get(key)
        traces = traces or StateTraces(snapshot.reads, reads_modes=reads_modes)
        if shares:
            _shared.put(key, traces)
            self.family.reads.put(snapshot.reads, snapshot.reads)
        else:
            _shared.discard(key)
        self.bind(given, snapshot, traces)
        return traces

    def _key(self, given: TracedArguments, snapshot: StateSnapshot) -> Hashable:
        return self._family_key, given.structure, snapshot.reads, snapshot.key
