"""How long buffers are needed, and how many bytes that makes at each moment."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from derivant._ir.execution import Buffer, Execution, Op


class Lifetime(NamedTuple):
    """Bytes that are held during operations `start` to `stop` - 1."""

    nbytes: int
    start: int
    stop: int


def last_reads(execution: Execution, ops: Sequence[Op]) -> dict[Buffer, int]:
    """For each buffer, the index of the last of `ops` to need it."""
    last = {x.buffer: op.index for op in ops if not op.merges for x in op.inputs}
    indices = {op.index for op in ops}
    for buffer, index in execution.holds:
        if index in indices:
            last[buffer] = max(index, last.get(buffer, 0))
    return last


def totals(spans: Iterable[Lifetime], length: int) -> NDArray[np.int64]:
    """The bytes that are held during each of `length` operations."""
    changes = [0] * (length + 1)
    for nbytes, start, stop in spans:
        if start < min(stop, length):
            changes[start] += nbytes
            changes[min(stop, length)] -= nbytes
    return np.cumsum(changes[:-1], dtype=np.int64)


def span(buffer: Buffer, length: int) -> Lifetime:
    """The buffer's lifetime, in an execution of `length` operations."""
    return Lifetime(buffer.nbytes, buffer.born, length if buffer.died is None else buffer.died)


def timeline(execution: Execution) -> NDArray[np.int64]:
    """The computed bytes that exist during each operation."""
    length = len(execution.ops)
    return totals((span(b, length) for b in execution.buffers if not b.given), length)


def forward_peak(execution: Execution) -> int:
    """The most computed bytes that are still needed, between two forward operations."""
    ops, length = execution.forward, len(execution.ops)
    read = {x.buffer for op in ops for x in op.inputs}
    # A scan holds what it stacks for the backward pass, but an evaluation needs none of that.
    last = {b: i for b, i in last_reads(execution, ops).items() if b in read or not b.saved}
    last |= {y.buffer: length for y in execution.results}
    spans = (
        Lifetime(b.nbytes, b.born, stop) for b, stop in last.items() if not (b.given or b.role)
    )
    return int(totals(spans, length)[[op.index for op in ops]].max(initial=0))


def saved_at_once(execution: Execution) -> list[Buffer]:
    """What is saved for one backward pass. Of several passes, for the one that needs most."""
    saved, starts = execution.saved, execution.backward_starts
    if len(starts) < 2:
        return saved
    spans = {buffer: span(buffer, len(execution.ops)) for buffer in saved}
    passes = ([b for b in saved if spans[b].start < start <= spans[b].stop] for start in starts)
    return max(passes, key=lambda buffers: sum(buffer.nbytes for buffer in buffers))


def free_when_read(execution: Execution, outliving: Iterable[Buffer]) -> None:
    """End each buffer's life at its last use, as a compiler that kept this order would."""
    last, kept = last_reads(execution, execution.ops), set(outliving)
    starts = [*execution.backward_starts, len(execution.ops)]
    for buffer in execution.buffers:
        needed = last.get(buffer, buffer.born)
        if buffer.saved:
            needed = max(needed, next((start for start in starts if start > buffer.born), 0))
        buffer.died = None if buffer in kept else needed + 1
