"""Numerical tests of what the graph does not show: that samples stay apart, and linearity."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf, prod
from operator import and_

import numpy as np

from derivant._backends.arrays import Arrays
from derivant._ir.specs import Array, Shape, Spec, epsilon, working_dtype
from derivant._linear.steps import Position

Map = Callable[[Sequence[Array]], Sequence[Array]]
_ROUNDINGS = 64
_SCALES = (2.0**-20, 2.0**10)


def all_of(xp: Arrays, conditions: Sequence[Array]) -> Array:
    return reduce(and_, conditions) if conditions else xp.full((), True, "bool")


def is_finite(xp: Arrays, array: Array) -> Array:
    return abs(xp.stop_gradient(array).sum()) < inf


def _peak(xp: Arrays, array: Array) -> Array:
    """The largest finite magnitude. A NaN, such as 0 × ∞ in another sample, is no evidence."""
    size = abs(xp.stop_gradient(array))
    return xp.where(size < inf, size, 0).max()


def keeps_samples_apart(
    xp: Arrays,
    apply: Map,
    inputs: Sequence[tuple[Spec, Position]],
    outputs: Sequence[Position],
    count: int,
    *,
    traceable: bool = True,
) -> Array:
    """Whether a seed in some samples leaves the results of all other samples at zero.

    Samples are split by each bit of their number, so every ordered pair is parted at least once.
    """
    bits = np.arange(count) >> np.arange((count - 1).bit_length())[:, None] & 1
    masks = xp.asarray(np.concatenate([bits == 1, bits == 0]))

    def restrict(array: Array, mask: Array, at: Position) -> Array:
        shape: Shape = tuple(array.shape)
        parts = array.reshape((-1, count, at.stride(shape)))
        return xp.where(mask[:, None], parts, 0).reshape(shape)

    def test(mask: Array) -> list[Array]:
        seeds = [
            restrict(xp.noise(spec, seed), mask, at) if spec.size else xp.noise(spec, seed)
            for seed, (spec, at) in enumerate(inputs)
        ]
        verdicts = []
        for y, at in zip(apply(seeds), outputs, strict=True):
            if prod(y.shape):
                tolerance = _ROUNDINGS * epsilon(working_dtype(xp.spec(y).dtype))
                verdicts.append(_peak(xp, restrict(y, ~mask, at)) <= tolerance * _peak(xp, y))
        return [all_of(xp, verdicts)]

    if traceable:
        return xp.each(test, masks)[0].all()
    return all_of(xp, [test(mask)[0] for mask in masks])


def acts_linearly(xp: Arrays, apply: Map, specs: Sequence[Spec]) -> Array:
    """Whether `apply`, which takes stacked seeds, is additive and homogeneous."""
    seeds = []
    for seed, spec in enumerate(specs):
        u, v = xp.noise(Spec((2, *spec.shape), spec.dtype), seed)
        rows = [u, v, u + v, *(scale * u for scale in _SCALES)]
        seeds.append(xp.concatenate([row[None] for row in rows], 0))
    verdicts = []
    for y in apply(seeds):
        if prod(y.shape):
            dtype, peak = xp.spec(y).dtype, _peak(xp, y[:3])
            rounding = min(epsilon(dtype), epsilon("float16"))  # or much would pass
            # Scaling by a power of two stays exact where products are rounded to TF32.
            for i, scale in enumerate(_SCALES):
                verdicts.append(_peak(xp, y[3 + i] / scale - y[0]) <= _ROUNDINGS * rounding * peak)
            coarse = min(xp.product_epsilon(dtype, native=True) / 4, epsilon("float16"))
            tolerance = _ROUNDINGS * max(rounding, coarse) * peak
            verdicts.append(_peak(xp, y[0] + y[1] - y[2]) <= tolerance)
    return all_of(xp, verdicts)
