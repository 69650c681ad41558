"""How items are grouped, and the printable account of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from derivant._backends.ragged import Batched
from derivant._ir.specs import Shape
from derivant._util.text import Printed, aligned, counted, format_bytes, printable

PADDED, EXACT, SINGLY = "padded", "exact", "one by one"
_MOST_ROWS = 24


class Group(NamedTuple):
    route: str
    positions: Sequence[int]
    shapes: Sequence[Shape] = ()
    batch: int = 1
    run: Batched | None = None
    """Takes at most `batch` of the positions."""
    reason: str = ""
    waste: float = 0
    """The share of its work that is spent on padding."""
    nbytes: float = 0
    seconds: float = 0
    compiles: bool = False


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
        programs = f", with {counted(self.programs, 'compiled program')}" * bool(self.programs)
        rows = [("route", "shape", "items", "at a time", "padding", "memory")]
        for group in self.groups[:_MOST_ROWS]:
            shapes = ", ".join("×".join(map(str, shape)) or "scalar" for shape in group.shapes[:3])
            padded = group.route == PADDED
            rows.append(
                (
                    group.route,
                    "up to " * padded + shapes + ", …" * (len(group.shapes) > 3),
                    f"{len(group.positions):,}",
                    str(group.batch),
                    f"{group.waste:.0%}" * padded,
                    format_bytes(group.nbytes) * bool(group.nbytes),
                )
            )
        lines = [f"Plan for {counted(count, 'item')}{programs}, within {format_bytes(self.budget)}"]
        lines += [f"  {line}" for line in aligned(rows, "  rrrr") if count]
        if (more := len(self.groups) - _MOST_ROWS) > 0:
            lines.append(f"  and {counted(more, 'more group')}")
        lines += [f"  why: {reason}" for reason in self.reasons[:_MOST_ROWS]]
        return "\n".join(map(printable, lines))


def even(count: int, most: float) -> int:
    """The size of equal chunks, of at most `most`, that cover `count`."""
    return -(-count // -(-count // max(1, int(min(most, count)))))
