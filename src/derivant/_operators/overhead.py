"""What an operator holds besides its chunks. No chunk size changes it, but it counts as memory."""

from typing import NamedTuple

from derivant._backends.operators import Linearization
from derivant._ir.specs import Spec, itemsize
from derivant._operators.dense_passes import native_pass
from derivant._operators.structure import Structure


class Overhead(NamedTuple):
    held: int = 0
    """Bytes, on every route."""
    of_slots: int = 0
    """Further bytes, on a route that reads the slots."""
    of_backward: int = 0
    """Further bytes, on a route that runs the framework's backward pass."""
    records: bool = False
    """Whether a route that reads the slots has to record them first."""

    def of_route(self, *, reads_slots: bool) -> int:
        return self.held + (self.of_slots if reads_slots else self.of_backward)


class _SlotCopies(NamedTuple):
    """How many times over the slots are held, beyond an ordinary gradient. These were measured."""

    activations: float
    weights: float


_COPIES = {
    # By whether a compiler fuses, and whether there is an outer gradient. That sums a cotangent
    # for each slot. XLA also keeps for a loop what it would have fused, and copies what it sums.
    (False, False): _SlotCopies(0, 0),
    (False, True): _SlotCopies(1, 1),
    (True, False): _SlotCopies(0.5, 0),
    (True, True): _SlotCopies(4, 1.5),
}


def overhead_of(
    structure: Structure,
    linearization: Linearization,
    budget: int,
    *,
    differentiated: bool,
    strict: bool,
) -> Overhead:
    """Unless `strict`, it leaves out what no route can spare, so that a large model still runs."""
    # Ranks must plan alike, whatever each has recorded before.
    deferrable = linearization.deferrable and structure.xp.device.workers == 1
    recorded = linearization.extra_bytes + linearization.scratch_bytes
    # A graph through the framework's backward pass keeps what a recording would.
    spared = recorded if deferrable and not differentiated else 0
    records = deferrable and not linearization.derives_slots
    if not strict:
        return Overhead(of_slots=spared if spared > budget else 0, records=records)
    copies, graph = structure.remember(
        ("overhead", differentiated), lambda: _by_structure(structure, differentiated)
    )
    return Overhead(linearization.copied_bytes + recorded - spared + copies, spared, graph, records)


def _by_structure(structure: Structure, differentiated: bool) -> tuple[int, int]:
    """The copies of the slots, and the cotangents of one backward pass that has a graph."""
    copies, batch = _COPIES[structure.xp.device.fuses, differentiated], structure.layout.batch

    def is_weight(spec: Spec) -> bool:
        return batch is not None and batch not in spec.shape

    total = sum(
        spec.nbytes * (copies.weights if is_weight(spec) else copies.activations)
        for spec in structure.slot_specs
    )
    has_graph = differentiated and not structure.pure
    entries = native_pass(structure).work.free_entries if has_graph else 0
    return round(total), round(entries * itemsize(structure.dtype))
