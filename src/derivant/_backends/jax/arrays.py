"""Array operations in JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.jax import guard, loops
from derivant._backends.jax.internals import is_tracer
from derivant._backends.protocol import Arrays, Device
from derivant._graph.specs import Array, Shape, Spec
from derivant._graph.steps import Labels


@dataclass(frozen=True, eq=False)
class _Arrays:
    device: Device

    add_at = staticmethod(loops.add_at)
    sweep = staticmethod(loops.sweep)
    guarded = staticmethod(guard.guarded)
    require = staticmethod(guard.require)

    def spec(self, array: Array) -> Spec:
        return Spec(tuple(array.shape), str(array.dtype))

    def asarray(self, value: Any) -> Array:
        return value if isinstance(value, jax.Array) else jnp.asarray(value)

    def full(self, shape: Shape, value: complex, dtype: str) -> Array:
        if dtype == "float0":
            return np.zeros(shape, jax.dtypes.float0)
        return jnp.full(shape, value, dtype)

    def arange(self, start: int, stop: int) -> Array:
        return jnp.arange(stop - start) + start

    def noise(self, spec: Spec, seed: int) -> Array:
        return jax.random.normal(jax.random.key(seed), spec.shape, spec.dtype)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return jnp.transpose(array, order)

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return array if array.shape == shape else jnp.broadcast_to(array, shape)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return jnp.concatenate(arrays, axis)

    def where(self, condition: Array, yes: Array, no: Array) -> Array:
        return jnp.where(condition, yes, no)

    def einsum(self, operands: Sequence[tuple[Array, Labels]], result: Labels) -> Array:
        numbers: dict[Any, int] = {}
        args: list[Any] = []
        for array, labels in operands:
            args += array, [numbers.setdefault(label, len(numbers)) for label in labels]
        return jnp.einsum(*args, [numbers[label] for label in result], precision="highest")

    def stop_gradient(self, array: Array) -> Array:
        return lax.stop_gradient(array)

    def vmap(
        self, function: Callable[..., Sequence[Array]], mapped: Sequence[bool]
    ) -> Callable[..., Sequence[Array]]:
        def vectorised(*args: Array) -> Sequence[Array]:
            try:
                return jax.vmap(function, [0 if flag else None for flag in mapped])(*args)
            except NotImplementedError:  # a callback, or a primitive with no batching rule
                stacked = {i: arg for i, arg in enumerate(args) if mapped[i]}
                return lax.map(
                    lambda one: function(*(one.get(i, arg) for i, arg in enumerate(args))), stacked
                )

        return vectorised

    def each(self, function: Callable[..., Sequence[Array]], *stacked: Array) -> Sequence[Array]:
        return lax.map(lambda args: function(*args), stacked)

    def adjoint(
        self,
        function: Callable[..., Sequence[Array]],
        zeros: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        return jax.vjp(lambda *args: list(function(*args)), *zeros)[1](list(cotangents))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def is_concrete(self, arrays: Sequence[Array]) -> bool:
        return guard.is_concrete(arrays)


def arrays_for(leaves: Sequence[Any]) -> Arrays:
    placed = (x for x in leaves if isinstance(x, jax.Array) and not is_tracer(x))
    array = next(placed, None)
    return _on(jax.local_devices()[0] if array is None else min(array.devices(), key=str))


@cache
def _on(device: Any) -> Arrays:
    stats = None if device.platform == "cpu" else device.memory_stats()
    memory = stats.get("bytes_limit") if stats else None
    return _Arrays(Device(device.platform, device.device_kind, memory, fuses=True))
