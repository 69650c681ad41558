"""JAX, for `dv.ragged`."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.ragged.resize import is_on_host, placement
from derivant._backends.jax.ragged.tracing import JaxTracedFunction, Signature
from derivant._backends.ragged import CannotGroupError, RaggedBackend
from derivant._backends.selftest import SelfTest
from derivant._ir.specs import Array, Shape
from derivant._util.store import Store


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _svd(matrix: Array, dtype: str, rank: int | None, full: bool, signs: Any) -> Any:
    u, s, vh = jnp.linalg.svd(matrix.astype(dtype), full_matrices=full)
    u, s, vh = u[:, :rank], s[:rank], vh[:rank]
    u, vh = signs(u, vh, len(s), jnp.concatenate)
    return (u, s, vh), jnp.isfinite(matrix).all()


class _JaxThreadSettings(NamedTuple):
    x64: bool
    matmul_precision: Any


class _JaxRagged:
    signature = staticmethod(Signature.of)
    wrap = JaxTracedFunction
    is_on_host = staticmethod(is_on_host)
    is_tracked = staticmethod(internals.is_tracer)

    def shapes(self, signature: Any) -> list[Shape]:
        return [leaf.shape for leaf in signature.arrays]

    def thread_settings(self) -> Hashable:
        if not selftest.TRANSFORMS.works():
            raise CannotGroupError(selftest.TRANSFORMS.problem)
        if internals.is_staging() or not internals.is_eager():
            raise CannotGroupError("a JAX transform cannot follow work into it")
        return _JaxThreadSettings(jax.enable_x64.value, jax.default_matmul_precision.value)

    @contextmanager
    def using_settings(self, settings: _JaxThreadSettings) -> Iterator[None]:
        with jax.enable_x64(settings.x64), jax.default_matmul_precision(settings.matmul_precision):
            yield

    def placer(self, like: Array) -> Callable[[Any], Array]:
        where = placement(like)
        if where is not None and len(where.device_set) > 1:
            where = min(where.addressable_devices, key=lambda device: device.id)
        return lambda x: jax.device_put(np.asarray(x), where)

    def svd(
        self, matrix: Array, dtype: str, rank: int | None, full: bool, signs: Any, device: Any
    ) -> tuple[Array, Array, Array] | None:
        wide = dtype in ("float64", "complex128") or jax.enable_x64.value
        with jax.enable_x64(wide):  # a worker thread does not inherit the caller's setting
            matrix = matrix if device is None else jax.device_put(matrix, device)
            factors, finite = _svd(matrix, dtype, rank, full, signs)
        return factors if internals.is_tracer(finite) or finite else None

    def use_cache(self, folder: Path, limit: int, *, writable: bool) -> None:
        """The store is ours: to keep a limit, JAX's own reads every entry's date at each write."""
        settings = {
            "jax_enable_compilation_cache": True,
            "jax_compilation_cache_dir": str(folder),
            "jax_persistent_cache_min_compile_time_secs": 0 if writable else float("inf"),
            "jax_persistent_cache_min_entry_size_bytes": -1,
        }
        for name, value in settings.items():
            jax.config.update(name, value)
        store = Store(folder, limit, writable=writable)
        if writable:
            store.reserve(0)
        internals.store_programs_in(store)
        purpose = "keep compiled programs within a limit"
        probe = SelfTest(selftest.FRAMEWORK, purpose, lambda: internals.stores_programs_in(store))
        if not probe.works():
            jax.config.update("jax_compilation_cache_dir", None)
        probe.require("dv.enable_compile_cache")


BACKEND: RaggedBackend = _JaxRagged()
