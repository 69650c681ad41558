"""An execution as a tree of rows, with links between their nodes: all that a picture may show."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, zip_longest

from derivant._explain.folding import fold_repeats, split_long_lists
from derivant._explain.gathering import gather_library_calls, gather_lines, mark_reshapes
from derivant._explain.gradients import find_input_gradients
from derivant._explain.keeping import Keeping
from derivant._explain.links import find_bridges, find_links, from_keepers, node_of
from derivant._explain.marks import place_marks
from derivant._explain.rows import FaultMark, NodeId, Row, number_rows
from derivant._ir.execution import Execution, Op, Region, Value
from derivant._ir.specs import is_inexact
from derivant._util.source import Line
from derivant._util.text import counted

_MOST_LOOSE_INPUTS = 4
_MOST_LOOSE_BACKWARD_OPS = 2
"""More than these are gathered into one row."""


class RowTree:
    def __init__(self, execution: Execution, marks: Iterable[FaultMark] = ()) -> None:
        self.execution = execution
        self._row_of: dict[Op | Value, Row] = {}
        """The row of each operation and of each input."""
        self.root = self._rows_of_regions()
        for buffer in execution.saved:
            if maker := buffer.original_value().maker:
                self._row_of[maker].saved_bytes += buffer.nbytes
        marked = place_marks(self.root, marks)
        makers = (y.origin.maker for y in execution.results)
        mark_reshapes(self.root, [*marked, *(self._row_of[op] for op in makers if op)])
        gather_library_calls(self.root)
        fold_repeats(self.root, Keeping(execution))
        gather_lines(self.root)
        self._place_inputs()
        split_long_lists(self.root)
        self.rows = number_rows(self.root)
        self._find_results_of_folded_rows()
        self._summarise_groups()
        find_input_gradients(execution, self._row_of)
        self.operand_links = find_links(execution, self.rows, self._row_of)
        """From the maker of each operand to its reader."""
        self.links = from_keepers(self.operand_links, self._row_of)
        self.bridges = find_bridges(self.links, self.rows)
        """Further links, for a view without reshapes."""

    def node_of(self, op: Op) -> NodeId:
        return node_of(op, self._row_of[op])

    def first_marked_rows(self) -> list[Row]:
        """For each mark, the first row that has it."""
        firsts: dict[FaultMark, Row] = {}
        for row in self.rows:
            if row.mark is not None:
                firsts.setdefault(row.mark, row)
        return list(firsts.values())

    def _rows_of_regions(self) -> Row:
        contents = _contents(self.execution)
        results = _results(self.execution)
        rows = {r: Row(r.kind, r.name, region=r, line=r.line, scope=r.scope) for r in contents}
        for region, members in contents.items():
            row = rows[region]
            row.times = region.times
            row.result = region.result or results.get(region)
            ops = [member for member in members if isinstance(member, Op)]
            forward = [op for op in ops if op.phase == "forward"]
            backward = [op for op in ops if op.phase != "forward"]
            if len(ops) == len(members) and region.kind in ("op", "custom"):
                self._pair_up(row, forward, backward)
            else:
                self._list_members(row, members, backward, rows)
            if row.result is None and forward and forward[-1].outputs:
                row.result = forward[-1].outputs[0]
        return rows[self.execution.root]

    def _pair_up(self, row: Row, forward: list[Op], backward: list[Op]) -> None:
        """In a call of one function, forward and backward operations go side by side."""
        pairs = list(zip_longest(forward, backward))
        if len(pairs) == 1 and row.kind == "op":
            self._assign(row, *pairs[0])
        else:
            row.children = [self._leaf(*pair) for pair in pairs]

    def _list_members(
        self, row: Row, members: list[Op | Region], backward: list[Op], rows: Mapping[Region, Row]
    ) -> None:
        """In any other region, each operation and inner region has a row of its own."""
        for member in members:
            if isinstance(member, Region):
                row.children.append(rows[member])
            elif member.phase == "forward":
                row.children.append(self._leaf(member, None))
            else:
                row.children.append(self._leaf(None, member))
        if len(backward) > _MOST_LOOSE_BACKWARD_OPS:
            gathered = Row("op", "other operations", [self._row_of[op] for op in backward])
            row.children = [child for child in row.children if not child.backward] + [gathered]

    def _leaf(self, forward: Op | None, backward: Op | None) -> Row:
        op = forward or backward
        assert op is not None
        row = Row("op", op.name, line=op.line, scope=op.region.scope)
        self._assign(row, forward, backward)
        return row

    def _assign(self, row: Row, forward: Op | None, backward: Op | None) -> None:
        row.forward, row.backward = forward, backward
        self._row_of.update((op, row) for op in (forward, backward) if op is not None)
        if row.result is None and forward and forward.outputs:
            row.result = forward.outputs[0]

    def _input_uses(self) -> dict[Value, tuple[int, int]]:
        """The first and last row to read each input: in the forward pass, or else the backward."""
        uses: dict[Value, tuple[int, int]] = {}
        for ops in self.execution.forward, _not_forward(self.execution):
            settled = set(uses)
            for op in ops:
                here = self._row_of[op].number
                for value in (x.origin for x in op.inputs):
                    if value.maker is None and value not in settled:
                        first, last = uses.get(value, (here, here))
                        uses[value] = min(first, here), max(last, here)
        return uses

    def _place_inputs(self) -> None:
        """Plain arguments go at the top.

        Any other input goes just before its first use, in the smallest group with all its uses.
        """
        rows = number_rows(self.root)
        uses = self._input_uses()
        at_top: list[Row] = []
        before: dict[Row, list[Row]] = {}
        for value in self.execution.inputs:
            if value not in uses and not value.name:
                continue
            row = Row("input", value.name or "constant", result=value)
            self._row_of[value] = row
            if value not in uses or value.name.isidentifier():
                at_top.append(row)
                continue
            first, last = uses[value]
            user = rows[first]
            while user.parent and (user.parent.end <= last or _takes_no_inputs(user.parent)):
                user = user.parent
            if user is self.root:
                at_top.append(row)
            else:
                before.setdefault(user, []).append(row)
        for row in rows:
            if row is self.root or any(child in before for child in row.children):
                children = list(at_top) if row is self.root else []
                for child in row.children:
                    children += [*before.get(child, ()), child]
                row.children = list(_with_inputs_gathered(children))

    def _find_results_of_folded_rows(self) -> None:
        """A row without a region shows the last value that is made in it and read outside it."""
        uses = [(x, self._row_of[op].number) for op in self.execution.forward for x in op.inputs]
        uses += [(y, self.root.number) for y in self.execution.results]
        for value, user in uses:
            maker = value.maker
            if maker is None:
                continue
            row = self._row_of[maker].parent
            while row and not row.number <= user < row.end:
                so_far = row.result and row.result.maker
                if row.region is None and (not so_far or so_far.index < maker.index):
                    row.result = value
                row = row.parent

    def _summarise_groups(self) -> None:
        saved_by_line: dict[Row, Counter[Line]] = {}
        for row in reversed(self.rows):
            saved = saved_by_line[row] = Counter[Line]()
            if row.children:
                for child in row.children:
                    saved.update(saved_by_line.pop(child))
                # A group that is no call has no line of its own.
                if row.line is None and saved:
                    row.line = max(saved, key=saved.__getitem__)
                _summarise_children(row)
            else:
                if row.line and row.saved_bytes:
                    saved[row.line] = row.saved_bytes
                row.forward_count = 1 if row.forward else 0
                row.backward_count = 1 if row.backward else 0
                row.last_backward = row.backward
                row.has_label = bool(row.result and row.result.label)
                row.has_mark = row.mark is not None
        for row in self.rows:
            if row.parent is not None:
                row.is_reshape |= row.parent.is_reshape
                if row.region is None:
                    row.scope = row.scope or row.parent.scope


def _takes_no_inputs(row: Row) -> bool:
    """An input inside a single operation would be hard to find, and inside a reshape hidden."""
    return row.kind == "op" or row.is_reshape


def _not_forward(execution: Execution) -> list[Op]:
    return [op for op in execution.ops if op.phase != "forward"]


def _contents(execution: Execution) -> dict[Region, list[Op | Region]]:
    """The operations and regions directly inside each region, in the picture's order."""
    contents: dict[Region, list[Op | Region]] = {execution.root: []}
    # Read from the top, the backward pass runs last to first.
    for op in (*execution.forward, *reversed(_not_forward(execution))):
        member: Op | Region = op
        for region in op.region.lineage():
            is_listed = region in contents
            contents.setdefault(region, []).append(member)
            if is_listed:
                break
            member = region
    return contents


def _results(execution: Execution) -> dict[Region, Value]:
    """For each region, the last value that the forward pass takes out of it."""
    results: dict[Region, Value] = {}
    uses = [(x, op.region) for op in execution.forward for x in op.inputs]
    uses += [(y, execution.root) for y in execution.results]
    for value, user in uses:
        maker = value.maker
        if maker is None or maker.region is user:
            continue
        around_user = set(user.lineage())
        for region in maker.region.lineage():
            if region in around_user:
                break
            so_far = results.get(region)
            if so_far is None or (so_far.maker and so_far.maker.index < maker.index):
                results[region] = value.origin if region.kind == "op" else value
    return results


def _summarise_children(row: Row) -> None:
    children = row.children
    row.forward_count = sum(child.forward_count for child in children)
    row.backward_count = sum(child.backward_count for child in children)
    row.saved_bytes = sum(child.saved_bytes for child in children)
    row.has_label = any(child.has_label for child in children)
    row.has_mark = row.mark is not None or any(child.has_mark for child in children)
    # A scope that the user named is shown, whatever is in it.
    if row.parent and row.kind != "scope" and not row.shown_count:
        row.is_reshape = True
    candidates = [child.last_backward for child in children if child.last_backward]
    row.last_backward = max(candidates, key=_floating_then_latest, default=None)
    row.line = row.line or next((child.line for child in children if child.line), None)
    if row.result is None:
        computed = (c.result for c in reversed(children) if c.result and c.forward_count)
        row.result = next(computed, None)


def _floating_then_latest(op: Op) -> tuple[bool, int]:
    """A loop's last operation is its Boolean test, which is of less interest than a gradient."""
    return any(is_inexact(y.spec.dtype) for y in op.outputs), op.index


def _with_inputs_gathered(rows: list[Row]) -> Iterator[Row]:
    for is_input, run in groupby(rows, lambda row: row.kind == "input"):
        group = list(run)
        if is_input and len(group) > _MOST_LOOSE_INPUTS:
            yield Row("inputs", counted(len(group), "input"), group)
        else:
            yield from group
