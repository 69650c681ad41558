"""Finding the trace for a call, or making one while that pays."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from derivant._backends.staging import Caution, UntraceableError, compiled_later
from derivant._ir.specs import Array
from derivant._staging.arguments import TracedArguments, input_names
from derivant._staging.request import StagingRequest
from derivant._staging.store import Resizing, StateTraces, TraceStore
from derivant._staging.tracing import (
    ModesMisjudged,
    StagedTrace,
    Staging,
    WatchedTrace,
    watched_trace,
)
from derivant._util.arguments import argument_names, function_name
from derivant._util.errors import DerivantError
from derivant._util.source import raised_at
from derivant._util.state import watch
from derivant._util.state.patience import Patience, keeps_changing
from derivant._util.state.reads import CannotKeep
from derivant._util.state.snapshot import StateSnapshot
from derivant._util.text import described

_FREE_TRACES, _FREE_SHAPES, _FREE_FOR_NEW_FUNCTIONS = 4, 12, 16
"""How many traces one variable may force, or the sizes may, before the plain way takes over."""
_SIZE_NAMES = {"batch_shape", "event_shape", "parse_shape", "batch_sizes"}
"""By these, a library hands out sizes that cannot be followed."""
_SIZES = CannotKeep(
    "the shapes keep changing, and what f does differs with them",
    "pad to a few sizes, or use a size only in arithmetic and in calls of PyTorch",
)
_UNTRACEABLE_BRANCH = CannotKeep(
    "a test of values in f has led to code that cannot be traced", "do that test outside f"
)

Found = tuple[StagedTrace, Sequence[Array]]
"""With the arrays that it takes."""


class TraceFinder:
    def __init__(self, request: StagingRequest) -> None:
        self._request, self.store = request, TraceStore(request.family)
        self._patience, self._alone = Patience(), (request.f,)

    def find(
        self, given: TracedArguments, args: Any, kwargs: Any, caution: Caution, *, is_sure: bool
    ) -> Found:
        """Raises `CannotKeep` if `f` is to run the plain way."""
        self._patience.calls += 1
        roots = (*self._alone, *given.static) if given.static else self._alone
        for structure, snapshot, traces in self.store.recent:
            if (
                structure == given.structure
                and (state := snapshot.current_arrays(roots)) is not None
            ):
                found = _look_up(given, snapshot, traces, state, caution)
                if found is not None:
                    return found
        return self._find_slowly(given, args, kwargs, caution, is_sure)

    def insist(self, given: TracedArguments, args: Any, kwargs: Any) -> StagedTrace:
        """The trace for these arguments, whether or not it would pay."""
        found, same, _ = self._walk(given, Caution.TRUSTING)
        return (found or self._make(given, args, kwargs, Caution.TRUSTING, same))[0]

    def say(self, obstacle: CannotKeep) -> None:
        """What a first call alone may do has to come up twice, if need be in new functions."""
        family = self.store.family
        family.plain_calls += 1
        if not obstacle.may_pass or family.plain_calls > 1:
            who = f"{self._request.call} runs `{function_name(self._request.f)}`"
            self._patience.say(who, obstacle)

    def _find_slowly(
        self, given: TracedArguments, args: Any, kwargs: Any, caution: Caution, is_sure: bool
    ) -> Found:
        patience = self._patience
        if patience.obstacle is not None and not self.store.recent and patience.is_waiting():
            raise patience.obstacle.again()
        found, same, other = self._walk(given, caution)
        if found:
            self.store.family.patience.rewarded()
            return found
        if patience.obstacle is not None and self.store.recent and patience.is_waiting():
            raise patience.obstacle.again()
        if caution is Caution.TRUSTING:
            self._require_worth(given, args, kwargs, same, other)
        try:
            found = self._make(given, args, kwargs, caution, same)
        except UntraceableError:
            if caution is Caution.TRUSTING:
                raise
            # A library's test has failed, and its code goes on to show the values in an error.
            raise _UNTRACEABLE_BRANCH.again() from None
        except DerivantError:
            raise
        except CannotKeep as obstacle:
            patience.failed(obstacle)
            raise
        except Exception as error:  # f is the user's code, and may work if it is not traced
            if not is_sure:
                raise
            where = f" at {line}" if (line := raised_at(error)) else ""
            failure = CannotKeep(f"tracing it fails{where}: {described(error)}", "")
            patience.failed(failure)
            raise failure from None
        patience.succeeded()
        self.store.family.plain_calls = 0
        return found

    def _walk(
        self, given: TracedArguments, caution: Caution
    ) -> tuple[Found | None, tuple[StateSnapshot, StateTraces] | None, StateSnapshot | None]:
        """A trace; or else traces of this state at other signatures, and a snapshot of it."""
        same = first = None
        for snapshot, traces in self.store.walked(given, [*self._alone, *given.static]):
            first = first or snapshot
            if traces is not None:
                if found := _look_up(given, snapshot, traces, snapshot.arrays(), caution):
                    self.store.bind(given, snapshot, traces)
                    return found, None, None
                same = same or (snapshot, traces)
        return None, same, first

    def _require_worth(
        self,
        given: TracedArguments,
        args: Any,
        kwargs: Any,
        same: tuple[StateSnapshot, StateTraces] | None,
        snapshot: StateSnapshot | None,
    ) -> None:
        if same is not None:
            signature = _signature(given, same[1], same[0].arrays(), Caution.TRUSTING)
            if _is_new_size(given, same, Caution.TRUSTING) and not self._patience.allows(
                "sizes", signature, _FREE_SHAPES
            ):
                raise _SIZES.again()
            return
        family = self.store.family
        before = self.store.recent[0].snapshot.tokens if self.store.recent else family.last_tokens
        if snapshot is None or before is None or not (places := snapshot.differences(before)):
            return
        patience, free = self._patience, _FREE_TRACES
        if not self.store.recent:
            # Another function of the same code is no sign of a change, unless one number differs.
            if len(places) > 1 or not snapshot.holds_number(places[0]):
                return
            patience, free = family.patience, _FREE_FOR_NEW_FUNCTIONS
        names = argument_names(self._request.f, len(args))
        roots = ["f", *input_names(given, names, args, kwargs, traced=False)]
        name = snapshot.path(places[0], roots)
        if not patience.allows(name, snapshot.key, free):
            raise keeps_changing(
                name,
                is_array=snapshot.holds_array(places[0]),
                is_number=snapshot.holds_number(places[0]),
            )

    def _make(
        self,
        given: TracedArguments,
        args: Any,
        kwargs: Any,
        caution: Caution,
        same: tuple[StateSnapshot, StateTraces] | None,
    ) -> Found:
        def traced(sizes: Any) -> tuple[Staging, WatchedTrace]:
            staging = Staging(self._request, given, args, kwargs)
            mirrors = same is not None and same[1].reads_modes
            try:
                return staging, watched_trace(staging, caution, sizes, mirrors_modes=mirrors)
            except ModesMisjudged:
                if sizes is not None:
                    sizes.clear()
                return staging, watched_trace(staging, caution, sizes, mirrors_modes=not mirrors)

        resizes = self._request.orders is None
        if (
            same is not None
            and resizes
            and (found := self._generalise(given, caution, same, traced))
        ):
            return found
        study = given.staging.size_study() if resizes else None
        staging, made = traced(sizes := study and study.observer((), follows=False))
        state = made.snapshot.arrays()
        trace, arrays = made.trace, [*given.arrays, *state]
        trace.run = staging.compiled(trace.expression, arrays, native=self._request.native)
        if self._request.native and study is not None and _is_new_size(given, same, caution):
            uncompiled = staging.compiled(trace.expression, arrays, native=False)
            trace.run = compiled_later(uncompiled, trace.run)
        watch.report(made.snapshot)
        if made.watch.holds_tracers:
            return trace, arrays
        traces = self.store.traces_for(
            given, made.snapshot, reads_modes=made.reads_modes, shares=not made.watch.holds_arrays
        )
        self.store.family.last_tokens = made.snapshot.tokens
        signature = _signature(given, traces, state, caution)
        traces.exact.put(signature, trace)
        if study is not None:
            resizing = traces.resizings.get(signature[0]) or Resizing(study)
            traces.resizings.put(signature[0], resizing)
            resizing.study.generalised(sizes, made.simple, arrays, made.result_key, native=False)
        return trace, arrays

    def _generalise(
        self,
        given: TracedArguments,
        caution: Caution,
        same: tuple[StateSnapshot, StateTraces],
        traced: Any,
    ) -> Found | None:
        """A trace for many sizes, if those of other sizes and one more show that there is one."""
        snapshot, traces = same
        state = snapshot.arrays()
        signature, arrays = _signature(given, traces, state, caution), [*given.arrays, *state]
        resizing = traces.resizings.get(signature[0])
        if resizing is None or not (sizes := resizing.study.observer(arrays, follows=True)).follows:
            return None
        try:
            with sizes.installed(snapshot.reads.scopes_naming("len")):
                _, made = traced(sizes)
        except (Exception, CannotKeep):  # the stand-in for a size may be the cause
            return None
        is_same = made.snapshot.reads == snapshot.reads and made.snapshot.key == snapshot.key
        if not is_same or not _SIZE_NAMES.isdisjoint(made.watch.names):
            return None
        general = resizing.study.generalised(
            sizes, made.simple, arrays, made.result_key, native=self._request.native
        )
        if general is None:
            return None
        trace = replace(made.trace, run=general[1], plan=replace(made.trace.plan, resizes=True))
        resizing.general.appendleft((general[0], trace))
        traces.exact.put(signature, trace)
        self.store.bind(given, snapshot, traces)
        watch.report(snapshot)
        return trace, arrays


def _signature(
    given: TracedArguments, traces: StateTraces, state: Sequence[Array], caution: Caution
) -> tuple[Hashable, Hashable]:
    signature = given.staging.signature(given.arrays, len(given.points), state)
    if caution or traces.reads_modes:
        modes = given.staging.modes(given.arrays) if traces.reads_modes else None
        return (signature[0], caution, modes), signature[1]
    return signature


def _is_new_size(
    given: TracedArguments, same: tuple[StateSnapshot, StateTraces] | None, caution: Caution
) -> bool:
    """Whether there are traces that differ from this call only in its sizes."""
    if same is None:
        return False
    kinds, _ = _signature(given, same[1], same[0].arrays(), caution)
    return same[1].resizings.get(kinds) is not None


def _look_up(
    given: TracedArguments,
    snapshot: StateSnapshot,
    traces: StateTraces,
    state: Sequence[Array],
    caution: Caution,
) -> Found | None:
    signature = _signature(given, traces, state, caution)
    arrays = [*given.arrays, *state] if state else given.arrays
    trace = traces.exact.get(signature) or traces.resized(signature, arrays)
    if trace is None:
        return None
    watch.report(snapshot)
    return trace, arrays
