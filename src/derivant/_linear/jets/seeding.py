"""The program of a Laplacian, for each way of choosing the directions."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from derivant._ir.specs import with_size
from derivant._linear.jets import slots
from derivant._linear.jets.directions import SLOT, Directions, SparseTangent
from derivant._linear.program import Program
from derivant._linear.steps import Pair, Reshape, SecondDerivative, Step

_MOST_CUTS = 32


def _tangent_values(program: Program) -> set[int]:
    """The values that are linear in the direction. All others are Laplacians."""
    values = set(program.sources)
    for step in program.steps:
        if not isinstance(step, Pair | SecondDerivative) and not values.isdisjoint(step.inputs):
            values.update(step.outputs)
    return values


class _Seeding:
    """The new program takes a seed for each source and then the weights of the directions.

    It gives each output's tangent, with a first axis of all directions, and then its Laplacian.
    """

    def __init__(self, program: Program, seeds: Sequence[Any], count: int, weighted: bool) -> None:
        self.program, self.linear = program, _tangent_values(program)
        self.out = Directions(program.shapes)
        self.tangents = {
            source: SparseTangent(self.out.fresh((len(index), *program.shapes[source])), index)
            for source, index in zip(program.sources, seeds, strict=True)
        }
        weights = SparseTangent(self.out.fresh((count,)), slots.dense(count, 0))
        self.sources = [*(x.value for x in self.tangents.values()), weights.value]
        self.weights = weights if weighted else None

    def follow(
        self,
        left: dict[int, SparseTangent],
        right: dict[int, SparseTangent],
        weights: SparseTangent | None,
    ) -> None:
        """Carry two sets of tangents, which may be one. Second derivatives pair them."""
        out = self.out
        for step in self.program.steps:
            out.origin = step.origin
            if isinstance(step, Pair):
                out.pair(step, left[step.inputs[0]], right[step.inputs[1]], weights)
            elif isinstance(step, SecondDerivative):
                half = len(step.inputs) // 2
                inputs = [*map(left.get, step.inputs[:half]), *map(right.get, step.inputs[half:])]
                out.second_derivative(step, inputs, weights)
            elif step.outputs[0] in self.linear:
                self.advance(step, left)
                if right is not left:
                    self.advance(step, right)
            else:
                out.steps.append(step)

    def advance(self, step: Step, tangents: dict[int, SparseTangent]) -> None:
        inputs = list(map(tangents.get, step.inputs))
        if any(inputs) and step.outputs[0] not in tangents:
            tangents.update(zip(step.outputs, self.out.follow(step, inputs), strict=True))

    def densely(self, x: SparseTangent, count: int) -> int:
        return self.out.place(x, slots.dense(count, len(self.out.shape(x)))).value

    def finish(self, tangents: Mapping[int, int]) -> Program:
        half, out = len(self.program.sinks) // 2, self.out
        sinks = [None if value is None else tangents[value] for value in self.program.sinks[:half]]
        sinks += self.program.sinks[half:]
        program = Program(
            out.shapes, out.steps, tuple(self.sources), tuple(sinks), self.program.dtype
        )
        return program.between(program.sources, program.sinks)

    @property
    def wanted(self) -> set[int]:
        return {v for v in self.program.sinks[: len(self.program.sinks) // 2] if v is not None}


def _numbers(program: Program, values: Sequence[int], batch: bool) -> list[Any]:
    """One slot for each entry, with its own direction. A `batch` shares the directions."""
    shapes = [program.shapes[value] for value in values]
    shapes = [with_size(shape, 0, 1) if batch else shape for shape in shapes]
    starts = np.cumsum([0, *map(prod, shapes)])
    placed = zip(starts, shapes, strict=False)
    return [start + np.arange(prod(shape)).reshape(1, *shape) for start, shape in placed]


def all_at_once(program: Program, count: int, weighted: bool, batch: bool) -> Program:
    """Every direction in one pass, sparse where it can be. Each seed is one slot of ones."""
    seeding = _Seeding(program, _numbers(program, program.sources, batch), count, weighted)
    seeding.follow(seeding.tangents, seeding.tangents, seeding.weights)
    return seeding.finish({v: seeding.densely(seeding.tangents[v], count) for v in seeding.wanted})


def in_groups(program: Program, count: int, weighted: bool) -> Program:
    """Any `count` dense directions. Each seed has a slot for each."""
    seeds = [slots.dense(count, len(program.shapes[source])) for source in program.sources]
    seeding = _Seeding(program, seeds, count, weighted)
    seeding.follow(seeding.tangents, seeding.tangents, seeding.weights)
    return seeding.finish({v: seeding.densely(seeding.tangents[v], count) for v in seeding.wanted})


def narrowest(program: Program) -> int | None:
    """The smallest value through which alone x reaches the curvature and the outputs."""
    linear = _tangent_values(program)
    steps = [step for step in program.steps if step.outputs[0] in linear]
    ends = {v for s in program.steps if isinstance(s, Pair | SecondDerivative) for v in s.inputs}
    ends.update(value for value in program.sinks if value is not None)
    cuts = []
    for cut in [step.outputs[0] for step in steps if len(step.outputs) == 1][:_MOST_CUTS]:
        reached = set(program.sources)
        for step in steps:
            if not reached.isdisjoint(step.inputs) and step.outputs != (cut,):
                reached.update(step.outputs)
        if reached.isdisjoint(ends):
            cuts.append(cut)
    return min(set(cuts) - program.complex_values(), key=program.size, default=None)


def from_cut(program: Program, cut: int, count: int, weighted: bool) -> Program:
    """The directions are the entries of z, which has the tangent T along those of x.

    Σ (aT)(bT) is a·Gb with G = TᵀT. So one set of tangents starts from the identity, and the other
    from G. Factoring G would halve the work, but fails where T loses rank, as zero weights do.
    It takes the seeds of `all_at_once`, the weights, and one slot of ones for z.
    """
    seeding = _Seeding(program, _numbers(program, program.sources, False), count, weighted)
    out, shape, size = seeding.out, program.shapes[cut], program.size(cut)
    for step in program.between(program.sources, [cut]).steps:
        seeding.advance(step, seeding.tangents)
    entry = plain = out.emit(
        Reshape, [seeding.densely(seeding.tangents[cut], count)], (count, size)
    )
    if seeding.weights is not None:
        labels = (SLOT, "a"), (SLOT,), (SLOT, "a")
        entry = out.emit(Pair, [plain, seeding.weights.value], (count, size), *labels)
    gram = out.emit(Pair, [entry, plain], (size, size), (SLOT, "a"), (SLOT, "b"), ("a", "b"))
    right = {
        cut: SparseTangent(out.emit(Reshape, [gram], (size, *shape)), slots.dense(size, len(shape)))
    }
    left = {cut: SparseTangent(out.fresh((1, *shape)), _numbers(program, [cut], False)[0])}
    seeding.sources.append(left[cut].value)
    seeding.follow(left, right, None)

    def chained(value: int) -> int:
        axes, inner = tuple(range(len(program.shapes[value]))), seeding.densely(left[value], size)
        labels = (SLOT, "a"), ("a", *axes), (SLOT, *axes)
        return out.emit(Pair, [plain, inner], (count, *program.shapes[value]), *labels)

    return seeding.finish({value: chained(value) for value in seeding.wanted})
