"""A `DTensor` as x. `f` gets it as it is, and the operator works on this rank's own part."""

import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

from torch import Tensor

from derivant._backends.sharding import ShardingAdapter
from derivant._backends.torch.core import internals
from derivant._util.errors import BadValueError

T = TypeVar("T")


def sharding_adapter(point: Sequence[Tensor], batch: int | None, call: str) -> ShardingAdapter:
    library = sys.modules.get("torch.distributed.tensor")
    if library is None or not any(isinstance(x, library.DTensor) for x in point):
        return ShardingAdapter()
    return _Sharded(library, point, batch, call)


class _Sharded(ShardingAdapter):
    def __init__(self, library: Any, point: Sequence[Any], batch: int | None, call: str) -> None:
        self._kind = library.DTensor
        homes = {
            (x.device_mesh, x.placements) if isinstance(x, self._kind) else None for x in point
        }
        self._mesh, self._placements = next(filter(None, homes))
        split = [axis for axis, place in enumerate(self._placements) if not place.is_replicate()]
        parts = prod(map(self._mesh.size, split))
        by_sample = all(self._placements[axis] == library.Shard(0) for axis in split)
        if len(homes) > 1 or (split and (batch is None or not by_sample or batch % parts)):
            raise BadValueError._at(
                call,
                "x holds a DTensor that is neither replicated nor an evenly sharded batch",
                "shard it evenly along axis 0 and pass batched=True, or use x.full_tensor().",
            )

    def inward(self, tree: T) -> T:
        def local(x: Any) -> Tensor:
            if not isinstance(x, self._kind):
                return x
            return (
                x.redistribute(self._mesh, self._placements).to_local()
                if x.ndim
                else x.full_tensor()
            )

        return internals.map_tensors(local, tree)

    def outward(self, tree: T) -> T:
        def whole(y: Tensor) -> Tensor:
            if isinstance(y, self._kind) or y.is_sparse:
                return y
            return self._kind.from_local(y.contiguous(), self._mesh, self._placements)

        return internals.map_tensors(whole, tree)

    def theirs(self, function: Callable[[Sequence[Tensor]], T], inputs: Sequence[Tensor]) -> T:
        return function(self.outward(list(inputs)))
