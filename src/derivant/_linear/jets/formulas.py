"""Second-order rules for softmax, norms, determinants and linear systems."""

from collections.abc import Collection, Sequence
from typing import Any

from derivant._ir.axes import Labels, aligned_axes
from derivant._ir.specs import Array, Shape, Spec
from derivant._linear import constants
from derivant._linear.builder import Linear, Operand
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand, value_of


def _kept(shape: Shape, axes: Collection[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _log_normaliser(j: JetBuilder, x: Jet, weights: Constant, axes: Collection[int]) -> Jet:
    """The derivatives of log Σ exp x, given the softmax. Its value is not filled in."""
    terms = j.unary(x, weights, weights, x.value)
    value = constants.filled(Spec(_kept(x.shape, axes), j.dtype), float("nan"))
    total = j.mapped(terms, lambda part: j.sum(part, axes), value)
    return j.bent(total, total, total, -1)


def log_sum_exp(j: JetBuilder, x: Jet, axes: Collection[int], result: Constant) -> Jet:
    spread = constants.reshaped(result, _kept(x.shape, axes))
    weights = j.pointwise(lambda xp, x, y: xp.exp(x - y), x.value, spread)
    total = _log_normaliser(j, x, weights, axes)
    return j.mapped(total, lambda part: j.reshape(part, result.shape), result)


def log_softmax(j: JetBuilder, x: Jet, axis: int, result: Constant) -> Jet:
    weights = j.pointwise(lambda xp, y: xp.exp(y), result)
    return j.plus([(x, 1), (_log_normaliser(j, x, weights, [axis]), -1)], result)


def softmax(j: JetBuilder, x: Jet, axis: int, result: Constant) -> Jet:
    logarithm = j.plus([(x, 1), (_log_normaliser(j, x, result, [axis]), -1)], result)
    return j.unary(logarithm, result, result, result)


def norm(j: JetBuilder, x: Jet, axes: Collection[int], result: Constant) -> Jet:
    """The Euclidean norm. At zero its slope is zero, and its bend is not finite if x moves."""

    def reciprocal(xp: Any, y: Array) -> Array:
        return xp.where(y == 0, 0, 1 / xp.where(y == 0, 1, y))

    length = constants.reshaped(result, _kept(x.shape, axes))
    inverse = j.pointwise(reciprocal, length)
    unit = j.pointwise(lambda xp, x, r: x * r, x.value, inverse)
    total = j.mapped(j.plus([(x, unit)], x.value), lambda part: j.sum(part, axes), length)
    speed = j.sum(j.square(x.slope, x.slope), axes)
    kinks = [_infinite_at_zero(j, speed, length)]
    if x.bend is not None:
        kinks.append(j.sum(_infinite_at_zero(j, x.bend, length), axes))
    total = total._replace(bend=j.total(total.bend, j.times(speed, inverse), *kinks))
    total = j.bent(total, total, total, j.pointwise(lambda xp, r: -r, inverse))
    return j.mapped(total, lambda part: j.reshape(part, result.shape), result)


def _infinite_at_zero(j: JetBuilder, bend: Linear, length: Constant) -> Linear:
    """Infinite where `length` is zero and `bend` is not, and zero elsewhere.

    A product with infinity would also spoil the distance of a point from itself, which stays zero.
    """

    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        x, y = arrays
        kink = (x != 0) & (y == 0)
        return [kink * (x / ~kink)]

    operands: list[Operand] = [bend, length]
    axes = aligned_axes(operands, bend.shape)
    return j.native(function, operands, [Spec(bend.shape, bend.dtype)], axes, selects=False)[0]


def _inverse(j: JetBuilder, matrix: Constant, row: int, column: int) -> Constant:
    """With the two axes moved to the end, and then inverted."""
    order = [axis for axis in range(len(matrix.shape)) if axis not in (row, column)] + [row, column]
    spec = Spec(tuple(matrix.shape[axis] for axis in order), j.dtype)
    return constants.computed(
        lambda xp, a: xp.inverse(xp.permute(a, order)), spec, j.working(matrix)
    )


def log_determinant(j: JetBuilder, a: Jet, result: Constant) -> Jet:
    batch = tuple(range(len(a.shape) - 2))
    inverse = _inverse(j, a.value, len(batch), len(batch) + 1)
    ij, ji, ik, ki, jk = ((*batch, *labels) for labels in ("ij", "ji", "ik", "ki", "jk"))
    y = j.mapped(a, lambda part: j.einsum(part, ij, inverse, ji, batch), result)
    relative = j.einsum(a.slope, ij, inverse, jk, ik)
    return y._replace(bend=j.total(y.bend, j.times(j.pair(relative, ik, relative, ki, batch), -1)))


def solve(
    j: JetBuilder,
    a: JetOperand,
    matrix: Labels,
    b: JetOperand | None,
    rows: Labels,
    columns: Labels,
    x: Constant,
) -> Jet:
    """x, where the einsum of `a` (`matrix`) and x (`columns`) is `b` (`rows`)."""
    (row,), (column,) = set(matrix) - set(columns), set(matrix) - set(rows)
    inverse = _inverse(j, value_of(a), matrix.index(row), matrix.index(column))
    labels = (*(label for label in matrix if label not in (row, column)), column, row)

    def solved(given: Linear | None, moved: Linear | None) -> Linear | None:
        rest = j.total(given, moved and j.times(moved, -1))
        return rest and j.einsum(rest, rows, inverse, labels, columns)

    def product(part: Linear | None) -> Linear | None:
        return None if part is None or x.zero else j.einsum(part, matrix, x, columns, rows)

    slopes, bends = zip(
        *(y[1:] if isinstance(y, Jet) else (None, None) for y in (a, b)), strict=True
    )
    slope = solved(slopes[1], product(slopes[0])) or j.zero(x.spec)
    cross = slopes[0] and j.times(j.pair(slopes[0], matrix, slope, columns, rows), 2)
    return Jet(x, slope, solved(bends[1], j.total(product(bends[0]), cross)))
