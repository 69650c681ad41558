"""A JAX mesh, whose devices each take a share of a chunk loop.

The shares are an axis of `vmap`, which is sharded. `shard_map` would refuse the recorded
operations, whose types name the mesh of the arrays that they were recorded on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from derivant._backends.chunk_loop import ChunkLoop, Loop, Write
from derivant._backends.jax.core import chunk_loops, internals
from derivant._ir.specs import Array, with_size
from derivant._util.errors import BadTypeError


@dataclass(frozen=True)
class MeshGroup:
    mesh: Mesh

    @classmethod
    def of(cls, mesh: Any, leaves: Sequence[Any], call: str) -> "MeshGroup":
        if not isinstance(mesh, Mesh) or mesh.empty:
            problem = f"devices is a {type(mesh).__name__}"
            fix = 'for JAX, pass a mesh, such as jax.sharding.Mesh(jax.devices(), "d").'
            raise BadTypeError._at(call, problem, fix)
        return cls(Mesh(mesh.devices, mesh.axis_names))

    @property
    def size(self) -> int:
        return self.mesh.size

    def placed(self, arrays: Sequence[Array]) -> list[Array]:
        def place(x: Array) -> Array:
            pinned = not internals.is_tracer(x) and x.committed
            elsewhere = pinned and x.sharding.device_set != set(self.mesh.devices.flat)
            return jax.device_put(x, NamedSharding(self.mesh, P())) if elsewhere else x

        return list(map(place, arrays))

    def gathered(self, message: Any) -> Any:
        count = len({device.process_index for device in self.mesh.devices.flat})
        if count == 1 or count != jax.process_count():
            return [message]
        from jax.experimental.multihost_utils import process_allgather

        with internals.eagerly():
            return process_allgather(message)

    def digest(self, arrays: Sequence[Array]) -> list[float]:
        return []

    def chunk_loop(
        self, chunk_loop: ChunkLoop, operands: Sequence[Array], totals: Sequence[Array]
    ) -> list[Array]:
        """Equal shares of the split loop, and then one index each of what is left over."""
        assert chunk_loop.split is not None
        size = chunk_loop.loops[chunk_loop.split].size
        each, left = divmod(size, self.size)
        part_of_loop = partial(_Share, self.mesh, chunk_loop, chunk_loop.split)
        even = part_of_loop(first=0, each=each, active=self.size)
        remainder = part_of_loop(first=size - left, each=1, active=left)
        for part in even, remainder:
            if part.each and part.active:
                pieces = part(operands, totals)
                totals = [total + piece for total, piece in zip(totals, pieces, strict=True)]
        return list(totals)


@dataclass(frozen=True)
class _Share:
    """From `first` on, `each` indices of one loop for each of `active` devices."""

    mesh: Mesh
    chunk_loop: ChunkLoop
    loop: int
    first: int
    each: int
    active: int

    @cached_property
    def _is_whole(self) -> bool:
        return self.each * self.mesh.size == self.chunk_loop.loops[self.loop].size

    def _shares(self, x: Array, axis: int = 0) -> Array:
        spec = P(*[None] * axis, self.mesh.axis_names)
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def _cut(self, x: Array, axes: Sequence[int]) -> Array:
        """With a first axis for the devices. An idle one repeats the last one's work."""
        count, each = self.mesh.size, self.each
        if self._is_whole and len(axes) == 1:
            x = x.reshape(*x.shape[: axes[0]], count, each, *x.shape[axes[0] + 1 :])
            return self._shares(jnp.moveaxis(x, axes[0], 0))

        def window(x: Array, start: Array) -> Array:
            for axis in axes:
                x = lax.dynamic_slice_in_dim(x, start, each, axis)
            return x

        return self._shares(jax.vmap(window, (None, 0))(x, self._starts))

    @property
    def _starts(self) -> Any:
        return self.first + np.minimum(np.arange(self.mesh.size), self.active - 1) * self.each

    def _axis_of(self, position: int, total: Array) -> int | None:
        """The axis along which each device writes its own block, and needs no other's."""
        writes = [write for write in self.chunk_loop.writes if write.total == position]
        size = self.chunk_loop.loops[self.loop].size
        for axis, length in enumerate(total.shape if self._is_whole and writes else ()):
            places = {(w.loops[axis], w.offsets[axis], w.strides[axis] * size) for w in writes}
            if places == {(self.loop, 0, length)}:
                return axis
        return None

    def __call__(self, operands: Sequence[Array], totals: Sequence[Array]) -> list[Array]:
        count, chunk_loop = self.mesh.size, self.chunk_loop
        cuts = [[axis for axis, loop in reads if loop == self.loop] for reads in chunk_loop.reads]
        blocks = [self._axis_of(position, total) for position, total in enumerate(totals)]
        own = list(chunk_loop.loops)
        own[self.loop] = Loop(self.each, min(self.each, own[self.loop].chunk))

        def moved(write: Write, start: Array) -> Write:
            axes = zip(write.offsets, write.loops, write.strides, strict=True)
            offsets = tuple(at + start * step if i == self.loop else at for at, i, step in axes)
            return write if blocks[write.total] is not None else write._replace(offsets=offsets)

        def local(start: Array, mine: Sequence[Array]) -> list[Array]:
            shapes = (
                y.shape if axis is None else with_size(y.shape, axis, y.shape[axis] // count)
                for y, axis in zip(totals, blocks, strict=True)
            )
            zeros = [jnp.zeros(shape, y.dtype) for shape, y in zip(shapes, totals, strict=True)]
            writes = tuple(moved(write, start) for write in chunk_loop.writes)
            return chunk_loops.chunk_loop(
                replace(chunk_loop, loops=tuple(own), writes=writes), mine, zeros, None
            )

        def joined(parts: Array, axis: int | None, total: Array) -> Array:
            if axis is not None:
                return self._shares(jnp.moveaxis(parts, 0, axis).reshape(total.shape), axis)
            busy = (np.arange(count) < self.active).reshape(-1, *[1] * total.ndim)
            return jnp.where(busy, parts, 0).sum(0)

        given = [self._cut(x, axes) if axes else x for x, axes in zip(operands, cuts, strict=True)]
        mapped = jax.vmap(local, (0, [0 if axes else None for axes in cuts]))
        by_device = map(self._shares, mapped(self._shares(jnp.asarray(self._starts)), given))
        return list(map(joined, by_device, blocks, totals))
