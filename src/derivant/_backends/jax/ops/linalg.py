"""Matrix products, linear systems and decompositions."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp

from derivant._backends.jax.core import internals
from derivant._backends.jax.ops import solvers
from derivant._backends.jax.ops.table import FACTS
from derivant._ir.axes import Labels, leading_axes, product_axes
from derivant._ir.operations import EITHER, AnyCall, Facts, LinearSystem
from derivant._ir.specs import Array, Shape
from derivant._linear.builder import Linear, NotLinearError, require_linear
from derivant._linear.constants import Constant
from derivant._linear.jets import formulas
from derivant._linear.jets.builder import Jet
from derivant._linear.jets.rules import AlsoComplex, JetCall
from derivant._linear.reach import Bins, Separable
from derivant._linear.rules import LinearCall


def _product_labels(
    params: dict[str, Any], shapes: Sequence[Shape]
) -> tuple[Labels, Labels, Labels]:
    """Of the two operands of a `dot_general`, and of its result."""
    summed, batch = params["dimension_numbers"]
    shared = {pair: position for position, pair in enumerate(zip(*batch, strict=True))}
    shared |= {pair: ~position for position, pair in enumerate(zip(*summed, strict=True))}
    labels = []
    for side, shape in enumerate(shapes):
        named = {pair[side]: label for pair, label in shared.items()}
        labels.append(tuple(named.get(axis, (side, axis)) for axis in range(len(shape))))
    free = [label for some in labels for label in some if isinstance(label, tuple)]
    return labels[0], labels[1], (*range(len(batch[0])), *free)


def _product_terms(call: AnyCall) -> list[int]:
    summed = call["dimension_numbers"][0][0]
    return [*call.shape, *(call.inputs[0].shape[axis] for axis in summed)]


def _product_axes(call: AnyCall) -> list[Labels]:
    *operands, result = _product_labels(call.op.params, [x.shape for x in call.inputs])
    return product_axes(operands, result)


@AlsoComplex
def _product_of_jets(call: JetCall) -> Jet:
    a, b = call.inputs
    left, right, after = _product_labels(call.op.params, [a.shape, b.shape])
    return call.builder.contract(a, left, b, right, after, call.result)


@FACTS.lowering(
    "dot_general",
    linear_in=EITHER,
    real_only=True,
    drops=False,
    bounded=True,
    apart=_product_axes,
    multiply_adds=_product_terms,
    expansion=_product_of_jets,
)
def _product(call: LinearCall) -> Linear:
    left, right, after = _product_labels(call.op.params, [x.shape for x in call.inputs])
    return call.builder.product(call.inputs, [left, right], after)


def _batch_of_matrices(call: AnyCall) -> list[Labels] | None:
    return leading_axes(call.arrays, len(call.inputs[0].shape) - 2)


FACTS.declare("lu", apart=_batch_of_matrices, drops=False)
FACTS.declare("_slogdet_small_jvp", drops=False)
FACTS.declare("cholesky eigh qr svd", apart=_batch_of_matrices)


@AlsoComplex
def _log_determinant(call: JetCall) -> list[Jet | None]:
    (a,) = call.inputs
    assert isinstance(a, Jet)
    return formulas.signed_log_determinant(call.builder, a, *call.outputs)


_SLOGDET, _SLOGDET_OF_LAST_AXES = Facts(drops=False), Facts(drops=False, expansion=_log_determinant)


@FACTS.by_arguments("_slogdet_jvp")
def _signed_log_determinant(op: Any) -> Facts:
    """`vmap` may put the batch among the matrix axes. The body then begins with a transpose."""
    body = internals.opened(op.params["call_jaxpr"])[0]
    first = body.eqns[0]
    is_direct = first.primitive.name == "lu" and list(first.invars) == list(body.invars)
    return _SLOGDET_OF_LAST_AXES if is_direct else _SLOGDET


def _triangular_system(call: AnyCall) -> LinearSystem:
    op, offset = call.op, int(call["unit_diagonal"])

    def multiply(a: Array, x: Array) -> Array:
        a = jnp.tril(a, -offset) if call["lower"] else jnp.triu(a, offset)
        a = a.mT if call["transpose_a"] else a
        a = a.conj() if call["conjugate_a"] else a
        return jnp.matmul(*((a, x) if call["left_side"] else (x, a)), precision="highest")

    return LinearSystem(0, 1, multiply, lambda side, x, a, b: op(a, side)[0])


@FACTS.lowering(
    "triangular_solve",
    linear_in=((1,),),
    apart=_batch_of_matrices,
    drops=False,
    system=_triangular_system,
)
def _triangular_solve(call: LinearCall) -> list[Linear]:
    return call.native(work=call.inputs[0].shape[-1])


def _direct_solve(params: dict[str, Any]) -> tuple[Labels, Labels, Labels] | None:
    """The labels of the matrix, the right-hand side and the solution, for JAX's own LU solver."""
    matvec, lengths = params["jaxprs"].matvec, params["const_lengths"]
    if not solvers.is_lu(params) or lengths.matvec != 1:
        return None
    jaxpr = internals.opened(matvec)[0]
    product, *rest = jaxpr.eqns
    operands, given = list(product.invars), list(jaxpr.invars)
    if product.primitive.name != "dot_general" or operands not in (given, given[::-1]):
        return None
    left, right, rows = _product_labels(product.params, [v.aval.shape for v in operands])
    matrix, columns = (left, right) if operands == given else (right, left)
    for eqn in rest:
        if eqn.primitive.name == "transpose":
            rows = tuple(rows[axis] for axis in eqn.params["permutation"])
        elif eqn.primitive.name != "reduce_sum" or eqn.params["axes"]:
            return None
    square = len(set(matrix) - set(rows)) == len(set(matrix) - set(columns)) == 1
    return (matrix, rows, columns) if square else None


@AlsoComplex
def _solution_of_jets(call: JetCall) -> Jet | None:
    if (labels := _direct_solve(call.op.params)) is None:
        return None
    (matrix, rows, columns), a, b = labels, call.inputs[0], call.inputs[-1]
    return formulas.solve(call.builder, a, matrix, b, rows, columns, call.result)


def _reach(params: dict[str, Any]) -> Separable | None:
    """An entry of a solution reads the whole of its own right-hand side, and no other."""
    if (labels := _direct_solve(params)) is None:
        return None
    _, rows, columns = labels
    (mixed,) = (axis for axis, label in enumerate(rows) if label not in columns)
    return Separable(
        tuple((rows.index(label), None) if label in rows else (mixed, Bins(1)) for label in columns)
    )


def _direct_system(call: AnyCall) -> LinearSystem | None:
    op = call.op
    if (labels := _direct_solve(op.params)) is None:
        return None
    numbers = {label: i for i, label in enumerate(dict.fromkeys(labels[0] + labels[2]))}
    matrix, rows, columns = ([numbers[label] for label in some] for some in labels)
    return LinearSystem(
        0,
        len(call.inputs) - 1,
        lambda a, x: jnp.einsum(a, matrix, x, columns, rows, precision="highest"),
        lambda side, x, *operands: op(*operands[:-1], side)[0],
    )


@FACTS.lowering(
    "custom_linear_solve", expansion=_solution_of_jets, drops=False, system=_direct_system
)
def _linear_solve(call: LinearCall) -> list[Linear]:
    fixed = sum(call["const_lengths"])
    require_linear(call.inputs, [range(fixed, len(call.inputs))])
    if len(call.outputs) != len(call.inputs) - fixed:
        raise NotLinearError
    matrix = max((prod(x.shape) for x in call.inputs if isinstance(x, Constant)), default=1)
    return call.native(
        transposable=solvers.is_lu(call.op.params),
        work=1 + matrix / max(1, prod(call.shape)),
        reach=_reach(call.op.params),
    )
