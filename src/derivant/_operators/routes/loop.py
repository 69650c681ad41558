"""The loop route: the framework's own derivative, on chunks of unit vectors for the whole batch."""

from collections.abc import Callable, Iterator, Sequence
from math import prod, sqrt
from typing import NamedTuple

from derivant._graph.constants import Constant
from derivant._graph.derivative import Reason
from derivant._graph.graph import Meaning
from derivant._graph.program import Program
from derivant._graph.specs import Array, is_real
from derivant._graph.steps import Use
from derivant._graph.work import totals
from derivant._operators.engine.network import Block, Factor, Network
from derivant._operators.engine.passes import Pass, PassWork, Pull, work_of
from derivant._operators.evaluate import Evaluator
from derivant._operators.probes import acts_linearly
from derivant._operators.routes.strands import Ends, all_ends
from derivant._operators.structure import Structure
from derivant._operators.tasks import Candidate, Check, Task, Term

_LAUNCHES_PER_BATCHED_NODE = 3


class WholeBatch(NamedTuple):
    """A derivative that cannot be split by sample."""

    apply: Callable[[Sequence[Array], Pull, Sequence[Array]], Sequence[Array]]
    """`apply(constants, pull, stacked_seeds)`."""
    uses: tuple[Use, ...]
    work: PassWork
    """For one seed."""
    pure: bool


def loop_candidates(structure: Structure, task: Task) -> Iterator[Candidate]:
    derivative, forward = native(structure), structure.forward
    method = f"the framework's own {'forward mode' if forward else 'backward pass'}"
    shared = list(whole_batch_terms(structure, task, forward, derivative))
    if structure.linear or structure.layout.samples == 1:
        yield Candidate("loop", method, shared)
        return
    # One seed can serve every sample only if the samples' seeds add up.
    yield Candidate("loop", method, shared, [linearity(structure)])
    alone = list(whole_batch_terms(structure, task, forward, derivative, alone=True))
    yield Candidate("loop", f"{method}, one sample at a time", alone)


def linearity(structure: Structure) -> Check:
    specs = [part.spec for part in structure.layout.sides(structure.forward)[0].components]

    def test(slots: Sequence[Array], pull: Pull) -> Array:
        fixed = [structure.xp.stop_gradient(slot) for slot in slots[: structure.slot_count]]
        return acts_linearly(structure.xp, lambda u: structure.natively(fixed, pull, u), specs)

    return Check(Reason("the backward pass is linear"), test)


def evaluated(structure: Structure, program: Program, forward: bool) -> WholeBatch:
    """A linear program of ours, in the form that this module runs."""
    xp, evaluator = structure.xp, Evaluator(structure.xp, program)
    specs = [part.spec for part in structure.layout.sides(forward)[1].components]

    def apply(constants: Sequence[Array], pull: Pull, stacked: Sequence[Array]) -> list[Array]:
        results = evaluator([xp.cast(u, program.dtype)[None] for u in stacked], 1, constants)
        return [
            xp.full((len(stacked[0]), *spec.shape), 0, program.dtype) if y is None else y[0]
            for y, spec in zip(results, specs, strict=True)
        ]

    return WholeBatch(apply, evaluator.uses, work_of(program), True)


def whole_batch_terms(
    structure: Structure, task: Task, forward: bool, derivative: WholeBatch, *, alone: bool = False
) -> Iterator[Term]:
    sources, sinks = structure.layout.sides(forward)
    for ends in all_ends(structure, task, forward):
        directions, which = ends.directions(sources.sizes[sources.components[ends.source].leaf])
        rows = _pass(ends, which, derivative, alone)
        for sink, part in enumerate(sinks.components):
            if ends.wants(sink):
                indices = ends.samples, directions, ends.entries(sink, sinks.sizes[part.leaf])
                yield ends.term(sink, Network(indices, (Factor(Block(rows, sink), indices),)))


def _pass(ends: Ends, which: Constant, derivative: WholeBatch, alone: bool) -> Pass:
    structure, xp = ends.structure, ends.structure.xp
    count = structure.layout.samples
    sources, sinks = structure.layout.sides(ends.forward)
    specs = [part.spec for part in sources.components]
    sizes = [sinks.sizes[part.leaf] for part in sinks.components]
    extra = (Use(ends.picked),) if ends.picks_entries else ()

    def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> list[Array]:
        units = (which[:, None] == xp.arange(0, specs[ends.source].size // count))[:, None]

        def blocks(marks: Array) -> list[Array]:
            """Directions × samples × entries, for unit seeds in the samples that are marked."""
            seeds = [
                xp.cast(units & marks[:, None], spec.dtype).reshape((len(which), *spec.shape))
                if source == ends.source
                else xp.full((len(which), *spec.shape), 0, spec.dtype)
                for source, spec in enumerate(specs)
            ]
            results = derivative.apply(constants[: len(derivative.uses)], pull, seeds)
            return [y.reshape((len(which), count, n)) for y, n in zip(results, sizes, strict=True)]

        def own(sample: Array) -> list[Array]:
            # Indexing by an array copies, where a view would keep the whole batch's block alive.
            return [y[:, sample[None]][:, 0] for y in blocks(xp.arange(0, count) == sample)]

        if not alone:
            found = [xp.permute(y, (1, 0, 2)) for y in blocks(xp.full((count,), True, "bool"))]
        elif derivative.pure:
            found = list(xp.each(own, xp.arange(0, count)))
        else:
            each = zip(*map(own, xp.arange(0, count)), strict=True)
            found = [xp.concatenate([y[None] for y in parts], 0) for parts in each]
        if not extra:
            return found
        return [y[:, :, constants[-1]] if ends.wants(i) else y for i, y in enumerate(found)]

    flops, entries, largest, calls, _ = derivative.work
    seeds, repeats = sum(spec.size for spec in specs), count if alone else 1
    work = PassWork(
        repeats * (flops + entries * (repeats > 1) * 20) / count,
        (entries + seeds) / count + sum(sizes),
        largest / count,
        repeats * (calls + 8),
        free_entries=entries,
    )
    return Pass(run, which, derivative.uses + extra, work, False, derivative.pure)


def native(structure: Structure) -> WholeBatch:
    layout, derivative = structure.layout, structure.derivative
    sizes = [spec.size for spec in layout.inputs.specs + layout.outputs.specs]
    flops, calls, uses = 0.0, 20, []
    if derivative is not None:
        graph = derivative.graph
        for node in graph.nodes:
            touched = [graph.specs[value].size for value in node.inputs + node.outputs]
            heavy = node.meaning in (Meaning.CONTRACTION, Meaning.WINDOW) and len(touched) > 2
            flops += 2 * sqrt(prod(sorted(touched)[-3:])) if heavy else max(touched)
            sizes += [graph.specs[v].size for v in node.outputs if is_real(graph.specs[v].dtype)]
        calls = len(graph.nodes) * (1 if structure.pure else _LAUNCHES_PER_BATCHED_NODE)
        if structure.pure:
            slots = enumerate(derivative.slots)
            uses = [Use(Constant(*graph.specs[value], slot, view=True)) for slot, value in slots]
    entries = float(sum(sizes))
    if isinstance(program := structure.program(structure.forward), Program):
        flops, entries = map(max, (flops, entries), totals(program))
    work = PassWork(flops, entries, max(sizes), calls)
    dtypes = [part.spec.dtype for part in layout.sides(structure.forward)[0].components]

    def apply(slots: Sequence[Array], pull: Pull, stacked: Sequence[Array]) -> Sequence[Array]:
        return structure.natively(slots, pull, list(map(structure.xp.cast, stacked, dtypes)))

    return WholeBatch(apply, tuple(uses), work, structure.pure)
