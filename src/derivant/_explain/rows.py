"""A tree of rows. Each row has a forward side and a backward side, and may open into more."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from derivant._ir.execution import Op, Region, Value
from derivant._util.source import Line


@dataclass(eq=False, slots=True)
class Row:
    """Its kind is a region's, "input", "inputs", or one that folding makes.

    Those are "repeat", "pass" (one turn of a repeat), "more" (all turns but the first) and "part".
    """

    kind: str
    name: str
    children: list[Row] = field(default_factory=list)
    region: Region | None = None
    forward: Op | None = None
    backward: Op | None = None
    """These two are set only in a row without children."""
    line: Line | None = None
    scope: str = ""
    times: int = 1
    result: Value | None = None
    gradient: Op | None = None
    """The last of its backward operations."""
    counts: tuple[int, int] = (0, 0)
    """Of forward and backward operations."""
    saved: int = 0
    labels: int = 0
    parent: Row | None = None
    number: int = 0
    end: int = 0
    """Rows are numbered depth first. Those from `number` to `end` - 1 are this one and its own."""


def depth_first(root: Row) -> Iterator[Row]:
    stack = [root]
    while stack:
        yield (row := stack.pop())
        stack += reversed(row.children)


def number(root: Row) -> list[Row]:
    rows = list(depth_first(root))
    for position, row in enumerate(rows):
        row.number = position
        for child in row.children:
            child.parent = row
    for row in reversed(rows):
        row.end = row.children[-1].end if row.children else row.number + 1
    return rows
