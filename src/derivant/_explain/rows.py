"""The rows of a picture, which form a tree.

A row is an input, an operation, or a group that opens into more rows. It is drawn as up to two
nodes: its forward operations on the left, and their backward operations on the right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from derivant._ir.execution import Op, Region, Value
from derivant._util.source import Line

NodeId = int
"""Twice the row's number, plus one for a backward node. JSON files and the page use it too."""


def node_id(row_number: int, *, backward: bool) -> NodeId:
    return 2 * row_number + (1 if backward else 0)


def row_number_of(node: NodeId) -> int:
    return node // 2


def is_backward(node: NodeId) -> bool:
    return node % 2 == 1


class FaultMark(NamedTuple):
    """An operation that a gradient check blames."""

    name: str
    line: Line
    verdict: str

    @property
    def is_hook(self) -> bool:
        return self.name == "register_hook"


@dataclass(eq=False, slots=True)
class Row:
    """Its kind is that of its region, or else one of these.

    - "input", or "inputs" for a group of them;
    - "call": the rows that one call of a library's function makes;
    - "line": neighbours from one source line;
    - "repeat": the first turn of a repeated sequence, followed by a "more";
    - "more": all the later turns;
    - "pass": one of those turns, if it has several rows;
    - "part": a stretch of a long list of rows.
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
    """The value that the forward node shows."""
    last_backward: Op | None = None
    """The operation whose output the backward node shows, unless it has an `input_gradient`."""
    input_gradient: Value | None = None
    """Of a group: the gradient of what it takes in, if it computes that."""
    forward_count: int = 0
    backward_count: int = 0
    saved_bytes: int = 0
    has_label: bool = False
    """These four take in all the rows inside it, once the tree is complete."""
    is_reshape: bool = False
    """Whether it only rearranges an array and keeps nothing, so that a view may leave it out."""
    is_library: bool = False
    """Whether it is a library's call or layer, whose insides the first view leaves closed."""
    mark: FaultMark | None = None
    has_mark: bool = False
    """Whether it or a row inside it has a mark."""
    parent: Row | None = None
    number: int = 0
    end: int = 0
    """Rows are numbered depth first. Those from `number` + 1 to `end` - 1 are inside this one."""

    @property
    def is_input(self) -> bool:
        return self.kind in ("input", "inputs")

    @property
    def op_count(self) -> int:
        return self.forward_count + self.backward_count

    @property
    def shown_count(self) -> int:
        """Of its children, without reshapes."""
        return sum(not child.is_reshape for child in self.children)

    @property
    def has_forward_node(self) -> bool:
        return self.forward_count > 0 or self.is_input

    @property
    def has_backward_node(self) -> bool:
        """Without a backward operation, it has one only to show an adjoint that is of interest."""
        if self.kind == "inputs":
            return any(child.has_backward_node for child in self.children)
        if self.backward_count:
            return True
        value = self.result
        if self.children or value is None or value.adjoint is None:
            return False
        return self.kind == "input" or bool(value.label or value.numbers)

    def nodes(self) -> list[NodeId]:
        nodes = []
        if self.has_forward_node:
            nodes.append(node_id(self.number, backward=False))
        if self.has_backward_node:
            nodes.append(node_id(self.number, backward=True))
        return nodes

    def lineage(self) -> Iterator[Row]:
        """This row and those around it, innermost first."""
        row: Row | None = self
        while row is not None:
            yield row
            row = row.parent


def depth_first(root: Row) -> Iterator[Row]:
    stack = [root]
    while stack:
        row = stack.pop()
        yield row
        stack += reversed(row.children)


def number_rows(root: Row) -> list[Row]:
    """Set each row's `number`, `end` and `parent`, and list the rows by number."""
    rows = list(depth_first(root))
    for position, row in enumerate(rows):
        row.number = position
        for child in row.children:
            child.parent = row
    for row in reversed(rows):
        row.end = row.children[-1].end if row.children else row.number + 1
    return rows
