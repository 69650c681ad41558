"""From a recorded derivative to a linear program, by each operation's own rule."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from derivant._ir.derivative import Derivative, Reason
from derivant._ir.specs import is_inexact, working_dtype
from derivant._linear import constants
from derivant._linear.builder import Linear, NotLinearError, Operand, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.program import Program
from derivant._linear.rules import LinearCall, lower_call


class Lowered(NamedTuple):
    program: Program
    discards: bool
    """See `ProgramBuilder.discards`."""
    masks: bool = False
    """Whether a forward graph drops entries at all."""
    recorded: Mapping[int, int] = MappingProxyType({})
    """For values of the program, the value of the graph that is equal."""


def lower(derivative: Derivative) -> Lowered | Reason:
    """The linear program, or why the derivative cannot be shown to be linear."""
    graph = derivative.graph
    varying = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    builder = ProgramBuilder(working_dtype(*{graph.specs[value].dtype for value in varying}))
    known: dict[int, Operand] = {
        value: builder.source(graph.specs[value]) for value in graph.inputs
    }
    sources = tuple(range(len(graph.inputs)))
    for slot, value in enumerate(derivative.slots):
        known[value] = Constant(*graph.specs[value], slot=slot, view=True)
    for value in graph.zeros:
        known[value] = constants.filled(graph.specs[value], 0)

    not_linear = "{op} is not known to be linear in the cotangent"
    makers: dict[int, int] = {}
    for position, node in enumerate(graph.nodes):
        builder.origin = position
        specs = [graph.specs[value] for value in node.outputs]
        for value in node.inputs:
            if value not in known:
                return Reason(not_linear, makers[value])
        operands = [known[value] for value in node.inputs]
        try:
            results = lower_call(LinearCall(node.op, operands, specs, builder))
        except NotLinearError:
            return Reason(not_linear, position)
        for value, spec, result in zip(node.outputs, specs, results, strict=True):
            makers[value] = position
            if spec.size == 0:
                known[value] = builder.zero(spec)
            elif result is not None and is_inexact(spec.dtype):
                assert result.shape == spec.shape, f"{node.describe()} was lowered wrongly"
                known[value] = replace(result, dtype=spec.dtype)

    sinks = []
    for output in graph.outputs:
        sink = None if output is None else known.get(output)
        if output is not None and not isinstance(sink, Linear):
            return Reason("a gradient is not computed from the cotangent", makers.get(output))
        sinks.append(builder.value(sink) if isinstance(sink, Linear) else None)
    program = Program(builder.shapes, builder.steps, sources, tuple(sinks), builder.dtype)
    linear = ((x, value) for value, x in known.items() if isinstance(x, Linear))
    recorded = {number: value for x, value in linear if (number := builder.number(x)) is not None}
    return Lowered(program.between(sources, sinks), builder.discards, recorded=recorded)
