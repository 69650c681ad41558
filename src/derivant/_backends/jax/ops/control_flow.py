"""Rules for scan, while and cond: each is linear if its bodies are."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from derivant._backends.jax.core import internals
from derivant._backends.jax.ops.record import record
from derivant._backends.jax.ops.rules import LinearCall, rule
from derivant._ir.derivative import Reason, extract_derivative
from derivant._ir.graph import Meaning
from derivant._ir.specs import Array, Shape
from derivant._linear.builder import Linear, NotLinearError, Operand, require_linear
from derivant._linear.constants import Constant
from derivant._linear.lowering import lower
from derivant._linear.reach import Body, Nested
from derivant._linear.work import totals

_GUESSED_TRIPS = 10


class _Body(NamedTuple):
    varying: set[int]
    """The outputs that depend, linearly, on the varying inputs."""
    zero: set[int]
    flops: float
    entries: float
    transposable: bool
    lowered: Body


def _inspect(jaxpr: Any, varying: set[int], zero: set[int]) -> _Body:
    graph, _ = record(jaxpr, sorted(zero - varying))
    graph = replace(graph, inputs=tuple(graph.inputs[position] for position in sorted(varying)))
    reached = set(graph.inputs)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    outputs = {position: v for position, v in enumerate(graph.outputs) if v in reached}
    lowered = lower(extract_derivative(replace(graph, outputs=tuple(outputs.values())))[0])
    if isinstance(lowered, Reason):
        raise NotLinearError
    zeros = {position for position, value in enumerate(graph.outputs) if value in graph.zeros}
    transposable = lowered.program.obstacle_to_transposing() is None
    body = Body(lowered.program, tuple(sorted(varying)), tuple(outputs))
    return _Body(set(outputs), zeros, *totals(lowered.program), transposable, body)


def _classify(operands: Sequence[Operand]) -> tuple[set[int], set[int]]:
    return (
        {i for i, x in enumerate(operands) if isinstance(x, Linear)},
        {i for i, x in enumerate(operands) if isinstance(x, Constant) and x.zero},
    )


def _iterate(jaxpr: Any, operands: Sequence[Operand], fixed: int, carried: int) -> _Body:
    """Inspect a loop body until it is settled which carried values vary, and which stay zero."""
    varying, zero = _classify(operands)
    carry = set(range(fixed, fixed + carried))
    while True:
        body = _inspect(jaxpr, varying, zero)
        grown = ({fixed + position for position in body.varying} & carry) - varying
        spoilt = (zero & carry) - {fixed + position for position in body.varying | body.zero}
        if not grown and not spoilt:
            break
        varying, zero = varying | grown, zero - spoilt
    require_linear(operands, [varying])
    positions = {position - fixed for position in varying & carry}
    if not positions <= body.varying | body.zero:
        raise NotLinearError
    return body._replace(varying=body.varying | positions)


def _native(
    c: LinearCall, body: _Body, bodies: Sequence[_Body], skipped: int, **shape: Any
) -> list[Linear | None]:
    """The bodies do not take the first `skipped` operands. `shape` is the rest of `Nested`."""
    op, kept = c.op, sorted(body.varying)
    given = tuple(position - skipped for position in sorted(_classify(c.inputs)[0]))
    reach = Nested(tuple(each.lowered for each in bodies), given, tuple(kept), **shape)
    trips = _GUESSED_TRIPS if reach.trips is None else reach.trips

    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        results = op(*arrays)
        return [results[position] for position in kept]

    specs = [c.outputs[position] for position in kept]
    shapes = [x.shape for x in c.inputs if isinstance(x, Linear)] + [y.shape for y in specs]
    touched = max(1, sum(map(prod, shapes)))
    results = c.b.native(
        *(function, c.inputs, specs),
        transposable=body.transposable,
        work=trips * body.flops / touched,
        scratch=trips * body.entries / touched,
        reach=reach if trips else None,
    )
    found = dict(zip(kept, results, strict=True))
    return [found.get(position) for position in range(len(c.outputs))]


@rule(Meaning.NESTED, "scan", None)
def _scan(c: LinearCall) -> list[Linear | None]:
    fixed, carried = internals.scan_counts(c.op.params)
    body = _iterate(c["jaxpr"], c.inputs, fixed, carried)
    shape = {"fixed": fixed, "carried": carried, "trips": c["length"], "reverse": c["reverse"]}
    return _native(c, body, [body], 0, **shape)


@rule(Meaning.NESTED, "while", None)
def _while(c: LinearCall) -> list[Linear | None]:
    tested = c["cond_nconsts"]
    body = _iterate(c["body_jaxpr"], c.inputs[tested:], c["body_nconsts"], len(c.outputs))
    read = _classify(c.inputs[:tested])[0] | {tested + position for position in body.varying}
    if _inspect(c["cond_jaxpr"], read, set()).varying:
        raise NotLinearError
    shape = {"fixed": c["body_nconsts"], "carried": len(c.outputs), "trips": None}
    return _native(c, body._replace(transposable=False), [body], tested, **shape)


@rule(Meaning.NESTED, "cond", None)
def _cond(c: LinearCall) -> list[Linear | None]:
    bodies = [_inspect(branch, *_classify(c.inputs[1:])) for branch in c["branches"]]
    varying = set().union(*(body.varying for body in bodies))
    if any(not varying <= body.varying | body.zero for body in bodies):
        raise NotLinearError
    costliest = max(bodies, key=lambda body: body.flops)
    transposable = all(body.transposable for body in bodies)
    either = costliest._replace(varying=varying, transposable=transposable)
    return _native(c, either, bodies, 1, fixed=len(c.inputs) - 1)
