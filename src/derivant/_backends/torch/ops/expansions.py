"""What ATen operators mean to second order. One that is not named here is left to PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from derivant._backends.torch.ops.rules import PRODUCTS, RULES, Named, overwrites
from derivant._ir.graph import Meaning
from derivant._ir.specs import Array, Spec, is_complex
from derivant._linear import constants
from derivant._linear.builder import Linear, NotLinearError, Operand, aligned_axes
from derivant._linear.constants import Constant
from derivant._linear.jets import formulas
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand, leading_axes, value_of
from derivant._linear.steps import Labels

if TYPE_CHECKING:
    from derivant._backends.torch.ops.operation import Operator


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FLAT = _names(
    "relu abs maximum minimum clamp clamp_min clamp_max hardtanh leaky_relu threshold hardsigmoid "
    "hardshrink softshrink rsub fill zero sign sgn floor ceil round trunc frac remainder fmod"
)
_BOUNDED = _names(
    "tanh sigmoid exp exp2 expm1 sin cos sinh cosh atan asinh erf erfc gelu silu mish softplus elu "
    "celu hardswish log_sigmoid_forward _prelu_kernel addcmul lerp"
)
_MASKING = _names("where masked_fill tril triu diag_embed")
_ADDING = {
    "scatter": torch.ops.aten.scatter_add.default,
    "index_copy": torch.ops.aten.index_add.default,
}
_SELECTING = re.compile(r"a?max|a?min|cummax|cummin|sort|topk|median|.*max_pool.*")
_RESAMPLING = re.compile(r".*(?:pool|upsample_[a-z_]+|_pad)([123])d(?:_with_indices)?")
_ALONG_DIM = _names(
    "amax amin max min cummax cummin sort topk median prod cumprod logcumsumexp var "
    "std var_mean std_mean glu linalg_cross linalg_vector_norm"
)


@dataclass(frozen=True)
class JetCall(Named):
    """One operator applied to terms, as its rule sees it."""

    j: JetBuilder
    op: Operator
    inputs: Sequence[JetOperand]
    outputs: Sequence[Constant]

    @property
    def axes(self) -> list[int]:
        """Those that `dim` names."""
        dims, rank = (
            [self["dim"]] if isinstance(self["dim"], int) else self["dim"],
            len(self["self"].shape),
        )
        return [axis % max(rank, 1) for axis in dims or range(rank)]


Expansion = Callable[[JetCall], "Jet | None"]
"""Gives one of the operator's results; or `None`, to leave the operator to PyTorch."""
_EXPANSIONS: dict[str, Expansion] = {}


def _expansion(names: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        _EXPANSIONS.update(dict.fromkeys(names.split(), expansion))
        return expansion

    return register


def expand(
    op: Operator, j: JetBuilder, inputs: Sequence[JetOperand], outputs: Sequence[Constant]
) -> Sequence[Jet | None]:
    c, name, values = JetCall(j, op, inputs, outputs), op.name, list(map(value_of, inputs))
    real = not any(is_complex(x.dtype) for x in [*values, *outputs])
    if (found := _linear(c)) is not None:
        return found
    if real and name in _EXPANSIONS and (result := _EXPANSIONS[name](c)) is not None:
        return [result if y is result.value else None for y in outputs]
    if torch.Tag.pointwise not in op.func.tags and name not in _FLAT | _BOUNDED:
        j.masks = bool(_SELECTING.fullmatch(name))
        single = name == "convolution" and not isinstance(c["weight"], Jet)
        flat = j.masks or single or bool(_RESAMPLING.fullmatch(name))
        j.masks |= not flat  # PyTorch's formula may not have derivatives at a zero cotangent
        return j.opaque(op.__call__, inputs, outputs, _axes(c), flat=flat)
    if not real or (len(outputs) > 1 and name != "log_sigmoid_forward"):
        j.masks = name in _FLAT
        *axes, last = aligned_axes(values, outputs[0].shape)
        return j.opaque(op.__call__, inputs, outputs, [*axes, *[last] * len(outputs)])
    power = name == "pow" and isinstance(c["exponent"], int | float) and c["exponent"] >= 2
    j.masks, j.unbounded = name in _FLAT, name not in _FLAT | _BOUNDED and not power

    def function(*arrays: Array) -> Array:
        return op(*arrays)[0]

    result = j.function(name, function, inputs, outputs[0], flat=name in _FLAT)
    return [result, *[None] * (len(outputs) - 1)]


def _linear(c: JetCall) -> Sequence[Jet | None] | None:
    """For an operator that is linear in all its arguments that depend on x, but for an offset."""
    rule, op = RULES.get(c.op.name), c.op
    varying = {i for i, x in enumerate(c.inputs) if isinstance(x, Jet)}
    groups = (rule.groups or [[op.arguments[0][0]]]) if rule else []
    places = ({position for name in names for position in op.positions(name)} for names in groups)
    names, group = next(
        (g for g in zip(groups, places, strict=True) if varying <= g[1]), ((), None)
    )
    if group is None:
        return None
    numbers = [name for name in names if isinstance(c[name], int | float | complex)]
    arguments = ((name, 0 if name in numbers else x) for name, x in op.arguments)
    linear, specs = op._replace(arguments=tuple(arguments)), [y.spec for y in c.outputs]
    filled = op.meaning is Meaning.INDEX and (varying < group or bool(numbers))
    c.j.masks = filled or op.name in _MASKING or op.name.endswith("_backward")
    lower = partial(_overwritten, linear) if _may_overwrite_twice(c) else linear.lower
    try:
        return c.j.linear(lambda xs: lower(c.j, xs, specs), c.inputs, group, c.outputs)
    except NotLinearError:
        return None


def _may_overwrite_twice(c: JetCall) -> bool:
    if not overwrites(c):
        return False
    # A mask names each entry once.
    return c["indices"] is None or any(i is not None and i.dtype != "bool" for i in c["indices"])


def _overwritten(
    op: Operator, j: JetBuilder, operands: Sequence[Operand], specs: Sequence[Spec]
) -> Sequence[Linear | None]:
    """Reverse mode gives a gradient to every value written to an entry, not only to the last.

    So the tangent is that of clearing those entries, and then adding the values.
    """
    target, *indices, values = operands
    if not isinstance(values, Linear):
        return op.lower(j, operands, specs)
    if isinstance(target, Linear):
        cleared = op.lower(
            j, [target, *indices, constants.filled(Spec(values.shape, values.dtype), 0)], specs
        )[0]
        assert cleared is not None
        target = cleared
    if op.name in _ADDING:
        adding = op._replace(func=_ADDING[op.name])
    else:
        adding = op._replace(arguments=tuple((dict(op.arguments) | {"accumulate": True}).items()))
    return adding.lower(j, [target, *indices, values], specs)


def _axes(c: JetCall) -> list[Labels] | None:
    name, arrays, rank = c.op.name, [*c.inputs, *c.outputs], len(c.inputs[0].shape)
    if name == "convolution":
        own = [c["input"], *c.outputs]
        return [
            tuple(
                0 if not axis and any(x is y for y in own) else None for axis in range(len(x.shape))
            )
            for x in arrays
        ]
    if found := _RESAMPLING.fullmatch(name):
        return leading_axes(arrays, rank - int(found[1]))
    if name in _ALONG_DIM:
        return leading_axes(arrays, min(c.axes, default=0))
    # Mapped over samples, the derivatives of `solve` and `det` are right for the first one only.
    return None


@_expansion("mul")
def _multiply(c: JetCall) -> Jet:
    return c.j.multiply(c["self"], c["other"], c.outputs[0])


@_expansion("mm bmm mv dot addmm baddbmm addmv")
def _product(c: JetCall) -> Jet:
    name = {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}.get(c.op.name, c.op.name)
    left, right, after = map(tuple, PRODUCTS[name].split(" "))
    y = c.j.contract(c.inputs[-2], left, c.inputs[-1], right, after, c.outputs[0])
    if name == c.op.name:
        return y
    return c.j.plus([(y, c["alpha"]), (c["self"], c["beta"])], y.value)


@_expansion("_softmax _safe_softmax _log_softmax")
def _softmax(c: JetCall) -> Jet:
    formula = formulas.log_softmax if "log" in c.op.name else formulas.softmax
    return formula(c.j, c["self"], c.axes[0], c.outputs[0])


@_expansion("logsumexp")
def _log_sum_exp(c: JetCall) -> Jet:
    return formulas.log_sum_exp(c.j, c["self"], c.axes, c.outputs[0])


@_expansion("linalg_vector_norm")
def _norm(c: JetCall) -> Jet | None:
    return formulas.norm(c.j, c["self"], c.axes, c.outputs[0]) if c["ord"] == 2 else None


@_expansion("_linalg_slogdet")
def _log_determinant(c: JetCall) -> Jet:
    return formulas.log_determinant(c.j, c["A"], c.outputs[1])


@_expansion("_linalg_solve_ex linalg_inv_ex")
def _solve(c: JetCall) -> Jet | None:
    a, b, x = c["A"], c["B"], c.outputs[0]
    vector = b is not None and (len(b.shape) == 1 or b.shape == a.shape[:-1])
    batch = tuple(range(len(x.shape) - 2 + vector))
    if (
        c["left"] is False
        or (b or a).shape != x.shape
        or a.shape[:-2] not in ((), x.shape[: len(batch)])
    ):
        return None
    matrix, rest = (*batch[: len(a.shape) - 2], "i", "j"), () if vector else ("k",)
    return formulas.solve(c.j, a, matrix, b, (*batch, "i", *rest), (*batch, "j", *rest), x)
