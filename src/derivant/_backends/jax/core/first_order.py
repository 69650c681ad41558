"""Results whose first derivative is right, and whose second would not be.

These are primitives, because differentiating a `scan` can drop the rule of a `custom_jvp`.
"""

from collections.abc import Callable
from typing import NoReturn

import jax.numpy as jnp

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array


def _refuse(tangent: Array, x: Array, *, error: Callable[[], Exception]) -> NoReturn:
    raise error()


def _marked(tangent: Array, x: Array, *, error: Callable[[], Exception]) -> Array:
    """Times a one that depends on `x`, and has no derivative."""
    return tangent * _ONE.bind(x, error=error)


_ONE = internals.elementwise_primitive("undifferentiable_one", jnp.ones_like, _refuse)
_IDENTITY = internals.elementwise_primitive("differentiable_once", jnp.copy, _marked)


def differentiable_once(array: Array, error: Callable[[], Exception]) -> Array:
    return _IDENTITY.bind(array, error=error)
