"""Arithmetic, activations and masks."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from derivant._backends.jax.ops.table import ELEMENTWISE, FACTS, PIECEWISE_LINEAR, SMOOTH, STEP
from derivant._ir.functions import COMPARISONS
from derivant._ir.operations import ALL, EITHER, FIRST, Facts
from derivant._ir.specs import Array
from derivant._linear.builder import Linear
from derivant._linear.jets.builder import Jet
from derivant._linear.jets.rules import AlsoComplex, JetCall
from derivant._linear.rules import LinearCall, identity, negate, weighted_sum

_LINEAR = replace(SMOOTH, linear_in=FIRST, real_only=True)

# The rule behind `jax.nn.softplus`. A function's body has fixed shapes, so it cannot be run on part
# of its entries, as an elementwise primitive can.
FACTS.declare("_logaddexp_jvp", SMOOTH, elementwise=False)

for _name in ("tanh", "logistic", "exp", "expm1", "sin", "cos", "sinh", "cosh", "atan", "asinh"):
    FACTS.declare(_name, SMOOTH, common=_name)
for _name in ("erf", "erfc"):
    FACTS.declare(_name, SMOOTH, common=_name)
for _name in ("log", "log1p", "sqrt", "rsqrt", "pow", "tan", "asin", "acos", "acosh", "atanh"):
    FACTS.declare(_name, ELEMENTWISE, common=_name)
FACTS.declare("atan2", ELEMENTWISE, common="atan2")
for _name in ("abs", "max", "min"):
    FACTS.declare(_name, PIECEWISE_LINEAR, common=_name)
for _name in (*COMPARISONS, "sign"):
    FACTS.declare(_name, STEP, common=_name)

FACTS.declare("square", SMOOTH, common="power")
FACTS.declare("exp2 one_minus_square", SMOOTH)
FACTS.declare("log2 cbrt erf_inv lgamma digamma polygamma bessel_i0e bessel_i1e", ELEMENTWISE)
FACTS.declare("clamp rem", PIECEWISE_LINEAR)
FACTS.declare("floor ceil round is_finite eq_to lt_to le_to", STEP)
FACTS.declare(
    "and or xor not shift_left shift_right_logical shift_right_arithmetic population_count clz",
    STEP,
)
FACTS.declare(
    "igamma igammac zeta regularized_incomplete_beta nextafter reduce_precision", elementwise=True
)
FACTS.declare("iota", bounded=True)

FACTS.declare("convert_element_type", _LINEAR, lowering=identity)
FACTS.declare("copy name", _LINEAR, lowering=identity, real_only=False)
FACTS.declare(
    "sharding_constraint reshard", _LINEAR, lowering=identity, real_only=False, elementwise=False
)
FACTS.declare("neg", _LINEAR, lowering=negate, common="neg")
FACTS.declare("conj", _LINEAR)
FACTS.declare("real imag complex", _LINEAR, linear_in=ALL, drops=True)

_POLYNOMIAL, _NEGATIVE_POWER = replace(SMOOTH, common="power"), replace(ELEMENTWISE, common="power")


@FACTS.by_arguments("integer_pow")
def _integer_power(op: Any) -> Facts:
    return _POLYNOMIAL if op.params["y"] >= 0 else _NEGATIVE_POWER


FACTS.declare("stop_gradient", STEP, common="stop")


@FACTS.lowering("add add_any", _LINEAR, linear_in=ALL, common="add")
def _add(call: LinearCall) -> Linear:
    return weighted_sum(call, [(x, 1) for x in call.inputs])


@FACTS.lowering("sub", _LINEAR, linear_in=ALL, common="sub")
def _subtract(call: LinearCall) -> Linear:
    return weighted_sum(call, [(call.inputs[0], 1), (call.inputs[1], -1)])


@AlsoComplex
def _multiply_jets(call: JetCall) -> Jet:
    a, b = call.inputs
    assert isinstance(a, Jet) and isinstance(b, Jet)
    return call.builder.multiply(a, b, call.result)


@FACTS.lowering("mul", _LINEAR, linear_in=EITHER, expansion=_multiply_jets, common="mul")
def _multiply(call: LinearCall) -> Linear:
    return call.builder.elementwise(jnp.multiply, call.inputs, call.shape)


@FACTS.lowering("div", _LINEAR, bounded=False, common="div")
def _divide(call: LinearCall) -> Linear:
    return call.builder.elementwise(jnp.divide, call.inputs, call.shape)


@FACTS.lowering("select_n", _LINEAR, linear_in=((slice(1, None),),), drops=True)
def _select(call: LinearCall) -> Linear:
    def select(*arrays: Array) -> Array:
        return lax.select_n(*jnp.broadcast_arrays(*arrays))

    return call.builder.elementwise(select, call.inputs, call.shape, selects=True)
