"""Generated chains of three custom rules and some built-in operations, with one bug or none."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from benchmarks.check.sides import Function, Side

BUGS = (
    *("none", "sign", "factor", "slight factor", "zero", "one entry", "one entry slightly"),
    *("none", "shifted", "transposed", "swapped", "conjugate", "wrong point", "cut"),
)
SIDES = (1, 3, 8, 32, 100, 1, 3, 8, 32, 100, 3, 8, 32, 316, 1000)
"""Of the square inputs. There is one more of these than of the bugs, so all pairs come up."""
NAMES = ("First", "Second", "Third")


class Case(NamedTuple):
    bug: str
    side: int
    dtype: str
    scales: tuple[float, float]
    """Of the inputs, and of the output."""
    operations: tuple[str, ...]
    faulty: int
    summed: bool
    seed: int


def cases(count: int, sides: tuple[int, ...] = SIDES, seed: int = 0) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for bug, side in islice(zip(cycle(BUGS), cycle(sides)), count):
        usable = ["tanh", "sine", "softplus", "product", "linear", "cumsum"]
        usable += ["softmax"] * (side > 1)
        operations, faulty = list(map(str, rng.choice(usable, 3))), int(rng.integers(3))
        needed = {"swapped": "product", "conjugate": "phase", "wrong point": "sine"}
        operations[faulty] = needed.get(bug, operations[faulty])
        if side == 1 and bug in ("shifted", "transposed"):
            side = 2
        yield Case(
            bug,
            side,
            str(rng.choice(["float32", "float64"])),
            (10.0 ** rng.integers(-8, 9), 10.0 ** rng.integers(-8, 9)),
            tuple(operations),
            faulty,
            bool(rng.integers(2)),
            int(rng.integers(2**31)),
        )


def _operations(side: Side, w: Any) -> dict[str, tuple[Function, Function]]:
    xp, length = side.xp, len(w) ** 0.5

    def softmax(x: Any) -> Any:
        return xp.exp(x) / xp.exp(x).mean(1)[:, None]

    def flip(x: Any) -> Any:
        return xp.flip(x, (1,))

    def dual(z: Any) -> Any:
        return z if side.name == "jax" else z.conj()

    return {
        "tanh": (xp.tanh, lambda x, u: (u / xp.cosh(x) ** 2,)),
        "sine": (xp.sin, lambda x, u: (u * xp.cos(x),)),
        "softplus": (lambda x: xp.log1p(xp.exp(x)), lambda x, u: (u / (1 + xp.exp(-x)),)),
        "product": (lambda x, y: x * y, lambda x, y, u: (u * y, u * x)),
        "linear": (lambda x: x @ w / length, lambda x, u: (u @ w.T / length,)),
        "cumsum": (
            lambda x: x.cumsum(1) / length,
            lambda x, u: (flip(flip(u).cumsum(1)) / length,),
        ),
        "softmax": (softmax, lambda x, u: (softmax(x) * (u - (u * softmax(x)).mean(1)[:, None]),)),
        "phase": (lambda z: z * z / 2, lambda z, u: (u * dual(z),)),
    }


def _planted(side: Side, case: Case, backward: Function) -> Function:
    rng = np.random.default_rng(case.seed)
    slight = 10.0 ** -rng.integers(2, 7 if case.dtype == "float32" else 13).item()
    entry = np.zeros((case.side, case.side), case.dtype)
    entry.flat[rng.integers(entry.size)] = 1
    entry = side.array(entry)
    changes = {
        "sign": lambda g: -g,
        "factor": lambda g: 2 * g,
        "slight factor": lambda g: g + slight * g,
        "zero": lambda g: 0 * g,
        "one entry": lambda g: g - 2 * entry * g,
        "one entry slightly": lambda g: g + slight * entry * g,
        "shifted": lambda g: side.xp.roll(g, 1, 1),
        "transposed": lambda g: g.T,
    }

    def faulty(*args: Any) -> tuple[Any, ...]:
        if case.bug == "swapped":
            return backward(*args)[::-1]
        if case.bug == "conjugate":
            return backward(args[0].conj(), args[1])
        if case.bug == "wrong point":
            return backward(side.xp.sin(args[0]), args[1])  # the output, in place of the input
        first, *rest = backward(*args)
        return changes.get(case.bug, lambda g: g)(first), *rest

    return faulty


def build(side: Side, case: Case) -> tuple[Function, tuple[Any, ...]]:
    """The function and its arguments."""
    xp, rng = side.xp, np.random.default_rng(case.seed)
    inner, outer = map(float, case.scales)
    w, x, y = (rng.standard_normal((case.side, case.side)) for _ in range(3))
    operations = _operations(side, side.array(w.astype(case.dtype)))
    rules = []
    for position, (name, operation) in enumerate(zip(NAMES, case.operations, strict=True)):
        forward, backward = operations[operation]
        backward = _planted(side, case, backward) if position == case.faulty else backward
        rules.append(side.custom(name, forward, backward))

    def f(x: Any, y: Any) -> Any:
        h, y = x / inner + y / inner / 4, y / inner
        for position, (rule, operation) in enumerate(zip(rules, case.operations, strict=True)):
            given = side.stop(h) if (case.bug, position) == ("cut", case.faulty) else h
            if operation == "phase":
                result = rule(given + 1j * y).real
            else:
                result = rule(given, y) if operation == "product" else rule(given)
            h = xp.arctan(result + h / 4)
        return outer * (h.sum() if case.summed else h)

    return f, tuple(side.array((a * inner).astype(case.dtype)) for a in (x, y))


def size_of_bug(side: Side, case: Case) -> float:
    """On the scale of `report.sensitivity`, by reverse mode with and without the bug."""
    f, args = build(side, case)
    signs = np.random.default_rng(0).choice([-1, 1], f(*args).shape)
    cotangent = side.array(np.asarray(signs, case.dtype))
    right = side.gradients(build(side, case._replace(bug="none"))[0], args, cotangent)
    sizes = []
    for found, true in zip(side.gradients(f, args, cotangent), right, strict=True):
        found, true = found.astype(float), true.astype(float)
        sizes.append((abs(found - true) / np.fmax(abs(true), np.mean(true**2) ** 0.5)).max())
    return float(max(sizes))


def culprit(side: Side, case: Case) -> str:
    return side.cut if case.bug == "cut" else NAMES[case.faulty]
