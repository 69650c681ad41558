"""Any operation as a function from one small vector to another, with a weight for each entry."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from kits import JAX, Kit, random

MOST_ENTRIES = 12
"""Of a larger operation, only this many entries are varied, and this many are read."""


@dataclass(frozen=True)
class Case:
    kit: Kit
    f: Callable[[Any, Any], Any]
    """Of the weights and x."""
    weights: Any
    x: Any

    def energy(self, weights, x):
        """A scalar that is not linear in f, so that the cotangent depends on x."""
        y = self.f(weights, x)
        return ((y + y * y / 8) * self.kit.array(random(len(y), seed=1))).sum()

    def followed_by(self, tail):
        return replace(self, f=lambda weights, x: tail(self.f(weights, x)))

    def variants(self):
        """The operation alone, and before an infinite slope that reverse mode drops."""
        xp = self.kit.xp
        yield "plain", self
        values = self.kit.numpy(self.f(self.weights, self.x))
        # Half of the entries fall below the threshold, and none lies on it.
        threshold = float(np.median(values)) + 0.0123
        yield "masked root", self.followed_by(lambda y: xp.sqrt(self.kit.relu(y - threshold)))
        if (values == 0).any():
            # Here it is the operation itself that has to drop the infinity.
            yield "root of its zeros", self.followed_by(lambda y: xp.sqrt(xp.where(y < 0, -y, y)))


def _some(count):
    chosen = np.random.default_rng(count).permutation(count)[:MOST_ENTRIES]
    return np.sort(chosen)


def _flattened(kit, results):
    parts = []
    for y in kit.floating(results):
        y = y if kit is JAX else y.to_dense()
        parts += [y.real, y.imag] if "complex" in kit.dtype(y) else [y]
    return kit.xp.concatenate([part.reshape(-1) for part in parts])


def case_of(kit, function, arrays):
    """`function(*arrays)`, or `None` if it takes or gives nothing to differentiate."""
    start = np.concatenate([np.zeros(0), *(kit.numpy(array).ravel() for array in arrays)])
    varied = np.flatnonzero(np.isfinite(start))
    varied = varied[_some(len(varied))]
    if not len(varied):
        return None
    point = kit.array(start[varied])
    others = start.copy()
    others[varied] = 0
    others, places = kit.array(others), kit.array(varied)

    def whole(weights, x):
        # The square is zero at the point. It gives the operation's input a second derivative.
        entries = weights * x + (x - point) * (x - point) / 8
        if len(varied) < len(start):
            entries = kit.add_at(others, places, entries)
        pieces, offset = [], 0
        for array in arrays:
            size = int(np.prod(array.shape))
            pieces.append(kit.copy(entries[offset : offset + size].reshape(array.shape)))
            offset += size
        return _flattened(kit, function(*pieces))

    ones = kit.array(np.ones(len(varied)))
    values = kit.numpy(whole(ones, point))
    read = np.flatnonzero(np.abs(values) < 1e6)
    read = read[_some(len(read))]
    if not len(read):
        return None
    if len(read) == len(values):
        return Case(kit, whole, ones, point)
    read = kit.array(read)
    return Case(kit, lambda weights, x: whole(weights, x)[read], ones, point)
