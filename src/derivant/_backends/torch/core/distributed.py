"""A `torch.distributed` process group, whose ranks each take a share of a chunk loop.

A `DTensor` may be x. `f` gets it as it is, and the operator works on this rank's own part.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor, distributed

from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.distributed import ShardingAdapter, agree
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import device_of
from derivant._util.errors import BadStateError, BadTypeError, BadValueError

_CALL = "an operator with devices="


@dataclass(frozen=True)
class ProcessGroup:
    group: Any
    """A weak reference, since plans outlive a group."""
    size: int
    rank: int
    device: torch.device
    """That of x. Ranks that never set their current device would all send from the first."""

    @classmethod
    def of(cls, group: Any, leaves: Sequence[Any], call: str) -> "ProcessGroup":
        if not distributed.is_available() or not isinstance(group, distributed.ProcessGroup):
            problem = f"devices is a {type(group).__name__}"
            fix = "for PyTorch, pass a process group of this rank, such as dist.group.WORLD."
            raise BadTypeError._at(call, problem, fix)
        return cls(ref(group), group.size(), group.rank(), device_of(leaves))

    def _group(self) -> Any:
        if (group := self.group()) is None or not distributed.is_initialized():
            raise BadStateError._at(_CALL, "the process group is gone", "make the operator anew.")
        return group

    def placed(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        return list(arrays)

    def gathered(self, message: Any) -> Any:
        group = self._group()
        on_host = "gloo" in distributed.get_backend_config(group)
        mine = torch.tensor(message, device="cpu" if on_host else self.device)
        with torch.inference_mode(False):
            rows = [torch.empty_like(mine) for _ in range(self.size)]
            distributed.all_gather(rows, mine, group)
        return [row.numpy(force=True) for row in rows]

    def digest(self, arrays: Sequence[Tensor]) -> list[float]:
        """The norm, and a sum in which order matters."""
        norm = weighted_sum = 0.0
        for x in arrays:
            x = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
            x = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
            waves = torch.arange(len(x), device=x.device).cos().to(x.dtype)
            norm += float(x.norm())
            weighted_sum += float(x @ waves)
        return [norm, weighted_sum]

    def share(self, chunk_loop: ChunkLoop, totals: Sequence[Tensor]) -> ChunkLoop:
        """This rank's part, once it is known that all are about to run the same loop."""
        assert chunk_loop.split is not None
        shapes = [tuple(total.shape) for total in totals]
        agree(
            self,
            _CALL,
            "what to compute",
            f"{[tuple(x[:2]) for x in chunk_loop.loops]} for {shapes}",
        )
        loops, whole = list(chunk_loop.loops), chunk_loop.loops[chunk_loop.split]
        start, stop = (whole.size * rank // self.size for rank in (self.rank, self.rank + 1))
        loops[chunk_loop.split] = whole._replace(size=stop - start, start=start)
        return replace(chunk_loop, loops=tuple(loops))

    def add_up(self, tensors: Sequence[Tensor | None]) -> None:
        """In place, over the ranks."""
        for x in tensors:
            if x is not None:
                whole = x.contiguous()
                distributed.all_reduce(whole, group=self._group())
                x.copy_(whole)


T = TypeVar("T")


def sharding_adapter(point: Sequence[Tensor], batch: int | None, call: str) -> ShardingAdapter:
    library = sys.modules.get("torch.distributed.tensor")
    if library is None or not any(isinstance(x, library.DTensor) for x in point):
        return ShardingAdapter()
    return _Sharded(library, point, batch, call)


class _Sharded(ShardingAdapter):
    has_types = True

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
