"""Decisions that depend on values, made so that they survive jit, vmap and grad."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from derivant._backends.arrays import T, Tested
from derivant._backends.jax.core.internals import is_tracer
from derivant._backends.jax.core.typed_axes import alike
from derivant._ir.specs import Array


def is_concrete(arrays: Sequence[Array]) -> bool:
    # Under jit even an operation on concrete arrays gives a tracer.
    return not any(map(is_tracer, arrays)) and not is_tracer(lax.iota("int32", 1))


@custom_vmap
def _everywhere(condition: Array) -> Array:
    """One answer for a whole vmap, which would otherwise run both branches of a cond."""
    return condition


@_everywhere.def_vmap
def _(size: int, batched: Sequence[bool], condition: Array) -> tuple[Array, bool]:
    return _everywhere(condition.all()), False


def _either(which: Array, yes: Callable[[], T], no: Callable[[], T], read: Sequence[Array]) -> T:
    def branch(function: Callable[[], T]) -> Callable[[], T]:
        return lambda: jax.tree.map(lambda y: alike([y], *read)[0], function())

    return lax.cond(which, branch(yes), branch(no))


def guarded(fast: Tested[T], safe: Callable[[Sequence[Array]], T], arrays: Sequence[Array]) -> T:
    if is_concrete(arrays):
        result, sound = fast(arrays)
        return result if sound else safe(arrays)

    @jax.custom_jvp
    def decide(*arrays: Array) -> tuple[T, Array]:
        result, sound = fast(arrays)
        sound = _everywhere(sound)
        return _either(sound, lambda: result, lambda: safe(arrays), arrays), sound.astype("float32")

    def differentiate(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        # Differentiate only the branch taken: a zero cotangent times an overflow is NaN.
        result, sound = decide(*primals)
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        @jax.checkpoint
        def taken(moved: dict[int, Array]) -> T:
            point = [moved.get(i, primal) for i, primal in enumerate(primals)]
            return _either(sound > 0, lambda: fast(point)[0], lambda: safe(point), point)

        _, tangent = jax.jvp(taken, ({i: primals[i] for i in moving},), (moving,))
        return (result, sound), (tangent, jnp.zeros_like(sound))

    decide.defjvp(differentiate, symbolic_zeros=True)
    return decide(*arrays)[0]


@custom_vmap
def _largest(size: Array) -> Array:
    """One number for a whole vmap, which would otherwise make a callback for each element."""
    return size


@_largest.def_vmap
def _(count: int, batched: Sequence[bool], size: Array) -> tuple[Array, bool]:
    return _largest(size.max()), False


def require(size: Array, error: Callable[[float], Exception]) -> None:
    def check(size: Array) -> None:
        if float(size) > 0:
            raise error(float(size))

    if is_tracer(size):
        # Only a failure goes to the host: a callback on each run would stall the device.
        size = _largest(size)
        lax.cond(size > 0, lambda: jax.debug.callback(check, size), lambda: None)
    else:
        check(size)
