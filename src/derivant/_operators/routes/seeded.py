"""The derivative of dense seeds that every sample shares, split by sample where it can be."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from derivant._graph.program import Program
from derivant._graph.samples import per_sample
from derivant._graph.specs import Array
from derivant._graph.steps import Use
from derivant._operators.engine.passes import PassWork, Pull, work_of
from derivant._operators.evaluate import Evaluator
from derivant._operators.routes.loop import WholeBatch, evaluated
from derivant._operators.structure import Structure


class Seeded(NamedTuple):
    apply: Callable[[Pull, int, Sequence[Array], Sequence[Array]], list[Array]]
    """`apply(pull, samples, seeds, constants)`: from directions × entries for each source, to
    samples × directions × entries for each sink."""
    uses: tuple[Use, ...]
    work: PassWork
    divisible: bool
    pure: bool = True


def one_sample(program: Program, count: int) -> Program | None:
    """The program of one sample, if the graph proves that the samples stay apart."""
    if count == 1:
        return program
    split = per_sample(program, count)
    apart = all(
        leading or fate is None for fate, leading in zip(split.fates, split.leading, strict=True)
    )
    return split.program if apart and not split.assumed else None


def by_program(structure: Structure, forward: bool) -> Seeded:
    whole = structure.program(forward)
    assert isinstance(whole, Program)
    program = one_sample(whole, structure.layout.samples)
    if program is None:
        return on_whole_batch(structure, forward, evaluated(structure, whole, forward))
    xp, evaluator = structure.xp, Evaluator(structure.xp, program)
    shapes, sizes = [program.shapes[v] for v in program.sources], _sink_sizes(structure, forward)

    def apply(
        pull: Pull, samples: int, seeds: Sequence[Array], constants: Sequence[Array]
    ) -> list[Array]:
        lead = samples, len(seeds[0])
        shaped = [u.reshape((1, len(u), *shape)) for u, shape in zip(seeds, shapes, strict=True)]
        return [
            xp.full((*lead, size), 0, program.dtype) if y is None else y.reshape((*lead, size))
            for y, size in zip(evaluator(shaped, samples, constants), sizes, strict=True)
        ]

    return Seeded(apply, evaluator.uses, work_of(program), True)


def on_whole_batch(structure: Structure, forward: bool, derivative: WholeBatch) -> Seeded:
    xp, count, sizes = structure.xp, structure.layout.samples, _sink_sizes(structure, forward)
    specs = [part.spec for part in structure.layout.sides(forward)[0].components]

    def apply(
        pull: Pull, samples: int, seeds: Sequence[Array], constants: Sequence[Array]
    ) -> list[Array]:
        stacked = [
            xp.broadcast(xp.cast(u, dtype)[:, None], (len(u), count, u.shape[1])).reshape(
                (len(u), *shape)
            )
            for u, (shape, dtype) in zip(seeds, specs, strict=True)
        ]
        return [
            xp.permute(xp.cast(y, structure.dtype).reshape((len(y), count, size)), (1, 0, 2))
            for y, size in zip(derivative.apply(constants, pull, stacked), sizes, strict=True)
        ]

    flops, entries, largest, calls, _ = derivative.work
    entries += sum(spec.size for spec in specs)
    work = PassWork(flops / count, entries / count, largest / count, calls + 8, entries)
    return Seeded(apply, derivative.uses, work, False, derivative.pure)


def _sink_sizes(structure: Structure, forward: bool) -> list[int]:
    sinks = structure.layout.sides(forward)[1]
    return [sinks.sizes[part.leaf] for part in sinks.components]
