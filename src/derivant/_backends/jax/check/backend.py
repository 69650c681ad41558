"""JAX's own derivatives, for the checker."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.check import FINITE_SUBSTITUTE, CheckBackend, FlatFunction
from derivant._backends.core import Core
from derivant._backends.jax.check.harness import JaxHarness
from derivant._backends.jax.check.intercept import intercept
from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.typed_axes import replicated, type_of, typed
from derivant._backends.jax.core.values import NEEDS_VALUES
from derivant._ir.specs import Array

_UNSUPPORTED = (
    "forward-mode autodiff (jvp) to a custom_vjp",
    "Reverse-mode differentiation does not work",
    "do not support JVP",
    "do not support transpose",
    "cannot be differentiated",
)


@jax.custom_vjp
def _with_finite_gradient(array: Array) -> Array:
    return array


_with_finite_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.where(jnp.isfinite(g), g, 0),))


class _JaxCheck:
    core: Core = CORE
    has_transforms = conjugates = differentiates_scalars = True
    has_strides = False
    failure: type[Exception] = AssertionError
    intercept = staticmethod(intercept)

    def checking(self, call: str) -> AbstractContextManager[Any]:
        """TF32 would leave float32 with three digits."""
        for hook in selftest.JAXPRS, selftest.LISTENING, selftest.ITEMS:
            hook.require(call)
        return jax.default_matmul_precision("highest")

    def device(self, array: Array) -> None:
        return None  # JAX moves a gradient to where it is needed

    def from_host(self, values: Any, dtype: str | None = None, like: Array = None) -> Array:
        if dtype is None:
            return jnp.asarray(values)
        placed = like is not None and like.committed and like.shape == np.shape(values)
        with jax.enable_x64(True):
            array = np.asarray(values).astype(jnp.dtype(dtype))
            return jax.device_put(array, like.sharding if placed else None)

    def split(self, leaf: Array, *, masked: bool = True) -> tuple[Array, Callable[[Array], Any]]:
        if internals.is_tracer(leaf):
            raise RuntimeError("it is traced by a JAX transform, and has no value yet")
        if (sharding := type_of(jax.typeof(leaf))) and jax.sharding.get_abstract_mesh().empty:
            raise RuntimeError("its mesh has explicit axes, and needs `jax.set_mesh`")
        return replicated(leaf), lambda array: typed(array, sharding)

    def copier(self, leaf: Any) -> Callable[[], Any]:
        return lambda: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf

    dense = staticmethod(replicated)

    def cast_like(self, values: Array, array: Array) -> Array:
        return typed(jnp.asarray(values, array.dtype), type_of(jax.typeof(array)))

    def zeros_like(self, array: Array) -> Array:
        return jnp.zeros_like(array)

    def harness(self, call: str, reachable: Mapping[str, Any]) -> JaxHarness:
        return JaxHarness()

    def vjp(
        self, function: FlatFunction, inputs: Sequence[Array], *, nested: bool
    ) -> tuple[Sequence[Array], FlatFunction]:
        outputs, pull = jax.vjp(lambda xs: list(function(xs)), list(inputs))

        def pullback(cotangents: Sequence[Array]) -> Sequence[Array]:
            return pull(list(map(self.cast_like, cotangents, outputs)))[0]

        return outputs, pullback

    def jvp(
        self,
        function: FlatFunction,
        inputs: Sequence[Array],
        tangents: Sequence[Array],
        *,
        over_forward: bool,
    ) -> Sequence[Array]:
        return jax.jvp(lambda xs: list(function(xs)), [list(inputs)], [list(tangents)])[1]

    def vmap(self, function: FlatFunction) -> FlatFunction:
        return jax.vmap(function)

    def without_cotangent(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def is_dense(self, array: Array) -> bool:
        return True

    def copy(self, array: Array) -> Array:
        return self.cast_like(array, array)

    def is_contiguous(self, array: Array) -> bool:
        return True

    def noncontiguous(self, array: Array, *, gaps: bool) -> Array:
        return array

    def with_finite_values(self, array: Array) -> Array:
        return jnp.where(jnp.isfinite(array), array, FINITE_SUBSTITUTE)

    def with_finite_gradient(self, array: Array) -> Array:
        return _with_finite_gradient(array)

    def is_unsupported(self, error: Exception, *, forward: bool) -> bool:
        return isinstance(error, NotImplementedError) or any(
            words in str(error) for words in _UNSUPPORTED
        )

    def is_escape(self, error: Exception) -> bool:
        return isinstance(error, NEEDS_VALUES)


BACKEND: CheckBackend = _JaxCheck()
