"""JAX, for `dv.ragged`."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.ragged.cache import use_cache
from derivant._backends.jax.ragged.resize import is_on_host, placement
from derivant._backends.jax.ragged.tracing import JaxTracing, Signature
from derivant._backends.ragged import RaggedBackend, Unsuited
from derivant._ir.specs import Array, Shape


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _svd(matrix: Array, dtype: str, rank: int | None, full: bool, signs: Any) -> Any:
    u, s, vh = jnp.linalg.svd(matrix.astype(dtype), full_matrices=full)
    u, s, vh = u[:, :rank], s[:rank], vh[:rank]
    u, vh = signs(u, vh, len(s), jnp.concatenate)
    return (u, s, vh), jnp.isfinite(matrix).all()


class _JaxRagged:
    signature = staticmethod(Signature.of)
    subject = JaxTracing
    on_host = staticmethod(is_on_host)
    is_followed = staticmethod(internals.is_tracer)

    def shapes(self, signature: Any) -> list[Shape]:
        return [leaf.shape for leaf in signature.arrays]

    def mode(self) -> Hashable:
        if not selftest.TRANSFORMS.works():
            raise Unsuited(selftest.TRANSFORMS.problem)
        if internals.is_staging() or not internals.is_eager():
            raise Unsuited("a JAX transform cannot follow work into it")
        return jax.enable_x64.value, jax.default_matmul_precision.value

    @contextmanager
    def in_mode(self, mode: Any) -> Iterator[None]:
        with jax.enable_x64(mode[0]), jax.default_matmul_precision(mode[1]):
            yield

    def to_numpy(self, array: Array) -> Any:
        return np.asarray(array)

    def placer(self, like: Array) -> Callable[[Any], Array]:
        where = placement(like)
        if where is not None and len(where.device_set) > 1:
            where = min(where.addressable_devices, key=lambda device: device.id)
        return lambda x: jax.device_put(np.asarray(x), where)

    def svd(
        self, matrix: Array, dtype: str, rank: int | None, full: bool, signs: Any, device: Any
    ) -> tuple[Array, Array, Array] | None:
        wide = dtype in ("float64", "complex128") or jax.enable_x64.value
        with jax.enable_x64(wide):  # which another thread has not inherited
            matrix = matrix if device is None else jax.device_put(matrix, device)
            factors, finite = _svd(matrix, dtype, rank, full, signs)
        return factors if internals.is_tracer(finite) or finite else None

    use_cache = staticmethod(use_cache)


BACKEND: RaggedBackend = _JaxRagged()
