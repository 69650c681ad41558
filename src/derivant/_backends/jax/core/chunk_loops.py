"""Chunk loops in JAX: scans, or compiled steps called from Python."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from derivant._backends.arrays import Tick
from derivant._backends.chunk_loop import MOST_UNROLLED, ChunkLoop
from derivant._backends.jax.core.typed_axes import alike
from derivant._ir.specs import Array

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "unique_indices": True}


# Windows are read by gather and written by scatter, not by dynamic slices: the gradient of
# a dynamic slice passes over the whole array for each chunk, which is quadratic in the batch.
def add_at(total: Array, starts: Sequence[Any], piece: Array) -> Array:
    piece = piece.astype(total.dtype)
    axes = tuple(axis for axis in range(total.ndim) if piece.shape[axis] != total.shape[axis])
    if not axes:
        return total + piece
    numbers = lax.ScatterDimensionNumbers(tuple(range(total.ndim)), (), axes)
    index = jnp.array([starts[axis] for axis in axes], "int32")
    return lax.scatter_add(total, index, piece, numbers, **_IN_BOUNDS)


def _window(array: Array, cuts: dict[int, tuple[Any, int]]) -> Array:
    if not cuts:
        return array
    numbers = lax.GatherDimensionNumbers(tuple(range(array.ndim)), (), tuple(cuts))
    sizes = tuple(cuts[axis][1] if axis in cuts else n for axis, n in enumerate(array.shape))
    index = jnp.array([start for start, _ in cuts.values()], "int32")
    return lax.gather(array, index, numbers, sizes, **_IN_BOUNDS)


def _step(
    chunk_loop: ChunkLoop,
    sizes: tuple[int, ...],
    starts: Sequence[Any],
    operands: Sequence[Array],
    totals: Sequence[Array],
) -> list[Array]:
    def pieces(starts: Sequence[Any], operands: Sequence[Array]) -> Sequence[Array]:
        windows = [
            _window(array, {axis: (starts[loop], sizes[loop]) for axis, loop in reads})
            for array, reads in zip(operands, chunk_loop.reads, strict=True)
        ]
        return chunk_loop.body(sizes, windows)

    recomputed = chunk_loop.pure and not chunk_loop.kept
    results = (jax.checkpoint(pieces) if recomputed else pieces)(starts, operands)
    totals = list(totals)
    for write, piece in zip(chunk_loop.writes, results, strict=True):
        totals[write.total] = add_at(totals[write.total], write.starts(starts), piece)
    return totals


def chunk_loop(
    chunk_loop: ChunkLoop, operands: Sequence[Array], totals: Sequence[Array], tick: Tick | None
) -> list[Array]:
    if tick is not None or not chunk_loop.pure:
        return _from_python(chunk_loop, operands, totals, tick)
    if chunk_loop.kept and chunk_loop.trips <= MOST_UNROLLED:
        # XLA fuses across the chunks, and a scan would copy all that they keep into stacks.
        for starts, sizes in chunk_loop.chunks():
            totals = _step(chunk_loop, sizes, starts, operands, totals)
        return list(totals)
    # One scan for the whole chunks, and one for each way of ending in a shorter chunk.
    runs = [
        [(0, chunk, size // chunk), (size - size % chunk, size % chunk, int(size % chunk > 0))]
        for size, chunk, _ in chunk_loop.loops
    ]
    for run in product(*runs):
        firsts, sizes, counts = zip(*run, strict=True)
        if prod(counts):
            totals = _scan(chunk_loop, firsts, sizes, counts, operands, totals)
    return list(totals)


def _scan(
    chunk_loop: ChunkLoop,
    firsts: Sequence[int],
    sizes: tuple[int, ...],
    counts: Sequence[int],
    operands: Sequence[Array],
    totals: Sequence[Array],
) -> list[Array]:
    def advance(totals: list[Array], trip: Array) -> tuple[list[Array], None]:
        starts = [
            firsts[loop] + trip // prod(counts[loop + 1 :]) % counts[loop] * sizes[loop]
            for loop in range(len(counts))
        ]
        return _step(chunk_loop, sizes, starts, operands, totals), None

    return lax.scan(advance, alike(totals, *operands), jnp.arange(prod(counts), dtype="int32"))[0]


def _from_python(
    chunk_loop: ChunkLoop, operands: Sequence[Array], totals: Sequence[Array], tick: Tick | None
) -> list[Array]:
    step: Any = partial(_step, chunk_loop)
    if chunk_loop.pure:
        step = chunk_loop.compiled.setdefault(
            "step", jax.jit(step, static_argnums=0, donate_argnums=3)
        )
    for starts, sizes in chunk_loop.chunks():
        totals = step(sizes, starts, operands, totals)
        if tick is not None:
            jax.block_until_ready(totals)
            tick()
    return list(totals)
