"""How items are grouped, and the printable account of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Literal, NamedTuple

from derivant._ir.specs import Shape
from derivant._util.text import Printed, aligned, counted, format_bytes, printable

PADDED, EXACT, SINGLY = "padded", "exact", "one by one"
_MOST_ROWS = 24
_MOST_SHAPES = 3

Pad = bool | Literal["auto"]
BatchRunner = Callable[[Sequence[int]], list[Any]]
"""From the positions of some items to their results."""


class Group(NamedTuple):
    """Items that take one route, and share a program if they have one."""

    route: str
    positions: Sequence[int]
    shapes: Sequence[Shape] = ()
    batch: int = 1
    run: BatchRunner | None = None
    """Takes at most `batch` of the positions."""
    reason: str = ""
    waste: float = 0
    """The share of its work that is spent on padding."""
    nbytes: float = 0
    seconds: float = 0
    compiles: bool = False


def not_grouped(reason: str) -> Group:
    """How a planner says why it left items out. `Mapper` works out which they are."""
    return Group(SINGLY, [], reason=reason)


def even_batch(count: int, most: float) -> int:
    """The size of equal batches, of at most `most` items, that cover `count` items."""
    batches = ceil(count / max(1, int(min(most, count))))
    return ceil(count / batches)


@dataclass(frozen=True, repr=False)
class RaggedPlan(Printed):
    """How items would be mapped. Its fields and wording are diagnostics, free to change."""

    groups: Sequence[Group]
    budget: int

    @property
    def programs(self) -> int:
        return sum(group.compiles for group in self.groups)

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(group.reason for group in self.groups if group.reason))

    def __repr__(self) -> str:
        count = sum(len(group.positions) for group in self.groups)
        title = f"Plan for {counted(count, 'item')}"
        if self.programs:
            title += f", with {counted(self.programs, 'compiled program')}"
        lines = [f"{title}, within {format_bytes(self.budget)}"]
        if count:
            header = ("route", "shape", "items", "at a time", "padding", "memory")
            rows = [header, *map(_table_row, self.groups[:_MOST_ROWS])]
            lines += [f"  {line}" for line in aligned(rows, "  rrrr")]
        if len(self.groups) > _MOST_ROWS:
            lines.append(f"  and {counted(len(self.groups) - _MOST_ROWS, 'more group')}")
        lines += [f"  why: {reason}" for reason in self.reasons[:_MOST_ROWS]]
        return "\n".join(map(printable, lines))


def _table_row(group: Group) -> tuple[str, ...]:
    shapes = ["×".join(map(str, shape)) or "scalar" for shape in group.shapes[:_MOST_SHAPES]]
    if len(group.shapes) > _MOST_SHAPES:
        shapes.append("…")
    listed, is_padded = ", ".join(shapes), group.route == PADDED
    return (
        group.route,
        f"up to {listed}" if is_padded else listed,
        f"{len(group.positions):,}",
        str(group.batch),
        f"{group.waste:.0%}" if is_padded else "",
        format_bytes(group.nbytes) if group.nbytes else "",
    )
