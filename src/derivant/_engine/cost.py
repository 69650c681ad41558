"""The cost model: time from FLOPs, bytes moved and launches; memory from what is written."""

from collections.abc import Mapping
from typing import NamedTuple

from derivant._backends.devices import Device, speeds
from derivant._engine.network import Label
from derivant._engine.schedule import Dims, Schedule
from derivant._ir.specs import itemsize

# Under an outer gradient each array of a chunk is kept, and then gets a cotangent.
_COPIES = 2
_LAUNCHES_PER_TRIP = 4
_NODE_BYTES, _FREE_NODES = 2000, 4000
"""A few megabytes of objects on the host are outside the budget."""
STEP = 3
"""The time of a computation and its backward pass, in units of the computation's."""


class Cost(NamedTuple):
    seconds: float = 0
    flops: float = 0
    peak_bytes: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


class JobCost(NamedTuple):
    """Of a job, for each thing that an outer gradient may do with its chunks."""

    value: Cost
    """There is no outer gradient. The bytes allow for one all the same."""
    recomputed: Cost
    kept: Cost


def estimate(
    schedule: Schedule, chunk: Mapping[Label, int], device: Device, split: Label | None = None
) -> JobCost:
    """For one worker, if several share the loop over `split`."""
    speed, width = speeds(device), itemsize(schedule.dtype)
    trips, filled = 1, 1.0
    for label, size in chunk.items():
        whole = -(-label.size // device.workers) if label == split else label.size
        count = -(-whole // size)
        trips, filled = trips * count, filled * whole / (count * size)

    def points(dims: Dims) -> int:
        count = 1
        for label in dims:
            if label is not None:
                count *= chunk.get(label, label.size)
        return count

    def moving(entries: float, size: float) -> float:
        slow = max(0.0, 1 - speed.cache / max(size * width, 1))
        return entries * width * (slow / speed.uncached_bytes + (1 - slow) / speed.cached_bytes)

    seconds = flops = held = 0.0
    loop_seconds = trip_entries = nodes = 0.0
    sizes: list[float] = []
    for instruction, in_loop in zip(schedule.instructions, schedule.in_loop, strict=True):
        count = points(instruction.dims)
        sizes.append(count * instruction.extent)
        written, free = count * instruction.entries, 0.0
        if instruction.source and device.fuses and not chunk.keys().isdisjoint(instruction.dims):
            held += count  # the slice is a copy
        if not written:
            continue
        spanned = count * points(instruction.summed)
        if (work := instruction.work) is not None:
            done, calls, free = count * work.flops, work.calls, work.free_entries
            nodes += trips * work.nodes
            directions = points(tuple(a for a in instruction.dims if a and a.role != "samples"))
            moved = work.moved if directions == 1 or work.fused_under_vmap else work.entries
            time = moving(2 * count * moved, count * work.largest)
        else:
            flops_per_term = 2 if instruction.summed else 1
            done, calls = spanned * instruction.extent * flops_per_term, 1
            if instruction.elementwise and len(instruction.inputs) > 1:
                written = max(written, spanned)
            time = moving(written, written)
        # Reading is cheaper than writing to fresh memory.
        time += sum(moving(sizes[value], sizes[value]) for value in instruction.inputs) / 2
        time += done / speed.flops
        held += written - free
        if in_loop:
            loop_seconds += trips * (time * filled + calls * speed.launch)
            flops += trips * filled * done
            trip_entries += written
        else:
            seconds += time + calls * speed.launch
            flops += done

    seconds += loop_seconds + _LAUNCHES_PER_TRIP * trips * speed.launch
    value = Cost(seconds, flops, _COPIES * width * held)
    # What the other trips keep is written to fresh memory, and comes back from it.
    others = (trips - 1) * trip_entries
    keeping = Cost(moving(others, others) / 4, 0, width * others)
    graph = max(0.0, nodes - _FREE_NODES) * _NODE_BYTES if device.kind == "cpu" else 0
    step = Cost(STEP * seconds, flops, value.peak_bytes + graph)
    return JobCost(value, step.plus(Cost(loop_seconds)), step.plus(keeping))
