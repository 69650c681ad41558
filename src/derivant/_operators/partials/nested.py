"""Operators by Jacobians of Jacobians, for a function that terms cannot stand for.

It is slow, but follows whatever reverse mode does, and refuses what that would silently lose.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from derivant._backends.operators import Traced
from derivant._ir.differential import Differential, MultiIndex, combined, order_of
from derivant._ir.specs import Array
from derivant._operators.jacobian import jacobian_of
from derivant._operators.partials.traced import NoProgram
from derivant._operators.subject import Subject
from derivant._staging.partials import require_nestable

Known = dict[MultiIndex, Sequence[Array]]


def by_nested_jacobians(
    subject: Subject, obstacle: NoProgram, operators: Sequence[Differential]
) -> tuple[list[list[Array]], Any]:
    """For each operator, the real parts of its result; and all the leaves of f(x)."""
    require_nestable(subject.call, operators, obstacle.why)
    indices: set[MultiIndex] = {()}
    for index in (index for operator in operators for index, _ in operator.terms):
        while index not in indices:
            indices.add(index)
            index = _parent(index)
    order = max(map(order_of, indices))
    known, (leaves, _) = _up_to(subject, obstacle.function, sorted(indices), order, subject.point)
    if obstacle.is_pure:
        # In JAX, the value that a `custom_vjp` gives under differentiation has lost its rule.
        known[()] = obstacle.function(subject.point)[0]
    results = []
    for operator in operators:
        parts = [subject.xp.full(y.shape, 0, subject.xp.spec(y).dtype) for y in known[()]]
        for index, coefficient in operator.terms:
            parts = [y + coefficient * term for y, term in zip(parts, known[index], strict=True)]
        results.append(parts)
    return results, leaves


def _parent(index: MultiIndex) -> MultiIndex:
    return combined(index, ((index[-1][0], 1),), -1)


def _up_to(
    subject: Subject,
    function: Traced,
    indices: Sequence[MultiIndex],
    order: int,
    point: Sequence[Array],
) -> tuple[Known, Any]:
    """The derivatives up to `order`, and what else `function` gives."""
    if not order:
        parts, rest = function(point)
        return {(): parts}, rest
    highest = [index for index in indices if order_of(index) == order]
    parents = sorted(set(map(_parent, highest)))

    def lower(point: Sequence[Array]) -> tuple[list[Sequence[Array]], Any]:
        known, rest = _up_to(subject, function, indices, order - 1, point)
        return [known[index] for index in parents], (known, rest)

    J = jacobian_of(subject.with_function(lower, point))
    known, rest = J.aux
    columns = sorted({index[-1][0] for index in highest})
    products = {
        column: J @ list(map(partial(_unit, subject, column), range(len(point))))
        for column in columns
    }
    found = {index: products[index[-1][0]][parents.index(_parent(index))] for index in highest}
    return known | found, rest


def _unit(subject: Subject, column: int, leaf: int) -> Array:
    xp, side = subject.xp, subject.layout(subject.inputs).inputs
    is_there = xp.arange(side.offsets[leaf], side.offsets[leaf + 1]) == column
    shape, dtype = subject.inputs.specs[leaf]
    return xp.broadcast(xp.cast(is_there, dtype).reshape(side.shapes[leaf]), shape)
