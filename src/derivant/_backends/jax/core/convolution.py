"""Convolutions with channels last: inside a loop, XLA has a fast CPU kernel for no other layout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import evaluate
from derivant._ir.specs import Array

Axes = tuple[int, ...]
"""Where the two axes of features or samples lie, and then each spatial one."""


def channels_last(
    params: dict[str, Any], inputs: Sequence[Array], bind: Any = internals.bind
) -> list[Array]:
    """So are the two convolutions into which an outer reverse pass transposes it."""
    rank = inputs[0].ndim
    image, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    convolve = partial(_in_layout, params, bind)

    @jax.custom_jvp
    def convolution(x: Array, w: Array) -> Array:
        return convolve((image, kernel, image), x, w)

    def differentiate(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        (x, w), (dx, dw) = primals, tangents
        terms = []
        if not isinstance(dx, SymbolicZero):
            terms.append(convolve((image, _swapped(kernel), image), dx, w))
        if not isinstance(dw, SymbolicZero):
            terms.append(convolve((_swapped(image), _swapped(image), _swapped(kernel)), x, dw))
        return convolution(x, w), sum(terms[1:], terms[0])

    convolution.defjvp(differentiate, symbolic_zeros=True)
    return [convolution(*inputs)]


def _swapped(axes: Axes) -> Axes:
    return axes[1], axes[0], *axes[2:]


def _in_layout(
    params: dict[str, Any], bind: Any, layout: tuple[Axes, Axes, Axes], *inputs: Array
) -> Array:
    """The same convolution, on operands and a result whose axes lie as `layout` says."""
    given = params["dimension_numbers"]
    # The barriers keep XLA from folding the transposes back in.
    operands = [
        lax.optimization_barrier(_moved(x, old, new))
        for x, old, new in zip(inputs, given, layout, strict=False)
    ]
    changed = params | {"dimension_numbers": lax.ConvDimensionNumbers(*layout)}
    (result,) = bind(lax.conv_general_dilated_p, changed, operands)
    return _moved(lax.optimization_barrier(result), layout[2], given[2])


def _moved(array: Array, old: Axes, new: Axes) -> Array:
    return jnp.transpose(array, [old[new.index(axis)] for axis in range(array.ndim)])


def with_channels_last(function: Callable[..., Any], args: Sequence[Array]) -> Sequence[Array]:
    """Transposing a convolution changes its layout, so the transpose is laid out again."""

    def step(eqn: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        if eqn.primitive is lax.conv_general_dilated_p:
            return channels_last(eqn.params, inputs)
        return internals.bind_equation(eqn, inputs)

    return evaluate(*internals.opened(jax.make_jaxpr(function)(*args)), args, step)
