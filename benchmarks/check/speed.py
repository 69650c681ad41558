"""The check of every weight of an MLP in float64, beside the built-in checker, in one framework."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import jax
import numpy as np

import derivant as dv
from benchmarks.check.sides import SIDES, Function, Side
from derivant._util.text import format_seconds

WIDTH = 256
WRONG = (171, 42)


def network(side: Side, *, summed: bool, faulty: bool) -> tuple[Function, tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    x, b1, b2 = (side.array(rng.standard_normal(WIDTH)) for _ in range(3))
    w1, w2 = (side.array(rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5) for _ in range(2))
    signs = np.ones((WIDTH, WIDTH))
    signs[WRONG] = -1
    flip = side.custom("Flip", lambda w: w * 1, lambda w, u: (u * side.array(signs),))

    def f(w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        y = side.xp.tanh(x @ (flip(w1) if faulty else w1) + b1) @ w2 + b2
        return (y * y).mean() if summed else y

    return f, (w1, b1, w2, b2)


def seconds(passes: Callable[[], Any]) -> float:
    """The median of five warm runs; or a single run, if that is long."""
    times: list[float] = []
    while len(times) < 6 and sum(times) < 20:
        start = perf_counter()
        assert passes()
        times.append(perf_counter() - start)
    return median(times[1:] or times)


def rows(side: Side, *, summed: bool) -> Iterator[str]:
    (f, args), (bad, _) = (network(side, summed=summed, faulty=b) for b in (False, True))
    start = f"| {side.name} | {'a loss' if summed else f'{WIDTH} outputs'}"
    ours = seconds(partial(dv.check, f, *args))
    places = [(found.op, found.input, found.index) for found in dv.check(bad, *args).findings]
    outcome = "found, with its index" if places == [("Flip", "w1", WRONG)] else "missed"
    yield f"{start} | Derivant | {format_seconds(ours)} | | {outcome} |"
    for checker in side.checkers:
        theirs = seconds(partial(side.passes, checker, f, args))
        ratio = f"{theirs / ours:.3g}×"
        outcome = "missed" if side.passes(checker, bad, args) else "found"
        yield f"{start} | {checker} | {format_seconds(theirs)} | {ratio} | {outcome} |"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for summed in (False, True):
        print("\n".join(rows(SIDES[sys.argv[1]], summed=summed)))
