"""Making long lists of rows short: repeats are folded, and what remains is split into parts.

A repeat is a sequence of rows that comes several times running. Each time is a turn.
"""

import re
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from derivant._explain.gathering import listed_names
from derivant._explain.keeping import Keeping
from derivant._explain.rows import Row, depth_first

_FEWEST_TURNS = 3
_FEWEST_STEPS = 16
"""A repeat of fewer operations than this is easier to read unfolded."""
_PERIODS_TRIED = 48
_MOST_CHILDREN = 40
_MOST_CHILDREN_WITH_RESHAPES = 160
_CHILDREN_PER_PART = 20


class _Repeat(NamedTuple):
    period: int
    turns: int

    @property
    def length(self) -> int:
        return self.period * self.turns


def fold_repeats(root: Row, keeping: Keeping) -> None:
    """Turns fold if their forward passes are alike, and they keep alike.

    Their backward operations are not compared, since those of the first turn often differ.
    """
    symbol_of_key: dict[Hashable, int] = {}
    symbols: dict[Row, int] = {}  # equal for rows that are alike
    steps: dict[Row, int] = {}  # how many operations a row holds
    for row in reversed(list(depth_first(root))):
        key: Hashable = row.kind, re.sub(r"\d+", "", row.name), row.result and row.result.spec
        if row.children and row.kind not in ("op", "fusion"):
            parts = [child for child in row.children if child.result is not None] or row.children
            key = key, *(symbols[part] for part in parts)
            steps[row] = sum(steps[part] for part in parts)
        else:
            key = key, row.line
            steps[row] = 1
        symbols[row] = symbol_of_key.setdefault(key, len(symbol_of_key))
        if len(row.children) >= _FEWEST_TURNS:
            row.children = _folded(row.children, symbols, steps, keeping)


def _folded(
    rows: list[Row], symbols: dict[Row, int], steps: dict[Row, int], keeping: Keeping
) -> list[Row]:
    steps_before = list(accumulate((steps[row] for row in rows), initial=0))
    if len(rows) < _FEWEST_TURNS or steps_before[-1] < _FEWEST_STEPS:
        return rows
    sequence = [symbols[row] for row in rows]
    occurrences: dict[int, list[int]] = {}
    for position, symbol in enumerate(sequence):
        occurrences.setdefault(symbol, []).append(position)
    folded: list[Row] = []
    start = 0
    while start < len(rows):
        repeat = _longest_repeat(sequence, start, occurrences[sequence[start]])
        stop = start + repeat.length
        if repeat.turns < _FEWEST_TURNS or steps_before[stop] - steps_before[start] < _FEWEST_STEPS:
            folded.append(rows[start])
            start += 1
            continue
        turns = [rows[i : i + repeat.period] for i in range(start, stop, repeat.period)]
        for run in keeping.alike_runs(turns):
            inner = [_folded(turn, symbols, steps, keeping) for turn in run]
            if len(run) >= _FEWEST_TURNS:
                folded.append(_repeat_row(inner))
            else:
                folded += chain.from_iterable(inner)
        start = stop
    return folded


def _longest_repeat(sequence: list[int], start: int, occurrences: Sequence[int]) -> _Repeat:
    """The repeat that covers most from `start` on. `occurrences` are those of its first symbol."""
    best = _Repeat(period=1, turns=1)
    first = bisect_right(occurrences, start)
    for second_start in occurrences[first : first + _PERIODS_TRIED]:
        period = second_start - start
        if start + _FEWEST_TURNS * period > len(sequence):
            break
        if period < best.length and period % best.period == 0 and best.turns > 1:
            continue  # the same repeat, several turns at a time
        # A quick test before whole turns are compared: the first three must start and end alike.
        third_start = second_start + period
        if sequence[third_start] != sequence[start] or not (
            sequence[second_start - 1]
            == sequence[third_start - 1]
            == sequence[third_start + period - 1]
        ):
            continue
        turn, count = sequence[start:second_start], 1
        while sequence[start + count * period : start + (count + 1) * period] == turn:
            count += 1
        if count >= _FEWEST_TURNS and period * count > best.length:
            best = _Repeat(period, count)
    return best


def _repeat_row(turns: list[list[Row]]) -> Row:
    first, count = turns[0], len(turns)
    if len(first) == 1:
        first_name, last_name = first[0].name, turns[-1][0].name
        name = first_name if first_name == last_name else f"{first_name} … {last_name}"
        others = [turn[0] for turn in turns[1:]]
    else:
        name = listed_names([row for row in first if not row.is_reshape] or first)
        others = [Row("pass", f"{i} of {count:,}", turn) for i, turn in enumerate(turns[1:], 2)]
    more = Row("more", f"{count - 1:,} more", others)
    return Row("repeat", name, [*first, more], times=count)


def split_long_lists(root: Row) -> None:
    """Gather children into parts, such as "21 to 40", and those into larger parts if need be."""
    for row in list(depth_first(root)):
        total = len(row.children)
        first_number = 2 if row.kind == "more" else 1  # the first turn is outside the "more"
        covered = 1  # how many of the original children each present child stands for
        while row.shown_count > _MOST_CHILDREN or len(row.children) > _MOST_CHILDREN_WITH_RESHAPES:
            parts = []
            for start in range(0, len(row.children), _CHILDREN_PER_PART):
                stop = start + _CHILDREN_PER_PART
                low = first_number + start * covered
                high = first_number + min(stop * covered, total) - 1
                parts.append(Row("part", f"{low:,} to {high:,}", row.children[start:stop]))
            row.children = parts
            covered *= _CHILDREN_PER_PART
