"""Convolutions with channels last: inside a loop, XLA has a fast CPU kernel for no other layout."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from derivant._graph.specs import Array


def channels_last(
    convolve: Callable[[Array, Array, lax.ConvDimensionNumbers], Sequence[Array]],
    image: Array,
    kernel: Array,
    numbers: lax.ConvDimensionNumbers,
) -> list[Array]:
    (left, right, out), rank = numbers, image.ndim
    last = (0, rank - 1, *range(1, rank - 1))
    wanted = lax.ConvDimensionNumbers(last, (rank - 1, rank - 2, *range(rank - 2)), last)
    image = jnp.transpose(image, (left[0], *left[2:], left[1]))
    kernel = jnp.transpose(kernel, (*right[2:], right[1], right[0]))
    # The barriers keep XLA from folding the transposes back in.
    (result,) = convolve(lax.optimization_barrier(image), lax.optimization_barrier(kernel), wanted)
    order = [last[out.index(axis)] for axis in range(rank)]
    return [jnp.transpose(lax.optimization_barrier(result), order)]
