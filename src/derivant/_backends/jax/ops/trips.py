"""What a scan's linear body reads on each trip, as constants of the program round the scan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.typed_axes import alike
from derivant._ir.graph import Graph, needed
from derivant._ir.specs import Array, Spec
from derivant._linear import constants
from derivant._linear.constants import Constant
from derivant._linear.reach import Trips
from derivant._linear.rules import LinearCall


def trips_of(
    call: LinearCall, graph: Graph, arrays: Mapping[int, Array], slots: Sequence[int]
) -> Trips:
    """`graph` is the whole body, which closes over `arrays`. Its values `slots` are wanted.

    Most are operands of the scan. A rematerialised body computes them, as it would a counter.
    """
    fixed, carried = internals.scan_counts(call.op.params)
    count = call["length"]
    operands = {
        value: x
        for value, x in zip(graph.inputs, call.inputs, strict=True)
        if isinstance(x, Constant)
    }
    states = dict(zip(graph.inputs[fixed : fixed + carried], graph.outputs[:carried], strict=True))
    sliced = graph.inputs[fixed + carried :]
    varying = downstream(graph, graph.inputs[fixed:])

    def once(wanted: Sequence[int], given: Mapping[int, Array]) -> list[Array]:
        nodes = [graph.nodes[position] for position in needed(graph.nodes, wanted)]
        return replace(graph, nodes=nodes, outputs=tuple(wanted)).run({**arrays, **given})

    def on_each_trip(wanted: Sequence[int], given: Mapping[int, Array]) -> list[Array]:
        kept = [value for value in states if value in given]
        updates: list[Any] = [states[value] for value in kept]

        def trip(state: list[Array], slices: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            now = dict(zip(kept, state, strict=True))
            results = once([*updates, *wanted], {**given, **slices, **now})
            return results[: len(kept)], results[len(kept) :]

        start = [given[value] for value in kept]
        stacks = {value: given[value] for value in sliced if value in given}
        return lax.scan(trip, start, stacks, count, call["reverse"])[1]

    def computed(
        compute: Callable[..., list[Array]], wanted: Sequence[int], leading: tuple[int, ...]
    ) -> dict[int, Constant]:
        read = _inputs_behind(graph, states, wanted)
        specs = [Spec(leading + graph.specs[v].shape, graph.specs[v].dtype) for v in wanted]
        results = constants.computed_together(
            lambda xp, *given: [
                xp.asarray(y) for y in compute(wanted, dict(zip(read, given, strict=True)))
            ],
            specs,
            *(operands[value] for value in read),
        )
        return dict(zip(wanted, results, strict=True))

    known = {value: x for value, x in operands.items() if value not in states}
    missing = [value for value in slots if value not in known]
    recomputed = computed(on_each_trip, [value for value in missing if value in varying], (count,))
    known |= recomputed | computed(once, [value for value in missing if value not in varying], ())
    saved = sum(operands[value].spec.nbytes for value in sliced if value in operands)
    recomputes = sum(x.spec.nbytes for x in recomputed.values()) > saved
    return Trips(count, tuple(known[value] for value in slots), recomputes, partial(_scan, count))


def downstream(graph: Graph, values: Sequence[int]) -> set[int]:
    """`values`, and all that are computed from them."""
    reached = set(values)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _inputs_behind(
    graph: Graph, states: Mapping[int, int | None], wanted: Sequence[int]
) -> list[int]:
    """The body's inputs that `wanted` depends on, on this trip or through an earlier one."""
    read: set[int | None] = set(wanted)
    count = -1
    while len(read) != count:
        count = len(read)
        for position in needed(graph.nodes, read):
            read.update(graph.nodes[position].inputs)
        read.update(update for value, update in states.items() if value in read)
    return [value for value in graph.inputs if value in read]


def _scan(
    count: int, trip: Callable[..., Any], start: list[Array], stacks: list[Array], reverse: bool
) -> tuple[list[Array], list[Array]]:
    return lax.scan(trip, alike(start, *stacks), stacks, count, reverse)
