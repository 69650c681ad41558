"""Sums, extrema, softmax, losses and Fourier transforms: operators that mix along given axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.ops.table import BACKWARD_KERNEL, FACTS
from derivant._ir.axes import Labels, leading_axes, mixing_along, without_axes
from derivant._ir.operations import FIRST, AnyCall, Facts
from derivant._ir.specs import Spec, is_complex, with_size
from derivant._linear import constants
from derivant._linear.builder import Linear, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.jets import formulas
from derivant._linear.jets.builder import Jet, value_of
from derivant._linear.jets.rules import JetCall
from derivant._linear.rules import LinearCall


def _reduced_axes(call: AnyCall) -> list[int]:
    """Those that `dim` names. If it names none, all."""
    rank, dim = len(call.inputs[0].shape), call["dim"]
    named = [dim] if isinstance(dim, int) else dim
    return [axis % max(rank, 1) for axis in named or range(rank)]


def _before_dim(call: AnyCall) -> Sequence[Labels] | None:
    return leading_axes(call.arrays, min(_reduced_axes(call), default=0))


def _along_dim(call: AnyCall) -> list[Labels]:
    return mixing_along(call.inputs, call.shape, _reduced_axes(call))


def _reducing(call: AnyCall) -> Sequence[Labels]:
    return without_axes(call.inputs[0], call.outputs[0], _reduced_axes(call))


_MOST_FACTORS = 16
_SMOOTH = Facts(any_strides=True, drops=False, bounded=True)
_SMOOTH_BACKWARD = replace(_SMOOTH, linear_in=FIRST, any_strides=False)

FACTS.declare(
    "amax amin max min cummax cummin sort topk median", apart=_before_dim, flat=True, bounded=True
)
FACTS.declare("var glu", apart=_before_dim, bounded=True)


def _factor_by_factor(call: AnyCall) -> Callable[[Tensor], Tensor] | None:
    """PyTorch's own derivative goes through cumulative products, in case of a zero."""
    axes, shape, result = _reduced_axes(call), call.inputs[0].shape, call.shape
    if len(axes) != 1 or not shape or not 0 < shape[axes[0]] <= _MOST_FACTORS:
        return None
    return lambda x: reduce(torch.mul, x.unbind(axes[0])).reshape(result)


FACTS.declare("prod", _SMOOTH, apart=_before_dim, written_out=_factor_by_factor)
FACTS.declare("cumprod logcumsumexp std var_mean std_mean", apart=_before_dim)
FACTS.declare("cumsum", _SMOOTH, linear_in=FIRST, accumulates=True, apart=_along_dim)


@FACTS.lowering("sum mean", _SMOOTH, linear_in=FIRST, sums=True, apart=_reducing)
def _sum(call: LinearCall) -> Linear | list[Linear]:
    builder, is_mean = call.builder, call.op.name == "mean"
    if is_complex(call.x.dtype) and (is_mean or call["dtype"] is not None):
        return call.native(transposable=False)
    reduce = builder.mean if is_mean else builder.sum
    return builder.reshape(reduce(call.x, _reduced_axes(call)), call.shape)


@FACTS.lowering("_fft_c2c _fft_r2c _fft_c2r", linear_in=FIRST, apart=_along_dim, bounded=True)
def _fourier(call: LinearCall) -> list[Linear]:
    return call.native(work=20)


@FACTS.expansion("_softmax", _SMOOTH, apart=_along_dim)
@FACTS.expansion("_safe_softmax", _SMOOTH, drops=True, apart=_along_dim)
def _softmax(call: JetCall) -> Jet:
    return formulas.softmax(call.builder, call["self"], _reduced_axes(call)[0], call.result)


@FACTS.expansion("_log_softmax", _SMOOTH, apart=_along_dim)
def _log_softmax(call: JetCall) -> Jet:
    return formulas.log_softmax(call.builder, call["self"], _reduced_axes(call)[0], call.result)


@FACTS.expansion("logsumexp", _SMOOTH, apart=_reducing)
def _log_sum_exp(call: JetCall) -> Jet:
    return formulas.log_sum_exp(call.builder, call["self"], _reduced_axes(call), call.result)


@FACTS.expansion("linalg_vector_norm", apart=_before_dim)
def _norm(call: JetCall) -> Jet | None:
    if call["ord"] != 2:
        return None
    return formulas.norm(call.builder, call["self"], _reduced_axes(call), call.result)


@FACTS.expansion("dist")
def _distance(call: JetCall) -> Jet | None:
    if call["p"] != 2:
        return None
    builder, a, b = call.builder, call["self"], call["other"]
    value = builder.pointwise(lambda xp, a, b: a - b, value_of(a), value_of(b))
    difference = builder.plus([(a, 1), (b, -1)], value)
    return formulas.norm(builder, difference, range(len(value.shape)), call.result)


def softmax_backward(builder: ProgramBuilder, g: Linear, softmax: Constant, axis: int) -> Linear:
    weighted = builder.times(g, softmax)
    total = builder.broadcast(builder.sum(weighted, [axis]), g.shape)
    return builder.subtract(weighted, builder.times(total, softmax))


@FACTS.lowering("_softmax_backward_data", _SMOOTH_BACKWARD, apart=_along_dim)
def _softmax_backward(call: LinearCall) -> Linear:
    return softmax_backward(call.builder, call.x, call["output"], call.axis())


@FACTS.lowering("_log_softmax_backward_data", _SMOOTH_BACKWARD, apart=_along_dim)
def _log_softmax_backward(call: LinearCall) -> Linear:
    builder = call.builder
    softmax = builder.pointwise_of(torch.exp, call["output"])
    total = builder.broadcast(builder.sum(call.x, [call.axis()]), call.shape)
    return builder.subtract(call.x, builder.times(total, softmax))


@FACTS.lowering("glu_backward", _SMOOTH_BACKWARD)
def _glu_backward(call: LinearCall) -> Linear:
    builder, axis = call.builder, call.axis()
    first, second = (
        constants.viewed(call["self"], call.x.shape, lambda x, half=half: x.chunk(2, axis)[half])
        for half in range(2)
    )
    gate = builder.pointwise_of(torch.sigmoid, second)
    slope = builder.pointwise_of(lambda x, s: x * s * (1 - s), first, gate)
    return builder.concatenate([builder.times(call.x, gate), builder.times(call.x, slope)], axis)


@FACTS.lowering(
    "nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward "
    "huber_loss_backward binary_cross_entropy_backward soft_margin_loss_backward",
    BACKWARD_KERNEL,
)
def _loss_backward(call: LinearCall) -> Linear:
    """Each entry of the gradient is one entry of the cotangent, times the kernel's slope."""
    builder, op, g = call.builder, call.op, call.x
    rest: Any = call.inputs[1:]
    ones = constants.filled(Spec(g.shape, g.dtype), 1)
    slope = constants.computed(
        lambda xp, u, *arrays: op(u.contiguous(), *arrays)[0], call.outputs[0], ones, *rest
    )
    if g.shape and len(g.shape) < len(call.shape):
        g = builder.reshape(g, with_size(call.shape, 1, 1))
    return builder.times(builder.broadcast(g, call.shape), slope)
