"""Which direction each slot of a sparse tangent holds, entry by entry.

An index has an axis of slots and then the value's own axes, of size 1 where it does not vary. An
empty slot is -1 and holds zero. No entry has one direction in two slots.
"""

from collections.abc import Collection
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from derivant._ir.specs import Shape, squeezed

SlotIndex: TypeAlias = Any
_LAST = np.iinfo(np.int32).max
_MOST_ENTRIES = 2**24


class TooManySlotsError(Exception):
    """An index would be too large to be worth its sparsity."""


def limited(shape: Shape) -> Shape:
    if prod(shape) > _MOST_ENTRIES:
        raise TooManySlotsError
    return shape


def dense(count: int, rank: int) -> SlotIndex:
    return np.arange(count).reshape(count, *(1,) * rank)


def same(a: SlotIndex, b: SlotIndex) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def union(*indices: SlotIndex) -> SlotIndex:
    """Each entry's directions, once and in order. The given indices may repeat them."""
    shape = np.broadcast_shapes(*(index.shape[1:] for index in indices))
    limited((sum(map(len, indices)), *shape))
    stacked = np.concatenate([np.broadcast_to(index, (len(index), *shape)) for index in indices])
    ordered = np.sort(np.where(stacked < 0, _LAST, stacked), 0)
    ordered[1:][ordered[1:] == ordered[:-1]] = _LAST
    ordered = np.sort(ordered, 0)[: max(1, (ordered < _LAST).sum(0).max())]
    return squeezed(np.where(ordered < _LAST, ordered, -1), 1)


def folded(index: SlotIndex, axes: Collection[int]) -> SlotIndex:
    """With some of the value's axes moved among the slots, where directions may then repeat."""
    moved = [1 + axis for axis in axes]
    shape = [1 if axis in moved else size for axis, size in enumerate(index.shape)]
    return np.moveaxis(index, moved, range(1, 1 + len(moved))).reshape(-1, *shape[1:])


def across(index: SlotIndex, axes: Collection[int]) -> SlotIndex:
    """An index that holds the same directions, and does not vary along `axes`."""
    varying = [axis for axis in axes if index.shape[1 + axis] > 1]
    return union(folded(index, varying)) if varying else index


class Moving(NamedTuple):
    """Between arrays of rows × a tail of entries that move together."""

    sources: Any
    targets: Any
    rows: int
    tail: int


def moving(source: SlotIndex, target: SlotIndex, shape: Shape) -> Moving:
    """The rows that hold the same direction at the same entry. Others are dropped, or zero."""
    varying = np.flatnonzero(np.maximum(source.shape, target.shape)[1:] > 1)
    lead = shape[: varying.max(initial=-1) + 1]
    span = max(source.max(), target.max()) + 1

    def keys(index: SlotIndex) -> tuple[Any, Any]:
        full = limited((len(index), *lead))
        index = np.broadcast_to(index.reshape(index.shape[: len(full)]), full).reshape(
            len(index), -1
        )
        rows = np.flatnonzero(index >= 0)
        return rows, (np.arange(index.shape[1]) * span + index).ravel()[rows]

    (sources, have), (targets, want) = keys(source), keys(target)
    order = np.argsort(want)
    places = np.searchsorted(want[order], have)
    matched = np.append(want[order], -1)[places] == have
    return Moving(
        sources[matched],
        targets[order[places[matched]]],
        len(target) * prod(lead),
        prod(shape[len(lead) :]),
    )
