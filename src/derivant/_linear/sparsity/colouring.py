"""Grouping the columns and rows of a pattern, so that one product gives a whole group."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from derivant._linear.sparsity.sets import Links, distinct_rows

_BLOCK = 4096
"""Columns whose entries are Python integers at one time."""


class Split(NamedTuple):
    """Lines, which are rows or else columns, that are too full to be coloured across."""

    transposed: bool
    """Whether the lines are columns."""
    heavy: Any
    """A mask of the lines. These get products of their own, in the other mode."""
    least: int
    """A lower bound on the number of products."""


def splits(pattern: Links) -> Iterator[Split]:
    """For each side: no heavy lines, and the best choice of them if that looks much better."""
    for transposed, lines in (False, pattern), (True, pattern.T.tocsr()):
        counts = np.diff(lines.indptr)
        fullest = int(counts.max(initial=0))
        best = plain = Split(transposed, np.zeros(len(counts), bool), fullest)
        yield plain
        threshold = fullest // 2
        while threshold and (counts[heavy := counts > threshold].sum() <= 0.9 * lines.nnz):
            if heavy.sum() != best.heavy.sum():
                across = np.bincount(lines[heavy].indices).max()
                least = int(counts[~heavy].max(initial=0) + across)
                best = Split(transposed, heavy, least) if least < best.least else best
            threshold = int(counts[~heavy].max(initial=0)) // 2
        if best.least <= 0.75 * plain.least:
            yield best


def colour_columns(pattern: Links) -> Any:
    """A colour for each column, such that no row has one twice; -1 for an empty column."""
    columns = distinct_rows(pattern)[0].T.tocsr()
    sizes = np.diff(columns.indptr)
    least = np.diff(pattern.indptr).max(initial=0)
    # The natural order finds the lattices of images and grids. Fullest first suits the rest.
    best = _greedy(columns, np.flatnonzero(sizes))
    if best.max(initial=0) + 1 > 1.1 * least and sizes.max() > 2 * np.median(sizes):
        other = _greedy(columns, np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)])
        best = other if other.max() < best.max() else best
    return best


def _greedy(columns: Links, order: Any) -> Any:
    colours = np.full(columns.shape[0], -1)
    taken = [0] * columns.shape[1]  # for each row, a bit for each colour that it has
    for start in range(0, len(order), _BLOCK):
        block = columns[order[start : start + _BLOCK]]
        ends, entries, chosen = block.indptr.tolist(), block.indices.tolist(), []
        for first, last in pairwise(ends):
            rows, used = entries[first:last], 0
            for row in rows:
                used |= taken[row]
            free = ~used & (used + 1)
            for row in rows:
                taken[row] |= free
            chosen.append(free.bit_length() - 1)
        colours[order[start : start + _BLOCK]] = chosen
    return colours
