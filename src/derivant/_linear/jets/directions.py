"""Giving each tangent of a program its directions: only those that each entry depends on."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, along, squeezed, with_size
from derivant._linear import constants
from derivant._linear.jets import slots
from derivant._linear.jets.slots import SlotIndex
from derivant._linear.steps import (
    Add,
    Einsum,
    Join,
    Native,
    Pair,
    Rearrange,
    Reshape,
    SecondDerivative,
    Slice,
    Step,
)

SLOT = ("slot",)
_FLOPS_PER_MOVE = 32


class SparseTangent(NamedTuple):
    """A value of the new program, with a first axis of slots."""

    value: int
    index: SlotIndex
    pieces: tuple[tuple[int, "SparseTangent"], ...] = ()
    """If it was joined along its last axis: where each part starts, and the part."""


class Directions:
    """Writes steps on tangents into a new program, whose other values keep their numbers."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = list(shapes)
        self.origin: int | None = None
        self.steps: list[Step] = []
        self._placed: dict[Hashable, SparseTangent] = {}

    def fresh(self, shape: Shape) -> int:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def emit(self, kind: type[Step], inputs: Sequence[int], shape: Shape, *rest: Any) -> int:
        self.steps.append(kind(tuple(inputs), (self.fresh(shape),), self.origin, *rest))
        return len(self.shapes) - 1

    def shape(self, x: SparseTangent) -> Shape:
        return self.shapes[x.value][1:]

    def place(self, x: SparseTangent, index: SlotIndex) -> SparseTangent:
        """`x` in the slots of `index`. Repeated directions are added, and missing ones dropped."""
        key = x.value, index.shape, index.tobytes()
        if slots.same(x.index, index):
            return x
        if key not in self._placed:
            moves, shape = slots.moving(x.index, index, self.shape(x)), self.shape(x)
            value = self.emit(Rearrange, [x.value], (len(index), *shape), *moves)
            self._placed[key] = SparseTangent(value, index)
        return self._placed[key]

    def follow(self, step: Step, inputs: Sequence[SparseTangent | None]) -> list[SparseTangent]:
        """A linear step."""
        shape, present = self.shapes[step.outputs[0]], [x for x in inputs if x is not None]
        x = present[0]
        match step:
            case Add():
                return [self._add(present)]
            case Reshape():
                return [self._reshape(x, shape)]
            case Slice(axis=axis, start=start):
                value = self.emit(Slice, [x.value], (len(x.index), *shape), axis + 1, start)
                window = along(axis + 1, slice(start, start + shape[axis]))
                index = x.index[window] if x.index.shape[axis + 1] > 1 else x.index
                return [self._compact(SparseTangent(value, squeezed(index, 1)))]
            case Join():
                return [self._join(step, present, shape)]
            case Einsum():
                return [self._einsum(step, x, shape)]
        assert isinstance(step, Native)
        return self._native(step, inputs)

    def _compact(self, x: SparseTangent) -> SparseTangent:
        """With no direction repeated, and no more slots than it needs."""
        index = slots.union(x.index)
        once = ((index >= 0).sum(0) == (x.index >= 0).sum(0)).all()
        return x if once and len(index) == len(x.index) else self.place(x, index)

    def _common(self, indices: Sequence[SlotIndex]) -> SlotIndex:
        """An index for all of these directions: one of those given, if it will do."""
        widest = max(indices, key=len)
        if all(slots.same(index, widest) for index in indices):
            return widest
        index = slots.union(*indices)
        return widest if slots.same(slots.union(widest), index) else index

    def _add(self, terms: Sequence[SparseTangent]) -> SparseTangent:
        index = self._common([x.index for x in terms])
        values = [self.place(x, index).value for x in terms]
        return SparseTangent(self.emit(Add, values, self.shapes[values[0]]), index)

    def _reshape(self, x: SparseTangent, shape: Shape) -> SparseTangent:
        before, count = self.shape(x), len(x.index)
        pieces: tuple[tuple[int, SparseTangent], ...] = ()
        if x.pieces and shape[-1:] == before[-1:]:
            pieces = tuple(
                (start, self._reshape(part, (*shape[:-1], self.shape(part)[-1])))
                for start, part in x.pieces
            )
        if x.index.size > count:
            slots.limited((count, *shape))
        index = np.broadcast_to(x.index, (count, *before)).reshape(count, *shape)
        return SparseTangent(
            self.emit(Reshape, [x.value], (count, *shape)), squeezed(index, 1), pieces
        )

    def _join(self, step: Join, parts: Sequence[SparseTangent], shape: Shape) -> SparseTangent:
        count, axis = max(len(x.index) for x in parts), step.axis + 1
        small = np.broadcast_shapes(*(with_size(x.index.shape, axis, 1)[1:] for x in parts))
        index = np.full(slots.limited(with_size((count, *small), axis, shape[step.axis])), -1)
        values = []
        for start, x in zip(step.starts, parts, strict=True):
            window = slice(start, start + self.shape(x)[step.axis])
            index[(slice(len(x.index)), *(slice(None),) * step.axis, window)] = x.index
            padded = (count, *self.shape(x))
            whole = len(x.index) == count
            values.append(x.value if whole else self.emit(Join, [x.value], padded, 0, (0,)))
        value = self.emit(Join, values, (count, *shape), axis, step.starts)
        pieces = tuple(zip(step.starts, parts, strict=True)) if axis == len(shape) else ()
        return SparseTangent(value, squeezed(index, 1), pieces)

    def _einsum(self, step: Einsum, x: SparseTangent, shape: Shape) -> SparseTangent:
        before, after = step.before, step.after
        summed = [a for a, label in enumerate(before) if label not in after]
        varying = [axis for axis in summed if x.index.shape[1 + axis] > 1]
        if x.pieces and len(before) - 1 in varying and before[-1] in step.labels:
            return self._add([self._einsum(*self._part(step, *piece), shape) for piece in x.pieces])
        moved: Labels = ()
        if varying:
            # Either the summed axes join the slots, or every entry gets all slots first.
            index, size = slots.across(x.index, varying), prod(self.shape(x))
            count = len(x.index) * prod(self.shape(x)[axis] for axis in varying)
            products = prod(shape) * prod(self.shape(x)[axis] for axis in summed)
            spread = len(index) * (2 * size + products / _FLOPS_PER_MOVE)
            passes = 1 if count == len(index) else 3  # repeated directions must be added up
            if passes * count * prod(shape) <= spread:
                moved = tuple(before[axis] for axis in varying)
            else:
                x = self.place(x, index)
        lead = len(x.index), *(self.shape(x)[before.index(label)] for label in moved)
        labels = (SLOT, *before), (SLOT, *moved, *after), step.weight, step.labels
        value = self.emit(Einsum, [x.value], (*lead, *shape), *labels)
        index = _relabelled(slots.folded(x.index, varying if moved else []), before, after)
        if not moved:
            return SparseTangent(value, index)
        return self._compact(
            SparseTangent(self.emit(Reshape, [value], (len(index), *shape)), index)
        )

    def _part(self, step: Einsum, start: int, x: SparseTangent) -> tuple[Einsum, SparseTangent]:
        """The product of one part of a joined tangent, with its own rows of the weight."""
        assert step.weight is not None
        weight, size = step.weight.constant, self.shape(x)[-1]
        axis = step.labels.index(step.before[-1])
        window = along(axis, slice(start, start + size))
        rows = constants.viewed(weight, with_size(weight.shape, axis, size), lambda w: w[window])
        return replace(step, weight=step.weight._replace(constant=rows)), x

    def _native(self, step: Native, inputs: Sequence[SparseTangent | None]) -> list[SparseTangent]:
        """Run for each slot, once the slots agree along all axes that the step may mix."""
        shapes = [self.shapes[value] for value in step.inputs + step.outputs]
        labels: list[Labels] = [(None,) * len(shape) for shape in shapes]
        if step.axes is not None:
            labels = [*step.axes.inputs, *step.axes.outputs]
        apart = tuple(a for a in labels[0] if a is not None and all(a in some for some in labels))
        labelled = zip(inputs, labels, strict=False)
        common = self._common(
            [_within(x.index, own, apart) for x, own in labelled if x is not None]
        )
        indices = [_relabelled(common, apart, own) for own in labels]
        values = [
            self.fresh((len(common), *shape)) if x is None else self.place(x, index).value
            for x, index, shape in zip(inputs, indices, shapes, strict=False)
        ]
        outputs = tuple(self.fresh((len(common), *shape)) for shape in shapes[len(inputs) :])

        def call(
            xp: Any, inputs: Sequence[Array], given: Sequence[Array], shapes: Sequence[Shape]
        ) -> Sequence[Array]:
            wanted = [shape[1:] for shape in shapes]
            return xp.vmap(
                lambda *xs: list(step.call(xp, xs, given, wanted)), [True] * len(inputs)
            )(*inputs)

        kept = step.constants, step.input_dtypes, step.output_dtypes
        self.steps.append(
            Native(
                tuple(values),
                outputs,
                step.origin,
                call,
                *kept,
                transposable=False,
                work=step.work,
                scratch=step.scratch,
            )
        )
        return list(map(SparseTangent, outputs, indices[len(inputs) :]))

    def pair(
        self, step: Pair, a: SparseTangent, b: SparseTangent, weights: SparseTangent | None
    ) -> None:
        """Only the directions that both tangents have contribute."""
        shared = tuple(label for label in step.left if label in step.right)
        common = min(
            _within(a.index, step.left, shared), _within(b.index, step.right, shared), key=len
        )
        a = self.place(a, _relabelled(common, shared, step.left))
        b = self.place(b, _relabelled(common, shared, step.right))
        left = (SLOT, *step.left)
        if weights is not None:
            factors, labels = self.weights_of(a, weights, step.left)
            a = SparseTangent(
                self.emit(Pair, [a.value, factors], self.shapes[a.value], left, labels, left),
                a.index,
            )
        self.steps.append(
            replace(step, inputs=(a.value, b.value), left=left, right=(SLOT, *step.right))
        )

    def second_derivative(
        self,
        step: SecondDerivative,
        inputs: Sequence[SparseTangent | None],
        weights: SparseTangent | None,
    ) -> None:
        for y, output in zip(self._native(step, inputs), step.outputs, strict=True):
            after = tuple(range(len(self.shape(y))))
            if weights is None:
                self.steps.append(Einsum((y.value,), (output,), step.origin, (SLOT, *after), after))
                continue
            factors, labels = self.weights_of(y, weights, after)
            self.steps.append(
                Pair((y.value, factors), (output,), step.origin, (SLOT, *after), labels, after)
            )

    def weights_of(
        self, x: SparseTangent, weights: SparseTangent, labels: Labels
    ) -> tuple[int, Labels]:
        """The weight of each slot of `x`, and its labels."""
        axes = [axis for axis, size in enumerate(x.index.shape[1:]) if size > 1]
        shape = len(x.index), *(x.index.shape[1 + axis] for axis in axes)
        moves = np.maximum(x.index.ravel(), 0), np.arange(x.index.size), x.index.size, 1
        value = self.emit(Rearrange, [weights.value], shape, *moves)
        return value, (SLOT, *(labels[axis] for axis in axes))


def _relabelled(index: SlotIndex, before: Labels, after: Labels) -> SlotIndex:
    """`index` must not vary along the labels that `after` lacks."""
    kept = [label for label in after if label is not None and label in before]
    moved = np.moveaxis(index, [1 + before.index(a) for a in kept], range(1, 1 + len(kept)))
    sizes = iter(moved.shape[1:])
    return moved.reshape(len(index), *(next(sizes) if label in kept else 1 for label in after))


def _within(index: SlotIndex, labels: Labels, kept: Labels) -> SlotIndex:
    """An index over the labels `kept`, with the directions of all entries along the others."""
    others = [axis for axis, label in enumerate(labels) if label not in kept]
    return _relabelled(slots.across(index, others), labels, kept)
