"""A forward graph as a function of its inputs and slots, which the term tracer can follow."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from derivant._backends.operators import Linearization, Replay
from derivant._backends.torch.ops.operation import Number
from derivant._ir.graph import Node
from derivant._util.source import Line


def replay_of(forward: Linearization, held: Sequence[Any], anchors: Sequence[Tensor]) -> Replay:
    """`held` is what fills the slots, with Python's numbers as they were."""
    derivative, running = forward.derivative, list[Node]()
    assert derivative is not None
    graph, count = derivative.graph, len(anchors)
    fixed = [y for y, value in zip(forward.outputs, graph.outputs, strict=True) if value is None]

    def run_node(node: Node, *operands: Any) -> Sequence[Tensor]:
        running[:] = [node]
        return node.op(*operands)

    def function(*arrays: Any) -> list[Tensor]:
        steps: list[Any] = [partial(run_node, node) for node in graph.nodes]
        nodes = [node._replace(op=step) for node, step in zip(graph.nodes, steps, strict=True)]
        watched = replace(derivative, graph=replace(graph, nodes=nodes))
        slots, others = arrays[count : count + len(held)], iter(arrays[count + len(held) :])
        results = watched.run(forward.arrays, slots, arrays[:count])
        return [next(others) if y is None else y for y in results]

    def line() -> Line | None:
        return running[0].site.line if running and running[0].site else None

    numbers = {i: x.value for i, x in enumerate(held) if isinstance(x, Number)}
    key = derivative.key, derivative.slots
    return Replay(function, [*forward.slots, *fixed], key, numbers, anchors, line)
