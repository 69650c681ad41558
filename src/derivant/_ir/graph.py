"""The recorded graph: native operations, each with a source line and a scope."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import NamedTuple, Protocol

from derivant._ir.operations import Call, Operation
from derivant._ir.specs import Array, Spec
from derivant._util.source import Line
from derivant._util.text import printable


class Mark(Flag):
    NONE = 0
    CUSTOM_RULE = auto()
    STOPS_GRADIENT = auto()
    ESCAPES = auto()
    EFFECT = auto()


class Site(Protocol):
    """Where an operation came from. Cheap to keep; resolved only when asked."""

    @property
    def line(self) -> Line | None: ...

    @property
    def scope(self) -> str: ...

    @property
    def layer(self) -> str:
        """The kind of the innermost module, as far as the framework tells."""

    @property
    def rule(self) -> str:
        """The derivative rule that ran a backward operation, where the framework names it."""


class Node(NamedTuple):
    op: Operation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    site: Site | None = None
    marks: Mark = Mark.NONE

    def call(self, specs: Sequence[Spec]) -> Call[Spec, Spec]:
        """`specs` are those of its graph's values."""
        return Call(self.op, [specs[v] for v in self.inputs], [specs[v] for v in self.outputs])

    def describe(self) -> str:
        text = f"`{self.op.name}`"
        if self.site is not None:
            text += f" ({self.site.rule})" if self.site.rule else ""
            text += f" in {self.site.scope}" if self.site.scope else ""
            text += f" at {self.site.line}" if self.site.line else ""
        return printable(text)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order, over values that are numbered by their place in `specs`.

    A value that is neither an input nor the output of a node is a constant.
    """

    specs: Sequence[Spec]
    nodes: Sequence[Node]
    inputs: tuple[int, ...]
    outputs: tuple[int | None, ...]
    """`None` is an output that is identically zero."""
    zeros: frozenset[int] = field(default_factory=frozenset)
    """Values that are zero whatever the data, such as the result of `zeros_like`."""

    def run(self, known: Mapping[int, Array]) -> list[Array | None]:
        """Run the native operations again, given the inputs and constants."""
        values = dict(known)
        for node, dead in zip(self.nodes, last_uses(self.nodes, self.outputs), strict=True):
            results = node.op(*(values[value] for value in node.inputs))
            values.update(zip(node.outputs, results, strict=True))
            for value in dead:
                del values[value]
        return [None if value is None else values[value] for value in self.outputs]

    def __str__(self) -> str:
        def names(values: Iterable[int | None]) -> str:
            return ", ".join("0" if value is None else f"%{value}" for value in values)

        lines = [f"inputs {names(self.inputs)}"]
        for node in self.nodes:
            results = ", ".join(f"%{value}: {self.specs[value]}" for value in node.outputs)
            lines.append(f"{results} = {node.op.name}({names(node.inputs)})")
        return "\n".join([*lines, f"outputs {names(self.outputs)}"])


class _Dataflow(Protocol):
    @property
    def inputs(self) -> tuple[int, ...]: ...

    @property
    def outputs(self) -> tuple[int, ...]: ...


def last_uses(nodes: Sequence[_Dataflow], kept: Iterable[int | None]) -> list[set[int]]:
    """For each node, the values that nothing after it reads."""
    seen = set(kept)
    dead = []
    for node in reversed(nodes):
        dead.append({value for value in node.inputs if value not in seen})
        seen.update(node.inputs)
    return dead[::-1]


def needed(nodes: Sequence[_Dataflow], wanted: Iterable[int | None]) -> list[int]:
    """The positions of the nodes that `wanted` depends on."""
    live = set(wanted)
    positions = []
    for position in range(len(nodes) - 1, -1, -1):
        if not live.isdisjoint(nodes[position].outputs):
            live.update(nodes[position].inputs)
            positions.append(position)
    return positions[::-1]
