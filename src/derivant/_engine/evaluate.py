"""Running a linear program on many samples and directions at once."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from derivant._backends.arrays import Arrays
from derivant._engine.passes import PassWork, launches
from derivant._engine.scans import run_scan
from derivant._ir.graph import last_uses
from derivant._ir.specs import Array, Shape, along, is_complex, with_size
from derivant._linear import work
from derivant._linear.constants import Constant, ancestry
from derivant._linear.loops import SampleScan
from derivant._linear.program import Program
from derivant._linear.steps import (
    Add,
    Einsum,
    Join,
    Native,
    Pair,
    Position,
    Rearrange,
    Reshape,
    Slice,
    Step,
    Use,
)

_SAMPLE, _DIRECTION = object(), object()
_FEW_FILLED = 4


class Units(NamedTuple):
    """Unit vectors, each times a number, kept as indices so that no identity is multiplied."""

    which: Array
    scale: Array | None = None
    """Samples × directions."""


def _keeps_units(step: Step) -> bool:
    scales = isinstance(step, Einsum) and step.weight is not None and step.before == step.after
    return scales or isinstance(step, Reshape)


class Evaluator:
    """Every value is an array of samples × directions × its own shape.

    The first axis has size 1 until the value meets something that differs between samples.
    """

    def __init__(self, xp: Arrays, program: Program) -> None:
        self.xp, self.program = xp, program
        self.uses = tuple(dict.fromkeys(use for step in program.steps for use in step.uses))
        self._dead = last_uses(program.steps, program.sinks)

    def work(self) -> PassWork:
        """The cost of one unit direction."""
        program, shapes = self.program, self.program.shapes
        units, flops, entries = set(program.sources), 0.0, [1.0]
        for step in program.steps:
            gathers = not units.isdisjoint(step.inputs)
            if gathers and _keeps_units(step):
                units.update(step.outputs)
                continue
            entries.append(work.entries(step, shapes))
            if gathers and work.multiplies_matrices(step, shapes):
                flops += entries[-1]
            else:
                flops += work.flops(step, shapes)
                entries += [program.size(value) for value in step.inputs if value in units]
        entries += [program.size(value) for value in program.sinks if value in units]
        return PassWork(flops, sum(entries), sum(entries), max(entries), launches(program) + 2)

    def __call__(
        self, seeds: Sequence[Array | Units], samples: int, constants: Sequence[Array]
    ) -> list[Array]:
        """Each sink, at its full number of samples. A zero sink gives `None`."""
        values = self._values(seeds, samples, constants)
        return [
            None if sink is None else self._spread(self._dense(values[sink], sink), samples)
            for sink in self.program.sinks
        ]

    def _values(
        self, seeds: Sequence[Array | Units], samples: int, constants: Sequence[Array]
    ) -> dict[int, Any]:
        values = dict(zip(self.program.sources, seeds, strict=True))
        arrays = dict(zip(self.uses, constants, strict=True))
        for step, dead in zip(self.program.steps, self._dead, strict=True):
            results = self._step(step, values, [arrays[use] for use in step.uses], samples)
            values.update(zip(step.outputs, results, strict=True))
            for value in dead:
                values.pop(value, None)
        return values

    def _step(
        self, step: Step, values: dict[int, Any], constants: Sequence[Array], samples: int
    ) -> Sequence[Array | Units]:
        shape = self.program.shapes[step.outputs[0]]
        first = next(values[value] for value in step.inputs if value in values)
        if isinstance(first, Units) and isinstance(step, Reshape):
            return [first]
        if isinstance(first, Units) and isinstance(step, Einsum) and constants:
            return [self._gather(step, first, constants[0])]
        xs = [self._dense(values.get(value), value) for value in step.inputs]
        match step:
            case Einsum():
                return [self._einsum(step, xs[0], constants)]
            case Add():
                return [sum(xs[1:], xs[0])]
            case Reshape():
                return [xs[0].reshape((*xs[0].shape[:2], *shape))]
            case Slice(axis=axis, start=start):
                return [xs[0][along(axis + 2, slice(start, start + shape[axis]))]]
            case Join():
                return [self._join(step, xs, shape)]
            case Pair():
                return [self._pair(step, *xs)]
            case Rearrange():
                return [self._rearranged(step, xs[0]).reshape((*xs[0].shape[:2], *shape))]
        assert isinstance(step, Native)
        return self._native(step, xs, constants, samples)

    def _dense(self, x: Array | Units | None, value: int) -> Array:
        if not isinstance(x, Units):
            return x
        shape = self.program.shapes[value]
        dense = self._one_hot(x.which, prod(shape))[None]
        dense = dense if x.scale is None else dense * x.scale[:, :, None]
        return dense.reshape((*dense.shape[:2], *shape))

    def _one_hot(self, which: Array, size: int) -> Array:
        return self.xp.cast(which[:, None] == self.xp.arange(0, size), self.program.dtype)

    def _spread(self, x: Array, samples: int) -> Array:
        return self.xp.broadcast(x, (samples, *x.shape[1:]))

    def _einsum(self, step: Einsum, x: Array, constants: Sequence[Array]) -> Array:
        x, *constants = self._promoted(x, *constants)
        operands = [(x, (_SAMPLE, _DIRECTION, *step.before))]
        if step.weight is not None and step.weight.samples is None:
            operands.append((constants[0], step.labels))
        elif step.weight is not None:
            if x.shape[0] != constants[0].shape[0]:
                operands = [(x[0], (_DIRECTION, *step.before))]
            operands.append((constants[0], (_SAMPLE, *step.labels)))
        return self._finish(step, operands)

    def _pair(self, step: Pair, a: Array, b: Array) -> Array:
        (a, b), count = self._promoted(a, b), max(len(a), len(b))
        operands = [
            (x, (_SAMPLE, _DIRECTION, *labels))
            if len(x) == count
            else (x[0], (_DIRECTION, *labels))
            for x, labels in ((a, step.left), (b, step.right))
        ]
        return self._finish(step, operands)

    def _promoted(self, *arrays: Array) -> Sequence[Array]:
        """All complex, if one is."""
        dtype = next(filter(is_complex, (self.xp.spec(x).dtype for x in arrays)), None)
        return arrays if dtype is None else [self.xp.cast(x, dtype) for x in arrays]

    def _rearranged(self, step: Rearrange, x: Array) -> Array:
        xp, x = self.xp, x.reshape((*x.shape[:2], -1, step.tail))
        origins = np.full(step.rows, -1)
        origins[step.targets] = step.sources
        filled = int((origins >= 0).sum())
        if filled < len(step.targets) or _FEW_FILLED * filled < step.rows:
            whole = np.array_equal(step.sources, np.arange(x.shape[2]))
            return xp.put(x if whole else xp.take(x, step.sources, 2), step.targets, 2, step.rows)
        taken = xp.take(x, np.maximum(origins, 0), 2)
        return (
            taken if filled == step.rows else xp.where(xp.asarray(origins[:, None] >= 0), taken, 0)
        )

    def _finish(
        self, step: Einsum | Pair, operands: Sequence[tuple[Array, tuple[Any, ...]]]
    ) -> Array:
        """Multiply `operands` into the output of `step`, broadcast over the labels they lack."""
        shape = self.program.shapes[step.outputs[0]]
        present = {label for _, labels in operands for label in labels}
        wanted = (_SAMPLE, _DIRECTION, *step.after)
        y = self.xp.einsum(operands, tuple(label for label in wanted if label in present))
        if len(y.shape) == len(wanted):
            return y
        sizes = iter(y.shape)
        y = y.reshape(tuple(next(sizes) if label in present else 1 for label in wanted))
        return self.xp.broadcast(y, (*y.shape[:2], *shape))

    def _gather(self, step: Einsum, x: Units, weight: Array) -> Array | Units:
        """Unit vectors times a constant: each picks out its part of the constant."""
        assert step.weight is not None
        xp, shape = self.xp, self.program.shapes[step.inputs[0]]
        sizes = {label: size for label, size in zip(step.before, shape, strict=True) if size > 1}
        digits = {label: _digit(x.which, sizes, label) for label in sizes}
        picked = [label for label in step.labels if label in digits]
        rest = [label for label in step.labels if label not in digits]
        weight = weight[None] if step.weight.samples is None else weight
        weight = xp.permute(weight, [0, *(1 + step.labels.index(a) for a in picked + rest)])
        if picked:
            part = weight[(slice(None), *(digits[label] for label in picked))]
        else:
            part = xp.broadcast(weight[:, None], (len(weight), len(x.which), *weight.shape[1:]))
        if x.scale is not None:
            part = part * x.scale.reshape((*x.scale.shape, *(1,) * len(rest)))
        if _keeps_units(step) and prod(part.shape[2:]) == 1:
            return Units(x.which, part.reshape(part.shape[:2]))
        operands = [(part, (_SAMPLE, _DIRECTION, *rest))]
        kept = {label: size for label, size in sizes.items() if label in step.after}
        if kept:
            flat = sum(digits[label] * _stride(kept, label) for label in kept)
            marks = self._one_hot(flat, prod(kept.values())).reshape((-1, *kept.values()))
            operands.append((marks, (_DIRECTION, *kept)))
        return self._finish(step, operands)

    def _join(self, step: Join, xs: Sequence[Array], shape: Shape) -> Array:
        lead = max(x.shape[0] for x in xs), xs[0].shape[1]
        dtype, parts, end = self.xp.spec(xs[0]).dtype, [], 0
        for start, x in [*zip(step.starts, xs, strict=True), (shape[step.axis], None)]:
            if start > end:
                parts.append(
                    self.xp.full(lead + with_size(shape, step.axis, start - end), 0, dtype)
                )
            if x is not None:
                parts.append(self._spread(x, lead[0]))
                end = start + x.shape[2 + step.axis]
        return self.xp.concatenate(parts, 2 + step.axis)

    def _native(
        self, step: Native, xs: Sequence[Array | None], constants: Sequence[Array], samples: int
    ) -> list[Array]:
        xp, shapes = self.xp, self.program.shapes
        split = [use.samples is not None for use in step.uses]
        present = [x for x in xs if x is not None]
        together = step.whole_batch
        count = samples if any(split) or not step.is_divisible else max(x.shape[0] for x in present)
        lead = count, present[0].shape[1]
        inputs = [
            xp.full(lead + shapes[value], 0, dtype)
            if x is None
            else self._spread(x if isinstance(step, SampleScan) else xp.cast(x, dtype), count)
            for x, value, dtype in zip(xs, step.inputs, step.input_dtypes, strict=True)
        ]
        wanted = [shapes[value] for value in step.outputs]
        if together:
            wanted = [whole_shape(s, at, count) for s, at in zip(wanted, together[1], strict=True)]

        def call(*args: Array) -> Sequence[Array]:
            return list(step.call(xp, args[: len(inputs)], args[len(inputs) :], wanted))

        directions = xp.vmap(call, [True] * len(inputs) + [False] * len(constants))
        if isinstance(step, SampleScan):
            results = self._scan(step, inputs, constants)
        elif together:
            merged = [self._merge(x, at) for x, at in zip(inputs, together[0], strict=True)]
            outputs = zip(directions(*merged, *constants), together[1], strict=True)
            results = [
                samples_first(xp, y, at._replace(axis=at.axis + 1), count) for y, at in outputs
            ]
        else:
            results = list(xp.vmap(directions, [True] * len(inputs) + split)(*inputs, *constants))
        pairs = zip(results, step.output_dtypes, strict=True)
        return [
            xp.cast(y, dtype if is_complex(dtype) else self.program.dtype) for y, dtype in pairs
        ]

    def _scan(
        self, step: SampleScan, inputs: Sequence[Array], constants: Sequence[Array]
    ) -> list[Array]:
        body, count = Evaluator(self.xp, step.body), inputs[0].shape[0]

        def run_body(sources: Sequence[Array], arrays: Mapping[Use, Array]) -> list[Array]:
            return body(sources, count, [arrays[use] for use in body.uses])

        return run_scan(self.xp, step, run_body, inputs, constants)

    def _merge(self, x: Array, at: Position) -> Array:
        """From samples × directions × one sample's shape, to directions × the batch's shape."""
        count, directions, *shape = x.shape
        x = x.reshape((count, directions, -1, at.stride(shape)))
        x = self.xp.permute(x, (1, 2, 0, 3))
        return x.reshape((directions, *whole_shape(tuple(shape), at, count)))


def samples_first(xp: Arrays, array: Array, at: Position, count: int) -> Array:
    """From the shape of a batch, to samples × the shape of one."""
    shape = tuple(array.shape)
    local = with_size(shape, at.axis, shape[at.axis] // count)
    outer, inner = local[at.axis] // at.inner, at.inner
    split = array.reshape((*shape[: at.axis], outer, count, inner, *shape[at.axis + 1 :]))
    others = [axis for axis in range(len(shape) + 2) if axis != at.axis + 1]
    return xp.permute(split, [at.axis + 1, *others]).reshape((count, *local))


def whole_shape(local: Shape, at: Position, count: int) -> Shape:
    return with_size(local, at.axis, local[at.axis] * count)


def _stride(sizes: dict[Any, int], label: Any) -> int:
    return prod(list(sizes.values())[list(sizes).index(label) + 1 :])


def _digit(which: Array, sizes: dict[Any, int], label: Any) -> Array:
    return which if len(sizes) == 1 else which // _stride(sizes, label) % sizes[label]


def compute_constants(xp: Arrays, uses: Sequence[Use], slots: Sequence[Array]) -> list[Array]:
    """The whole arrays behind `uses`."""
    known: dict[Constant, Array] = {}
    for constant in ancestry(use.constant for use in uses):
        known[constant] = constant.evaluate(xp, slots, [known[arg] for arg in constant.args])
    return [known[use.constant] for use in uses]


def constants_by_sample(
    xp: Arrays, uses: Sequence[Use], slots: Sequence[Array], count: int
) -> list[Array]:
    """The arrays behind `uses`, as the program of one sample takes them for all `count` at once."""
    return [
        array if use.samples is None else samples_first(xp, array, use.samples, count)
        for use, array in zip(uses, compute_constants(xp, uses, slots), strict=True)
    ]
