"""Telling whether the turns of a repeat keep alike. Frozen and trained blocks do not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from derivant._explain.rows import Row, depth_first
from derivant._ir.execution import Buffer, Execution, Op, Value

_LEAST_SHARE_OF_FIRST_TURN = 0.75


class _TurnKeeps(NamedTuple):
    """What one turn keeps."""

    inner_bytes: int
    handed_on_bytes: int
    """In values that later operations read too. Whether they are kept depends on those."""
    has_backward: bool
    trained_count: int
    """Of the parameters that it reads."""


class Keeping:
    def __init__(self, execution: Execution) -> None:
        self._saved_by: dict[Op, list[Buffer]] = {}
        for buffer in execution.saved:
            if maker := buffer.original_value().maker:
                self._saved_by.setdefault(maker, []).append(buffer)
        self._last_read = {x.buffer: op.index for op in execution.forward for x in op.inputs}

    def alike_runs(self, turns: Sequence[list[Row]]) -> Iterator[list[list[Row]]]:
        """The turns, cut wherever what they keep changes.

        The ends of a loop may differ a little. Its first turn may start from a constant, and its
        last hands its result to something else.
        """
        kept = list(map(self._kept, turns))
        if len(kept) > 1 and _may_start(kept[0], kept[1]):
            kept[0] = kept[1]
        start = 0
        while start < len(turns):
            first, stop = kept[start], start + 1
            while stop < len(turns) and kept[stop] == first:
                stop += 1
            if stop < len(turns) and _may_end(kept, stop):
                stop += 1
            yield list(turns[start:stop])
            start = stop

    def _kept(self, turn: list[Row]) -> _TurnKeeps:
        rows = [inner for row in turn for inner in depth_first(row)]
        ops = [row.forward for row in rows if row.forward]
        end = max((op.index for op in ops), default=0)
        saved = [buffer for op in ops for buffer in self._saved_by.get(op, ())]
        handed_on = sum(b.nbytes for b in saved if self._last_read.get(b, end) > end)
        return _TurnKeeps(
            inner_bytes=sum(buffer.nbytes for buffer in saved) - handed_on,
            handed_on_bytes=handed_on,
            has_backward=any(row.backward for row in rows),
            trained_count=len({x.origin for op in ops for x in op.inputs if _is_trained(x.origin)}),
        )


def _may_start(first: _TurnKeeps, second: _TurnKeeps) -> bool:
    """Whether the first turn differs from the second only in keeping a little less."""
    least = _LEAST_SHARE_OF_FIRST_TURN * second.inner_bytes
    is_near = least <= first.inner_bytes <= second.inner_bytes
    return is_near and first._replace(inner_bytes=second.inner_bytes) == second


def _may_end(kept: Sequence[_TurnKeeps], position: int) -> bool:
    """Whether a turn differs from the one before only in its result, and starts no run itself."""
    before, this = kept[position - 1], kept[position]
    starts_run = position + 1 < len(kept) and kept[position + 1] == this
    return not starts_run and this._replace(handed_on_bytes=before.handed_on_bytes) == before


def _is_trained(value: Value) -> bool:
    """A plain argument does not count: only a loop's first turn reads its starting value."""
    return value.buffer.given and value.adjoint is not None and not value.name.isidentifier()
