"""Labels that say which axes an operation keeps apart.

There is one label for each axis of each operand, and then of each result. The operation treats the
entries along a labelled axis separately, and takes any size there. `None` is an axis along which
it may mix entries. A label that no result has is summed over.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol, TypeAlias

from derivant._ir.specs import Shape

Labels: TypeAlias = tuple[Hashable, ...]


class Shaped(Protocol):
    """A spec, or anything that stands for an array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


def other_axes(rank: int, mixed: Iterable[int]) -> Labels:
    """For one array, every axis but the `mixed` ones."""
    unlabelled = {axis % max(rank, 1) for axis in mixed}
    return tuple(None if axis in unlabelled else axis for axis in range(rank))


def aligned_axes(operands: Sequence[Shaped], shape: Shape) -> list[Labels]:
    """Of an elementwise operation whose operands are broadcast to `shape`."""
    axes = range(len(shape))
    labels: list[Labels] = [
        tuple(
            axis if size == shape[axis] else None
            for axis, size in zip(axes[len(shape) - len(x.shape) :], x.shape, strict=True)
        )
        for x in operands
    ]
    return [*labels, tuple(axes)]


def mixing_along(operands: Sequence[Shaped], shape: Shape, mixed: Iterable[int]) -> list[Labels]:
    """Of an operation with one result, which mixes only along some axes of full-rank operands."""
    rank = len(shape)
    full = [x.shape for x in operands if len(x.shape) == rank]
    uneven = [axis for axis in range(rank) if any(other[axis] != shape[axis] for other in full)]
    labels = other_axes(rank, [*mixed, *uneven])
    return [labels if len(x.shape) == rank else (None,) * len(x.shape) for x in operands] + [labels]


def without_axes(larger: Shaped, smaller: Shaped, mixed: Iterable[int]) -> tuple[Labels, Labels]:
    """Of two arrays. The second lacks the `mixed` axes of the first, or has other sizes there."""
    labels = other_axes(len(larger.shape), mixed)
    if len(smaller.shape) == len(labels):
        return labels, labels
    return labels, tuple(label for label in labels if label is not None)


def product_axes(operands: Sequence[Labels], result: Labels) -> list[Labels]:
    """Of a contraction with these subscripts."""
    return [*(tuple(x if x in result else None for x in own) for own in operands), result]


def leading_axes(arrays: Sequence[Shaped], count: int) -> list[Labels] | None:
    """Of an operation that keeps the first `count` axes of all its arrays apart, if they agree."""
    shapes = [x.shape for x in arrays]
    if any(len(shape) < count or shape[:count] != shapes[0][:count] for shape in shapes):
        return None
    return [other_axes(len(shape), range(count, len(shape))) for shape in shapes]
