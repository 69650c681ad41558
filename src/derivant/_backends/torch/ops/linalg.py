"""Matrix products, linear systems and decompositions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from derivant._backends.torch.ops.table import FACTS
from derivant._ir.axes import Labels
from derivant._ir.operations import EITHER, AnyCall, Facts
from derivant._linear.builder import Linear
from derivant._linear.jets import formulas
from derivant._linear.jets.builder import Jet
from derivant._linear.jets.rules import JetCall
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


def _declare_product(name: str, subscripts: str, plus_term: str = "") -> None:
    """`plus_term` names the operator that also adds a multiple of its first argument."""
    labels = [tuple(part) for part in subscripts.replace("->", ",").split(",")]
    facts = Facts(any_strides=True, drops=False, bounded=True, multiply_adds=_multiply_adds)
    linear = replace(facts, linear_in=EITHER, real_only=True, lowering=partial(_product, labels))
    FACTS.declare(name, linear, expansion=partial(_product_of_jets, labels))
    FACTS.declare(plus_term, facts, expansion=partial(_product_plus_term, labels))


_declare_product("mm", "ij,jk->ik", "addmm")
_declare_product("bmm", "bij,bjk->bik", "baddbmm")
_declare_product("mv", "ij,j->i", "addmv")
_declare_product("dot", "i,i->")


@FACTS.lowering("linalg_solve_triangular linalg_lu_solve", linear_in=(("B",),))
def _solve(call: LinearCall) -> list[Linear]:
    return call.native(work=max(call.shape[-2:]))


# These two keep no axes apart for the framework to differentiate: mapped over samples, PyTorch's
# derivatives of `solve` and `det` are right for the first sample only.
@FACTS.expansion("_linalg_slogdet", drops=False)
def _log_determinant(call: JetCall) -> Jet:
    return formulas.log_determinant(call.builder, call["A"], call.outputs[1])


@FACTS.expansion("_linalg_solve_ex linalg_inv_ex", drops=False)
def _solution(call: JetCall) -> Jet | None:
    a, b, x = call["A"], call["B"], call.result
    is_vector = b is not None and (len(b.shape) == 1 or b.shape == a.shape[:-1])
    batch = tuple(range(len(x.shape) - (1 if is_vector else 2)))
    broadcasts = (b or a).shape != x.shape or a.shape[:-2] not in ((), x.shape[: len(batch)])
    if call["left"] is False or broadcasts:
        return None
    matrix, rest = (*batch[: len(a.shape) - 2], "i", "j"), () if is_vector else ("k",)
    return formulas.solve(call.builder, a, matrix, b, (*batch, "i", *rest), (*batch, "j", *rest), x)


# Complex vectors have derivatives only as part of a result that ignores their phase.
FACTS.declare(
    "linalg_eig _linalg_eigh _linalg_svd", has_false_gradient=lambda call: not call.is_real
)
