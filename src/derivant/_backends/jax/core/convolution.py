"""Convolutions with channels last: inside a loop, XLA has a fast CPU kernel for no other layout."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import evaluate
from derivant._ir.specs import Array


def channels_last(
    params: dict[str, Any], inputs: Sequence[Array], bind: Any = internals.bind
) -> list[Array]:
    image, kernel = inputs
    (left, right, out), rank = params["dimension_numbers"], image.ndim
    last = (0, rank - 1, *range(1, rank - 1))
    wanted = lax.ConvDimensionNumbers(last, (rank - 1, rank - 2, *range(rank - 2)), last)
    image = jnp.transpose(image, (left[0], *left[2:], left[1]))
    kernel = jnp.transpose(kernel, (*right[2:], right[1], right[0]))
    # The barriers keep XLA from folding the transposes back in.
    operands = [lax.optimization_barrier(x) for x in (image, kernel)]
    changed = params | {"dimension_numbers": wanted}
    (result,) = bind(lax.conv_general_dilated_p, changed, operands)
    order = [last[out.index(axis)] for axis in range(rank)]
    return [jnp.transpose(lax.optimization_barrier(result), order)]


def with_channels_last(function: Callable[..., Any], args: Sequence[Array]) -> Sequence[Array]:
    """Transposing a convolution changes its layout, so the transpose is laid out again."""

    def step(eqn: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        if eqn.primitive is lax.conv_general_dilated_p:
            return channels_last(eqn.params, inputs)
        return internals.bind_equation(eqn, inputs)

    return evaluate(*internals.opened(jax.make_jaxpr(function)(*args)), args, step)
