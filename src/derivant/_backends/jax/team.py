"""A JAX mesh, whose devices each take a share of a chunk loop."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from derivant._backends.jax import internals, loops
from derivant._backends.sweep import Loop, Sweep, Write
from derivant._errors import BadTypeError
from derivant._graph.specs import Array, with_size

_MESSAGE_BYTES = 1024


@dataclass(frozen=True)
class Devices:
    mesh: Mesh

    @classmethod
    def of(cls, mesh: Any, call: str) -> "Devices":
        if not isinstance(mesh, Mesh) or mesh.empty:
            problem = f"devices is a {type(mesh).__name__}"
            fix = 'for JAX, pass a mesh, such as jax.sharding.Mesh(jax.devices(), "d").'
            raise BadTypeError._at(call, problem, fix)
        return cls(mesh)

    @property
    def size(self) -> int:
        return self.mesh.size

    def placed(self, arrays: Sequence[Array]) -> list[Array]:
        def place(x: Array) -> Array:
            pinned = not internals.is_tracer(x) and x.committed
            elsewhere = pinned and x.sharding.device_set != set(self.mesh.devices.flat)
            return jax.device_put(x, NamedSharding(self.mesh, P())) if elsewhere else x

        return list(map(place, arrays))

    def gathered(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        count = len({device.process_index for device in self.mesh.devices.flat})
        if count == 1 or count != jax.process_count():
            return [message]
        from jax.experimental.multihost_utils import process_allgather

        if len(facts := message.get("facts", "")) > 200:
            message = message | {"facts": f"{facts[:150]}… ({zlib.crc32(facts.encode()):x})"}
        text = json.dumps(message, ensure_ascii=False).encode().ljust(_MESSAGE_BYTES)
        with internals.eagerly():
            rows = process_allgather(np.frombuffer(text, np.uint8))
        return [json.loads(row.tobytes()) for row in rows]

    def digest(self, arrays: Sequence[Array]) -> list[float]:
        return []

    def sweep(
        self, sweep: Sweep, operands: Sequence[Array], totals: Sequence[Array]
    ) -> list[Array]:
        """Equal shares of the split loop, and then one index each of what is left over."""
        assert sweep.split is not None
        size = sweep.loops[sweep.split].size
        each, left = divmod(size, self.size)
        parts = [(0, each, self.size)] * (each > 0) + [(size - left, 1, left)] * (left > 0)
        for part in parts:
            found = _Part(self.mesh, sweep, sweep.split, *part)(operands, totals)
            totals = [total + piece for total, piece in zip(totals, found, strict=True)]
        return list(totals)


@dataclass(frozen=True)
class _Part:
    """From `first` on, `each` indices of one loop for each of `active` devices."""

    mesh: Mesh
    sweep: Sweep
    loop: int
    first: int
    each: int
    active: int

    @cached_property
    def _is_whole(self) -> bool:
        return self.each * self.mesh.size == self.sweep.loops[self.loop].size

    def _spec(self, axis: int | None) -> Any:
        return P() if axis is None else P(*[None] * axis, self.mesh.axis_names)

    def _axis_of(self, position: int, total: Array) -> int | None:
        """The axis along which each device writes its own block, and needs no other's."""
        writes = [write for write in self.sweep.writes if write.total == position]
        size = self.sweep.loops[self.loop].size
        for axis, length in enumerate(total.shape if self._is_whole and writes else ()):
            places = {(w.loops[axis], w.offsets[axis], w.strides[axis] * size) for w in writes}
            if places == {(self.loop, 0, length)}:
                return axis
        return None

    def __call__(self, operands: Sequence[Array], totals: Sequence[Array]) -> list[Array]:
        names, count, sweep = self.mesh.axis_names, self.mesh.size, self.sweep
        cuts = [[axis for axis, loop in reads if loop == self.loop] for reads in sweep.reads]
        sharded = [axes[0] if self._is_whole and len(axes) == 1 else None for axes in cuts]
        blocks = [self._axis_of(position, total) for position, total in enumerate(totals)]
        own = list(sweep.loops)
        own[self.loop] = Loop(self.each, min(self.each, own[self.loop].chunk))

        def moved(write: Write, start: Array) -> Write:
            shifts = [start * (i == self.loop) * n for i, n in zip(*write[2:], strict=True)]
            offsets = tuple(a + b for a, b in zip(write.offsets, shifts, strict=True))
            return write if blocks[write.total] is not None else write._replace(offsets=offsets)

        def local(*operands: Array) -> list[Array]:
            # An idle device repeats the last one's work, which is finite if that is, and drops it.
            index = lax.axis_index(names)
            start, mine = self.first + jnp.minimum(index, self.active - 1) * self.each, []
            for x, axes, axis in zip(operands, cuts, sharded, strict=True):
                for cut in axes if axis is None else ():
                    x = lax.dynamic_slice_in_dim(x, start, self.each, cut)
                mine.append(x)
            shapes = (
                y.shape if axis is None else with_size(y.shape, axis, y.shape[axis] // count)
                for y, axis in zip(totals, blocks, strict=True)
            )
            zeros = [jnp.zeros(shape, y.dtype) for shape, y in zip(shapes, totals, strict=True)]
            writes = tuple(moved(write, start) for write in sweep.writes)
            found = loops.sweep(replace(sweep, loops=tuple(own), writes=writes), mine, zeros, None)
            return [
                lax.psum(jnp.where(index < self.active, y, 0), names) if axis is None else y
                for y, axis in zip(found, blocks, strict=True)
            ]

        specs: Any = {
            "in_specs": tuple(map(self._spec, sharded)),
            "out_specs": list(map(self._spec, blocks)),
        }
        return jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)(*operands)
