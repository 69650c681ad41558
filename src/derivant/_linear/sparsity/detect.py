"""A conservative pattern of a linear program, from its structure alone."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from derivant._ir.axes import Labels
from derivant._ir.graph import last_uses
from derivant._ir.specs import Shape, along, with_size
from derivant._linear.program import Program
from derivant._linear.reach import Bins, Moves, Nested, Pairs, Separable
from derivant._linear.sparsity import nested
from derivant._linear.sparsity.sets import (
    Links,
    Sets,
    TooDenseError,
    Unions,
    empty,
    numbered,
    trimmed,
)
from derivant._linear.steps import Add, Einsum, Join, Native, Reshape, Slice, Step

IndexProbe: TypeAlias = Callable[[Native, Sequence[Shape], Sequence[Shape]], Sequence[Pairs] | None]
"""Given an index map and its shapes: for each output, the entries of all inputs that it reads."""

_DENSE = 0.5
_FEW = 4
"""A value this small says nothing about the density of what follows."""
_NESTED_WORK = 3e7


class Detector:
    def __init__(self, program: Program, unions: Unions, probe: IndexProbe | None = None) -> None:
        self.program, self.unions, self.probe = program, unions, probe
        self.lost: Step | None = None
        """The step that raised the density most."""
        self.blind: list[Native] = []
        """Index maps that were taken to read everything, for want of their indices."""
        self._rise = 0.0

    def run(self, seeds: Sequence[Sets], *, patient: bool) -> list[Sets | None]:
        """The sets of each sink. Unless `patient`, it gives up once all live values are dense."""
        program = self.program
        values = dict(zip(program.sources, seeds, strict=True))
        density = {value: _density(sets) for value, sets in values.items()}
        for step, dead in zip(program.steps, last_uses(program.steps, program.sinks), strict=True):
            try:
                results = self._step(step, [values.get(value) for value in step.inputs])
            except TooDenseError:
                self.lost = step
                raise
            before = max(density.get(value, 0) for value in step.inputs)
            for value, sets in zip(step.outputs, results, strict=True):
                values[value], density[value] = sets, _density(sets)
                if density[value] - before > self._rise:
                    self.lost, self._rise = step, density[value] - before
            for value in dead & values.keys():
                del values[value], density[value]
            rose = not patient and self.lost is step and program.size(step.outputs[0]) > _FEW
            if rose and min(density.values()) >= _DENSE:
                raise TooDenseError
        return [None if sink is None else values[sink] for sink in program.sinks]

    def _step(self, step: Step, inputs: Sequence[Sets | None]) -> Sequence[Sets]:
        shapes = [self.program.shapes[value] for value in step.outputs]
        present = [sets for sets in inputs if sets is not None]
        x, shape, total = present[0], shapes[0], present[0].table.shape[1]
        match step:
            case Add():
                return [self.unions.union(present, shape)]
            case Reshape():
                return [x.reshaped(shape)]
            case Slice(axis=axis, start=start):
                window = along(axis, slice(start, start + shape[axis]))
                return [trimmed(x.viewed(np.broadcast_to(x.which, x.shape)[window]))]
            case Join(axis=axis):
                parts, end = [], 0
                for start, part in [*zip(step.starts, present, strict=True), (shape[axis], None)]:
                    if start > end:
                        parts.append(empty(with_size(shape, axis, start - end), total))
                    if part is not None:
                        parts.append(part)
                        end = start + part.shape[axis]
                return [self.unions.joined(parts, axis)]
            case Einsum():
                return [self._relabelled(x, step.before, step.after, shape)]
        assert isinstance(step, Native)
        filled = [
            sets or empty(self.program.shapes[value], total)
            for sets, value in zip(inputs, step.inputs, strict=True)
        ]
        return self._native(step, filled, shapes)

    def _relabelled(self, x: Sets, before: Labels, after: Labels, shape: Shape) -> Sets:
        """Axes that share a label stay apart, and all others are mixed."""
        kept = [label for label in after if label is not None and label in before]
        mixed = [axis for axis, label in enumerate(before) if label not in kept]
        x = self.unions.over(x, mixed)
        which = x.which.transpose([*map(before.index, kept), *mixed])
        sizes = iter(which.shape)
        return Sets(shape, which.reshape([next(sizes) if a in kept else 1 for a in after]), x.table)

    def _native(self, step: Native, inputs: Sequence[Sets], shapes: list[Shape]) -> list[Sets]:
        if isinstance(step.reach, Separable):
            return [self._separable(step.reach, inputs[0], shapes[0])]
        if (reads := self._pairs(step, [x.shape for x in inputs], shapes)) is not None:
            whiches, table = self.unions.stacked(inputs)
            spread = (np.broadcast_to(w, x.shape) for w, x in zip(whiches, inputs, strict=True))
            which = np.concatenate([part.ravel() for part in spread])
            return [
                self.unions.read(pairs, shape, which, table)
                for pairs, shape in zip(reads, shapes, strict=True)
            ]
        befores = step.axes.inputs if step.axes else [(None,) * len(x.shape) for x in inputs]
        afters = step.axes.outputs if step.axes else [(None,) * len(shape) for shape in shapes]
        return [
            self.unions.union(
                [
                    self._relabelled(x, a, after, shape)
                    for x, a in zip(inputs, befores, strict=True)
                ],
                shape,
            )
            for after, shape in zip(afters, shapes, strict=True)
        ]

    def _pairs(
        self, step: Native, inputs: Sequence[Shape], outputs: Sequence[Shape]
    ) -> Sequence[Pairs] | None:
        if isinstance(step.reach, Nested):
            unions = Unions(_NESTED_WORK + 100 * sum(map(prod, [*inputs, *outputs])))
            try:
                bodies = [self._links(body.program, unions) for body in step.reach.bodies]
                return nested.pairs(step.reach, bodies, inputs, outputs, unions)
            except TooDenseError:
                return None
        if not isinstance(step.reach, Moves) or self.probe is None:
            return None
        self.unions.spend(sum(map(prod, [*inputs, *outputs])))
        pairs = self.probe(step, inputs, outputs)
        if pairs is None:
            self.blind.append(step)
        return pairs

    def _links(self, program: Program, unions: Unions) -> list[Links | None]:
        """For each sink of a nested program, its entries against those of all sources."""
        seeds = numbered_sources([program.shapes[value] for value in program.sources], False)
        probe = self.probe

        def unaided(step: Native, *shapes: Sequence[Shape]) -> Sequence[Pairs] | None:
            # A body's slots are its own, and may differ from trip to trip.
            zeros = all(use.constant.zero for use in step.uses)
            return probe(step, *shapes) if probe and zeros else None

        sinks = Detector(program, unions, unaided).run(seeds, patient=True)
        unions.spend(sum(sets.count for sets in sinks if sets))
        return [sets and sets.table[sets.flat] for sets in sinks]

    def _separable(self, reach: Separable, x: Sets, shape: Shape) -> Sets:
        order = [source for source, _ in reach.axes]
        x = Sets(tuple(x.shape[axis] for axis in order), x.which.transpose(order), x.table)
        spans = [(axis, span) for axis, (_, span) in enumerate(reach.axes) if span is not None]
        # Mixing channels first leaves the least to slide the windows over.
        for axis, span in sorted(spans, key=lambda item: not isinstance(item[1], Bins)):
            if span == Bins(1):
                x = self.unions.over(x, [axis])
            else:
                x = self.unions.along(x, axis, span.pairs(shape[axis], x.shape[axis]), shape[axis])
        return x.spread(shape)


def _density(sets: Sets) -> float:
    return sets.count / max(1, prod(sets.shape) * sets.table.shape[1])


def numbered_sources(shapes: Sequence[Shape], batched: bool) -> list[Sets]:
    """In a batch, every sample's entries get the same numbers."""
    locals_ = [with_size(shape, 0, 1) if batched else shape for shape in shapes]
    starts = np.cumsum([0, *map(prod, locals_)])
    return [
        numbered(shape, start + np.arange(prod(local)).reshape(local), starts[-1])
        for shape, local, start in zip(shapes, locals_, starts, strict=False)
    ]


def matrix_of(sinks: Sequence[Sets], unions: Unions, batched: bool) -> Any:
    """The pattern of one sample, as sinks × sources, if it is within the limit of `unions`."""
    sinks = [unions.over(sets, [0]) if batched else sets for sets in sinks]
    if sum(sets.count for sets in sinks) > unions.most:
        raise TooDenseError
    return sparse.vstack([sets.table[sets.flat] for sets in sinks], "csr")
