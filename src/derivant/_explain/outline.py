"""An execution as rows and links: all that a picture may show."""

from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import NamedTuple

from derivant._explain.folding import cut, fold
from derivant._explain.memory import made_as
from derivant._explain.rows import Row, number
from derivant._ir.execution import Execution, Op, Region, Value
from derivant._ir.specs import is_inexact
from derivant._util.text import counted

FLOW, SAVED, GIVEN = range(3)
_MOST_LOOSE = 4


class Link(NamedTuple):
    """Its ends are sides of rows: twice the row's number, plus one for the backward side."""

    source: int
    target: int
    kind: int


class Outline:
    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self._row_of: dict[Op | Value, Row] = {}
        self.root = self._tree()
        fold(self.root)
        self._place_inputs()
        cut(self.root)
        self.rows = number(self.root)
        self._find_results()
        self._total()
        self.links = list(dict.fromkeys(self._links()))

    def row_of(self, op: Op) -> Row:
        return self._row_of[op]

    def _tree(self) -> Row:
        execution = self.execution
        contents: dict[Region, list[Op | Region]] = {execution.root: []}
        turn = len(execution.forward)
        # Read from the top, the backward pass runs last to first.
        for op in (*execution.ops[:turn], *reversed(execution.ops[turn:])):
            thing: Op | Region = op
            for region in op.region.lineage():
                known = region in contents
                contents.setdefault(region, []).append(thing)
                if known:
                    break
                thing = region
        results = _results(execution)
        rows = {r: Row(r.kind, r.name, [], r, line=r.line, scope=r.scope) for r in contents}
        for region, things in contents.items():
            row, ops = rows[region], [thing for thing in things if isinstance(thing, Op)]
            row.times, row.result = region.times, region.result or results.get(region)
            forward = [op for op in ops if op.phase == "forward"]
            if len(ops) < len(things) or (region.kind not in ("op", "custom")):
                row.children = [
                    rows[thing] if isinstance(thing, Region) else self._leaf(thing, None)
                    for thing in things
                ]
                loose = ops[len(forward) :]
                if len(loose) > 2:
                    gathered = Row("op", "other operations", [self._row_of[op] for op in loose])
                    row.children = [c for c in row.children if not c.backward] + [gathered]
            else:
                pairs = list(zip_longest(forward, ops[len(forward) :]))
                if len(pairs) == 1 and region.kind == "op":
                    self._fill(row, *pairs[0])
                else:
                    row.children = [self._leaf(*pair) for pair in pairs]
            if row.result is None and forward and forward[-1].outputs:
                row.result = forward[-1].outputs[0]
        return rows[execution.root]

    def _leaf(self, first: Op | None, second: Op | None) -> Row:
        if first is not None and first.phase != "forward":
            first, second = None, first
        op = first or second
        assert op is not None
        return self._fill(Row("op", op.name, line=op.line, scope=op.region.scope), first, second)

    def _fill(self, row: Row, forward: Op | None, backward: Op | None) -> Row:
        row.forward, row.backward = forward, backward
        self._row_of.update((op, row) for op in (forward, backward) if op is not None)
        if row.result is None and forward and forward.outputs:
            row.result = forward.outputs[0]
        return row

    def _place_inputs(self) -> None:
        """Each goes just before its first use, in the smallest group that holds all its uses."""
        rows = number(self.root)
        spans: dict[Value, tuple[int, int]] = {}
        forward = self.execution.forward
        for ops in forward, self.execution.ops[len(forward) :]:
            settled = set(spans)
            for op in ops:
                here = self._row_of[op].number
                for x in op.inputs:
                    if (value := x.origin).maker is None and value not in settled:
                        first, last = spans.get(value, (here, here))
                        spans[value] = min(first, here), max(last, here)
        before: dict[Row, list[Row]] = {}
        for value in self.execution.inputs:
            if value not in spans and not value.name:
                continue
            self._row_of[value] = row = Row("input", value.name or "constant", result=value)
            user = self.root
            if value in spans and not value.name.isidentifier():
                first, last = spans[value]
                user = rows[first]
                while user.parent and (user.parent.end <= last or user.parent.kind == "op"):
                    user = user.parent
            before.setdefault(user, []).append(row)
        for row in rows:
            if row is self.root or any(child in before for child in row.children):
                children = list(before.get(row, ())) if row is self.root else []
                children += [r for child in row.children for r in (*before.get(child, ()), child)]
                row.children = list(_gathered(children))

    def _find_results(self) -> None:
        """For the rows that folding made: the last value that is taken out of each."""
        uses = [(x, self._row_of[op].number) for op in self.execution.forward for x in op.inputs]
        for value, user in (*uses, *((y, 0) for y in self.execution.results)):
            maker = value.maker
            row = maker and self._row_of[maker].parent
            while maker and row and not row.number <= user < row.end:
                known = row.result and row.result.maker
                if row.region is None and (not known or known.index < maker.index):
                    row.result = value
                row = row.parent

    def _total(self) -> None:
        for buffer in self.execution.saved:
            if maker := made_as(buffer).maker:
                self._row_of[maker].saved += buffer.nbytes
        for row in reversed(self.rows):
            if not row.children:
                row.counts = row.forward is not None, row.backward is not None
                row.gradient, row.labels = row.backward, bool(row.result and row.result.label)
                continue
            children = row.children
            row.counts = sum(c.counts[0] for c in children), sum(c.counts[1] for c in children)
            row.saved, row.labels = sum(c.saved for c in children), sum(c.labels for c in children)
            gradients = [child.gradient for child in children if child.gradient]
            row.gradient = max(gradients, key=_lateness, default=None)
            row.line = row.line or next((child.line for child in children if child.line), None)
            if row.result is None:
                made = (c.result for c in reversed(children) if c.result and c.counts[0])
                row.result = next(made, None)
        for row in self.rows:
            if row.region is None and row.parent is not None:
                row.scope = row.scope or row.parent.scope

    def _side(self, value: Value) -> int | None:
        value = value.origin
        if value.maker is not None:
            return 2 * self._row_of[value.maker].number + (value.maker.phase != "forward")
        return 2 * self._row_of[value].number if value in self._row_of else None

    def _links(self) -> Iterator[Link]:
        for op in self.execution.ops:
            target = 2 * self._row_of[op].number + (op.phase != "forward")
            for x in op.inputs:
                if (source := self._side(x)) is not None:
                    crosses = source % 2 != target % 2
                    yield Link(source, target, (GIVEN if x.buffer.given else SAVED) * crosses)
        for row in self.rows:
            adjoint = row.result and not row.counts[1] and row.result.adjoint
            if adjoint and not row.children and (source := self._side(adjoint)) is not None:
                yield Link(source, 2 * row.number + 1, FLOW)


def _results(execution: Execution) -> dict[Region, Value]:
    """For each region, the last value that the forward pass takes out of it."""
    results: dict[Region, Value] = {}
    uses = [(x, op.region) for op in execution.forward for x in op.inputs]
    for value, user in (*uses, *((y, execution.root) for y in execution.results)):
        maker = value.maker
        if maker is None or maker.region is user:
            continue
        around = set(user.lineage())
        for region in maker.region.lineage():
            if region in around:
                break
            known = results.get(region)
            if known is None or (known.maker and known.maker.index < maker.index):
                results[region] = value.origin if region.kind == "op" else value
    return results


def _lateness(op: Op) -> tuple[bool, int]:
    """A loop's last operation is its test, which says less than its last number."""
    return any(is_inexact(y.spec.dtype) for y in op.outputs), op.index


def _gathered(rows: list[Row]) -> Iterator[Row]:
    for is_input, run in groupby(rows, lambda row: row.kind == "input"):
        group = list(run)
        if is_input and len(group) > _MOST_LOOSE:
            yield Row("inputs", counted(len(group), "input"), group)
        else:
            yield from group
