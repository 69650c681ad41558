"""Making long lists of rows short: repeats are folded, and the rest is cut into parts."""

import re
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate

from derivant._explain.rows import Row, depth_first

_FEWEST_TURNS = 3
_FEWEST_STEPS = 16
"""Anything shorter is easier to read unfolded."""
_PERIODS_TRIED = 48
_MOST_CHILDREN = 40


def fold(root: Row) -> None:
    """Rows are alike if their forward passes are: the first turn's backward pass often differs."""
    known: dict[Hashable, int] = {}
    signatures: dict[Row, int] = {}
    steps: dict[Row, int] = {}
    for row in reversed(list(depth_first(root))):
        key: Hashable = row.kind, re.sub(r"\d+", "", row.name), row.result and row.result.spec
        steps[row] = 1
        if row.children and row.kind not in ("op", "fusion"):
            parts = [child for child in row.children if child.result is not None] or row.children
            key, steps[row] = (key, *map(signatures.get, parts)), sum(map(steps.__getitem__, parts))
        else:
            key = key, row.line
        signatures[row] = known.setdefault(key, len(known))
        if len(row.children) >= _FEWEST_TURNS:
            row.children = _folded(row.children, signatures, steps)


def _folded(rows: list[Row], signatures: dict[Row, int], steps: dict[Row, int]) -> list[Row]:
    before = list(accumulate((steps[row] for row in rows), initial=0))
    if len(rows) < _FEWEST_TURNS or before[-1] < _FEWEST_STEPS:
        return rows
    symbols = [signatures[row] for row in rows]
    places: dict[int, list[int]] = {}
    for position, symbol in enumerate(symbols):
        places.setdefault(symbol, []).append(position)
    folded, start = [], 0
    while start < len(rows):
        period, count = _longest_repeat(symbols, start, places[symbols[start]])
        stop = start + period * count
        if count < _FEWEST_TURNS or before[stop] - before[start] < _FEWEST_STEPS:
            folded.append(rows[start])
            start += 1
            continue
        turns = [
            _folded(rows[i : i + period], signatures, steps) for i in range(start, stop, period)
        ]
        folded.append(_repeat(turns))
        start = stop
    return folded


def _longest_repeat(symbols: list[int], start: int, places: Sequence[int]) -> tuple[int, int]:
    """The period and count of the repeat that covers most from `start` on."""
    best, first, size = (1, 1), bisect_right(places, start), len(symbols)
    for place in places[first : first + _PERIODS_TRIED]:
        period = place - start
        if start + _FEWEST_TURNS * period > size:
            break
        if period < best[0] * best[1] and period % best[0] == 0 and best[1] > 1:
            continue  # the same repeat, several turns at a time
        ends = symbols[place - 1], symbols[place + period - 1], symbols[place + 2 * period - 1]
        if symbols[place + period] != symbols[start] or not ends[0] == ends[1] == ends[2]:
            continue
        turn, count = symbols[start:place], 1
        while symbols[start + count * period : start + (count + 1) * period] == turn:
            count += 1
        if count >= _FEWEST_TURNS and period * count > best[0] * best[1]:
            best = period, count
    return best


def _repeat(turns: list[list[Row]]) -> Row:
    first, count = turns[0], len(turns)
    if len(first) == 1:
        name, last = first[0].name, turns[-1][0].name
        name, others = name if name == last else f"{name} … {last}", [t[0] for t in turns[1:]]
    else:
        name = ", ".join(dict.fromkeys(row.name for row in first))
        others = [Row("pass", f"{i} of {count:,}", turn) for i, turn in enumerate(turns[1:], 2)]
    more = Row("more", f"{count - 1:,} more", others)
    return Row("repeat", name, [*first, more], times=count)


def cut(root: Row) -> None:
    for row in list(depth_first(root)):
        total, size = len(row.children), 1
        first = 2 if row.kind == "more" else 1
        while len(row.children) > _MOST_CHILDREN:
            children, width = row.children, 20
            row.children = [
                Row(
                    "part",
                    f"{i * size + first:,} to {min((i + width) * size, total) + first - 1:,}",
                    children[i : i + width],
                )
                for i in range(0, len(children), width)
            ]
            size *= width
