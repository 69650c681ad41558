"""What JAX's primitives mean to second order. One that is not named here is left to JAX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.jax.ops import solvers
from derivant._backends.jax.ops.rules import RULES, product_labels
from derivant._ir.graph import Meaning
from derivant._ir.specs import Array, is_complex
from derivant._linear.builder import NotLinearError, aligned_axes, other_axes
from derivant._linear.constants import Constant
from derivant._linear.jets import formulas
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand, leading_axes, value_of
from derivant._linear.steps import Labels

if TYPE_CHECKING:
    from derivant._backends.jax.ops.record import Primitive


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONSTANT = _names("stop_gradient sign floor ceil round")
_FLAT = _names("abs max min clamp rem")
_BOUNDED = _names("tanh logistic exp exp2 expm1 sin cos sinh cosh atan asinh erf erfc square")
_CURVED = _BOUNDED | _names(
    "div pow integer_pow sqrt rsqrt cbrt log log1p tan asin acos acosh atanh atan2 erf_inv lgamma "
    "digamma polygamma bessel_i0e bessel_i1e"
)
_SELECTING = _names("reduce_max reduce_min cummax cummin sort reduce_window_max reduce_window_min")
_ALONG_AXES = _names("reduce_max reduce_min reduce_prod cummax cummin cumprod cumlogsumexp sort")
_ON_MATRICES = _names("lu cholesky eigh qr svd triangular_solve")


def expand(
    op: Primitive, j: JetBuilder, inputs: Sequence[JetOperand], outputs: Sequence[Constant]
) -> Sequence[Jet | None]:
    name, y, values = op.name, outputs[0], list(map(value_of, inputs))
    real = not any(is_complex(x.dtype) for x in [*values, *outputs])
    if name in _CONSTANT and (real or name == "stop_gradient"):
        return [None]
    if (found := _linear(op, j, inputs, outputs)) is not None:
        return found
    if name in _FLAT | _CURVED | {"mul"} and not real:
        return j.opaque(op, inputs, outputs, aligned_axes(values, y.shape))
    if name == "mul" and isinstance(inputs[0], Jet) and isinstance(inputs[1], Jet):
        return [j.multiply(inputs[0], inputs[1], y)]
    if name in _FLAT | _CURVED:
        j.masks = name in _FLAT
        j.unbounded = name not in _FLAT | _BOUNDED and op.params.get("y", -1) < 0

        def function(*arrays: Array) -> Array:
            return op(*arrays)[0]

        title = "sigmoid" if name == "logistic" else name
        return [j.function(title, function, inputs, y, flat=name in _FLAT)]
    if name == "dot_general" and real:
        left, right, after = product_labels(op.params, [x.shape for x in inputs])
        return [j.contract(inputs[0], left, inputs[1], right, after, y)]
    if name == "custom_linear_solve" and real and (labels := _direct_solve(op.params)):
        return [formulas.solve(j, inputs[0], labels[0], inputs[-1], labels[1], labels[2], y)]
    j.masks = name in _SELECTING or op.meaning is Meaning.NESTED
    return j.opaque(op, inputs, outputs, _axes(op, inputs, outputs), flat=name in _SELECTING)


def _linear(
    op: Primitive, j: JetBuilder, inputs: Sequence[JetOperand], outputs: Sequence[Constant]
) -> Sequence[Jet | None] | None:
    """For a primitive that is linear in all its operands that depend on x, but for an offset."""
    rule, varying = RULES.get(op.name), {i for i, x in enumerate(inputs) if isinstance(x, Jet)}
    groups = rule.groups(len(inputs)) if rule and rule.groups else ()
    group = next((set(group) for group in groups if varying <= set(group)), None)
    if group is None:
        return None
    j.masks = op.name == "select_n" or (op.meaning is Meaning.INDEX and varying < group)
    if op.name == "gather" and op.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP:
        # What it fills in is a constant, whose derivatives are zero.
        op, j.masks = replace(op, params=op.params | {"fill_value": 0}), True
    try:
        specs = [y.spec for y in outputs]
        return j.linear(lambda operands: op.lower(j, operands, specs), inputs, group, outputs)
    except NotLinearError:
        return None


def _direct_solve(params: dict[str, Any]) -> tuple[Labels, Labels, Labels] | None:
    """The labels of the matrix, the right-hand side and the solution, for JAX's own LU solver."""
    matvec, lengths = params["jaxprs"].matvec, params["const_lengths"]
    if not solvers.is_lu(params) or lengths.matvec != 1:
        return None
    jaxpr = internals.opened(matvec)[0]
    product, *rest = jaxpr.eqns
    if product.primitive.name != "dot_general" or list(product.invars) != list(jaxpr.invars):
        return None
    matrix, columns, rows = product_labels(product.params, [v.aval.shape for v in jaxpr.invars])
    for eqn in rest:
        if eqn.primitive.name != "transpose":
            return None
        rows = tuple(rows[axis] for axis in eqn.params["permutation"])
    square = len(set(matrix) - set(rows)) == len(set(matrix) - set(columns)) == 1
    return (matrix, rows, columns) if square else None


def _axes(
    op: Primitive, inputs: Sequence[JetOperand], outputs: Sequence[Constant]
) -> list[Labels] | None:
    params, arrays, rank = op.params, [*inputs, *outputs], len(inputs[0].shape)
    if op.name in _ON_MATRICES:
        return leading_axes(arrays, rank - 2)
    if op.name in ("reduce_window_max", "reduce_window_min"):
        steps = params["window_dimensions"], params["window_strides"], params["base_dilation"]
        moved = (
            max(*step, 1 + any(pad)) > 1
            for *step, pad in zip(*steps, params["padding"], strict=True)
        )
        return [other_axes(rank, (axis for axis, mixes in enumerate(moved) if mixes))] * 2
    if op.name in _ALONG_AXES:
        one = [params[name] for name in ("axis", "dimension") if name in params]
        labels = other_axes(rank, params.get("axes", one))
        reduced = tuple(label for label in labels if label is not None)
        return [labels if len(x.shape) == rank else reduced for x in arrays]
    return None
