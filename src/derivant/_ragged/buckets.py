"""Choosing buckets: compile time against the work that padding wastes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from derivant._backends.ragged import ItemTrace

LAUNCH_SECONDS = 2e-5
_EXPECTED_RUNS = 30
"""How often a map is expected to run, for each time that it compiles."""
_RATIOS = (np.inf, 4, 2, 2**0.5, 2**0.25, 2**0.125)


def compile_seconds(trace: ItemTrace) -> float:
    return 0.03 + 0.003 * trace.operations


def choose_buckets(
    traces: Sequence[ItemTrace], extents: Any, counts: Any, budget: int, *, always: bool
) -> list[list[int]]:
    """The positions in `traces` of each bucket's members.

    For each trace, `extents` has the sizes of its inputs, and `counts` the number of its items.
    Each axis is cut at the powers of one ratio, which gives a grid, and the cheapest ratio is
    taken. Unless `always`, a cell that does not pay is split into exact groups. Neighbours are
    joined where that pays.
    """
    # The traces share a skeleton, so the first one's cost polynomials serve for all.
    first, numbers = traces[0], np.array([trace.numbers for trace in traces])
    compiling = compile_seconds(first)
    seconds = np.array([first.seconds(row) for row in numbers])
    nbytes = np.array([first.nbytes(row) for row in numbers])
    unpadded_cost = compiling + _EXPECTED_RUNS * counts * seconds

    def cost(members: list[int]) -> float:
        bound = numbers[members].max(0)
        if first.nbytes(bound) - nbytes[members].min() > budget:
            return np.inf
        return compiling + _EXPECTED_RUNS * counts[members].sum() * first.seconds(bound)

    def buckets_at(ratio: float) -> list[list[int]]:
        cells: dict[bytes, list[int]] = {}
        for i, powers in enumerate(np.ceil(np.log(extents) / np.log(ratio) - 1e-9).astype(int)):
            cells.setdefault(powers.tobytes(), []).append(i)
        pieces: list[list[int]] = []
        for cell in cells.values():
            if cost(cell) < (np.inf if always else unpadded_cost[cell].sum()):
                pieces.append(cell)
            else:
                pieces += [[i] for i in cell]
        buckets: list[list[int]] = []
        for piece in sorted(pieces, key=lambda piece: nbytes[piece].max()):
            if buckets and cost(buckets[-1] + piece) < cost(buckets[-1]) + cost(piece):
                buckets[-1] = buckets[-1] + piece
            else:
                buckets.append(piece)
        return buckets

    choices = [buckets_at(ratio) for ratio in _RATIOS]
    if always:  # a choice that pads nothing is then the last resort
        choices = [buckets for buckets in choices if len(buckets) < len(traces)] or choices
    return min(choices, key=lambda buckets: sum(map(cost, buckets)))
