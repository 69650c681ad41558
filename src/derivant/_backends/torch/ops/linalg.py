"""Matrix products, linear systems and decompositions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from derivant._backends.torch.ops.matrix_functions import lu_solve, solve
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.axes import Labels, Shaped, aligned_axes, leading_axes, product_axes
from derivant._ir.operations import EITHER, FIRST, AnyCall, Facts, LinearSystem
from derivant._ir.specs import Array, Shape, Spec
from derivant._linear.builder import Linear
from derivant._linear.jets import formulas
from derivant._linear.jets.builder import Jet
from derivant._linear.jets.rules import AlsoComplex, JetCall
from derivant._linear.rules import LinearCall


def _multiply_adds(call: AnyCall) -> list[int]:
    return [*call.shape, call.inputs[-2].shape[-1]]


def _product(labels: Sequence[Labels], call: LinearCall) -> Linear:
    return call.builder.product(call.inputs, labels[:2], labels[2])


def _product_of_jets(labels: Sequence[Labels], call: JetCall) -> Jet:
    left, right, after = labels
    return call.builder.contract(call.inputs[-2], left, call.inputs[-1], right, after, call.result)


def _product_plus_term(labels: Sequence[Labels], call: JetCall) -> Jet:
    product = _product_of_jets(labels, call)
    return call.builder.plus([(product, call["alpha"]), (call["self"], call["beta"])], call.result)


def _product_axes(labels: Sequence[Labels], call: AnyCall) -> list[Labels]:
    *operands, result = labels
    added = aligned_axes(call.inputs[:-2], call.shape)[:-1]
    names: dict[Hashable, Hashable] = dict(enumerate(result))
    renamed = [tuple(map(names.get, own)) for own in added]
    return [*renamed, *product_axes(operands, result)]


def _declare_product(name: str, subscripts: str, plus_term: str = "") -> None:
    """`plus_term` names the operator that also adds a multiple of its first argument."""
    labels = [tuple(part) for part in subscripts.replace("->", ",").split(",")]
    facts = Facts(any_strides=True, drops=False, bounded=True, multiply_adds=_multiply_adds)
    facts = replace(facts, apart=partial(_product_axes, labels))
    linear = replace(facts, linear_in=EITHER, real_only=True, lowering=partial(_product, labels))
    FACTS.declare(name, linear, expansion=AlsoComplex(partial(_product_of_jets, labels)))
    FACTS.declare(plus_term, facts, expansion=AlsoComplex(partial(_product_plus_term, labels)))


_declare_product("mm", "ij,jk->ik", "addmm")
_declare_product("bmm", "bij,bjk->bik", "baddbmm")
_declare_product("mv", "ij,j->i", "addmv")
_declare_product("dot", "i,i->")


def _across_vectors(call: AnyCall) -> list[Labels]:
    mixed = call["dim"] % len(call.shape)
    labels = aligned_axes(call.inputs, call.shape)
    return [tuple(None if label == mixed else label for label in some) for some in labels]


FACTS.declare("linalg_cross", linear_in=EITHER, apart=_across_vectors, drops=False, bounded=True)


def _is_vector(a: Shaped, b: Shaped) -> bool:
    """Whether `linalg.solve` takes `b` for vectors, and not for matrices."""
    return len(b.shape) == 1 or b.shape == a.shape[:-1]


def _solve(
    call: LinearCall, solver: Callable[..., Tensor], *, takes_vectors: bool = False
) -> Linear:
    """The solution, which is the first result. It keeps the systems of a batch apart."""
    b, result = call.x, call.outputs[0]
    a = next(x for x in call.inputs if x is not b)
    inner = 1 if takes_vectors and _is_vector(a, b) else 2
    if inner == 1:
        # Whether `b` counts as vectors must not depend on the size of a chunk.
        b = call.builder.reshape(b, (*b.shape, 1))
    operands = [b if x is call.x else x for x in call.inputs]
    batch = result.shape[: len(result.shape) - inner]
    solution = Spec((*batch, *b.shape[-2:]), result.dtype)

    def labels(x: Shaped) -> Labels:
        own = 1 if x is call["pivots"] else 2
        return (*aligned_axes([Spec(x.shape[:-own], x.dtype)], batch)[0], *(None,) * own)

    def run(arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
        return [solver(*arrays)]

    axes = [*map(labels, operands), labels(solution)]
    (x,) = call.builder.native(run, operands, [solution], axes, work=a.shape[-1])
    return call.builder.reshape(x, result.shape)


def _triangular_solve(call: LinearCall) -> Linear:
    op = call.op
    return _solve(call, lambda *arrays: op(*arrays)[0])


def _general_system(call: AnyCall) -> LinearSystem:
    left, is_vector = call["left"], _is_vector(call["A"], call["B"])

    def on_matrices(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
        if is_vector:
            return function(a, b[..., None])[..., 0]
        return function(a, b) if left else function(a.mT, b.mT).mT

    def solved(a: Tensor, b: Tensor) -> Tensor:
        # With the whole batch, `b` cannot be mistaken for vectors.
        return torch.linalg.solve_ex(a, b.expand(*call.shape[: -1 if is_vector else -2], -1, -1))[0]

    return LinearSystem(
        0, 1, partial(on_matrices, torch.matmul), lambda side, x, a, b: on_matrices(solved, a, side)
    )


def _triangular_system(call: AnyCall) -> LinearSystem:
    op, left, offset = call.op, call["left"], int(call["unitriangular"])

    def multiply(a: Tensor, x: Tensor) -> Tensor:
        a = a.triu(offset) if call["upper"] else a.tril(-offset)
        return a @ x if left else x @ a

    return LinearSystem(0, 1, multiply, lambda side, x, a, b: op(a, side)[0])


_INVERSE = LinearSystem(0, None, torch.matmul, lambda side, inverse, a: inverse @ side)
_IN_RIGHT_HAND_SIDE = Facts(linear_in=(("B",),))
FACTS.declare(
    "linalg_solve_triangular",
    _IN_RIGHT_HAND_SIDE,
    lowering=_triangular_solve,
    system=_triangular_system,
    drops=False,
)
FACTS.declare("cholesky_solve", linear_in=FIRST, lowering=_triangular_solve)
FACTS.declare("_linalg_check_errors", only_validates=True)


@FACTS.lowering("linalg_lu_solve", _IN_RIGHT_HAND_SIDE, false_under_vmap=True)
def _factored_solve(call: LinearCall) -> Linear:
    return _solve(call, partial(lu_solve, left=call["left"], adjoint=call["adjoint"]))


def _batch_of_matrices(call: AnyCall) -> list[Labels] | None:
    return leading_axes(call.arrays, len(call.inputs[0].shape) - 2)


# Only what always has a rule keeps axes apart. PyTorch's own derivatives of `solve` and `det` call
# `lu_solve`, which is false under `vmap`.
@FACTS.expansion("_linalg_slogdet", drops=False, apart=_batch_of_matrices)
@AlsoComplex
def _log_determinant(call: JetCall) -> list[Jet | None]:
    """Its other results are the factors of the matrix."""
    sign, magnitude = call.outputs[:2]
    return [*formulas.signed_log_determinant(call.builder, call["A"], sign, magnitude), None, None]


@FACTS.expansion(
    "linalg_inv_ex", drops=False, apart=_batch_of_matrices, system=lambda call: _INVERSE
)
@AlsoComplex
def _solution(call: JetCall) -> Jet | None:
    a, b, x = call["A"], call["B"], call.result
    is_vector = b is not None and _is_vector(a, b)
    batch = tuple(range(len(x.shape) - (1 if is_vector else 2)))
    broadcasts = (b or a).shape != x.shape or a.shape[:-2] not in ((), x.shape[: len(batch)])
    if call["left"] is False or broadcasts:
        return None
    matrix, rest = (*batch[: len(a.shape) - 2], "i", "j"), () if is_vector else ("k",)
    return formulas.solve(call.builder, a, matrix, b, (*batch, "i", *rest), (*batch, "j", *rest), x)


@FACTS.lowering(
    "_linalg_solve_ex",
    _IN_RIGHT_HAND_SIDE,
    expansion=_solution,
    drops=False,
    system=_general_system,
)
def _general_solve(call: LinearCall) -> list[Linear | None]:
    """Its other results are the factors of the matrix."""
    solver = partial(solve, left=call["left"])
    return [_solve(call, solver, takes_vectors=True), None, None, None]


# Complex vectors have derivatives only as part of a result that ignores their phase.
FACTS.declare(
    "linalg_eig _linalg_eigh _linalg_svd", has_false_gradient=lambda call: not call.is_real
)
