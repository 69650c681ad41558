"""Following the points of a batch through terms.

Where the points lie in a term is one number, their *stride*: entry k of the flattened term belongs
to point (k // stride) % count. A reshape leaves it as it is.
"""

from collections.abc import Collection, Hashable, Sequence
from math import prod

from derivant._ir.axes import Labels, aligned_axes
from derivant._ir.functions import FUNCTIONS
from derivant._ir.specs import Shape, Spec, with_size
from derivant._ir.terms import TRANSPARENT, Term, depending_on, in_order, operation_of

Strides = Sequence[int | None]
"""`None` for an array that belongs to no one point."""


def leading_stride(term: Term) -> int:
    return prod(term.spec.shape[1:])


def axis_of(shape: Shape, stride: int, count: int) -> tuple[int, int] | None:
    """The axis that holds the points, and their stride along it."""
    step = 1
    for axis in reversed(range(len(shape))):
        if stride and stride % step == 0 and step * shape[axis] % (stride * count) == 0:
            return (axis, stride // step) if shape[axis] else None
        step *= shape[axis] or 1
    return None


def with_count(spec: Spec, stride: int, count: int, new_count: int) -> Spec:
    place = axis_of(spec.shape, stride, count)
    assert place is not None
    size = spec.shape[place[0]] // count * new_count
    return Spec(with_size(spec.shape, place[0], size), spec.dtype)


def labels_of(operation: Term) -> Sequence[Labels] | None:
    """The axes that an operation keeps apart, as in `axes.py`."""
    op, rank = operation.op, len(operation.spec.shape)
    if op == "call":
        return operation.attr.axes
    if op == "transpose":
        return [tuple(range(rank)), operation.attr]
    if op in FUNCTIONS or op in (*TRANSPARENT, "broadcast", "partial"):
        return aligned_axes([x.spec for x in operation.args], operation.spec.shape)
    return None


def strides_behind(term: Term, stride: int, count: int) -> Strides | None:
    """Of the operands and then the results of its operation, if that keeps the points apart."""
    if (place := axis_of(term.spec.shape, stride, count)) is None:
        return None
    if term.op == "reshape":
        return [stride, stride] if axis_of(term.args[0].spec.shape, stride, count) else None
    operation, result = (term.args[0], term.attr) if term.op == "pick" else (term, 0)
    if (labels := labels_of(operation)) is None:
        return None
    axis, inner = place
    label: Hashable = labels[len(operation.args) + result][axis]
    if label is None:
        return None
    results = operation.attr.specs if term.op == "pick" else [term.spec]
    strides: list[int | None] = []
    for spec, own in zip([*(x.spec for x in operation.args), *results], labels, strict=True):
        axes = [i for i, other in enumerate(own) if other == label]
        if len(axes) > 1 or any(spec.shape[i] != term.spec.shape[axis] for i in axes):
            return None
        strides.append(inner * prod(spec.shape[axes[0] + 1 :]) if axes else None)
    return strides


def where_points_may_mix(
    outputs: Sequence[Term], variables: Collection[Term], count: int
) -> Term | None:
    """An operation by which one point's output may have a derivative in another point, if any.

    The outputs and the variables have the points on their first axis.
    """
    if count < 2:
        return None
    moving = depending_on(variables, in_order(outputs))
    pending = [(y, leading_stride(y)) for y in outputs if y in moving and y.spec.size]
    seen = set(pending)
    while pending:
        term, stride = pending.pop()
        operation = operation_of(term)
        strides = None if term in variables else strides_behind(term, stride, count)
        if strides is None:
            if term in variables and stride == leading_stride(term):
                continue
            return operation
        for x, own in zip(operation.args, strides, strict=False):
            if x in moving and x.spec.size:
                if own is None or (x in variables and own != leading_stride(x)):
                    return operation
                if (x, own) not in seen:
                    seen.add((x, own))
                    pending.append((x, own))
    return None
