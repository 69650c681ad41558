"""`dv.bench`: timing that waits for results, and keeps compiling apart from running."""

import os
import platform
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil, inf
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from derivant import _backends
from derivant._backends.core import Backend
from derivant._backends.results import HostArray, disagreement, host_arrays, leaves
from derivant._bench.results import Results, Timing
from derivant._util.arguments import is_boolean
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.settings import no_collection
from derivant._util.version import __version__

_CALL = "dv.bench"
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 200
_SHORTEST_SAMPLE = 0.01
"""Seconds. Quicker calls are repeated within a round, so that the clock's own cost vanishes."""


def bench(
    candidates: Mapping[str, Callable[..., Any]],
    *args: Any,
    seconds: float = 2.0,
    check: bool | float = True,
) -> Results:
    """Time each of `candidates` on `args`, in interleaved rounds.

    Args:
        candidates: Functions by name. Pass their inputs as `args`: a compiler may fold what a
            function closes over into a constant, and leave nothing to time.
        seconds: About how long the steady state takes in all. At least seven rounds are run.
        check: Whether the candidates' results must agree. A number is the largest difference
            allowed, relative to an array's largest entry; by default, half the dtype's digits.
    """
    check = bool(check) if is_boolean(check) else check
    _validate(candidates, seconds, check)
    backends = _backends.imported()
    with ExitStack() as stack:
        counters = [stack.enter_context(backend.compile_counter()) for backend in backends]

        def compile_count() -> int:
            return sum(counter() for counter in counters)

        timers = {name: _Timer(f, args, compile_count) for name, f in candidates.items()}
        checked = _first_calls(timers, args, check)
        for timer in timers.values():
            timer.warm_up()
        _steady_state(list(timers.values()), seconds)
    timings = {name: timer.timing() for name, timer in timers.items()}
    devices = {device for timer in timers.values() for device in timer.devices}
    used = [b for b in backends if any(b in timer.backends for timer in timers.values())]
    return Results(timings, checked, _environment(used, devices))


@dataclass
class _Timer:
    """Times one candidate."""

    function: Callable[..., Any]
    args: Sequence[Any]
    compile_count: Callable[[], int]
    wait: Callable[[Any], None] = field(init=False)
    first_call: float = 0.0
    calls_per_round: int = 1
    recompiles: int = 0
    times: list[float] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)
    backends: set[Backend] = field(default_factory=set)

    def time_first_call(self) -> Any:
        """Gives the call's result."""
        _wait(_arrays_by_backend(self.args))
        start = perf_counter()
        result = self.function(*self.args)
        self.wait = _waiter(result, self.args)
        self.wait(result)
        self.first_call = perf_counter() - start
        for backend, arrays in _arrays_by_backend([result, self.args]).items():
            self.devices.add(backend.arrays(arrays).device.name)
            self.backends.add(backend)
        return result

    def warm_up(self) -> None:
        self.calls_per_round = ceil(_SHORTEST_SAMPLE / max(self._seconds_per_call(), 1e-7))

    def time_round(self) -> None:
        before = self.compile_count()
        self.times.append(self._seconds_per_call())
        self.recompiles += self.compile_count() - before

    def timing(self) -> Timing:
        return Timing(self.first_call, tuple(self.times), self.calls_per_round, self.recompiles)

    def _seconds_per_call(self) -> float:
        function, args = self.function, self.args
        with no_collection():
            start = perf_counter()
            for _ in range(self.calls_per_round):
                self.wait(function(*args))
            return max((perf_counter() - start) / self.calls_per_round, 1e-9)


def _waiter(result: Any, args: Sequence[Any]) -> Callable[[Any], None]:
    """How to wait for results like this one. It is timed, so it searches as little as it can."""
    if not _arrays_by_backend(result):
        # Without a result, the most that can be done is to wait for the arguments' devices.
        arguments = _arrays_by_backend(args)
        return lambda _: _wait(arguments)
    if backend := _backends.owner(result):
        return lambda array: backend.wait([array])
    return lambda tree: _wait(_arrays_by_backend(tree))


def _arrays_by_backend(tree: Any) -> dict[Backend, list[Any]]:
    all_leaves = list(leaves(tree))
    owned = {b: [leaf for leaf in all_leaves if b.owns(leaf)] for b in _backends.imported()}
    return {backend: arrays for backend, arrays in owned.items() if arrays}


def _wait(arrays_by_backend: Mapping[Backend, list[Any]]) -> None:
    for backend, arrays in arrays_by_backend.items():
        backend.wait(arrays)


def _first_calls(timers: Mapping[str, _Timer], args: Sequence[Any], check: bool | float) -> bool:
    """Make each first call, and say whether there were results to compare."""
    tolerance = None if isinstance(check, bool) else float(check)
    compare = check is not False and len(timers) > 1
    args_before = host_arrays(args) if compare else []
    reference_name, reference = next(iter(timers)), list[HostArray]()
    for name, timer in timers.items():
        result = timer.time_first_call()
        if not compare:
            continue
        if disagreement(args_before, host_arrays(args), 0.0):
            raise BadValueError._at(
                _CALL,
                f"{name!r} changes its arguments in place, so the others would get other inputs",
                "copy the arguments inside it, or pass check=False.",
            )
        if name == reference_name:
            reference = host_arrays(result)
        elif why := disagreement(reference, host_arrays(result), tolerance):
            raise BadValueError._at(
                _CALL,
                f"{reference_name!r} and {name!r} do not compute the same thing: {why}",
                "make them agree; or pass check= a looser tolerance, or False.",
            )
    return bool(reference)


def _steady_state(timers: list[_Timer], seconds: float) -> None:
    shuffler, end = random.Random(0), perf_counter() + seconds
    for finished in range(_MOST_ROUNDS):
        if finished >= _LEAST_ROUNDS and perf_counter() > end:
            break
        # A new order each round, so that no candidate always inherits another's cold caches.
        for timer in shuffler.sample(timers, len(timers)):
            timer.time_round()


def _validate(candidates: object, seconds: object, check: object) -> None:
    example = 'pass functions by name, then their arguments: dv.bench({"a": f, "b": g}, x).'
    if not isinstance(candidates, Mapping) or not candidates:
        raise BadTypeError._at(_CALL, "the candidates are not a mapping with an entry", example)
    for name, function in candidates.items():
        if not isinstance(name, str) or not callable(function):
            problem = f"{name!r}: {type(function).__name__} is not a string and a function"
            raise BadTypeError._at(_CALL, problem, example)
    for option, value in ("seconds", seconds), ("check", check):
        if not isinstance(value, Real) or not 0 <= float(value) < inf:
            raise BadValueError._at(
                _CALL, f"{option}={value!r}", "give a number that is not negative."
            )


def _environment(backends: Sequence[Backend], devices: set[str]) -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = {
        "derivant": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
    threads = cores
    for backend in backends:
        details = backend.environment()
        versions |= details["versions"]
        threads = details.get("threads", threads)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "devices": sorted(devices or {"cpu"}),
        "cores": cores,
        "threads": threads,
        "versions": versions,
    }
