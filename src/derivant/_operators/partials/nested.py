"""Operators by Jacobians of Jacobians, for a function that terms cannot stand for.

It is slow, but follows whatever reverse mode does, and refuses what that would silently lose.
"""

from collections.abc import Sequence

from derivant._backends.operators import Trace
from derivant._ir.differential import Differential, MultiIndex, combined, order_of
from derivant._ir.specs import Array
from derivant._operators.jacobian import jacobian_from
from derivant._operators.second.nested import no_second_derivative
from derivant._operators.subject import Subject, WrongFrameworkError
from derivant._staging.differentiator import require_nestable
from derivant._util.errors import DerivantError

Known = dict[MultiIndex, Sequence[Array]]


def by_nested_jacobians(
    subject: Subject, trace: Trace, operators: Sequence[Differential], why: str
) -> list[list[Array]]:
    """For each operator, the floating leaves of its result."""
    require_nestable(subject.call, operators, why)
    indices: set[MultiIndex] = {()}
    for index in (index for operator in operators for index, _ in operator.terms):
        while index not in indices:
            indices.add(index)
            index = _parent(index)
    order = max(map(order_of, indices))
    known = _up_to(subject, trace, sorted(indices), order, subject.point) if order else {}
    terms = {index: subject.floating_leaves(parts) for index, parts in known.items()}
    # Not the value that has been differentiated, which in JAX has lost the rule of a `custom_vjp`.
    _, (leaves, _) = trace.again(subject.point, trace.closure)
    terms[()] = [leaves[position] for position in subject.outputs.positions]
    results = []
    for operator in operators:
        total = [subject.xp.full(spec.shape, 0, spec.dtype) for spec in subject.outputs.specs]
        for index, coefficient in operator.terms:
            total = [y + coefficient * term for y, term in zip(total, terms[index], strict=True)]
        results.append(total)
    return results


def _parent(index: MultiIndex) -> MultiIndex:
    return combined(index, ((index[-1][0], 1),), -1)


def _up_to(
    subject: Subject,
    trace: Trace,
    indices: Sequence[MultiIndex],
    order: int,
    point: Sequence[Array],
) -> Known:
    """The derivatives up to `order`, in real parts."""
    if not order:
        return {(): trace.again(point, trace.closure)[0]}
    highest = [index for index in indices if order_of(index) == order]
    parents = sorted(set(map(_parent, highest)))

    def lower(point: Sequence[Array]) -> tuple[list[Sequence[Array]], Known]:
        known = _up_to(subject, trace, indices, order - 1, point)
        return [known[index] for index in parents], known

    inner = subject.with_function(lower, point)
    try:
        J = jacobian_from(inner, trace.linearize(inner, point))
        # Not products with unit vectors, whose zeros may meet an infinite slope in another column.
        matrix = J.dense()
    except (DerivantError, WrongFrameworkError, MemoryError):
        raise
    except Exception as error:  # a custom rule is the user's code, and may raise anything
        if order == 1 or not trace.ran:
            raise
        raise no_second_derivative(subject.call, error, None) from error
    rows = inner.layout(inner.outputs).outputs
    if subject.batch is None:
        matrix = matrix[None]
    columns = {
        column: inner.outputs.split(matrix[:, :, column], rows)
        for column in sorted({index[-1][0] for index in highest})
    }
    found = {index: columns[index[-1][0]][parents.index(_parent(index))] for index in highest}
    return J.aux | found
