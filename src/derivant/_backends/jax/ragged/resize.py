"""Padding and trimming on the host, since `jnp.pad` and slicing compile for every shape."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from derivant._backends.jax import internals
from derivant._graph.specs import Array, Shape


def placement(x: Any) -> Any:
    """Its sharding, if it has been put somewhere on purpose."""
    concrete = isinstance(x, jax.Array) and not internals.is_tracer(x)
    return x.sharding if concrete and x.committed else None


def _on_host(x: Array, *, shape: Shape) -> Array:
    values = np.asarray(x)[tuple(map(slice, shape))]
    padding = [(0, new - old) for new, old in zip(shape, values.shape, strict=True)]
    return jax.device_put(
        values if values.shape == shape else np.pad(values, padding), placement(x)
    )


def _traced(x: Array, *, shape: Shape) -> Array:
    padding = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


_RESIZE = internals.resizing_primitive("derivant_resize", _on_host, _traced)


def resize(x: Array, shape: Shape) -> Array:
    """With zeros added, or entries dropped, at the end of each axis. Differentiable."""
    return x if x.shape == shape else _RESIZE.bind(x, shape=shape)


def stacked(arrays: Sequence[Array], shape: Shape, count: int) -> Any:
    """One padded array, or a list for a program to stack. The last is repeated up to `count`."""
    if all(np.shape(x) == shape for x in arrays) or any(map(internals.is_tracer, arrays)):
        padded = [resize(x, shape) if shape else x for x in arrays]
        return padded + padded[-1:] * (count - len(arrays))
    whole = np.zeros((count, *shape), arrays[0].dtype)
    for i, x in enumerate(arrays):
        whole[i][tuple(map(slice, x.shape))] = x
    whole[len(arrays) :] = whole[len(arrays) - 1]
    return whole if (where := placement(arrays[0])) is None else jax.device_put(whole, where)
