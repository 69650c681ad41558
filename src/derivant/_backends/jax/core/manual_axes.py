"""Inside `shard_map`, an array's type says along which axes of the mesh it varies.

JAX makes types agree in its functions, but not in primitives, carries, branches or tangents.
"""

from collections.abc import Sequence
from typing import Any

import jax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array


def axes_of(*arrays: Any) -> frozenset[Any]:
    return frozenset().union(*(internals.varying_axes(jax.typeof(x)) for x in arrays))


def varying(x: Array, axes: frozenset[Any]) -> Array:
    if not axes or x.dtype == jax.dtypes.float0 or not (missing := axes - axes_of(x)):
        return x
    return jax.lax.pcast(x, tuple(missing), to="varying")


def alike(arrays: Sequence[Array], *others: Array) -> list[Array]:
    """`arrays`, each varying wherever any of them or of `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    axes = axes_of(*arrays, *others)
    return [varying(x, axes) for x in arrays]
