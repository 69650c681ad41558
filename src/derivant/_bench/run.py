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
from derivant._backends.results import disagreement, leaves, numbers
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
        runs = {
            name: _Run(f, args, lambda: sum(c() for c in counters))
            for name, f in candidates.items()
        }
        checked = _first_calls(runs, args, check)
        for run in runs.values():
            run.warm_up()
        _steady_state(list(runs.values()), seconds)
    timings = {
        name: Timing(run.first_call, tuple(run.times), run.calls, run.recompiles)
        for name, run in runs.items()
    }
    devices = set().union(*(run.devices for run in runs.values()))
    used = [b for b in backends if any(b in run.backends for run in runs.values())]
    return Results(timings, checked, _environment(used, devices))


@dataclass
class _Run:
    function: Callable[..., Any]
    args: Sequence[Any]
    compiles: Callable[[], int]
    wait: Callable[[Any], None] = field(init=False)
    first_call: float = 0.0
    calls: int = 1
    recompiles: int = 0
    times: list[float] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)
    backends: set[Backend] = field(default_factory=set)

    def first(self) -> Any:
        _wait(_arrays(self.args))
        start = perf_counter()
        result = self.function(*self.args)
        self.wait = _waiter(result, self.args)
        self.wait(result)
        self.first_call = perf_counter() - start
        for backend, arrays in _arrays([result, self.args]):
            self.devices.add(backend.arrays(arrays).device.name)
            self.backends.add(backend)
        return result

    def warm_up(self) -> None:
        self.calls = ceil(_SHORTEST_SAMPLE / max(self._sample(), 1e-7))

    def measure(self) -> None:
        before = self.compiles()
        self.times.append(self._sample())
        self.recompiles += self.compiles() - before

    def _sample(self) -> float:
        function, args = self.function, self.args
        with no_collection():
            start = perf_counter()
            for _ in range(self.calls):
                self.wait(function(*args))
            return max((perf_counter() - start) / self.calls, 1e-9)


def _waiter(result: Any, args: Sequence[Any]) -> Callable[[Any], None]:
    """How to wait for results like this one, with as little searching as will do."""
    found = _arrays(result)
    if not found:
        # Without a result, the most that can be done is to wait for the arguments' devices.
        waits = _arrays(args)
        return lambda _: _wait(waits)
    backend = found[0][0]
    if backend.owns(result):
        return lambda array: backend.wait([array])
    return lambda tree: _wait(_arrays(tree))


def _arrays(tree: Any) -> list[tuple[Backend, list[Any]]]:
    found = list(leaves(tree))
    owned = [(b, [leaf for leaf in found if b.owns(leaf)]) for b in _backends.imported()]
    return [(backend, arrays) for backend, arrays in owned if arrays]


def _wait(found: Sequence[tuple[Backend, list[Any]]]) -> None:
    for backend, arrays in found:
        backend.wait(arrays)


def _first_calls(runs: Mapping[str, _Run], args: Sequence[Any], check: bool | float) -> bool:
    """Make each first call, and say whether there were results to compare."""
    tolerance = None if isinstance(check, bool) else float(check)
    compare = check is not False and len(runs) > 1
    before = numbers(args) if compare else []
    reference = None
    for name, run in runs.items():
        result = run.first()
        if not compare:
            continue
        if disagreement(before, numbers(args), 0.0):
            problem = (
                f"{name!r} changes its arguments in place, so the others would get other inputs"
            )
            raise BadValueError._at(
                _CALL, problem, "copy the arguments inside it, or pass check=False."
            )
        reference = reference or (name, numbers(result))
        if why := disagreement(reference[1], numbers(result), tolerance):
            raise BadValueError._at(
                _CALL,
                f"{reference[0]!r} and {name!r} do not compute the same thing: {why}",
                "make them agree; or pass check= a looser tolerance, or False.",
            )
    return bool(reference and reference[1])


def _steady_state(runs: list[_Run], seconds: float) -> None:
    shuffler, end = random.Random(0), perf_counter() + seconds
    for finished in range(_MOST_ROUNDS):
        if finished >= _LEAST_ROUNDS and perf_counter() > end:
            break
        # A new order each round, so that no candidate always inherits another's cold caches.
        for run in shuffler.sample(runs, len(runs)):
            run.measure()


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
        found = backend.environment()
        versions |= found["versions"]
        threads = found.get("threads", threads)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "devices": sorted(devices or {"cpu"}),
        "cores": cores,
        "threads": threads,
        "versions": versions,
    }
