"""Grouping the columns and rows of a pattern into products, and finding each entry among them."""

from collections.abc import Collection, Iterator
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


class Part(NamedTuple):
    """Products in one mode. Forward, the sources are the columns and the sinks are the rows."""

    forward: bool
    colours: Any
    """For each source, the product that seeds it, or -1."""
    owned: Any
    """A mask of the sinks at which every product is a single entry, or zero."""

    @property
    def products(self) -> int:
        return int(self.colours.max(initial=-1)) + 1


class Cover(NamedTuple):
    parts: tuple[Part, ...]
    mirrored: bool = False
    """Whether the sinks that the only part does not own are read from the transposed entry."""

    def locate(self, rows: Any, columns: Any) -> tuple[Any, Any, Any]:
        """For each entry of the pattern: a part, one of its colours, and a sink."""
        part, colour, sink = (np.zeros(len(rows), int) for _ in range(3))
        for number, (forward, colours, owned) in enumerate(self.parts):
            sinks, sources = (rows, columns) if forward else (columns, rows)
            if self.mirrored:
                swap = ~owned[sinks] & owned[sources]
                sinks, sources = np.where(swap, sources, sinks), np.where(swap, sinks, sources)
            here = (self.mirrored | owned[sinks]) & (colours[sources] >= 0)
            part[here], colour[here], sink[here] = number, colours[sources[here]], sinks[here]
        return part, colour, sink


def cover(pattern: Links, modes: Collection[bool], symmetric: bool, most: float) -> Cover | int:
    """The cheapest cover found in `modes`; or the products that any needs, if that is over `most`.

    Of equally good ones, it takes that in the first of `modes`.
    """
    options = []
    for split in splits(pattern):
        forward, heavy = not split.transposed, int(split.heavy.sum())
        if forward in modes and (not heavy or len(modes) == 2):
            options.append((split.least, True, list(modes).index(forward), split))
        if forward in modes and heavy and symmetric:
            light = np.diff(pattern[~split.heavy][:, ~split.heavy].indptr).max(initial=0)
            options.append((light + heavy, False, list(modes).index(forward), split))
    least, plain, _, split = min(options, key=lambda option: option[:3])
    if least > most:
        return least
    lines = pattern.T.tocsr() if split.transposed else pattern
    return _two_sided(lines, split) if plain else _mirrored(lines, split)


def _two_sided(lines: Links, split: Split) -> Cover:
    heavy = split.heavy
    parts = [Part(not split.transposed, colour_columns(lines[~heavy]), ~heavy)]
    if heavy.any():
        colours = np.full(len(heavy), -1)
        colours[heavy] = colour_columns(lines[heavy].T.tocsr())
        parts.append(Part(split.transposed, colours, np.ones(lines.shape[1], bool)))
    return Cover(tuple(parts))


def _mirrored(lines: Links, split: Split) -> Cover:
    """A star colouring: a heavy line has a colour to itself, and gives its row and its column."""
    heavy = split.heavy
    colours = np.zeros(len(heavy), int)
    colours[~heavy] = colour_columns(lines[~heavy][:, ~heavy])
    colours[heavy] = colours[~heavy].max(initial=-1) + 1 + np.arange(heavy.sum())
    return Cover((Part(not split.transposed, colours, ~heavy),), mirrored=True)
