"""Second-order rules for softmax, norms, determinants and linear systems."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from derivant._ir.axes import Labels, aligned_axes
from derivant._ir.specs import Array, Shape, Spec, is_complex
from derivant._linear import constants
from derivant._linear.builder import Linear, Operand
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand, value_of


def _kept(shape: Shape, axes: Collection[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _log_normaliser(builder: JetBuilder, x: Jet, weights: Constant, axes: Collection[int]) -> Jet:
    """The derivatives of log Σ exp x, given the softmax. Its value is not filled in."""
    terms = builder.unary(x, weights, weights, x.value)
    value = constants.filled(Spec(_kept(x.shape, axes), builder.dtype), float("nan"))
    total = builder.mapped(terms, lambda part: builder.sum(part, axes), value)
    return builder.with_curvature(total, total, total, -1)


def log_sum_exp(builder: JetBuilder, x: Jet, axes: Collection[int], result: Constant) -> Jet:
    spread = constants.reshaped(result, _kept(x.shape, axes))
    weights = builder.pointwise(lambda xp, x, y: xp.exp(x - y), x.value, spread)
    total = _log_normaliser(builder, x, weights, axes)
    return builder.mapped(total, lambda part: builder.reshape(part, result.shape), result)


def log_softmax(builder: JetBuilder, x: Jet, axis: int, result: Constant) -> Jet:
    weights = builder.pointwise(lambda xp, y: xp.exp(y), result)
    return builder.plus([(x, 1), (_log_normaliser(builder, x, weights, [axis]), -1)], result)


def softmax(builder: JetBuilder, x: Jet, axis: int, result: Constant) -> Jet:
    logarithm = builder.plus([(x, 1), (_log_normaliser(builder, x, result, [axis]), -1)], result)
    return builder.unary(logarithm, result, result, result)


def norm(builder: JetBuilder, x: Jet, axes: Collection[int], result: Constant) -> Jet:
    """The Euclidean norm. At zero it has a zero tangent and, if x moves, no finite Laplacian."""

    def reciprocal(xp: Any, y: Array) -> Array:
        return xp.where(y == 0, 0, 1 / xp.where(y == 0, 1, y))

    length = constants.reshaped(result, _kept(x.shape, axes))
    inverse = builder.pointwise(reciprocal, length)
    unit = builder.pointwise(lambda xp, x, r: x * r, x.value, inverse)
    total = builder.mapped(
        builder.plus([(x, unit)], x.value), lambda part: builder.sum(part, axes), length
    )
    squared_tangent = builder.sum(builder.square(x.tangent, x.tangent), axes)
    kinks = [_infinite_at_zero(builder, squared_tangent, length)]
    if x.laplacian is not None:
        kinks.append(builder.sum(_infinite_at_zero(builder, x.laplacian, length), axes))
    total = total._replace(
        laplacian=builder.total(total.laplacian, builder.times(squared_tangent, inverse), *kinks)
    )
    total = builder.with_curvature(
        total, total, total, builder.pointwise(lambda xp, r: -r, inverse)
    )
    return builder.mapped(total, lambda part: builder.reshape(part, result.shape), result)


def _infinite_at_zero(builder: JetBuilder, laplacian: Linear, length: Constant) -> Linear:
    """Infinite where `length` is zero and `laplacian` is not, and zero elsewhere.

    A product with infinity would also spoil the distance of a point from itself, which stays zero.
    """

    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        x, y = arrays
        kink = (x != 0) & (y == 0)
        return [kink * (x / ~kink)]

    operands: list[Operand] = [laplacian, length]
    axes = aligned_axes(operands, laplacian.shape)
    return builder.native(
        function, operands, [Spec(laplacian.shape, laplacian.dtype)], axes, selects=False
    )[0]


def _inverse(builder: JetBuilder, matrix: Constant, row: int, column: int) -> Constant:
    """With the two axes moved to the end, and then inverted."""
    order = [axis for axis in range(len(matrix.shape)) if axis not in (row, column)] + [row, column]
    spec = Spec(tuple(matrix.shape[axis] for axis in order), builder.dtype_for(matrix))
    return constants.computed(
        lambda xp, a: xp.inverse(xp.permute(a, order)), spec, builder.working(matrix)
    )


def signed_log_determinant(
    builder: JetBuilder, a: Jet, sign: Constant, magnitude: Constant
) -> list[Jet | None]:
    """Of `slogdet`. If log det is u + iθ, the magnitude is u and the sign is exp(iθ)."""
    if not is_complex(a.dtype):
        return [None, _log_determinant(builder, a, magnitude)]
    logarithm = _log_determinant(builder, a, sign)
    real, angle = (
        builder.mapped(logarithm, partial(_component, builder, name), magnitude)
        for name in ("real", "imag")
    )
    first = builder.pointwise(lambda xp, s: 1j * s, sign)
    return [builder.unary(angle, first, builder.pointwise(lambda xp, s: -s, sign), sign), real]


def _component(builder: JetBuilder, name: str, z: Linear) -> Linear:
    def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        return [getattr(arrays[0], name)]

    result = Spec(z.shape, builder.dtype)
    return builder.native(function, [z], [result], aligned_axes([z], z.shape))[0]


def _log_determinant(builder: JetBuilder, a: Jet, result: Constant) -> Jet:
    batch = tuple(range(len(a.shape) - 2))
    inverse = _inverse(builder, a.value, len(batch), len(batch) + 1)
    ij, ji, ik, ki, jk = ((*batch, *labels) for labels in ("ij", "ji", "ik", "ki", "jk"))
    y = builder.mapped(a, lambda part: builder.einsum(part, ij, inverse, ji, batch), result)
    relative = builder.einsum(a.tangent, ij, inverse, jk, ik)
    return y._replace(
        laplacian=builder.total(
            y.laplacian, builder.times(builder.pair(relative, ik, relative, ki, batch), -1)
        )
    )


def solve(
    builder: JetBuilder,
    a: JetOperand,
    matrix: Labels,
    b: JetOperand | None,
    rows: Labels,
    columns: Labels,
    x: Constant,
) -> Jet:
    """x, where the einsum of `a` (`matrix`) and x (`columns`) is `b` (`rows`)."""
    (row,), (column,) = set(matrix) - set(columns), set(matrix) - set(rows)
    inverse = _inverse(builder, value_of(a), matrix.index(row), matrix.index(column))
    labels = (*(label for label in matrix if label not in (row, column)), column, row)

    def solved(given: Linear | None, moved: Linear | None) -> Linear | None:
        rest = builder.total(given, moved and builder.times(moved, -1))
        return rest and builder.einsum(rest, rows, inverse, labels, columns)

    def product(part: Linear | None) -> Linear | None:
        return None if part is None or x.zero else builder.einsum(part, matrix, x, columns, rows)

    a_tangent, a_laplacian = (a.tangent, a.laplacian) if isinstance(a, Jet) else (None, None)
    b_tangent, b_laplacian = (b.tangent, b.laplacian) if isinstance(b, Jet) else (None, None)
    tangent = solved(b_tangent, product(a_tangent)) or builder.zero(x.spec)
    cross = a_tangent and builder.times(builder.pair(a_tangent, matrix, tangent, columns, rows), 2)
    return Jet(x, tangent, solved(b_laplacian, builder.total(product(a_laplacian), cross)))
