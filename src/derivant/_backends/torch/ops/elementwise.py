"""Arithmetic, activations and masks."""

from dataclasses import replace

import torch

from derivant._backends.torch.ops.operation import Operator
from derivant._backends.torch.ops.table import ELEMENTWISE, FACTS, PIECEWISE_LINEAR, SMOOTH, STEP
from derivant._ir.functions import COMPARISONS
from derivant._ir.operations import EITHER, FIRST, AnyCall, Facts
from derivant._ir.specs import Array
from derivant._linear.builder import Linear
from derivant._linear.jets.builder import Jet
from derivant._linear.jets.rules import AlsoComplex, JetCall
from derivant._linear.rules import LinearCall, identity, negate, weighted_sum

_LINEAR = replace(SMOOTH, linear_in=FIRST, real_only=True)


def _by_own_slope(call: LinearCall, **traits: bool) -> Linear:
    """A multiplication by what the operator itself gives for a cotangent of ones."""
    op = call.op

    def function(*arrays: Array) -> Array:
        return op(*torch.broadcast_tensors(*arrays))[0]

    return call.builder.elementwise(function, call.inputs, call.shape, **traits)


def _masking(call: LinearCall) -> Linear:
    return _by_own_slope(call, selects=True)


def _with_finite_slope(call: LinearCall) -> Linear:
    return _by_own_slope(call, bounded=True)


def _activation(name: str, facts: Facts, common: str | None = None) -> None:
    """An activation, and the kernel `name_backward` that multiplies a cotangent by its slope."""
    FACTS.declare(name, facts, common=common)
    FACTS.declare(
        f"{name}_backward",
        _LINEAR,
        drops=facts.drops,
        lowering=_masking if facts.drops else _with_finite_slope,
        common=common and f"{common}_slope",
    )


_activation("softplus", SMOOTH)
_activation("gelu", SMOOTH)
_activation("silu", SMOOTH)
_activation("mish", SMOOTH)
_activation("elu", SMOOTH)
_activation("tanh", SMOOTH, "tanh")
_activation("sigmoid", SMOOTH, "logistic")
_activation("hardswish", replace(SMOOTH, drops=True))
_activation("leaky_relu", replace(PIECEWISE_LINEAR, drops=False))
_activation("threshold", PIECEWISE_LINEAR)
_activation("hardtanh", PIECEWISE_LINEAR)
_activation("hardshrink", PIECEWISE_LINEAR)
_activation("softshrink", PIECEWISE_LINEAR)

for _name in ("exp", "expm1", "sin", "cos", "sinh", "cosh", "atan", "asinh", "erf", "erfc"):
    FACTS.declare(_name, SMOOTH, common=_name)
for _name in ("log", "log1p", "sqrt", "rsqrt", "tan", "asin", "acos", "acosh", "atanh", "atan2"):
    FACTS.declare(_name, ELEMENTWISE, common=_name)
for _name in (*COMPARISONS, "sign"):
    FACTS.declare(_name, STEP, common=_name)
FACTS.declare("abs", PIECEWISE_LINEAR, common="abs", bounded=False)  # that of a complex number
FACTS.declare("maximum", PIECEWISE_LINEAR, common="max")
FACTS.declare("minimum", PIECEWISE_LINEAR, common="min")

FACTS.declare("exp2 logaddexp celu addcmul lerp", SMOOTH)
FACTS.declare("rsub", SMOOTH, flat=True)
FACTS.declare("reciprocal log2 log10 lgamma digamma polygamma erfinv", ELEMENTWISE)


def _lower_bound(call: AnyCall) -> float | None:
    bounds = [call[name] for name in ("min", "max") if name == "min" or call[name] is not None]
    return min(bounds) if all(isinstance(x, int | float) for x in bounds) else None


FACTS.declare("clamp clamp_min", PIECEWISE_LINEAR, least=_lower_bound)
FACTS.declare("relu clamp_max hardsigmoid frac remainder fmod", PIECEWISE_LINEAR)
FACTS.declare("sgn", STEP, bounded=False)  # that of a complex number
FACTS.declare("floor ceil round trunc floor_divide heaviside bernoulli", STEP)

FACTS.declare("_to_copy", _LINEAR, lowering=identity)
FACTS.declare(
    "clone alias lift_fresh_copy", _LINEAR, lowering=identity, real_only=False, common="copy"
)
FACTS.declare("lift_fresh detach", common="copy")
FACTS.declare("neg", _LINEAR, lowering=negate, common="neg")
FACTS.declare("_neg_view", _LINEAR, lowering=negate)
FACTS.declare("_conj conj_physical", _LINEAR)
FACTS.declare("complex", _LINEAR, linear_in=((0, 1),), drops=True)
FACTS.declare("logit_backward", _LINEAR, lowering=_by_own_slope, drops=True, bounded=False)
FACTS.declare("native_dropout_backward", _LINEAR, lowering=_with_finite_slope, drops=True)
FACTS.declare(
    "where", _LINEAR, linear_in=(("self", "other"),), lowering=_masking, drops=True, common="where"
)


@FACTS.lowering("add", _LINEAR, linear_in=((0, 1),), common="add")
def _add(call: LinearCall) -> Linear:
    return weighted_sum(call, [(call["self"], 1), (call["other"], call["alpha"])])


@FACTS.lowering("sub", _LINEAR, linear_in=((0, 1),), common="sub")
def _subtract(call: LinearCall) -> Linear:
    return weighted_sum(call, [(call["self"], 1), (call["other"], -call["alpha"])])


@FACTS.expansion("mul", _LINEAR, linear_in=EITHER, lowering=_by_own_slope, common="mul")
@AlsoComplex
def _multiply(call: JetCall) -> Jet:
    return call.builder.multiply(call["self"], call["other"], call.result)


_DIVISION = replace(_LINEAR, lowering=_by_own_slope, bounded=False, common="div")
_POWER = replace(ELEMENTWISE, common="pow")
_POLYNOMIAL = replace(SMOOTH, common="pow")


@FACTS.by_arguments("div")
def _divide(op: Operator) -> Facts:
    return _DIVISION if op.setting("rounding_mode") is None else STEP


@FACTS.by_arguments("pow")
def _power(op: Operator) -> Facts:
    exponent = op.setting("exponent")
    is_whole = isinstance(exponent, int | float) and exponent >= 1 and exponent % 1 == 0
    return _POLYNOMIAL if is_whole else _POWER


@FACTS.lowering("masked_fill", _LINEAR, linear_in=(("self", "value"),), drops=True)
def _masked_fill(call: LinearCall) -> Linear:
    if len(call.inputs) == 2:
        return _masking(call)
    # The kernel takes only a scalar tensor as its value, which cannot be broadcast first.
    operands = [call["mask"], call["value"], call["self"]]
    return call.builder.elementwise(torch.where, operands, call.shape, selects=True)


@FACTS.expansion("log_sigmoid_forward", bounded=True, drops=False)
def _log_sigmoid(call: JetCall) -> Jet:
    """Its second result is a workspace."""
    return call.entry_by_entry()


@FACTS.lowering("log_sigmoid_backward", linear_in=FIRST, bounded=True, drops=False)
def _log_sigmoid_backward(call: LinearCall) -> Linear:
    builder = call.builder
    return builder.times(call.x, builder.pointwise_of(lambda x: torch.sigmoid(-x), call["self"]))


@FACTS.lowering("hardsigmoid_backward", _LINEAR, drops=True)
def _hard_sigmoid_backward(call: LinearCall) -> Linear:
    """The kernel has no derivative, but its slope is piecewise constant."""

    def masked(cotangent: Array, x: Array) -> Array:
        slope = torch.ops.aten.hardsigmoid_backward(torch.ones_like(x), x.detach())
        return torch.where(slope != 0, cotangent * slope, 0)

    return call.builder.elementwise(masked, call.inputs, call.shape, selects=True)


FACTS.declare("_prelu_kernel", SMOOTH, drops=True)


@FACTS.lowering("_prelu_kernel_backward", _LINEAR, drops=True)
def _prelu_backward(call: LinearCall) -> list[Linear]:
    builder, x = call.builder, call["self"]
    slope = builder.pointwise_of(lambda x, w: torch.where(x > 0, 1, w), x, call["weight"])
    negative = builder.pointwise_of(lambda x: torch.where(x > 0, 0, x), x)
    return [builder.times(call.x, slope), builder.times(call.x, negative)]


FACTS.declare("zeros _efficientzerotensor", fill=0)
FACTS.declare("ones", fill=1)
FACTS.declare("full", fill="fill_value")
FACTS.declare("scalar_tensor", fill="s")
FACTS.declare("fill", PIECEWISE_LINEAR, fill="value", common="assign")
FACTS.declare("copy", common="assign")
FACTS.declare("empty empty_strided", common="empty")
FACTS.declare("zero", STEP, shape_only=True, fill=0)
FACTS.declare("zeros_like new_zeros", shape_only=True, fill=0)
FACTS.declare("ones_like new_ones", shape_only=True, fill=1)
FACTS.declare("full_like new_full", shape_only=True, fill="fill_value")
FACTS.declare("empty_like new_empty new_empty_strided", shape_only=True, common="empty")
FACTS.declare("rand_like randn_like randint_like is_same_size", shape_only=True)
