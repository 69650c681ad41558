"""The loop route: the framework's own derivative, on chunks of unit vectors for the whole batch."""

from collections.abc import Iterator, Sequence

from derivant._engine.network import Block, Factor, Network
from derivant._engine.passes import DensePass, NumberedPass, Pass, Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array
from derivant._linear.steps import Use
from derivant._operators.dense_passes import native_pass
from derivant._operators.probes import acts_linearly
from derivant._operators.routes.subprograms import Ends, all_ends
from derivant._operators.routes.traits import LOOP
from derivant._operators.structure import Structure
from derivant._operators.tasks import BlockTerm, Candidate, Check, Task

_FLOPS_PER_ENTRY = 20
"""What an entry costs in a pass that is repeated for each sample, where memory sets the pace."""


def candidates(structure: Structure, task: Task) -> Iterator[Candidate]:
    derivative, forward = native_pass(structure), structure.forward
    whose = "the framework's own" if structure.matches_framework else "a whole"
    method = f"{whose} {'forward mode' if forward else 'backward pass'}"
    shared = list(whole_batch_terms(structure, task, forward, derivative))
    if structure.linear or structure.layout.samples == 1:
        yield Candidate(LOOP, method, shared)
        return
    # One seed can serve every sample only if the samples' seeds add up.
    yield Candidate(LOOP, method, shared, [linearity(structure)])
    alone = list(whole_batch_terms(structure, task, forward, derivative, alone=True))
    yield Candidate(LOOP, f"{method}, one sample at a time", alone)


def linearity(structure: Structure) -> Check:
    specs = [part.spec for part in structure.layout.sides(structure.forward)[0].components]

    def test(slots: Sequence[Array], pull: Pull) -> Array:
        fixed = [structure.xp.stop_gradient(slot) for slot in slots[: structure.slot_count]]
        return acts_linearly(structure.xp, lambda u: structure.natively(fixed, pull, u), specs)

    return Check(Reason("the backward pass is linear"), test)


def whole_batch_terms(
    structure: Structure, task: Task, forward: bool, derivative: DensePass, *, alone: bool = False
) -> Iterator[BlockTerm]:
    sources, sinks = structure.layout.sides(forward)
    for ends in all_ends(structure, task, forward):
        directions, which = ends.directions(sources.sizes[sources.components[ends.source].leaf])
        rows = _of_unit_vectors(ends, derivative, alone)
        for sink, part in enumerate(sinks.components):
            if ends.wants(sink):
                indices = ends.samples, directions, ends.entries(sink, sinks.sizes[part.leaf])
                block = Factor(Block(rows, which, sink), indices)
                yield ends.term(sink, Network(indices, (block,)))


def _of_unit_vectors(ends: Ends, derivative: DensePass, alone: bool) -> NumberedPass:
    """If `alone`, each sample gets a pass in which the seeds of all others are zero."""
    xp, count = ends.structure.xp, ends.structure.layout.samples
    sources, sinks = ends.structure.layout.sides(ends.forward)
    extra = (Use(ends.picked),) if ends.picks_entries else ()

    def seeds(which: Array, marked: Array) -> list[Array]:
        """Unit vectors in the `marked` samples. They lie in memory as the framework takes them."""
        stacked = []
        for source, (leaf, _, spec) in enumerate(sources.components):
            size = sources.sizes[leaf]
            if source == ends.source:
                units = which[:, None, None] == xp.arange(0, size)
                stacked.append(xp.cast(units & marked[:, None], spec.dtype))
            else:
                stacked.append(xp.full((len(which), count, size), 0, spec.dtype))
        return [xp.permute(seed, (1, 0, 2)) for seed in stacked]

    def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> Sequence[Array]:
        def blocks_of(marked: Array) -> Sequence[Array]:
            own_constants = constants[: len(derivative.uses)]
            return derivative.run(pull, count, seeds(which, marked), own_constants)

        def own_blocks(sample: Array) -> list[Array]:
            # Indexing by an array copies, where a view would keep the whole batch's block alive.
            return [y[sample[None]][0] for y in blocks_of(xp.arange(0, count) == sample)]

        if not alone:
            blocks = blocks_of(xp.full((count,), True, "bool"))
        elif derivative.pure:
            blocks = xp.each(own_blocks, xp.arange(0, count))
        else:
            by_sink = zip(*map(own_blocks, xp.arange(0, count)), strict=True)
            blocks = [xp.concatenate([y[None] for y in parts], 0) for parts in by_sink]
        if not extra:
            return blocks
        return [y[:, :, constants[-1]] if ends.wants(i) else y for i, y in enumerate(blocks)]

    work = derivative.work.with_results(sum(sinks.sizes[part.leaf] for part in sinks.components))
    if alone:
        flops = count * work.flops + _FLOPS_PER_ENTRY * work.free_entries
        work = work._replace(flops=flops, calls=count * work.calls)
    return Pass(run, derivative.uses + extra, work, divisible=False, pure=derivative.pure)
