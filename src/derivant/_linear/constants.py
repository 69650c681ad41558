"""Recipes for the constants of a linear program. They hold no array, so they can be cached."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from derivant._ir.specs import Array, Shape, Spec


@dataclass(frozen=True, eq=False)
class Constant:
    """Either the array in a slot, or `compute(backend, *args)` broadcast to `shape`."""

    shape: Shape
    dtype: str
    slot: int | None = None
    compute: Callable[..., Array] | None = None
    args: tuple["Constant", ...] = ()
    pointwise: bool = False
    """Whether a slice can be computed from slices of `args`, which then have the same rank."""
    view: bool = False
    """Whether it takes no memory of its own."""
    zero: bool = False
    bundle: bool = False
    """Whether it is a list of arrays, of as many bytes in all: see `computed_together`."""
    by_rows: bool = False
    """Whether a slice along the first axis can be computed from that slice of its one argument."""
    indices: "Constant | None" = None
    """Set for one-hot rows: where each has its one. An index out of range gives a row of zeros."""

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def evaluate(
        self, xp: Any, slots: Sequence[Array], args: Sequence[Array], shape: Shape | None = None
    ) -> Array:
        """The array, given those of `args`. For slices of them, give the `shape` of the slice."""
        if self.slot is not None:
            return xp.asarray(slots[self.slot])
        assert self.compute is not None
        if self.bundle:
            return self.compute(xp, *args)
        return xp.broadcast(self.compute(xp, *args), self.shape if shape is None else shape)


def computed(compute: Callable[..., Array], spec: Spec, *args: Constant) -> Constant:
    return Constant(*spec, compute=compute, args=args)


def computed_together(
    compute: Callable[..., Sequence[Array]], specs: Sequence[Spec], *args: Constant
) -> list[Constant]:
    """The results of one call, which is made once however many of them are read."""
    size = sum(spec.nbytes for spec in specs)
    bundle = Constant((size,), "uint8", compute=compute, args=args, bundle=True)
    return [
        Constant(*spec, compute=lambda xp, arrays, i=i: arrays[i], args=(bundle,), view=True)
        for i, spec in enumerate(specs)
    ]


def pointwise(compute: Callable[..., Array], dtype: str, *args: Constant) -> Constant:
    shape = tuple(np.broadcast_shapes(*(arg.shape for arg in args)))
    aligned = tuple(reshaped(arg, padded(arg.shape, len(shape))) for arg in args)
    return Constant(shape, dtype, compute=compute, args=aligned, pointwise=True)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def reshaped(constant: Constant, shape: Shape) -> Constant:
    if constant.shape == shape:
        return constant
    return viewed(constant, shape, lambda array: array.reshape(shape))


def viewed(constant: Constant, shape: Shape, view: Callable[..., Array]) -> Constant:
    return Constant(
        shape,
        constant.dtype,
        compute=lambda xp, array: view(array),
        args=(constant,),
        view=True,
        zero=constant.zero,
    )


def cast(constant: Constant, dtype: str) -> Constant:
    if constant.dtype == dtype:
        return constant
    return pointwise(lambda xp, array: xp.cast(array, dtype), dtype, constant)


def filled(spec: Spec, value: float) -> Constant:
    def compute(xp: Any) -> Array:
        return xp.full((), value, spec.dtype)

    return Constant(*spec, compute=compute, pointwise=True, view=True, zero=value == 0)


def counting(size: int, start: int = 0) -> Constant:
    return computed(lambda xp: xp.arange(start, start + size), Spec((size,), "int64"))


def fixed(array: Any) -> Constant:
    """A NumPy array that is part of the structure, such as a colouring."""
    array = array if array.dtype == bool else array.astype("int32")
    return computed(lambda xp: xp.asarray(array), Spec(array.shape, str(array.dtype)))


def shifted_identity(rows: int, columns: int, shift: int, dtype: str) -> Constant:
    """Ones where `column == row + shift`. It is pointwise, so it is never held whole in a loop."""
    down = reshaped(counting(rows, shift), (rows, 1))
    return pointwise(lambda xp, i, j: xp.cast(i == j, dtype), dtype, down, counting(columns))


def in_range(indices: Array, size: int) -> Array:
    return (indices >= 0) & (indices < size)


def one_hot(indices: Constant, size: int, dtype: str) -> Constant:
    """It is formed only by a reader that has no use for `indices`."""
    down = reshaped(indices, (*indices.shape, 1))
    rows = pointwise(lambda xp, i, j: xp.cast(i == j, dtype), dtype, down, counting(size))
    return replace(rows, indices=indices)


def ancestry(
    roots: Iterable[Constant], known: Container[Constant] = (), *, pointwise_only: bool = False
) -> list[Constant]:
    """`roots` and what they are computed from, each after its arguments."""
    order: dict[Constant, None] = {}
    stack = [(root, False) for root in roots]
    while stack:
        constant, ready = stack.pop()
        if ready:
            order[constant] = None
        elif constant not in order and constant not in known:
            stack.append((constant, True))
            if constant.pointwise or not pointwise_only:
                stack.extend((arg, False) for arg in constant.args)
    return list(order)
