"""Choosing buckets: compile time against the work that padding wastes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from derivant._backends.ragged import Sketch

LAUNCH = 2e-5
REPEATS = 30
"""How often a map is expected to run, for each time that it compiles."""
_RATIOS = (np.inf, 4, 2, 2**0.5, 2**0.25, 2**0.125)


def compile_seconds(sketch: Sketch) -> float:
    return 0.03 + 0.003 * sketch.operations


def choose(
    sketches: Sequence[Sketch], extents: Any, counts: Any, budget: int, *, always: bool
) -> list[list[int]]:
    """Positions in `sketches`, for each bucket. `extents` has the sizes of each one's inputs.

    Each axis is cut at the powers of one ratio, and the cheapest ratio is taken. Unless `always`,
    a bucket that does not pay is split into exact groups. Neighbours are joined where that pays.
    """
    first, numbers = sketches[0], np.array([sketch.numbers for sketch in sketches])
    compiling = compile_seconds(first)
    alone = compiling + REPEATS * counts * np.array([first.seconds(row) for row in numbers])
    nbytes = np.array([first.nbytes(row) for row in numbers])

    def cost(cell: list[int]) -> float:
        bound = numbers[cell].max(0)
        fits = first.nbytes(bound) - nbytes[cell].min() <= budget
        return compiling + REPEATS * counts[cell].sum() * first.seconds(bound) if fits else np.inf

    def cut(ratio: float) -> tuple[float, list[list[int]]]:
        cells: dict[bytes, list[int]] = {}
        for i, rungs in enumerate(np.ceil(np.log(extents) / np.log(ratio) - 1e-9).astype(int)):
            cells.setdefault(rungs.tobytes(), []).append(i)
        kept: list[list[int]] = []
        for cell in cells.values():
            pays = cost(cell) < (np.inf if always else alone[cell].sum())
            kept += [cell] if pays else [[i] for i in cell]
        buckets: list[list[int]] = []
        for cell in sorted(kept, key=lambda cell: nbytes[cell].max()):
            if buckets and cost(buckets[-1] + cell) < cost(buckets[-1]) + cost(cell):
                cell = buckets.pop() + cell
            buckets.append(cell)
        return sum(map(cost, buckets)), buckets

    # If told to pad, it does not count a cut that leaves every size alone.
    return min(map(cut, _RATIOS), key=lambda c: (always and len(c[1]) == len(sketches), c[0]))[1]
