"""For each entry of an array, the set of sources that it depends on.

Entries name rows of a table of distinct sets, and an axis along which they agree has size 1. So a
dense layer or a convolution costs no more than one of its channels does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from derivant._ir.specs import Shape, squeezed, with_size
from derivant._linear.reach import Pairs

Links: TypeAlias = Any
"""A boolean SciPy matrix in CSR form."""
_OVERLAP = 8
"""How far the sizes of sets, added up, may overstate the size of their union."""


class TooDenseError(Exception):
    """A pattern would take more work than it can save."""


@dataclass(frozen=True)
class Sets:
    shape: Shape
    which: Any
    """Integers that broadcast to `shape`."""
    table: Links

    @property
    def flat(self) -> Any:
        return np.broadcast_to(self.which, self.shape).ravel()

    @property
    def count(self) -> int:
        """The sizes of all entries' sets, added up."""
        sizes = np.diff(self.table.indptr)[self.which]
        return int(sizes.sum(dtype=np.int64)) * (prod(self.shape) // max(1, self.which.size))

    def viewed(self, which: Any) -> "Sets":
        """From `which` at its full shape."""
        return Sets(which.shape, squeezed(which), self.table)

    def reshaped(self, shape: Shape) -> "Sets":
        return self.viewed(np.broadcast_to(self.which, self.shape).reshape(shape))

    def spread(self, shape: Shape) -> "Sets":
        return replace(self, shape=shape)


def links(pairs: Pairs, shape: tuple[int, int]) -> Links:
    return sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape=shape)


def numbered(shape: Shape, ids: Any, total: int) -> Sets:
    """Entries that are sources themselves, numbered by `ids` out of `total`."""
    table = links((np.arange(ids.size), ids.ravel()), (ids.size, total))
    return Sets(shape, np.arange(ids.size).reshape(ids.shape), table)


def empty(shape: Shape, total: int) -> Sets:
    return Sets(shape, np.zeros((1,) * len(shape), int), sparse.csr_array((1, total), dtype=bool))


def distinct_rows(matrix: Links) -> tuple[Links, Any]:
    """The distinct rows, and which of them each row is."""
    keys = np.random.default_rng(0).integers(2**63, size=matrix.shape[1], dtype=np.uint64)
    _, first, which = np.unique(matrix @ keys, return_index=True, return_inverse=True)
    if len(first) < matrix.shape[0]:
        # The union of each group, so that a clash of hashes can only add entries.
        order = np.argsort(first)
        which = np.argsort(order)[which]
        groups = links((which, np.arange(len(which))), (len(first), len(which)))
        return groups @ matrix, which
    return matrix, np.arange(matrix.shape[0])


class Unions:
    """The operations that build new sets, with limits on their total work and on any one table."""

    def __init__(self, work: float, most: float = float("inf")) -> None:
        self._left, self.most = work, most

    def spend(self, work: float) -> None:
        self._left -= work
        if self._left < 0:
            raise TooDenseError

    def product(self, a: Links, b: Links) -> Links:
        sizes = np.diff(b.indptr).astype(np.int64)
        self.spend(sizes[a.indices].sum() + a.shape[0])
        if np.minimum(a @ sizes, b.shape[1]).sum() > _OVERLAP * self.most:
            raise TooDenseError
        return a @ b

    def read(self, pairs: Pairs, shape: Shape, which: Any, table: Links) -> Sets:
        """Each entry of `shape` gets the union of the entries of `which` that it is paired with."""
        self.spend(len(pairs[0]))
        reads, groups = distinct_rows(
            links((pairs[0], which[pairs[1]]), (prod(shape), table.shape[0]))
        )
        table, rows = distinct_rows(self.product(reads, table))
        return Sets(shape, squeezed(rows[groups].reshape(shape)), table)

    def along(self, sets: Sets, axis: int, pairs: Pairs, size: int) -> Sets:
        """Along one axis, `size` entries each get the union of those that they are paired with."""
        which = np.moveaxis(sets.which, axis, -1)
        length, lines = which.shape[-1], np.arange(prod(which.shape[:-1]))[:, None]
        if length == 1:
            outputs = np.unique(pairs[0])
            if len(outputs) == size:
                return sets.spread(with_size(sets.shape, axis, size))
            pairs = outputs, np.zeros_like(outputs)
        self.spend(len(lines) * len(pairs[0]))
        flat = (lines * size + pairs[0]).ravel(), (lines * length + pairs[1]).ravel()
        unions = self.read(flat, (*which.shape[:-1], size), which.ravel(), sets.table)
        shape = with_size(sets.shape, axis, size)
        return Sets(shape, np.moveaxis(unions.which, -1, axis), unions.table)

    def over(self, sets: Sets, axes: Sequence[int]) -> Sets:
        """The union over some axes, which stay with size 1."""
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(sets.shape))
        small = tuple(1 if axis in axes else n for axis, n in enumerate(sets.which.shape))
        if small == sets.which.shape:
            return sets.spread(shape)
        targets = np.broadcast_to(np.arange(prod(small)).reshape(small), sets.which.shape).ravel()
        pairs = targets, np.arange(len(targets))
        return self.read(pairs, small, sets.which.ravel(), sets.table).spread(shape)

    def stacked(self, parts: Sequence[Sets]) -> tuple[list[Any], Links]:
        """The `which` of each part, renumbered for one table."""
        tables = list({id(part.table): part.table for part in parts}.values())
        if len(tables) == 1:
            return [part.which for part in parts], tables[0]
        self.spend(sum(table.nnz for table in tables))
        starts = np.cumsum([0, *(table.shape[0] for table in tables)])
        start = {id(table): first for table, first in zip(tables, starts, strict=False)}
        return [part.which + start[id(part.table)] for part in parts], sparse.vstack(tables, "csr")

    def union(self, parts: Sequence[Sets], shape: Shape) -> Sets:
        if len(parts) == 1:
            return parts[0].spread(shape)
        whiches, table = self.stacked(parts)
        which = np.stack(np.broadcast_arrays(*whiches))
        merged = self.over(Sets(which.shape, which, table), [0])
        return Sets(shape, merged.which[0], merged.table)

    def joined(self, parts: Sequence[Sets], axis: int) -> Sets:
        whiches, table = self.stacked(parts)
        small = np.broadcast_shapes(*(with_size(which.shape, axis, 1) for which in whiches))
        pieces = [
            np.broadcast_to(which, with_size(small, axis, part.shape[axis]))
            for which, part in zip(whiches, parts, strict=True)
        ]
        which = np.concatenate(pieces, axis)
        self.spend(which.size)
        return Sets(with_size(parts[0].shape, axis, which.shape[axis]), squeezed(which), table)


def trimmed(sets: Sets) -> Sets:
    """Without the unused rows of a table that is much longer than the array."""
    if sets.table.shape[0] <= 2 * sets.which.size:
        return sets
    used, which = np.unique(sets.which, return_inverse=True)
    return Sets(sets.shape, which.reshape(sets.which.shape), sets.table[used])
