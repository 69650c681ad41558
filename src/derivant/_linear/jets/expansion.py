"""From a forward graph to a program of tangents and Laplacians, by each operation's own rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from derivant._ir.derivative import Derivative
from derivant._ir.graph import needed
from derivant._ir.operations import UNKNOWN, Positional
from derivant._ir.specs import Array, is_inexact, working_dtype
from derivant._linear import constants
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand
from derivant._linear.jets.rules import JetCall, expand_call
from derivant._linear.lowering import Lowered
from derivant._linear.program import Program


def _tangent_of_rule(call: JetCall, factor: float) -> Sequence[Jet | None]:
    x = call.inputs[-1]
    if not isinstance(x, Jet):
        return [None]
    return [Jet(call.result, x.tangent, x.laplacian and call.builder.times(x.laplacian, factor))]


@dataclass(frozen=True)
class _Marker(Positional):
    """A custom rule is a graph from x and a tangent t to J(x) t, and these two markers open it.

    With t = 0, given the tangent of x and twice its Laplacian, the rule's result has the
    function's tangent, and twice its Laplacian. So the rule is differentiated, and never the body.
    """

    name: str
    factor: float
    """What it multiplies the Laplacian by."""
    facts = UNKNOWN

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        return [0 * inputs[0] if self is TANGENT else inputs[0]]


TANGENT, RESULT = _Marker("tangent", 2), _Marker("custom rule", 0.5)
"""From x to t; and from the function's result and the rule's, to the first."""


def expand(forward: Derivative) -> Lowered:
    """The program's sinks are the tangent of each output, and then the Laplacian of each.

    A constant's slot is its value in the graph. It `discards` if a slope that may be infinite
    meets entries that were dropped, which reverse mode would not turn into NaN.
    """
    graph = forward.graph
    varying = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    jets = JetBuilder(working_dtype(*{graph.specs[value].dtype for value in varying}))
    known: dict[int, JetOperand] = {
        value: constants.filled(spec, 0)
        if value in graph.zeros
        else Constant(*spec, value, view=True)
        for value, spec in enumerate(graph.specs)
    }
    for value in graph.inputs:
        spec, tangent = graph.specs[value], jets.source(graph.specs[value])
        if spec.size:
            known[value] = Jet(Constant(*spec, value, view=True), tangent)
    tangents: set[int] = set()
    masked: set[int] = set()
    discards = False
    for position, node in enumerate(graph.nodes):
        inputs = [known[value] for value in node.inputs]
        results = [Constant(*graph.specs[value], value, view=True) for value in node.outputs]
        if node.op is TANGENT or (
            node.op is not RESULT and len(results) == 1 and not tangents.isdisjoint(node.inputs)
        ):
            tangents.update(node.outputs)
            results = [constants.filled(results[0].spec, 0)]
        known.update(zip(node.outputs, results, strict=True))
        floating = any(is_inexact(y.dtype) and y.spec.size for y in results)
        if not floating or not any(isinstance(x, Jet) for x in inputs):
            continue
        jets.origin, jets.drops, jets.unbounded = position, False, False
        call = JetCall(node.op, inputs, results, jets)
        if isinstance(node.op, _Marker):
            expanded = _tangent_of_rule(call, node.op.factor)
        else:
            expanded = expand_call(call)
        for value, y in zip(node.outputs, expanded, strict=True):
            if y is not None and y.value.spec.size:
                assert y.tangent.shape == y.shape, f"{node.describe()} was expanded wrongly"
                dtype = y.value.dtype
                tangent, laplacian = (
                    replace(y.tangent, dtype=dtype),
                    y.laplacian and replace(y.laplacian, dtype=dtype),
                )
                known[value] = Jet(y.value, tangent, laplacian)
        if jets.drops or not masked.isdisjoint(node.inputs):
            masked.update(node.outputs)
            discards |= jets.unbounded

    outputs = [None if value is None else known[value] for value in graph.outputs]
    parts = [y.tangent if isinstance(y, Jet) else None for y in outputs]
    parts += [y.laplacian if isinstance(y, Jet) else None for y in outputs]
    sources = tuple(range(len(graph.inputs)))
    sinks = tuple(None if x is None else jets.value(x) for x in parts)
    program = Program(jets.shapes, jets.steps, sources, sinks, jets.dtype)
    return Lowered(program.between(program.sources, program.sinks), discards, bool(masked))


def primal_values(
    xp: Any, forward: Derivative, wanted: Sequence[int], given: Sequence[Array]
) -> list[Array]:
    """Run the graph as far as `wanted`. `given` holds its slots and then its inputs."""
    graph = forward.graph
    zeros = graph.zeros.union(node.outputs[0] for node in graph.nodes if node.op is TANGENT)
    nodes = [
        node._replace(inputs=node.inputs[:1]) if node.op is RESULT else node
        for node in graph.nodes
        if node.op is not TANGENT
    ]
    nodes = [nodes[position] for position in needed(nodes, wanted)]
    read = zeros & {*wanted, *(value for node in nodes for value in node.inputs)}
    known = {
        value: xp.full(graph.specs[value].shape, 0, graph.specs[value].dtype) for value in read
    }
    known.update(zip(forward.slots + graph.inputs, given, strict=True))
    return replace(graph, nodes=nodes, outputs=tuple(wanted)).run(known)
