"""Passes that take dense seeds: by the framework's derivative, or by a linear program of ours."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from derivant._backends.devices import Device
from derivant._engine.evaluate import Evaluator
from derivant._engine.passes import DensePass, Pass, PassWork, Pull, work_of
from derivant._ir.graph import Graph
from derivant._ir.specs import Array, is_real
from derivant._linear.constants import Constant
from derivant._linear.program import Program
from derivant._linear.samples import per_sample
from derivant._linear.steps import Native, Use
from derivant._linear.work import totals
from derivant._operators.structure import Structure

_LAUNCHES_OF_AUTOGRAD = 15
"""Of entering its engine, under `vmap`."""
_LAUNCHES_TO_ARRANGE = 8
"""Of the reshapes and casts around a pass on the whole batch."""


def native_pass(structure: Structure) -> DensePass:
    """The framework's own derivative, in the mode in which it was recorded."""
    uses: list[Use] = []
    if structure.derivative is not None and structure.pure:
        specs, slots = structure.derivative.graph.specs, enumerate(structure.derivative.slots)
        uses = [Use(Constant(*specs[value], slot, view=True)) for slot, value in slots]
    dtypes = [part.spec.dtype for part in structure.layout.sides(structure.forward)[0].components]

    def derivative(pull: Pull, stacked: Sequence[Array], slots: Sequence[Array]) -> Sequence[Array]:
        return structure.natively(slots, pull, list(map(structure.xp.cast, stacked, dtypes)))

    work = _native_work(structure)
    return _on_whole_batch(structure, structure.forward, derivative, uses, work, structure.pure)


def _native_work(structure: Structure) -> PassWork:
    """For one seed of the whole batch."""
    layout, derivative = structure.layout, structure.derivative
    ends = [spec.size for spec in layout.inputs.specs + layout.outputs.specs]
    work = (
        PassWork(0, 0, 0, 0, 20)
        if derivative is None
        else graph_work(derivative.graph, structure.xp.device)
    )
    flops, moved = work.flops, work.moved + sum(ends)
    entries = work.entries + sum(ends)
    if isinstance(program := structure.program(structure.forward), Program):
        # Only the program counts the trips of a loop, and what a kernel's derivative holds.
        flops, entries = map(max, (flops, entries), totals(program))
        loops = [step for step in program.steps if isinstance(step, Native) and step.nested]
        moved += totals(replace(program, steps=loops))[1]
    calls = work.calls + (0 if structure.pure else _LAUNCHES_OF_AUTOGRAD)
    largest = max(work.largest, *ends)
    return work._replace(flops=flops, entries=entries, moved=moved, largest=largest, calls=calls)


def graph_work(graph: Graph, device: Device) -> PassWork:
    """Of the framework's own kernels."""
    flops, moved, sizes = 0.0, 0, [0]
    for node in graph.nodes:
        if node.op.facts.common in ("reshape", "transpose", "broadcast"):
            continue  # a view
        flops += node.call(graph.specs).flops
        written = [graph.specs[v].size for v in node.outputs if is_real(graph.specs[v].dtype)]
        sizes += written
        if not (device.fuses and (node.op.facts.elementwise or node.op.facts.moves)):
            moved += sum(written)
    # Without a compiler, `vmap` takes fused kernels apart.
    fused = device.fuses and not any(node.op.facts.copied_under_vmap for node in graph.nodes)
    return PassWork(flops, sum(sizes), moved, max(sizes), len(graph.nodes), fused_under_vmap=fused)


def whole_batch_pass(structure: Structure, forward: bool) -> DensePass:
    """The linear program in one mode, run on all samples at once."""
    xp, program = structure.xp, _program(structure, forward)
    evaluator = Evaluator(xp, program)
    shapes = [part.spec.shape for part in structure.layout.sides(forward)[1].components]

    def derivative(pull: Pull, stacked: Sequence[Array], constants: Sequence[Array]) -> list[Array]:
        results = evaluator([xp.cast(u, program.dtype)[None] for u in stacked], 1, constants)
        return [
            xp.full((len(stacked[0]), *shape), 0, program.dtype) if y is None else y[0]
            for y, shape in zip(results, shapes, strict=True)
        ]

    return _on_whole_batch(structure, forward, derivative, evaluator.uses, work_of(program), True)


def _on_whole_batch(
    structure: Structure,
    forward: bool,
    derivative: Callable[[Pull, Sequence[Array], Sequence[Array]], Sequence[Array]],
    uses: Sequence[Use],
    batch_work: PassWork,
    pure: bool,
) -> DensePass:
    """`derivative(pull, stacked, constants)` maps arrays of directions × a component's shape."""
    xp, count, sizes = structure.xp, structure.layout.samples, _sink_sizes(structure, forward)
    specs = [part.spec for part in structure.layout.sides(forward)[0].components]

    def run(
        pull: Pull, samples: int, seeds: Sequence[Array], constants: Sequence[Array]
    ) -> list[Array]:
        stacked, directions = [], seeds[0].shape[1]
        for seed, spec in zip(seeds, specs, strict=True):
            spread = xp.broadcast(xp.permute(seed, (1, 0, 2)), (directions, count, seed.shape[2]))
            stacked.append(spread.reshape((directions, *spec.shape)))
        results = zip(derivative(pull, stacked, constants), sizes, strict=True)
        return [
            xp.permute(xp.cast(y, structure.dtype).reshape((directions, count, size)), (1, 0, 2))
            for y, size in results
        ]

    work = batch_work._replace(
        entries=batch_work.entries + sum(spec.size for spec in specs),
        calls=batch_work.calls + _LAUNCHES_TO_ARRANGE,
        free_entries=batch_work.entries,
        nodes=0 if pure else batch_work.calls,
    ).per_sample(count)
    return Pass(run, tuple(uses), work, divisible=False, pure=pure)


def per_sample_pass(structure: Structure, forward: bool) -> DensePass:
    """The linear program of one sample; or of the whole batch, if it cannot be split."""
    program = one_sample(_program(structure, forward), structure.layout.samples)
    if program is None:
        return whole_batch_pass(structure, forward)
    return program_pass(structure, program, _sink_sizes(structure, forward))


def program_pass(structure: Structure, program: Program, sizes: Sequence[int]) -> DensePass:
    """Of the program of one sample, whose sinks have `sizes`."""
    xp, evaluator = structure.xp, Evaluator(structure.xp, program)
    shapes = [program.shapes[value] for value in program.sources]

    def run(
        pull: Pull, samples: int, seeds: Sequence[Array], constants: Sequence[Array]
    ) -> list[Array]:
        lead = samples, seeds[0].shape[1]
        shaped = [u.reshape((*u.shape[:2], *shape)) for u, shape in zip(seeds, shapes, strict=True)]
        return [
            xp.full((*lead, size), 0, program.dtype) if y is None else y.reshape((*lead, size))
            for y, size in zip(evaluator(shaped, samples, constants), sizes, strict=True)
        ]

    return Pass(run, evaluator.uses, work_of(program), divisible=True)


def one_sample(program: Program, count: int) -> Program | None:
    """The program of one sample, if the graph proves that the samples stay apart."""
    if count == 1:
        return program
    split = per_sample(program, count)
    apart = all(
        leading or fate is None for fate, leading in zip(split.fates, split.leading, strict=True)
    )
    return split.program if apart and split.program.is_divisible else None


def _program(structure: Structure, forward: bool) -> Program:
    program = structure.program(forward)
    assert isinstance(program, Program)
    return program


def _sink_sizes(structure: Structure, forward: bool) -> list[int]:
    sinks = structure.layout.sides(forward)[1]
    return [sinks.sizes[part.leaf] for part in sinks.components]
