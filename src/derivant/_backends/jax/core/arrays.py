"""Array operations in JAX."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.arrays import Arrays, T, Tested, Tick
from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.devices import Device
from derivant._backends.jax.core import chunk_loops, first_order, guard
from derivant._backends.jax.core.convolution import with_channels_last
from derivant._backends.jax.core.internals import is_differentiated, is_tracer
from derivant._backends.jax.core.jaxprs import folded
from derivant._backends.jax.core.mesh import MeshGroup
from derivant._backends.jax.core.positions import stored_positions
from derivant._backends.jax.core.typed_axes import alike
from derivant._backends.jax.core.values import spec_of
from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, Spec, epsilon, with_size

_IN_BOUNDS = "promise_in_bounds"


@dataclass(frozen=True, eq=False)
class _JaxArrays:
    device: Device
    device_group: MeshGroup | None = None

    add_at = staticmethod(chunk_loops.add_at)
    holds = staticmethod(bool)
    guarded = staticmethod(guard.guarded)
    require = staticmethod(guard.require)
    at_once = staticmethod(jax.ensure_compile_time_eval)
    inverse = staticmethod(jnp.linalg.inv)
    exp = staticmethod(jnp.exp)
    any_nonzero = staticmethod(jnp.any)
    largest = staticmethod(jnp.max)
    differentiable_once = staticmethod(first_order.differentiable_once)

    def chunk_loop(
        self,
        chunk_loop: ChunkLoop,
        operands: Sequence[Array],
        totals: Sequence[Array],
        tick: Tick | None,
    ) -> list[Array]:
        if self.device_group is None or chunk_loop.split is None or not chunk_loop.pure:
            return chunk_loops.chunk_loop(chunk_loop, operands, totals, tick)
        return self.device_group.chunk_loop(chunk_loop, operands, totals)

    def draws(self, count: int) -> Array:
        return self.arange(0, count)

    spec = staticmethod(spec_of)

    def within_budget(self, peak: float, budget: float, batch: int | None) -> None:
        """JAX traces each shape."""

    def reveal(self, shape: Shape) -> None:
        """JAX traces each shape."""

    def with_one_read(self, work: Callable[[], Any]) -> Any:
        return work()  # under `jit` there is none

    def assume_equal(self, arrays: Sequence[Array], values: Sequence[Any]) -> bool:
        return False

    def product_epsilon(self, dtype: str, *, native: bool) -> float:
        """Our own products ask for the highest precision. The user's may have the default."""
        if native and dtype in ("float32", "complex64") and self.device.kind != "cpu":
            return epsilon("bfloat32" if self.device.kind == "tpu" else "tfloat32")
        return epsilon(dtype)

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

    def seed(self, seed: Any) -> Array | None:
        if isinstance(seed, Integral):
            words = np.random.SeedSequence(int(seed)).generate_state(2)
            return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
        if not isinstance(seed, jax.Array):
            return None
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            return seed if not seed.shape else None
        if not seed.shape and jnp.issubdtype(seed.dtype, jnp.integer):
            return jax.random.key(seed)
        return (
            jax.random.wrap_key_data(seed)
            if self.spec(seed).dtype == "uint32" and seed.ndim == 1
            else None
        )

    def signs(self, seed: Array, stream: int, draws: Array, spec: Spec) -> Array:
        def draw(number: Array) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(seed, stream), number)
            return jax.random.rademacher(key, spec.shape, spec.dtype)

        return jax.vmap(draw)(draws)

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

    def take(self, array: Array, index: Any, axis: int) -> Array:
        rest = tuple(other for other in range(array.ndim) if other != axis)
        numbers = lax.GatherDimensionNumbers(rest, (axis,), (axis,))
        sizes = with_size(array.shape, axis, 1)
        return lax.gather(array, index[:, None].astype("int32"), numbers, sizes, mode=_IN_BOUNDS)

    def put(self, array: Array, index: Any, axis: int, size: int) -> Array:
        rest = tuple(other for other in range(array.ndim) if other != axis)
        numbers = lax.ScatterDimensionNumbers(rest, (axis,), (axis,))
        zeros = jnp.zeros(with_size(array.shape, axis, size), array.dtype)
        where = index[:, None].astype("int32")
        return lax.scatter_add(zeros, where, array, numbers, mode=_IN_BOUNDS)

    def sparse(self, values: Array, rows: Any, columns: Any, shape: Shape) -> Any:
        from jax.experimental.sparse import BCOO  # slow to import

        places = jnp.asarray(np.stack([rows, columns], 1).astype("int32"))
        places = self.broadcast(places, (*values.shape, 2))
        return BCOO((values, places), shape=shape, indices_sorted=True, unique_indices=True)

    def stored_positions(self, matrix: Any) -> tuple[Any, Any] | None:
        return stored_positions(matrix, self.known)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        solve = partial(jnp.linalg.eigh, UPLO="L", symmetrize_input=False)
        # On a CPU, a batch waits for XLA's threads. If each of them runs a batch, none ever ends.
        values, vectors = lax.map(solve, matrices) if self.device.kind == "cpu" else solve(matrices)
        return values, vectors

    def orthonormal(self, matrices: Array) -> Array:
        return jnp.linalg.qr(matrices)[0]

    def stop_gradient(self, array: Array) -> Array:
        return lax.stop_gradient(array)

    def no_graph(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def iterative(
        self, function: Callable[[Sequence[Array]], Array], arrays: Sequence[Array], *, pure: bool
    ) -> Array:
        return function(arrays)

    def while_loop(
        self, proceeds: Callable[[Any], Any], body: Callable[[Any], Any], state: Any
    ) -> Any:
        def typed(parts: Any) -> Any:
            return state._make(alike([jnp.asarray(part) for part in parts]))

        return lax.while_loop(proceeds, lambda parts: typed(body(parts)), typed(state))

    def vmap(
        self, function: Callable[..., Sequence[Array]], mapped: Sequence[bool]
    ) -> Callable[..., Sequence[Array]]:
        def vectorised(*args: Array) -> Sequence[Array]:
            pairs = list(zip(args, mapped, strict=True))
            if all(len(x) == 1 for x, flag in pairs if flag):  # batching rules move axes about
                return [y[None] for y in function(*(x[0] if flag else x for x, flag in pairs))]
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
        if jax.sharding.get_abstract_mesh().manual_axes:
            # The transpose of making a value vary would sum over the devices.
            zeros = alike(zeros, *cotangents, *function(*zeros))
        outputs, pull = jax.vjp(lambda *args: list(function(*args)), *zeros)
        cotangents = [alike([u], y)[0] for u, y in zip(cotangents, outputs, strict=True)]
        return with_channels_last(lambda *us: pull(list(us)), cotangents)

    def push(
        self,
        function: Callable[..., Sequence[Array]],
        point: Sequence[Array],
        tangents: Sequence[Array],
    ) -> Sequence[Array]:
        point, tangents = zip(*map(alike, zip(point, tangents, strict=True)), strict=True)
        return jax.jvp(lambda *args: list(function(*args)), point, tangents)[1]

    def slope(self, function: Callable[..., Array], args: Sequence[Array], position: int) -> Array:
        def of_one(x: Array) -> Array:
            return function(*args[:position], x, *args[position + 1 :])

        return jax.jvp(of_one, [args[position]], [jnp.ones_like(args[position])])[1]

    def is_differentiated(self, arrays: Sequence[Array]) -> bool:
        return any(map(is_differentiated, arrays))

    def can_defer_graph(self, arrays: Sequence[Array]) -> bool:
        return True

    def with_late_graph(
        self, fast: Tested[T], differentiable: Tested[T], arrays: Sequence[Array]
    ) -> tuple[T, Array]:
        return differentiable(arrays)  # JAX differentiates only when it is asked to

    def is_traced(self) -> bool:
        return False

    def known(self, array: Array) -> Any | None:
        if is_tracer(array) and jax.sharding.get_abstract_mesh().manual_axes:
            return None  # inside `shard_map`, JAX cannot run an operation at once
        with self.at_once():
            values = folded(array)
        return None if values is None else np.asarray(values)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    is_concrete = staticmethod(guard.is_concrete)


def arrays_for(leaves: Sequence[Any], device_group: MeshGroup | None = None) -> Arrays:
    if device_group is not None:
        return _on(
            device_group.mesh.local_devices[0], device_group if device_group.size > 1 else None
        )
    placed = (x for x in leaves if isinstance(x, jax.Array) and not is_tracer(x))
    array = next(placed, None)
    devices = jax.local_devices()[:1] if array is None else array.sharding.addressable_devices
    return _on(min(devices, key=str), None)


@cache
def _on(device: Any, device_group: MeshGroup | None) -> Arrays:
    stats = None if device.platform == "cpu" else device.memory_stats()
    memory, workers = (
        stats.get("bytes_limit") if stats else None,
        device_group.size if device_group else 1,
    )
    return _JaxArrays(
        Device(device.platform, device.device_kind, memory, True, workers), device_group
    )
