"""Watching a run: which code it enters, so what it can read; and what it changes.

Python says when a function is entered. The walk then follows what that code names, before the code
runs. So all that it can change has been copied in time.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from derivant._util.randomness import Randomness, is_global_generator
from derivant._util.reachable import reachable
from derivant._util.source import is_users
from derivant._util.state import changes
from derivant._util.state.code import names_in
from derivant._util.state.reads import (
    CannotKeep,
    Habits,
    Reads,
    SameObject,
    is_trusted,
    is_trusted_module,
)
from derivant._util.state.snapshot import StateSnapshot
from derivant._util.state.walk import Namespace, Walk, slots_of

_DRAW_INSIDE = "draw with the framework, or pass the numbers in as an array"
_KEEP_OUTSIDE = "return that value and store it outside, or update a PyTorch buffer in place"
_HOST_PACKAGES = ("numpy", "scipy")
_SEEDLESS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets"}
"""Names by which code makes a generator that may start from the system's entropy."""


class _Watches(threading.local):
    active: tuple["Watch", ...] = ()
    is_listening = False


_thread = _Watches()


def pin(value: Any, *, deep: bool = True) -> None:
    """The traces being made hold this very object. If `deep`, they use all that it leads to."""
    for watch in _thread.active:
        watch.pin(value, deep=deep)


def is_reached(value: Any) -> bool:
    """Whether it is among the state of a function that is being traced."""
    return any(watch.has_reached(value) for watch in _thread.active)


def report(snapshot: StateSnapshot) -> None:
    """A kept trace is being used, so the traces round it read what its function would."""
    for watch in _thread.active:
        watch.adopt(snapshot)


class _CopyingWalk(Walk):
    def __init__(self, habits: Habits, roots: Sequence[Any]) -> None:
        self.saved: list[tuple[int | str, changes.Saved]] = []
        """Each with its place, or the name of its variable."""
        self.generators: list[tuple[int, changes.Saved]] = []
        self.iterators: list[int] = []
        self.packages: set[str] = set()
        """Those that it has reached. Any other runs for the framework's own purposes."""
        super().__init__(habits, roots, Reads())

    def _met(self, place: int, value: Any) -> None:
        kind = type(value)
        if isinstance(value, ModuleType):
            self.packages.add(value.__name__.partition(".")[0])
        elif isinstance(value, FunctionType):
            self.packages.add(_package_of(value.__globals__))
        else:
            module = (value if isinstance(value, type) else kind).__module__
            self.packages.add(str(module).partition(".")[0])
        if hasattr(kind, "__next__"):
            self.iterators.append(place)
        elif is_global_generator(value):
            return
        elif generator := changes.saved_generator(value):
            self.generators.append((place, generator))
        elif contents := changes.saved_contents(value):
            self.saved.append((place, contents))
        self.saved += [(place, changes.saved_slot(value, name)) for name in slots_of(kind)]

    def _met_namespace(self, namespace: Namespace) -> None:
        derived = frozenset(namespace.taken)

        def matters(name: str) -> bool:
            is_import = isinstance(namespace.members.get(name), ModuleType)
            is_pythons = str(name).startswith("__")  # such as `__warningregistry__`
            return self.wants(namespace, name) and not (name in derived or is_import or is_pythons)

        self.saved.append((namespace.place, changes.saved_attributes(namespace, matters)))

    def _met_variable(self, name: str, holder: dict[str, Any] | CellType) -> None:
        self.saved.append((name, changes.saved_variable(name, holder)))


class _StaticWalk(Walk):
    """Takes every function of the user's that it meets to run."""

    def __init__(self, habits: Habits, root: Any) -> None:
        self._functions: list[FunctionType] = []
        super().__init__(habits, [root], Reads())
        while self._functions:
            function = self._functions.pop()
            codes = [function.__code__]
            while codes:
                self.learn(code := codes.pop(), function.__globals__)
                codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]

    def _met(self, place: int, value: Any) -> None:
        if isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
            self._functions.append(value)


def reaches_arrays(habits: Habits, roots: Any) -> bool:
    """Whether the framework's arrays are among what these may read. Nothing is run."""
    try:
        return bool(_StaticWalk(habits, roots).arrays)
    except CannotKeep:
        return False


def _package_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _is_generated_for_trusted(code: CodeType, scope: dict[str, Any]) -> bool:
    """As the methods of a framework's dataclass are, and the constructor of any named tuple."""
    package = _package_of(scope)
    is_trusted_class = package.startswith("namedtuple_") or is_trusted_module(package)
    return code.co_filename == "<string>" and is_trusted_class


def _is_host_function(value: Any) -> bool:
    owner = value if isinstance(value, FunctionType | BuiltinFunctionType) else type(value)
    return callable(value) and str(owner.__module__).startswith(_HOST_PACKAGES)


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
        self._habits, self._roots, self._anchors = habits, list(roots), list(anchors)
        self._walk = _CopyingWalk(habits, [*roots, *anchors])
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

    def has_run(self, function: Any) -> bool:
        return id(function.__code__) in self._codes

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._walk.places

    def may_call_numpy(self) -> bool:
        """`np.pi` and `np.float32` are no calls. Nothing tells of a call when it is made."""
        walk = self._walk
        used = [pair for code, _ in walk.codes.values() for pair in names_in(code).members]
        for value, (_, label) in zip(walk.objects, walk.origins, strict=True):
            if isinstance(value, ModuleType) and value.__name__.startswith(_HOST_PACKAGES):
                members = [getattr(value, name, value) for owner, name in used if owner == label]
                if not members or not all(isinstance(x, float | type | None) for x in members):
                    return True
            elif isinstance(value, np.ndarray):
                if "dot" in walk.attributes:
                    return True
            elif isinstance(value, np.ufunc) or _is_host_function(value):
                return True
        return False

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
        randomness, copies = self._randomness(), _CopyingWalk(self._habits, [arguments])
        self._stops, self._base = stops, sys._getframe(2)
        try:
            self._refuse_iterators()
            with randomness.replay():
                try:
                    with listening():
                        yield
                finally:
                    self._look(randomness, [saved for _, saved in copies.saved])
        finally:
            self._stops, self._base = False, None
            for _, saved in (*self._walk.saved, *self._walk.generators):
                if saved.change() is not None:
                    saved.restore()
        if stops and self.obstacle:
            raise self.obstacle

    def note(self, obstacle: CannotKeep) -> None:
        self.obstacle = self.obstacle or obstacle

    def hear(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if captured := self._habits.captures.get(code):
            self.pin(captured(frame))
        elif is_trusted(code.co_filename) or _is_generated_for_trusted(code, scope):
            self._codes[id(code)] = code
            self.ignored.add(id(code))
        elif (id(code), id(scope)) not in self._walk.codes:
            counts = is_users(code.co_filename) or _package_of(scope) in self._walk.packages
            if counts and not _is_importing(frame, self._base):
                self._learn(code, scope)

    def _learn(self, code: CodeType, scope: dict[str, Any]) -> None:
        try:
            self._walk.learn(code, scope)
        except CannotKeep as obstacle:
            self.note(obstacle)
            if self._stops:
                raise
        self._refuse_iterators()

    def _refuse_iterators(self) -> None:
        """What is taken from one cannot be put back, so the run ends before it can begin."""
        if self._walk.iterators:
            name = self._walk.path(self._walk.iterators[0])
            why = f"f can take from `{name}`, which is an iterator or a file"
            self.note(obstacle := CannotKeep(why, "take from it outside, and pass that in"))
            if self._stops:
                raise obstacle

    def pin(self, value: Any, *, deep: bool = True) -> None:
        if not deep or isinstance(value, self._habits.array_types):
            self._pinned[id(value)], self.holds_arrays = value, True
        elif id(value) not in self._pinned:
            self._pinned[id(value)] = value
            walk = _StaticWalk(self._habits, value)
            self._pinned.update({key: walk.objects[place] for key, place in walk.places.items()})
            self.holds_arrays |= bool(walk.arrays)
            for code, scope in walk.codes.values():
                self._learn(code, scope)

    def adopt(self, snapshot: StateSnapshot) -> None:
        for code, scope in snapshot.reads.codes:
            self._learn(code, scope.get())
        self._pinned.update({id(value): value for value in snapshot.pinned})
        self.holds_arrays |= bool(snapshot.pinned)

    def snapshot(self) -> StateSnapshot:
        """Of the state as it is now, as far as the runs so far can have read it."""
        codes = tuple((code, SameObject(scope)) for code, scope in self._walk.codes.values())
        reads = Reads(codes, tuple(map(SameObject, self._anchors)))
        if self._pinned:
            places = Walk(self._habits, self._roots, reads).places
            pinned = frozenset(places[key] for key in self._pinned.keys() & places.keys())
            reads = Reads(reads.codes, reads.anchors, pinned)
        return StateSnapshot(self._habits, self._roots, reads)

    def _randomness(self) -> Randomness:
        roots = {str(i): root for i, root in enumerate(self._roots)}
        return Randomness(list(reachable(roots).values()))

    def _look(self, randomness: Randomness, arguments: Sequence[changes.Saved]) -> None:
        """Note the first thing that the run has drawn from or changed."""
        walk, draws = self._walk, partial(CannotKeep, fix=_DRAW_INSIDE)
        for place, generator in walk.generators:
            if generator.change() is not None:
                self.note(draws(f"f draws from `{walk.path(place)}`"))
        if not self.obstacle and (source := randomness.moved()) and self._may_draw_globally():
            self.note(draws(f"f draws from `{source}`"))
        for name in sorted(_SEEDLESS & self.names):
            self.note(draws(f"f draws through `{name}`"))
        for where, saved in walk.saved:
            if (suffix := saved.change()) is not None:
                name = where if isinstance(where, str) else walk.path(where)
                self.note(CannotKeep(f"f changes `{name}{suffix}`", _KEEP_OUTSIDE, may_pass=True))
        if any(saved.change() is not None for saved in arguments):
            self.note(CannotKeep("f changes a container among its arguments", _KEEP_OUTSIDE))

    def _may_draw_globally(self) -> bool:
        """If not, it was another thread that drew."""
        modules = (x.__name__ for x in self.objects if isinstance(x, ModuleType))
        return (
            "random" in self.names
            or any(name in ("random", "numpy.random") for name in modules)
            or any(map(is_global_generator, self.objects))
        )
