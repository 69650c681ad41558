"""The coloured products that cover a pattern, and where each entry is found among them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from derivant._linear.sparsity.colouring import Split, colour_columns, splits
from derivant._linear.sparsity.sets import Links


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
