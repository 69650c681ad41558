"""Choosing buckets: compile time against the work that padding wastes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from derivant._backends.grouping import Sketch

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
    a bucket that does not pay is split into exact groups.
    """
    first, numbers = sketches[0], np.array([sketch.numbers for sketch in sketches])
    compiling = compile_seconds(first)
    alone = compiling + REPEATS * counts * np.array([first.seconds(row) for row in numbers])
    nbytes = np.array([first.nbytes(row) for row in numbers])

    def cut(ratio: float) -> tuple[float, list[list[int]]]:
        cells: dict[bytes, list[int]] = {}
        for i, rungs in enumerate(np.ceil(np.log(extents) / np.log(ratio) - 1e-9).astype(int)):
            cells.setdefault(rungs.tobytes(), []).append(i)
        total, buckets = 0.0, []
        for cell in cells.values():
            bound = numbers[cell].max(0)
            padded = compiling + REPEATS * counts[cell].sum() * first.seconds(bound)
            fits = first.nbytes(bound) - nbytes[cell].min() <= budget
            together = fits and (always or padded < alone[cell].sum())
            total += padded if together else alone[cell].sum() * (1e6 if always else 1)
            buckets += [cell] if together else [[i] for i in cell]
        return total, buckets

    return min(map(cut, _RATIOS), key=lambda found: found[0])[1]
