"""A pass that runs the framework's recorded kernels as far as it can, and our steps from there.

A fused kernel is several times faster than the steps that spell it. But only the steps can keep
the samples' gradients apart, where the kernel of a weight's gradient adds them up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from derivant._engine.evaluate import samples_first
from derivant._engine.passes import NumberedPass, Pass, PassWork, Pull
from derivant._ir.derivative import Derivative
from derivant._ir.graph import Graph
from derivant._ir.specs import Array, is_real
from derivant._linear.constants import Constant
from derivant._linear.lowering import Lowered
from derivant._linear.program import Program
from derivant._linear.samples import Fate
from derivant._linear.steps import Position, Use
from derivant._operators.dense_passes import graph_work, program_pass
from derivant._operators.structure import Structure


def replayed(structure: Structure, program: Program, count: int) -> NumberedPass | None:
    """The pass of `program`, which is that of one of `count` samples, in reverse mode."""
    lowered, derivative = structure.lowered, structure.derivative
    if not structure.matches_framework or derivative is None or len(derivative.graph.inputs) > 1:
        return None
    assert isinstance(lowered, Lowered)
    places = structure.per_sample(False, 0).places
    cut = _cut(program, places, lowered.recorded, derivative.graph)
    if not cut or not (rest := program.between(cut, program.sinks)).is_divisible:
        return None
    head = _up_to(derivative, [lowered.recorded[value] for value in cut])
    slots = [
        Use(Constant(*head.graph.specs[value], derivative.slots.index(value), view=True))
        for value in head.slots
    ]
    xp, seed = structure.xp, head.graph.specs[head.graph.inputs[0]]
    tail = program_pass(structure, rest, [rest.size(v) for v in program.sinks if v is not None])

    def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> Sequence[Array]:
        def backward(unit: Array) -> list[Array]:
            cotangent = xp.cast(xp.broadcast(unit, (count, len(unit))), seed.dtype)
            return head.run(xp, constants[: len(slots)], [cotangent.reshape(seed.shape)])

        units = which[:, None] == xp.arange(0, seed.size // count)
        stacked = xp.vmap(backward, [True])(units)
        seeds = []
        for array, at in zip(stacked, cut.values(), strict=True):
            split = samples_first(xp, array, at._replace(axis=at.axis + 1), count)
            seeds.append(xp.cast(split, program.dtype))
        return tail.run(pull, count, seeds, constants[len(slots) :])

    kernels, kept = graph_work(head.graph, xp.device), sum(map(program.size, cut))
    share = kernels.per_sample(count)
    work = PassWork(
        share.flops + tail.work.flops,
        share.entries + kept + tail.work.entries,
        share.moved + tail.work.moved,
        max(share.largest, tail.work.largest),
        kernels.calls + tail.work.calls,
        free_entries=kernels.entries,
    )
    return Pass(run, (*slots, *tail.uses), work, divisible=False)


def _cut(
    program: Program, places: Mapping[int, Fate], recorded: Mapping[int, int], graph: Graph
) -> dict[int, Position]:
    """The last values before the sinks that the graph holds too, and where their samples lie."""
    makers = {value: step for step in program.steps for value in step.outputs}
    cut: dict[int, Position] = {}
    seen: set[int] = set()
    computed: set[int] = set()
    stack = [sink for sink in program.sinks if sink is not None]
    while stack:
        if (value := stack.pop()) in seen:
            continue
        seen.add(value)
        place = places.get(value)
        if (
            isinstance(place, Position)
            and value in recorded
            and is_real(graph.specs[recorded[value]].dtype)
        ):
            cut[value] = place
        elif value in makers:
            stack += makers[value].inputs
            computed.update(makers[value].outputs)
    # A step that has to run for one of its results, as a scan may, gives the others too.
    cut = {value: place for value, place in cut.items() if value not in computed}
    return {} if cut.keys() <= set(program.sources) else cut


def _up_to(derivative: Derivative, values: Sequence[int]) -> Derivative:
    """The part that gives `values`, with each kernel asked only for the results that are read."""
    live, nodes = set(values), []
    for node in reversed(derivative.graph.nodes):
        wanted = [value in live for value in node.outputs]
        if not any(wanted):
            continue
        if not all(wanted) and (narrower := node.op.only(wanted)) is not None:
            node = node._replace(op=narrower, outputs=tuple(v for v in node.outputs if v in live))
        live.update(node.inputs)
        nodes.append(node)
    zeros = derivative.graph.zeros & live
    graph = replace(derivative.graph, nodes=nodes[::-1], outputs=tuple(values), zeros=zeros)
    return Derivative(graph, tuple(slot for slot in derivative.slots if slot in live))
