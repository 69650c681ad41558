"""Rules for scan, while and cond: each is linear, or bounded, if its bodies are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from derivant._backends.jax.core import internals
from derivant._backends.jax.ops.record import record
from derivant._backends.jax.ops.table import FACTS
from derivant._backends.jax.ops.trips import downstream, trips_of
from derivant._ir.derivative import Reason, extract_derivative
from derivant._ir.graph import Graph
from derivant._ir.specs import Array, Shape
from derivant._linear.builder import Linear, NotLinearError, Operand, require_linear
from derivant._linear.constants import Constant
from derivant._linear.lowering import lower
from derivant._linear.program import Program
from derivant._linear.reach import Body, Nested
from derivant._linear.rules import LinearCall
from derivant._linear.steps import Native
from derivant._linear.work import totals

_GUESSED_TRIPS = 10


class _BodySummary(NamedTuple):
    varying: set[int]
    """The outputs that depend, linearly, on the varying inputs."""
    zero: set[int]
    flops: float
    entries: float
    transposable: bool
    lowered: Body
    masks: bool
    graph: Graph
    arrays: Mapping[int, Array]
    slots: Sequence[int]
    """The values of `graph` that fill the slots of its program."""


def _inspect(jaxpr: Any, varying: set[int], zero: set[int]) -> _BodySummary:
    whole, arrays = record(jaxpr, sorted(zero - varying))
    graph = replace(whole, inputs=tuple(whole.inputs[position] for position in sorted(varying)))
    reached = downstream(graph, graph.inputs)
    outputs = {position: v for position, v in enumerate(graph.outputs) if v in reached}
    derivative, slots = extract_derivative(replace(graph, outputs=tuple(outputs.values())))
    lowered = lower(derivative)
    if isinstance(lowered, Reason):
        raise NotLinearError
    zeros = {position for position, value in enumerate(graph.outputs) if value in graph.zeros}
    transposable = lowered.program.obstacle_to_transposing() is None
    body = Body(lowered.program, tuple(sorted(varying)), tuple(outputs))
    masks = _may_mask_an_infinity(derivative.graph, lowered.program)
    flops, entries = totals(lowered.program)
    return _BodySummary(
        set(outputs), zeros, flops, entries, transposable, body, masks, whole, arrays, slots
    )


def _may_mask_an_infinity(graph: Graph, program: Program) -> bool:
    """A program multiplies by zero where the framework selects, on this trip or on a later one."""
    names = {node.op.name for node in graph.nodes}
    has_natives = any(isinstance(step, Native) for step in program.steps)
    selects = not names.isdisjoint(("select_n", "scan"))
    return selects and (has_natives or not names.isdisjoint(("mul", "div")))


def _classify(operands: Sequence[Operand]) -> tuple[set[int], set[int]]:
    return (
        {i for i, x in enumerate(operands) if isinstance(x, Linear)},
        {i for i, x in enumerate(operands) if isinstance(x, Constant) and x.zero},
    )


def _iterate(jaxpr: Any, operands: Sequence[Operand], fixed: int, carried: int) -> _BodySummary:
    """Inspect a loop body until it is settled which carried values vary, and which stay zero."""
    varying, zero = _classify(operands)
    carry = set(range(fixed, fixed + carried))
    # This comes first: as a constant, a state that only starts at zero would make the body affine.
    graph, _ = record(jaxpr)
    while True:
        reached = downstream(graph, [graph.inputs[position] for position in varying])
        grown = {i for i in carry - varying if graph.outputs[i - fixed] in reached}
        if not grown:
            break
        varying |= grown
    while True:
        body = _inspect(jaxpr, varying, zero)
        spoilt = (zero & carry) - {fixed + position for position in body.varying | body.zero}
        if not spoilt:
            break
        zero -= spoilt
    require_linear(operands, [varying])
    positions = {position - fixed for position in varying & carry}
    if not positions <= body.varying | body.zero:
        raise NotLinearError
    return body._replace(varying=body.varying | positions)


def _native(
    call: LinearCall, body: _BodySummary, bodies: Sequence[_BodySummary], skipped: int, **shape: Any
) -> list[Linear | None]:
    """The bodies do not take the first `skipped` operands. `shape` is the rest of `Nested`."""
    op, kept = call.op, sorted(body.varying)
    given = tuple(position - skipped for position in sorted(_classify(call.inputs)[0]))
    reach = Nested(tuple(each.lowered for each in bodies), given, tuple(kept), **shape)
    trips = _GUESSED_TRIPS if reach.trips is None else reach.trips

    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        results = op(*arrays)
        return [results[position] for position in kept]

    specs = [call.outputs[position] for position in kept]
    shapes = [x.shape for x in call.inputs if isinstance(x, Linear)] + [y.shape for y in specs]
    touched = max(1, sum(map(prod, shapes)))
    results = call.builder.native(
        *(function, call.inputs, specs),
        transposable=body.transposable,
        work=trips * body.flops / touched,
        scratch=trips * body.entries / touched,
        reach=reach if trips else None,
    )
    by_position = dict(zip(kept, results, strict=True))
    return [by_position.get(position) for position in range(len(call.outputs))]


@FACTS.lowering("scan", bounded=True)
def _scan(call: LinearCall) -> list[Linear | None]:
    fixed, carried = internals.scan_counts(call.op.params)
    body = _iterate(call["jaxpr"], call.inputs, fixed, carried)
    shape = {
        "fixed": fixed,
        "carried": carried,
        "trips": call["length"],
        "reverse": call["reverse"],
    }
    if call.op.types is None:  # on explicit axes, the body's operations need their own mesh
        shape["opened"] = trips_of(call, body.graph, body.arrays, body.slots)
        call.builder.discards |= body.masks
    return _native(call, body, [body], 0, **shape)


@FACTS.lowering("while", bounded=True)
def _while(call: LinearCall) -> list[Linear | None]:
    tested = call["cond_nconsts"]
    body = _iterate(
        call["body_jaxpr"], call.inputs[tested:], call["body_nconsts"], len(call.outputs)
    )
    read = _classify(call.inputs[:tested])[0] | {tested + position for position in body.varying}
    if _inspect(call["cond_jaxpr"], read, set()).varying:
        raise NotLinearError
    shape = {"fixed": call["body_nconsts"], "carried": len(call.outputs), "trips": None}
    return _native(call, body._replace(transposable=False), [body], tested, **shape)


@FACTS.lowering("cond", bounded=True)
def _cond(call: LinearCall) -> list[Linear | None]:
    bodies = [_inspect(branch, *_classify(call.inputs[1:])) for branch in call["branches"]]
    varying = set().union(*(body.varying for body in bodies))
    if any(not varying <= body.varying | body.zero for body in bodies):
        raise NotLinearError
    costliest = max(bodies, key=lambda body: body.flops)
    transposable = all(body.transposable for body in bodies)
    either = costliest._replace(varying=varying, transposable=transposable)
    return _native(call, either, bodies, 1, fixed=len(call.inputs) - 1, is_choice=True)
