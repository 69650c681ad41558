"""The geometry of a chunk loop, which each back end runs in its own way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

from derivant._ir.specs import Array

MOST_UNROLLED = 16
"""The most chunks that are written out in a trace, whose size grows with each."""


class Loop(NamedTuple):
    size: int
    chunk: int
    start: int = 0

    @property
    def trips(self) -> int:
        return -(-self.size // self.chunk)

    def windows(self) -> list[tuple[int, int]]:
        """The start and size of each chunk."""
        starts = range(0, self.size, self.chunk)
        return [(self.start + start, min(self.chunk, self.size - start)) for start in starts]


class Write(NamedTuple):
    """Where a piece is added: in which total, and from where along each of its axes."""

    total: int
    offsets: tuple[int, ...]
    loops: tuple[int | None, ...]
    """The loop that moves along each axis."""
    strides: tuple[int, ...]

    def starts(self, positions: Sequence[Any]) -> list[Any]:
        return [
            offset if loop is None else offset + positions[loop] * stride
            for offset, loop, stride in zip(self.offsets, self.loops, self.strides, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class ChunkLoop:
    """For each chunk of a grid: slice the operands, call `body`, and add its pieces to totals."""

    loops: tuple[Loop, ...]
    reads: tuple[tuple[tuple[int, int], ...], ...]
    """For each operand, the `(axis, loop)` pairs along which it is sliced."""
    writes: tuple[Write, ...]
    body: Callable[[tuple[int, ...], Sequence[Array]], Sequence[Array]]
    """`body(chunk_sizes, operands)` gives one piece for each write."""
    pure: bool = True
    """Whether `body` reads no arrays but its operands."""
    split: int | None = None
    """The loop that is shared among workers, if there are several."""
    kept: bool = False
    """Whether an outer gradient keeps the values of every chunk. If not, it recomputes them."""
    compiled: dict[Any, Any] = field(default_factory=dict)
    """A place for the back end to keep what it compiles."""

    @property
    def trips(self) -> int:
        return prod(loop.trips for loop in self.loops)

    def whole(self) -> "ChunkLoop":
        """The same work as one chunk."""
        loops = tuple(loop._replace(chunk=loop.size) for loop in self.loops)
        return replace(self, loops=loops, compiled={})

    def chunks(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The starts and sizes of each chunk."""
        for windows in product(*(loop.windows() for loop in self.loops)):
            yield tuple(start for start, _ in windows), tuple(size for _, size in windows)
