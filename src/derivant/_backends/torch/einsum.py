"""An einsum of one or two tensors that copies as little as it can."""

from collections.abc import Hashable, Sequence
from math import prod

import torch
from torch import Tensor

from derivant._graph.steps import Labels


def einsum(operands: Sequence[tuple[Tensor, Labels]], result: Labels) -> Tensor:
    if len(operands) == 1:
        return _arrange(*_reduce(*operands[0], result), result)
    (a, left), (b, right) = operands
    a, left = _reduce(a, left, (*right, *result))
    b, right = _reduce(b, right, (*left, *result))
    summed = [label for label in left if label not in result]
    if not summed:
        return _multiply(_arrange(a, left, result), _arrange(b, right, result))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    if not rows and not columns:
        order = (*batch, *summed)
        product = _arrange(a, left, order) * _arrange(b, right, order)
        return product.sum(tuple(range(len(batch), len(order))))
    if rows and columns and result.index(columns[0]) < result.index(rows[0]):
        a, left, rows, b, right, columns = b, right, columns, a, left, rows

    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))

    def matrix(x: Tensor, labels: Labels, *groups: list[Hashable]) -> Tensor:
        groups = groups if batch else groups[1:]
        ordered = _arrange(x, labels, tuple(label for group in groups for label in group))
        return ordered.reshape([prod(sizes[label] for label in group) for group in groups])

    product = matrix(a, left, batch, rows, summed) @ matrix(b, right, batch, summed, columns)
    order = (*batch, *rows, *columns)
    return _arrange(product.view([sizes[label] for label in order]), order, result)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """A product that is laid out in the order of its axes, ready for a matrix product."""
    size = prod(map(max, a.shape, b.shape))
    a, b = (x.contiguous() if x.numel() < size else x for x in (a, b))
    return torch.mul(a, b)


def _reduce(x: Tensor, labels: Labels, kept: Labels) -> tuple[Tensor, Labels]:
    """Take the diagonal of each repeated label, and sum over the labels that are not kept."""
    while len(set(labels)) < len(labels):
        second = next(i for i, label in enumerate(labels) if label in labels[:i])
        first = labels.index(labels[second])
        x = x.diagonal(0, first, second)
        labels = (*(v for i, v in enumerate(labels) if i not in (first, second)), labels[first])
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    if axes:
        x = x.squeeze(axes) if all(x.shape[axis] == 1 for axis in axes) else x.sum(axes)
        labels = tuple(label for label in labels if label in kept)
    return x, labels


def _arrange(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    """A view with axes in `order`, of size 1 for the labels that `x` lacks."""
    if labels == order:
        return x
    axes = [labels.index(label) for label in order if label in labels]
    x = x if axes == sorted(axes) else x.permute(axes)
    if len(axes) == len(order):
        return x
    sizes = iter(x.shape)
    return x.view([next(sizes) if label in labels else 1 for label in order])
