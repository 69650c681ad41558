"""An einsum of one or two tensors that copies as little as it can."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from derivant._ir.axes import Labels
from derivant._ir.specs import Shape

_Moves = list[Callable[[Tensor], Tensor]]
_WORTH_A_BATCH = 32 * 32
_SHORT_AXIS = 4096


def einsum(operands: Sequence[tuple[Tensor, Labels]], result: Labels) -> Tensor:
    signature = tuple([(labels, x.shape) for x, labels in operands])
    return _compile(signature, result)(*[x for x, _ in operands])


@lru_cache(maxsize=4096)
def _compile(operands: tuple[tuple[Labels, Shape], ...], result: Labels) -> Callable[..., Tensor]:
    sizes = {a: n for labels, shape in operands for a, n in zip(labels, shape, strict=True)}
    if len(operands) == 1:
        moves, labels = _reduce(operands[0][0], result, sizes)
        moves += _arrange(labels, result)
        return lambda x: _apply(moves, x)

    (left, _), (right, _) = operands
    (first, left), (second, right) = (
        _reduce(left, (*right, *result), sizes),
        _reduce(right, (*left, *result), sizes),
    )
    summed = tuple(label for label in left if label not in result)
    if summed and not all(label in left and label in right for label in result):
        return _matrix_product((first, left), (second, right), summed, result, sizes)

    order = result + summed
    first += _arrange(left, order)
    second += _arrange(right, order)
    # The product is laid out like its operands. Making the small ones contiguous leaves it
    # ready for a matrix product, which would otherwise copy it.
    for moves, labels in (first, left), (second, right):
        if prod(sizes[a] for a in order if a not in labels) > 1:
            moves.append(Tensor.contiguous)
    axes = tuple(range(len(result), len(order)))
    if axes:
        same = operands[0] == operands[1]

        def dot(a: Tensor, b: Tensor) -> Tensor:
            if same and a is b:
                return _sum_of_squares(_apply(first, a), axes)
            return (_apply(first, a) * _apply(second, b)).sum(axes)

        return dot
    return lambda a, b: _apply(first, a) * _apply(second, b)


def _sum_of_squares(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Without a temporary of full size where that is safe.

    A norm has no derivative at zero, and adds less accurately than `sum` does along a long axis.
    """
    if (
        not x.is_complex()
        and x.stride(-1) == 1
        and x.shape[-1] <= _SHORT_AXIS
        and not (x.requires_grad and torch.is_grad_enabled())
    ):
        x = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (x * x).sum(axes)


def _matrix_product(
    a: tuple[_Moves, Labels],
    b: tuple[_Moves, Labels],
    summed: Labels,
    result: Labels,
    sizes: dict[Hashable, int],
) -> Callable[[Tensor, Tensor], Tensor]:
    (first, left), (second, right) = a, b
    last = next(label for label in reversed(result) if (label in left) != (label in right))
    if last in left:
        swapped = _matrix_product(b, a, summed, result, sizes)
        return lambda a, b: swapped(b, a)

    def size(labels: Labels) -> int:
        return prod(sizes[label] for label in labels)

    batch = tuple(label for label in result if label in left and label in right)
    rows = tuple(label for label in result if label not in right)
    columns = tuple(label for label in result if label not in left)
    # If the result interleaves the two, as in W @ X[b], looping over b avoids transposing it.
    split = len(result) - len(rows) - 1
    looped = next((i for i in range(1, split + 1) if result[i : i + len(rows)] == rows), 0)
    if rows and looped and not batch and size(result[looped:]) >= _WORTH_A_BATCH:
        batch, columns = columns[:looped], columns[looped:]
        first += _arrange(left, rows + summed)
        first.append(lambda x: x.reshape(size(rows), -1).expand(size(batch), -1, -1))
    else:
        first += _matrices(left, batch, rows, summed, sizes=sizes)
    second += _matrices(right, batch, summed, columns, sizes=sizes)
    order = batch + rows + columns
    shape = [sizes[label] for label in order]
    after: _Moves = [lambda x: x.view(shape), *_arrange(order, result)]
    multiply = torch.bmm if batch else torch.mm
    return lambda a, b: _apply(after, multiply(_apply(first, a), _apply(second, b)))


def _matrices(labels: Labels, *groups: Labels, sizes: dict[Hashable, int]) -> _Moves:
    groups = groups if groups[0] else groups[1:]
    moves = _arrange(labels, tuple(label for group in groups for label in group))
    shape = [prod(sizes[label] for label in group) for group in groups]
    if any(len(group) != 1 for group in groups):
        moves.append(lambda x: x.reshape(shape))
    return moves


def _apply(moves: _Moves, x: Tensor) -> Tensor:
    for move in moves:
        x = move(x)
    return x


def _reduce(labels: Labels, kept: Labels, sizes: dict[Hashable, int]) -> tuple[_Moves, Labels]:
    """Take the diagonal of each repeated label, and sum over the labels that are not kept."""
    moves: _Moves = []
    while len(set(labels)) < len(labels):
        second = next(i for i, label in enumerate(labels) if label in labels[:i])
        pair = labels.index(labels[second]), second
        moves.append(lambda x, pair=pair: x.diagonal(0, *pair))  # type: ignore[misc]
        labels = (*(a for i, a in enumerate(labels) if i not in pair), labels[second])
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    if axes:
        trivial = all(sizes[labels[axis]] == 1 for axis in axes)
        moves.append(lambda x: x.squeeze(axes) if trivial else x.sum(axes))
    return moves, tuple(label for label in labels if label in kept)


def _arrange(labels: Labels, order: Labels) -> _Moves:
    """To a view with axes in `order`, of size 1 for the labels that are missing."""
    axes = [labels.index(label) for label in order if label in labels]
    moves: _Moves = [] if axes == sorted(axes) else [lambda x: x.permute(axes)]
    index = tuple(slice(None) if label in labels else None for label in order)
    if len(axes) < len(order):
        moves.append(lambda x: x[index])
    return moves
