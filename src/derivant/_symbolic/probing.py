"""Measuring whether a rewritten term is as accurate, and as finite, as the one that it replaces.

Both are evaluated with NumPy at seeded clusters of points, and compared with a higher precision.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from derivant._ir.functions import FUNCTIONS, PLAIN_FLOATS
from derivant._ir.terms import TRANSPARENT, Term, in_order
from derivant._symbolic.polynomials import WorkLimit

_WIDTH = 16
_DEPTH = 200
"""How many operations behind the atoms are followed. Values further back count as free."""
_WORSE, _ULPS = 2.0, 2.0
_WORK = 12
"""Of one operation on the probes, in products of two monomials."""
_HAS_LONG = np.finfo(np.longdouble).eps < np.finfo(np.float64).eps


def _is_followed(term: Term) -> bool:
    known = term.op in FUNCTIONS or term.op in (*TRANSPARENT, "broadcast")
    return known and term.args[-1].spec.dtype in PLAIN_FLOATS


def _points(count: int, numbers: Iterable[float], dtype: Any) -> list[Any]:
    """For each of `count` free values, a row of neighbouring points for each cluster."""
    rng, reach = np.random.default_rng(0), 30 if dtype is np.float32 else 250
    marks = [0.0, 1.0, *sorted({abs(c) for c in numbers if 0 < abs(c) < 10.0**reach})[:12]]
    special = np.array([*marks, *(c**0.5 for c in marks[2:])])
    special = np.concatenate([special, -special])
    wide = 10.0 ** np.concatenate([np.linspace(-8, 8, 33), np.linspace(-reach, reach, 21)])
    own = np.concatenate([np.linspace(-12, 12, 80), wide, -wide, special])
    widths = np.where(np.arange(len(own)) < len(own) - len(special), 0.1, 1e-3)
    turns, alike = min(count, 4), 0 if count == 1 else 24
    shared = rng.normal(size=alike) * 10.0 ** rng.integers(-3, 6, alike)
    points = []
    for index in range(count):
        # Each value takes a turn at the extremes while the rest are moderate. Then all are close.
        mine = [
            own if index % turns == turn else rng.normal(0, 2, len(own)) for turn in range(turns)
        ]
        centres = np.concatenate([*mine, shared])[:, None]
        spread = np.concatenate([*[widths] * turns, np.full(alike, 1e-3)])[:, None]
        offsets = rng.uniform(-1, 1, (len(centres), _WIDTH))
        offsets[:, 0] = 0  # the centre itself
        points.append((centres * (1 + spread * offsets)).astype(dtype))
    return points


def _evaluate(terms: Sequence[Term], free: dict[Term, Any], dtype: Any, roots: Any) -> list[Any]:
    values, uses = {}, Counter(x for term in terms if term not in free for x in term.args)
    for term in terms:
        if term in free:
            values[term] = free[term] > 0 if term.spec.dtype == "bool" else free[term].astype(dtype)
        elif term.op == "number":
            values[term] = np.asarray(term.attr, bool if term.spec.dtype == "bool" else dtype)
        else:
            operands = [values[x] for x in term.args]
            if term.op == "power":
                operands.append(term.attr)
            function = FUNCTIONS.get(term.op)
            values[term] = function.evaluate(*operands) if function else operands[0]
            uses.subtract(term.args)
            for x in set(term.args):
                if not uses[x] and x not in roots:
                    del values[x]
    return [values[root] for root in roots]


def is_as_good(old: Term, new: Term, atoms: Iterable[Term], work: WorkLimit) -> bool:
    frontier = set(atoms)
    opened = {t for t in in_order([old, new], lambda t: t not in frontier) if t not in frontier}
    queue, room = sorted(frontier, key=lambda term: term.id), _DEPTH
    for term in queue:
        if room and term not in opened and _is_followed(term):
            opened.add(term)
            queue += term.args
            room -= 1
    opened = set(filter(_is_followed, opened))
    terms = in_order([old, new], opened.__contains__)
    leaves = [term for term in terms if term not in opened and term.op != "number"]
    if not leaves:
        return True
    work.spend(_WORK * (len(terms) + 50) * min(len(leaves), 4))
    numbers = [term.attr for term in terms if term.op == "number"]
    precisions: list[tuple[Any, Any]] = [(np.float32, np.float64)]
    if old.spec.dtype == "float64":
        # Without a longer type, float32 shows the cancellation, and float64 the overflow.
        precisions = [(np.float64, np.longdouble), *([] if _HAS_LONG else precisions)]
    with np.errstate(all="ignore"):
        return all(_holds(terms, leaves, numbers, (old, new), *pair) for pair in precisions)


def _holds(terms: Any, leaves: Any, numbers: Any, roots: Any, low: Any, high: Any) -> bool:
    free = dict(zip(leaves, _points(len(leaves), numbers, low), strict=True))
    shape = free[leaves[0]].shape
    old, new = (np.broadcast_to(y, shape) for y in _evaluate(terms, free, low, roots))
    true = np.broadcast_to(
        _evaluate(in_order(roots[:1], lambda t: t not in free), free, high, roots[:1])[0], shape
    )
    if np.any(np.isfinite(old) & ~np.isfinite(new)):
        return False
    moderate = np.all([np.abs(x) < 20 for x in free.values()], 0)
    if np.any(moderate & ~np.isfinite(true) & ~np.isfinite(old) & np.isfinite(new)):
        return False  # the domain has grown
    counted = np.isfinite(old) & np.isfinite(true)

    def worst(values: Any) -> Any:
        return np.where(counted, np.abs(values), 0).max(1)

    limits = np.finfo(low)
    floor = _ULPS * limits.eps * worst(true) + limits.tiny / limits.eps
    if limits.eps == np.finfo(high).eps:
        return True
    return bool(np.all(worst(new - true) <= _WORSE * worst(old - true) + floor))
