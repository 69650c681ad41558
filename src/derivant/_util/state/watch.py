"""Watching a run: which code it enters, so what it can read; and what it changes.

Python says when a function is entered. The walk then follows what that code names, before the code
runs. So all that it can change has been copied in time.
"""

import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

from derivant._util.randomness import Randomness, is_global_generator
from derivant._util.reachable import reachable
from derivant._util.source import is_users
from derivant._util.state import changes
from derivant._util.state.copying import CopyingWalk
from derivant._util.state.reads import (
    CannotKeep,
    Habits,
    Reads,
    SameObject,
    is_trusted,
    is_trusted_module,
    package_of,
)
from derivant._util.state.snapshot import StateSnapshot
from derivant._util.state.static import StaticWalk, may_call_numpy
from derivant._util.state.threads import OtherThreads
from derivant._util.state.values import is_mutable
from derivant._util.state.walk import Walk

_DRAW_INSIDE = "draw with the framework, or pass the numbers in as an array"
_KEEP_OUTSIDE = "return that value, and store it outside f"
_ENTROPY = {random.SystemRandom.random.__code__, random.SystemRandom.getrandbits.__code__}
"""A generator of NumPy's that is made without a seed gets one here."""
_SEED = random.Random.seed.__code__


class _Watches(threading.local):
    active: tuple["Watch", ...] = ()
    is_listening = False


_thread = _Watches()


def pin(value: Any, *, deep: bool = True) -> None:
    """The traces being made hold this very object. If `deep`, they use all that it leads to."""
    for watch in _thread.active:
        watch.pin(value, deep=deep)
        watch.holds_arrays |= not deep or watch.is_array(value)


def is_reached(value: Any) -> bool:
    """Whether it is among the state of a function that is being traced."""
    return any(watch.has_reached(value) for watch in _thread.active)


def report(snapshot: StateSnapshot) -> None:
    """A kept trace is being used, so the traces round it read what its function would."""
    for watch in _thread.active:
        watch.adopt(snapshot)


def _is_generated_for_trusted(code: CodeType, scope: dict[str, Any]) -> bool:
    """As the methods of a framework's dataclass are, and the constructor of any named tuple."""
    package = package_of(scope)
    is_trusted_class = package.startswith("namedtuple_") or is_trusted_module(package)
    return code.co_filename == "<string>" and is_trusted_class


def _objects_in(value: Any) -> list[Any]:
    """Without the containers round them, which are made anew each time a pytree is flattened."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [found for item in items for found in _objects_in(item)]
    return [value] if is_mutable(value) else []


def _is_importing(frame: FrameType | None, base: FrameType | None) -> bool:
    while frame is not None and frame is not base:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _hear(frame: FrameType, event: str, argument: Any) -> None:
    if event == "call":
        for watch in _thread.active:
            if id(frame.f_code) not in watch.ignored:
                watch.hear(frame)


@contextmanager
def listening() -> Iterator[None]:
    """The active watches hear of each call. A debugger or a coverage tool keeps its own hook."""
    if _thread.is_listening:
        yield
        return
    is_free = sys.gettrace() is None
    get, install = (sys.gettrace, sys.settrace) if is_free else (sys.getprofile, sys.setprofile)
    before: Any = get()
    try:
        _thread.is_listening = True
        install(_hear)
        yield
    finally:
        _thread.is_listening = False
        if get() is not _hear:
            for watch in _thread.active:
                watch.note(CannotKeep("a debugger took over while f ran", "", may_pass=True))
        if get() in (_hear, None):
            install(before)


class Watch:
    """`roots` are the function, and those of its arguments that are not traced."""

    def __init__(self, habits: Habits, roots: Sequence[Any], anchors: Sequence[Any] = ()) -> None:
        self._habits, self._roots, self._anchors = habits, list(roots), _objects_in(anchors)
        self._walk = CopyingWalk(habits, [*roots, *self._anchors])
        self._nearby = list(reachable({str(i): x for i, x in enumerate(roots)}).values())
        self._pinned: dict[int, Any] = {}
        self._codes: dict[int, CodeType] = {}
        self.ignored: set[int] = set()
        """Code that need not be heard again, by identity."""
        self.obstacle: CannotKeep | None = None
        self.holds_arrays = False
        """Whether the trace keeps any of the user's arrays alive."""
        self.holds_tracers = False
        """Whether it holds values of an enclosing transform, and so serves for one call only."""
        self._stops = False
        self._base: FrameType | None = None

    @property
    def names(self) -> set[str]:
        """Of the attributes and variables that the code which ran mentions."""
        return self._walk.attributes | self._walk.variables

    @property
    def objects(self) -> Sequence[Any]:
        return self._walk.objects

    @property
    def arrays(self) -> Sequence[Any]:
        return self._walk.arrays

    def is_array(self, value: Any) -> bool:
        return isinstance(value, self._habits.array_types)

    def has_run(self, function: Any) -> bool:
        return id(function.__code__) in self._codes

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._walk.places

    def may_call_numpy(self) -> bool:
        return may_call_numpy(self._walk)

    @contextmanager
    def active(self) -> Iterator[None]:
        before = _thread.active
        try:
            _thread.active = (*before, self)
            yield
        finally:
            _thread.active = before

    @contextmanager
    def real_run(self) -> Iterator[None]:
        """Its effects stay."""
        randomness = self._randomness()
        self._base = sys._getframe(2)
        try:
            with self.active(), listening():
                yield
        finally:
            self._base = None
        self._look(randomness, [])

    @contextmanager
    def trial_run(self, arguments: Any = None, *, stops: bool = True) -> Iterator[None]:
        """It is undone. If it `stops`, it raises `CannotKeep` where no trace can stand for it.

        `arguments` are copies of the user's, so a change to them would be lost.
        """
        randomness, copies = self._randomness(), CopyingWalk(self._habits, [arguments])
        self._stops, self._base, others = stops, sys._getframe(2), OtherThreads(self._habits)
        try:
            self._refuse_irreversible()
            with randomness.replay():
                try:
                    with listening():
                        yield
                finally:
                    self._look(randomness, [place.saved for place in copies.saved])
        finally:
            self._stops, self._base = False, None
            self._undo(others)
        if stops and self.obstacle:
            raise self.obstacle

    def _undo(self, others: OtherThreads) -> None:
        """If another thread may be the writer, its write matters more than that `f`'s be undone."""
        for _, generator in self._walk.generators:
            generator.restore()
        for where, saved, container in self._walk.saved:
            if (suffix := saved.change()) is not None:
                name = where if isinstance(where, str) else suffix.removeprefix(".")
                if (
                    container is None
                    and name not in self._walk.assigned
                    and others.may_assign(name)
                ):
                    continue
                if container is not None and others.may_write(container):
                    continue
            saved.restore()

    def note(self, obstacle: CannotKeep) -> None:
        self.obstacle = self.obstacle or obstacle

    def hear(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if captured := self._habits.captures.get(code):
            self.pin(captured(frame))
        elif code is _SEED or code in _ENTROPY:
            is_unseeded = code is not _SEED or frame.f_locals["a"] is None
            if is_unseeded and not _is_importing(frame, self._base):
                self.note(CannotKeep("f draws from a generator that has no seed", _DRAW_INSIDE))
        elif is_trusted(code.co_filename) or _is_generated_for_trusted(code, scope):
            self._codes[id(code)] = code
            self.ignored.add(id(code))
        elif (id(code), id(scope)) not in self._walk.codes:
            counts = is_users(code.co_filename) or package_of(scope) in self._walk.packages
            if counts and not _is_importing(frame, self._base):
                self._learn(code, scope)

    def _learn(self, code: CodeType, scope: dict[str, Any]) -> None:
        try:
            self._walk.learn(code, scope)
        except CannotKeep as obstacle:
            self.note(obstacle)
            if self._stops:
                raise
        self._refuse_irreversible()

    def _refuse_irreversible(self) -> None:
        """What is taken from an iterator cannot be put back, so the run ends before that can be."""
        walk = self._walk
        if places := walk.irreversible + (walk.spawners if "spawn" in walk.attributes else []):
            name = walk.path(places[0])
            why = f"f can use `{name}`, which is an iterator, a file, a queue or the like"
            self.note(obstacle := CannotKeep(why, "use it outside f"))
            if self._stops:
                raise obstacle

    def pin(self, value: Any, *, deep: bool = True) -> None:
        if not deep or self.is_array(value):
            self._pinned[id(value)] = value
        elif id(value) not in self._pinned:
            self._pinned[id(value)] = value
            walk = StaticWalk(self._habits, value)
            self._pinned.update({key: walk.objects[place] for key, place in walk.places.items()})
            self.holds_arrays |= bool(walk.arrays)
            for code, scope in walk.codes.values():
                self._learn(code, scope)

    def adopt(self, snapshot: StateSnapshot) -> None:
        for code, scope in snapshot.reads.codes:
            self._learn(code, scope.get())
        self._pinned.update({id(value): value for value in snapshot.pinned})
        self.holds_arrays |= bool(snapshot.pinned)

    def _reads(self) -> Reads:
        codes = tuple((code, SameObject(scope)) for code, scope in self._walk.codes.values())
        return Reads(codes, tuple(map(SameObject, self._anchors)))

    def snapshot(self) -> StateSnapshot:
        """Of the state as it is now, as far as the runs so far can have read it."""
        reads = self._reads()
        if self._pinned:
            places = Walk(self._habits, self._roots, reads).places
            pinned = frozenset(places[key] for key in self._pinned.keys() & places.keys())
            reads = Reads(reads.codes, reads.anchors, pinned)
        return StateSnapshot(self._habits, self._roots, reads)

    def _randomness(self) -> Randomness:
        return Randomness(self._nearby)

    def _look(self, randomness: Randomness, arguments: Sequence[changes.Saved]) -> None:
        """Note the first thing that the run has drawn from or changed."""
        walk, draws = self._walk, partial(CannotKeep, fix=_DRAW_INSIDE)
        for place, generator in walk.generators:
            if generator.change() is not None:
                self.note(draws(f"f draws from `{walk.path(place)}`"))
        if not self.obstacle and (source := randomness.moved()) and self._may_draw_globally():
            self.note(draws(f"f draws from `{source}`"))
        if "urandom" in self.names:
            self.note(draws("f draws from `urandom`"))
        scratch = self._scratch()
        for where, saved, container in walk.saved:
            if (suffix := saved.change()) is not None and id(container) not in scratch:
                name = where if isinstance(where, str) else walk.path(where)
                self.note(CannotKeep(f"f changes `{name}{suffix}`", _KEEP_OUTSIDE, may_pass=True))
        if any(saved.change() is not None for saved in arguments):
            self.note(CannotKeep("f changes a container among its arguments", _KEEP_OUTSIDE))

    def _scratch(self) -> set[int]:
        """The containers that the run has filled and thrown away, as a cache for one step is."""
        discarded = {id(x) for _, saved, _ in self._walk.saved for x in saved.discarded()}
        if not discarded:
            return discarded
        return discarded - Walk(self._habits, self._roots, self._reads()).places.keys()

    def _may_draw_globally(self) -> bool:
        """If not, it was another thread that drew."""
        modules = (x.__name__ for x in self.objects if isinstance(x, ModuleType))
        return (
            "random" in self.names
            or any(name in ("random", "numpy.random") for name in modules)
            or any(map(is_global_generator, self.objects))
        )
