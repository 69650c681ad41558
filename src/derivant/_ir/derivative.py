"""The part of a recorded graph that is the derivative: all that depends on the cotangents."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from derivant._ir.graph import Graph, Node, needed
from derivant._ir.specs import Array
from derivant._util.cache import Hashed


class Reason(NamedTuple):
    """Why something cannot be done. `{op}` in the text stands for the node at fault.

    The node is held by position, so a cached reason names the lines of the current call.
    """

    text: str
    node: int | None = None

    def explain(self, graph: Graph | None) -> str:
        if graph is None or self.node is None:
            return self.text.replace("{op}", "an operation")
        return self.text.replace("{op}", graph.nodes[self.node].describe())


@dataclass(frozen=True, eq=False)
class Derivative:
    """A graph numbered canonically, whose constants are read from numbered slots."""

    graph: Graph
    slots: tuple[int, ...]
    """The value of `graph` that each slot fills."""

    @cached_property
    def key(self) -> Hashable:
        """Equal for derivatives that differ only in what their slots hold."""
        graph = self.graph
        nodes = tuple([(node.op.key, node.inputs, node.outputs) for node in graph.nodes])
        return Hashed((tuple(graph.specs), nodes, graph.inputs, graph.outputs, graph.zeros))

    def run(self, xp: Any, slots: Sequence[Array], seeds: Sequence[Array]) -> list[Array | None]:
        """Run the native operations again."""
        graph = self.graph
        zeros = {value: graph.specs[value] for value in graph.zeros}
        known = {value: xp.full(shape, 0, dtype) for value, (shape, dtype) in zeros.items()}
        return graph.run(
            known | dict(zip(self.slots + graph.inputs, [*slots, *seeds], strict=True))
        )

    def without_sites(self) -> "Derivative":
        """A copy that is safe to cache: sites can keep the user's modules alive."""
        nodes = [node._replace(site=None) for node in self.graph.nodes]
        return replace(self, graph=replace(self.graph, nodes=nodes))


def extract_derivative(graph: Graph) -> tuple[Derivative, list[int]]:
    """The nodes between the inputs and outputs of `graph`, and the value behind each slot."""
    varying = set(graph.inputs)
    nodes = []
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            nodes.append(node)

    numbers: dict[int, int] = {}

    def number(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([numbers.setdefault(value, len(numbers)) for value in values])

    inputs = number(graph.inputs)
    kept = [
        Node(node.op, number(node.inputs), number(node.outputs), node.site, node.marks)
        for node in map(nodes.__getitem__, needed(nodes, graph.outputs))
    ]
    outputs = tuple(
        None if value is None or value in graph.zeros else number((value,))[0]
        for value in graph.outputs
    )
    constants = [value for value in numbers if value not in varying]
    zeros = frozenset(numbers[value] for value in constants if value in graph.zeros)
    filled = [value for value in constants if value not in graph.zeros]
    part = Graph([graph.specs[value] for value in numbers], kept, inputs, outputs, zeros)
    return Derivative(part, number(tuple(filled))), filled


def derivative_of(graph: Graph, known: dict[int, Array]) -> tuple[Derivative, list[Array]]:
    """The part of `graph` that depends on its inputs, and the arrays that fill its slots."""
    derivative, filled = extract_derivative(graph)
    nodes = [graph.nodes[position] for position in needed(graph.nodes, filled)]
    return derivative, replace(graph, nodes=nodes, outputs=tuple(filled)).run(known)
