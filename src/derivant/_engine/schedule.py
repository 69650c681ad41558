"""Turning networks into instructions, with equal work done once and chunk-free work hoisted."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from derivant._backends.arrays import Arrays
from derivant._engine.lookups import Alignment, coincidences, indices_of, look_up
from derivant._engine.network import Block, Factor, Index, Label, Lookup, Summand, extent, new_index
from derivant._engine.ordering import Product
from derivant._engine.passes import NumberedPass, PassWork, Pull
from derivant._ir.specs import Array, Shape, itemsize, tiniest, with_size, working_dtype
from derivant._linear.constants import Constant, ancestry
from derivant._linear.steps import Use

Dims = tuple[Label | None, ...]
"""A label for each axis of an array; `None` for an axis of size 1."""


class Frame(NamedTuple):
    """What an instruction may read, besides its arguments."""

    xp: Arrays
    slots: Sequence[Array]
    pull: Pull
    chunk: Mapping[Label, int]

    def shape(self, dims: Dims) -> Shape:
        return tuple(1 if label is None else self.chunk.get(label, label.size) for label in dims)


@dataclass(frozen=True, eq=False)
class Instruction:
    run: Callable[..., Any]
    """`run(frame, *arguments)`."""
    inputs: tuple[int, ...]
    dims: Dims = ()
    entries: float = 1
    """The entries that it writes for each point of `dims`: none for a view."""
    summed: Index = ()
    work: PassWork | None = None
    elementwise: bool = False
    source: bool = False
    """Whether it is a view of a whole constant, which a loop slices and need not compute."""
    extent: float = 1
    """The entries that a reader finds for each point of `dims`."""


@dataclass
class Schedule:
    """The instructions for some summands, given which labels a loop runs over."""

    looped: frozenset[Label]
    dtype: str
    instructions: list[Instruction] = field(default_factory=list)
    in_loop: list[bool] = field(default_factory=list)
    results: list[tuple[int, Index]] = field(default_factory=list)
    """For each summand, the instruction that gives its product of factors, and its labels."""
    _known: dict[Hashable, int] = field(default_factory=dict)
    _wholes: dict[Constant, int] = field(default_factory=dict)

    def add(self, summand: Summand, products: Sequence[Product]) -> None:
        factors = summand.network.factors
        if not factors:
            one = Instruction(lambda frame: frame.xp.full((), 1, self.dtype), ())
            self.results.append((self._emit("one", one), ()))
            return
        made: list[tuple[int, Index]] = []

        def operand(number: int) -> tuple[int, Index]:
            if number < len(factors):
                return self._factor(factors[number]), factors[number].labels
            return made[number - len(factors)]

        for operands, labels in products:
            first = operands[0]
            if len(operands) == 1 and first < len(factors) and factors[first].squared:
                made.append((self._sum_of_squares(factors[first], labels), labels))
            else:
                made.append((self._product(list(map(operand, operands)), labels), labels))
        self.results.append(made[-1])

    def varies(self, value: int) -> bool:
        """Whether a value differs from chunk to chunk."""
        return self.in_loop[value] or not self.looped.isdisjoint(self.instructions[value].dims)

    def _emit(self, key: Hashable, instruction: Instruction) -> int:
        # Arrays are positional, so labels matter only by size, unless the loop runs over them.
        dims = tuple(a if a is None or a in self.looped else a.size for a in instruction.dims)
        key = key, instruction.inputs, dims
        if key not in self._known:
            self._known[key] = len(self.instructions)
            self.instructions.append(instruction)
            self.in_loop.append(
                not instruction.source
                and (
                    any(map(self.varies, instruction.inputs))
                    or not self.looped.isdisjoint(instruction.dims)
                )
            )
        return self._known[key]

    def _whole(self, root: Constant) -> int:
        for constant in ancestry([root], self._wholes):
            size = prod(constant.shape) * itemsize(constant.dtype) / itemsize(self.dtype)
            instruction = Instruction(
                lambda frame, *args, c=constant: c.evaluate(frame.xp, frame.slots, args),
                tuple(self._wholes[arg] for arg in constant.args),
                entries=0 if constant.view else size,
                elementwise=constant.pointwise,
                extent=size,
            )
            self._wholes[constant] = self._emit(constant, instruction)
        return self._wholes[root]

    def _constant(self, root: Constant, axes: Sequence[Index]) -> int:
        """A constant with one axis for each label. Pointwise ones are computed chunk by chunk."""
        values: dict[Constant, int] = {}
        for constant in ancestry([root], pointwise_only=True):
            dims = tuple(
                label if size > 1 else None
                for size, index in zip(constant.shape, axes, strict=True)
                for label in index
            )
            if constant.pointwise:
                instruction = Instruction(
                    lambda frame, *args, c=constant, d=dims: c.evaluate(
                        frame.xp, (), args, frame.shape(d)
                    ),
                    tuple(values[arg] for arg in constant.args),
                    dims,
                    entries=0 if constant.view else 1,
                    elementwise=True,
                )
            elif constant.by_rows and self._loops_over_rows_only(constant, axes):
                instruction = self._rows(constant, axes[0], dims)
            else:
                shape = tuple(1 if label is None else label.size for label in dims)
                instruction = Instruction(
                    lambda frame, array, s=shape: array if array.shape == s else array.reshape(s),
                    (self._whole(constant),),
                    dims,
                    entries=0,
                    source=True,
                )
            values[constant] = self._emit(("labelled", constant), instruction)
        return values[root]

    def _loops_over_rows_only(self, constant: Constant, axes: Sequence[Index]) -> bool:
        rows, *others = (self.looped.intersection(index) for index in axes)
        return bool(rows) and not any(others) and extent(axes[0]) == constant.shape[0]

    def _rows(self, constant: Constant, rows: Index, dims: Dims) -> Instruction:
        """A chunk of a constant that is computed row by row."""
        (argument,) = constant.args
        rest = argument.shape[1:]
        axes = [new_index("inner", ("row", axis), size) for axis, size in enumerate(rest)]

        def run(frame: Frame, array: Array) -> Array:
            count = prod(frame.shape(rows))
            shape = count, *constant.shape[1:]
            result = constant.evaluate(frame.xp, (), [array.reshape((count, *rest))], shape)
            return result.reshape(frame.shape(dims))

        return Instruction(run, (self._constant(argument, [rows, *axes]),), dims)

    def _use(self, use: Use, samples: Index) -> int:
        """A constant as a pass takes it."""
        constant, position = use
        if position is None:
            return self._whole(constant)
        axis, count = position.axis, prod(label.size for label in samples)
        local = with_size(constant.shape, axis, constant.shape[axis] // count)
        axes = [new_index("inner", ("use", i), size) for i, size in enumerate(local)]
        outer = new_index("inner", "outer", local[axis] // position.inner)
        axes[axis] = outer + samples + new_index("inner", "inner", position.inner)
        dims = [label for index in axes for label in index]
        order = sorted(range(len(dims)), key=lambda i: dims[i] not in samples)
        moved = order != sorted(order)

        def samples_first(frame: Frame, array: Array) -> Array:
            return (frame.xp.permute(array, order) if moved else array).reshape((-1, *local))

        value = self._constant(constant, axes)
        instruction = Instruction(samples_first, (value,), tuple(dims), entries=int(moved))
        return self._emit(("use", position), instruction)

    def _pass(self, of: NumberedPass, numbers: Constant, samples: Index, directions: Index) -> int:
        inputs = [self._constant(numbers, [directions])]
        inputs += [self._use(use, samples) for use in of.uses]

        def run(frame: Frame, which: Array, *constants: Array) -> Sequence[Array]:
            return of.run(frame.pull, prod(frame.shape(samples)), which.reshape(-1), constants)

        dims = samples + directions
        return self._emit(of, Instruction(run, tuple(inputs), dims, of.work.entries, work=of.work))

    def _block(self, block: Block, axes: Sequence[Index]) -> int:
        key, dtype = (block.of, block.numbers, axes[0], axes[1]), self.dtype
        if key not in self._known:
            self._known[key] = self._pass(*key)
        value = self._known[key]
        dims = tuple(label for index in axes for label in index)

        def pick(frame: Frame, results: Sequence[Array]) -> Array:
            return frame.xp.cast(results[block.result], dtype).reshape(frame.shape(dims))

        return self._emit(block, Instruction(pick, (value,), dims, entries=0))

    def _factor(self, factor: Factor) -> int:
        dims, source = factor.labels, factor.source
        if factor.lookup is not None:
            value = self._lookup(factor, factor.lookup)
        elif isinstance(source, Block):
            value = self._block(source, factor.axes)
        else:
            value = self._constant(source, factor.axes)
        if factor.minus is not None:
            spread = tuple(label if label in factor.minus.labels else None for label in dims)

            def subtract(frame: Frame, array: Array, other: Array) -> Array:
                return array - other.reshape(frame.shape(spread))

            inputs = value, self._factor(factor.minus)
            value = self._emit("minus", Instruction(subtract, inputs, dims, elementwise=True))
        if factor.squared:
            value = self._emit("square", Instruction(_square, (value,), dims, elementwise=True))
        return value

    def _lookup(self, factor: Factor, lookup: Lookup) -> int:
        dims, (label, indices) = factor.labels, lookup
        table, read = replace(factor, lookup=None), look_up
        if (others := indices_of(table)) is not None:
            table, read = others, coincidences
        alignment = Alignment(table.labels, indices.labels, label, dims, self.dtype)

        def run(frame: Frame, *arrays: Array) -> Array:
            return read(frame.xp, alignment, *arrays)

        inputs = self._factor(table), self._factor(indices)
        return self._emit(alignment, Instruction(run, inputs, dims, entries=2, elementwise=True))

    def _sum_of_squares(self, factor: Factor, result: Index) -> int:
        """For the guard, as `_square` and a sum would give it, but with no array of full size."""
        pattern = tuple(range(len(factor.labels)))
        wanted = tuple(map(factor.labels.index, result))
        axes = tuple(axis for axis in pattern if axis not in wanted)
        order = [sorted(wanted).index(axis) for axis in wanted]

        def run(frame: Frame, array: Array) -> Array:
            xp, array = frame.xp, frame.xp.stop_gradient(array)
            squares = xp.einsum([(array, pattern)] * 2, wanted)
            # Each entry may have lost up to the least normal number.
            lost = prod(array.shape[axis] for axis in axes) * tiniest(self.dtype)
            nonzero = xp.any_nonzero(array, axes) if axes else array != 0
            return squares + xp.cast(xp.permute(nonzero, order), self.dtype) * lost

        summed = tuple(factor.labels[axis] for axis in axes)
        inputs = (self._factor(replace(factor, squared=False)),)
        return self._emit(("squares", wanted), Instruction(run, inputs, result, 2, summed))

    def _product(self, operands: Sequence[tuple[int, Index]], result: Index) -> int:
        labels = dict.fromkeys(label for _, index in operands for label in index)
        number = {label: position for position, label in enumerate(labels)}
        patterns = tuple(tuple(number[label] for label in index) for _, index in operands)
        wanted = tuple(number[label] for label in result)
        summed = tuple(label for label in labels if label not in result)

        def run(frame: Frame, *arrays: Array) -> Array:
            return frame.xp.einsum(list(zip(arrays, patterns, strict=True)), wanted)

        # A product of matrices, or of a matrix and a vector, needs no temporary of full size.
        sets = [set(index) for _, index in operands]
        elementwise = not summed or all(index == set(labels) for index in sets)
        inputs = tuple(value for value, _ in operands)
        entries = int(len(operands) > 1 or bool(summed))
        instruction = Instruction(run, inputs, result, entries, summed, elementwise=elementwise)
        return self._emit((patterns, wanted), instruction)


def _square(frame: Frame, array: Array) -> Array:
    """For the guard. The least normal number is added, so that what underflows still shows."""
    array, dtype = frame.xp.stop_gradient(array), frame.xp.spec(array).dtype
    return array * array + frame.xp.cast(array != 0, dtype) * tiniest(working_dtype(dtype))
