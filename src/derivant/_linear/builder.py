"""The vocabulary in which a back end spells its operations as linear steps."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any, TypeAlias

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, Spec, is_inexact, with_size
from derivant._linear import constants
from derivant._linear.constants import Constant
from derivant._linear.steps import (
    Add,
    Axes,
    Einsum,
    Join,
    Native,
    Position,
    Reshape,
    Slice,
    Step,
    Use,
)


class NotLinearError(Exception):
    """An operation is not known to be linear in the cotangent."""


@dataclass(frozen=True)
class Linear:
    """A value that depends on the cotangent: the program's value `root`, times `scale`.

    Elementwise operations only change `scale`. So any activation, however the framework spells
    its derivative, becomes one multiplication.
    """

    root: int
    shape: Shape
    dtype: str
    scale: Constant | None = None
    singular: bool = False
    """Whether `scale` may hold an infinity although f is finite, like that of sqrt at 0."""


Operand: TypeAlias = Linear | Constant


class ProgramBuilder:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.shapes: list[Shape] = []
        self.steps: list[Step] = []
        self.origin: int | None = None
        self.discards = False
        """Whether reverse mode may discard an infinity that another order would turn into NaN."""
        self._singular: set[int] = set()
        self._emitted: dict[Linear, int] = {}
        self._casts: dict[tuple[Constant, str], Constant] = {}

    def source(self, spec: Spec) -> Linear:
        self.shapes.append(spec.shape)
        return Linear(len(self.shapes) - 1, *spec)

    def zero(self, spec: Spec) -> Linear:
        return replace(self._emit(Add, [], spec.shape), dtype=spec.dtype)

    def value(self, x: Linear) -> int:
        """The number of `x` in the program, with its pending scale applied."""
        if x.scale is None:
            return x.root
        if x not in self._emitted:
            axes = tuple(range(len(x.shape)))
            sizes = constants.padded(x.scale.shape, len(axes))
            labels = tuple(axis if sizes[axis] == x.shape[axis] else ~axis for axis in axes)
            weight = Use(constants.reshaped(x.scale, sizes))
            plain = Linear(x.root, x.shape, x.dtype)
            self._emitted[x] = self._emit(Einsum, [plain], x.shape, axes, axes, weight, labels).root
            if x.singular:
                self._singular.add(self._emitted[x])
        return self._emitted[x]

    def number(self, x: Linear) -> int | None:
        """The number of `x` in the program, unless its scale is still pending."""
        return x.root if x.scale is None else self._emitted.get(x)

    def dtype_for(self, *operands: Operand) -> str:
        """The dtype of the constants by which these operands are multiplied."""
        return self.dtype

    def working(self, constant: Constant, dtype: str | None = None) -> Constant:
        """`constant` in the program's precision, or in `dtype`."""
        key = constant, dtype or self.dtype_for(constant)
        if key not in self._casts:
            self._casts[key] = constants.cast(*key)
        return self._casts[key]

    def pointwise_of(self, function: Callable[..., Array], *args: Constant) -> Constant:
        """An elementwise function of constants, in the program's dtype."""
        cast = map(self.working, args)
        return constants.pointwise(lambda xp, *arrays: function(*arrays), self.dtype, *cast)

    def computed_from(
        self, function: Callable[..., Array], shape: Shape, *args: Constant
    ) -> Constant:
        """Any function of constants, whose result has `shape` and the program's dtype."""
        spec = Spec(shape, self.dtype)
        return constants.computed(lambda xp, *arrays: function(*arrays), spec, *args)

    def elementwise(
        self,
        function: Callable[..., Array],
        operands: Sequence[Operand],
        shape: Shape,
        *,
        selects: bool = False,
        bounded: bool = False,
    ) -> Linear:
        """An elementwise function that is linear in its `Linear` operands together.

        Its slope is its own result on ones, so no derivative rule is written here. It `selects`
        if it drops entries whatever they hold, and is `bounded` if its slope is always finite.
        """
        spread = [self.broadcast(x, shape) if isinstance(x, Linear) else x for x in operands]
        varying = [x for x in spread if isinstance(x, Linear)]
        if selects:
            self._discarding(x.root for x in varying)
        divides = not (selects or bounded) and any(isinstance(x, Constant) for x in spread)
        parts, dtype = [], self.dtype_for(*spread)
        for root in dict.fromkeys(x.root for x in varying):
            args = [self._slope(x, root, dtype) for x in spread]
            scale = constants.pointwise(lambda xp, *a: function(*a), dtype, *args)
            singular = divides or any(x.singular for x in varying if x.root == root)
            parts.append(Linear(root, shape, varying[0].dtype, scale, singular))
        return self.add(*parts)

    def times(self, x: Linear, factor: Constant | float) -> Linear:
        if isinstance(factor, Constant):
            return self.elementwise(lambda a, b: a * b, [x, factor], x.shape)
        return x if factor == 1 else self.elementwise(lambda a: a * factor, [x], x.shape)

    def add(self, *terms: Linear) -> Linear:
        by_root: dict[int, list[Linear]] = {}
        for term in terms:
            by_root.setdefault(term.root, []).append(term)
        parts = [reduce(self._add_scales, group) for group in by_root.values()]
        return parts[0] if len(parts) == 1 else self._emit(Add, parts, parts[0].shape)

    def subtract(self, x: Linear, y: Linear) -> Linear:
        return self.add(x, self.times(y, -1))

    def einsum(
        self,
        x: Linear,
        before: Iterable[Hashable],
        weight: Constant,
        labels: Iterable[Hashable],
        after: Iterable[Hashable],
        samples: Position | None = None,
    ) -> Linear:
        """In the program of one sample, `samples` says where they lie in `weight`."""
        before, labels, after = tuple(before), tuple(labels), tuple(after)
        sizes = dict(zip(before + labels, x.shape + weight.shape, strict=True))
        shape = tuple(sizes[label] for label in after)
        use = Use(self.working(weight), samples)
        return self._emit(Einsum, [x], shape, before, after, use, labels)

    def product(
        self, operands: Sequence[Operand], labels: Sequence[Labels], after: Labels
    ) -> Linear:
        """An einsum of two operands, whichever of them is the linear one."""
        first = 0 if isinstance(operands[0], Linear) else 1
        x, weight = operands[first], operands[1 - first]
        assert isinstance(x, Linear) and isinstance(weight, Constant)
        return self.einsum(x, labels[first], weight, labels[1 - first], after)

    def scatter(self, x: Linear, indices: Constant, rows: int, samples: Position | None) -> Linear:
        """The gradient of a table of `rows`, of which `indices` have picked some."""
        axes, count = tuple(range(len(x.shape))), len(indices.shape)
        one_hot = constants.one_hot(indices, rows, self.dtype)
        return self.einsum(
            x, axes, one_hot, (*axes[:count], "row"), ("row", *axes[count:]), samples
        )

    def permute(self, x: Linear, order: Iterable[int]) -> Linear:
        order, axes = tuple(order), tuple(range(len(x.shape)))
        if order == axes:
            return x
        return self._emit(Einsum, [x], tuple(x.shape[axis] for axis in order), axes, order)

    def sum(self, x: Linear, summed: Iterable[int]) -> Linear:
        """The sum over some axes, which stay with size 1."""
        summed, axes = set(summed), tuple(range(len(x.shape)))
        shape = tuple(1 if axis in summed else x.shape[axis] for axis in axes)
        return self._resize(x, shape)

    def mean(self, x: Linear, averaged: Iterable[int]) -> Linear:
        total = self.sum(x, averaged)
        return self.times(total, Spec(total.shape, "").size / max(1, Spec(x.shape, "").size))

    def broadcast(self, x: Linear, shape: Shape) -> Linear:
        return self._resize(self.reshape(x, constants.padded(x.shape, len(shape))), shape)

    def reshape(self, x: Linear, shape: Shape) -> Linear:
        return x if x.shape == shape else self._emit(Reshape, [x], shape)

    def slice(self, x: Linear, axis: int, start: int, size: int) -> Linear:
        if size == x.shape[axis]:
            return x
        self._discarding([self.value(x)])
        return self._emit(Slice, [x], with_size(x.shape, axis, size), axis, start)

    def split(self, x: Linear, axis: int, sizes: Sequence[int]) -> list[Linear]:
        starts = accumulate(sizes, initial=0)
        return [
            self.slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)
        ]

    def unstack(self, x: Linear, axis: int) -> list[Linear]:
        shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        return [self.reshape(part, shape) for part in self.split(x, axis, [1] * x.shape[axis])]

    def pad(self, x: Linear, axis: int, low: int, high: int) -> Linear:
        """Add zeros at both ends of an axis. A negative amount removes entries."""
        x = self.slice(x, axis, max(-low, 0), x.shape[axis] + min(low, 0) + min(high, 0))
        low, high = max(low, 0), max(high, 0)
        if low == high == 0:
            return x
        shape = with_size(x.shape, axis, low + x.shape[axis] + high)
        return self._emit(Join, [x], shape, axis, (low,))

    def concatenate(self, parts: Sequence[Operand], axis: int) -> Linear:
        """Parts that are constants must be zero."""
        starts = list(accumulate((part.shape[axis] for part in parts), initial=0))
        placed = {
            starts[i]: x for i, x in enumerate(parts) if isinstance(x, Linear) and x.shape[axis]
        }
        shape = with_size(parts[0].shape, axis, starts[-1])
        return self._emit(Join, list(placed.values()), shape, axis, tuple(placed))

    def stack(self, parts: Sequence[Operand], axis: int) -> Linear:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        layers = [
            self.reshape(x, shape) if isinstance(x, Linear) else constants.reshaped(x, shape)
            for x in parts
        ]
        return self.concatenate(layers, axis)

    def native(
        self,
        function: Callable[[Sequence[Array], Sequence[Shape]], Sequence[Array]],
        operands: Sequence[Operand],
        outputs: Sequence[Spec],
        axes: Sequence[Labels] | None = None,
        *,
        selects: bool = True,
        **traits: Any,
    ) -> list[Linear]:
        """A linear operation left to the framework, as `function(operands, output_shapes)`.

        `axes` labels the operands and then the outputs, as `Axes` describes.
        """
        varying = [i for i, x in enumerate(operands) if isinstance(x, Linear)]
        fixed = [i for i in range(len(operands)) if i not in varying]
        order = [(varying + fixed).index(i) for i in range(len(operands))]

        def call(
            xp: Any, inputs: Sequence[Array], given: Sequence[Array], shapes: Sequence[Shape]
        ) -> Sequence[Array]:
            arrays = [*inputs, *given]
            return function([arrays[i] for i in order], shapes)

        inputs = tuple(self.value(x) for x in operands if isinstance(x, Linear))
        results = [self.source(spec) for spec in outputs]
        if selects:
            self._discarding(inputs)
        if selects or not self._singular.isdisjoint(inputs):
            self._singular.update(x.root for x in results)
        labelled = None
        if axes is not None:
            parts = [axes[i] for i in varying], [axes[i] for i in fixed], axes[len(operands) :]
            labelled = Axes(*map(tuple, parts))
        self.steps.append(
            Native(
                inputs,
                tuple(x.root for x in results),
                self.origin,
                call,
                tuple(Use(x) for x in operands if isinstance(x, Constant)),
                tuple(operands[i].dtype for i in varying),
                tuple(spec.dtype for spec in outputs),
                labelled,
                **traits,
            )
        )
        return results

    def _emit(self, kind: type[Step], inputs: Sequence[Linear], shape: Shape, *rest: Any) -> Linear:
        values = tuple(map(self.value, inputs))
        result = self.source(Spec(shape, inputs[0].dtype if inputs else self.dtype))
        self.steps.append(kind(values, (result.root,), self.origin, *rest))
        if not self._singular.isdisjoint(values):
            self._singular.add(result.root)
        return result

    def _resize(self, x: Linear, shape: Shape) -> Linear:
        """Sum the axes that shrink to size 1, and broadcast those that grow from it."""
        if x.shape == shape:
            return x
        before = tuple(range(len(shape)))
        after = tuple(axis if x.shape[axis] == shape[axis] else ~axis for axis in before)
        return self._emit(Einsum, [x], shape, before, after)

    def _slope(self, x: Operand, root: int, dtype: str) -> Constant:
        """What stands for `x` when an elementwise function is applied to ones at `root`."""
        if isinstance(x, Constant):
            if x.zero and is_inexact(x.dtype):
                return constants.filled(Spec((), dtype), 0)
            return self.working(x, dtype) if is_inexact(x.dtype) else x
        if x.root == root and x.scale is not None:
            return self.working(x.scale, dtype)
        return constants.filled(Spec((), dtype), float(x.root == root))

    def _add_scales(self, a: Linear, b: Linear) -> Linear:
        dtype = self.dtype_for(a, b)
        slopes = self._slope(a, a.root, dtype), self._slope(b, a.root, dtype)
        scale = constants.pointwise(lambda xp, p, q: p + q, dtype, *slopes)
        return replace(a, scale=scale, singular=a.singular or b.singular)

    def _discarding(self, values: Iterable[int]) -> None:
        self.discards |= not self._singular.isdisjoint(values)


def require_linear(operands: Sequence[Operand], groups: Iterable[Iterable[int]]) -> None:
    """Check an operation that is linear in any one of `groups` of operands, the rest fixed."""
    varying = {i for i, x in enumerate(operands) if isinstance(x, Linear)}
    zero = {i for i, x in enumerate(operands) if isinstance(x, Constant) and x.zero}
    if not any(varying <= group <= varying | zero for group in map(set, groups)):
        raise NotLinearError
