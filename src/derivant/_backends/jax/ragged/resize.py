"""Padding and trimming arrays where they are.

In the host's memory NumPy does it, since `jnp.pad` and slicing compile for every shape. On an
accelerator that small compile is paid once, where a trip to the host would be paid at every call.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array, Shape


def placement(x: Any) -> Any:
    """Its sharding, if it has been put somewhere on purpose."""
    concrete = isinstance(x, jax.Array) and not internals.is_tracer(x)
    return x.sharding if concrete and x.committed else None


def is_on_host(x: Any) -> bool:
    return not isinstance(x, jax.Array) or all(device.platform == "cpu" for device in x.devices())


def _eagerly(x: Array, *, shape: Shape) -> Array:
    if not is_on_host(x):
        return _on_device(x, shape=shape)
    values = np.asarray(x)[tuple(map(slice, shape))]
    padding = [(0, new - old) for new, old in zip(shape, values.shape, strict=True)]
    if values.shape != shape:
        values = np.pad(values, padding)
    return jax.device_put(values, placement(x))


def _traced(x: Array, *, shape: Shape) -> Array:
    padding = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


_on_device = jax.jit(_traced, static_argnames="shape")
_RESIZE = internals.resizing_primitive("derivant_resize", _eagerly, _traced)


def resize(x: Array, shape: Shape) -> Array:
    """With zeros added, or entries dropped, at the end of each axis. Differentiable."""
    return x if x.shape == shape else _RESIZE.bind(x, shape=shape)


def stacked(arrays: Sequence[Array], shape: Shape, count: int) -> Any:
    """One padded array, or a list for a program to stack. The last is repeated up to `count`."""
    beyond_numpy = any(internals.is_tracer(x) or not is_on_host(x) for x in arrays)
    if beyond_numpy or all(np.shape(x) == shape for x in arrays):
        padded = [resize(x, shape) if shape else x for x in arrays]
        return padded + padded[-1:] * (count - len(arrays))
    whole = np.zeros((count, *shape), arrays[0].dtype)
    for i, x in enumerate(arrays):
        whole[i][tuple(map(slice, x.shape))] = x
    whole[len(arrays) :] = whole[len(arrays) - 1]
    where = placement(arrays[0])
    return whole if where is None else jax.device_put(whole, where)
