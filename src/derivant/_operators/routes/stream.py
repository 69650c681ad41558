"""The stream route: chunks of rows or columns run through the linear program, reduced at once."""

from collections.abc import Iterator, Sequence

from derivant._engine.evaluate import Evaluator, Units
from derivant._engine.network import Block, Factor, Network
from derivant._engine.passes import NumberedPass, Pass, Pull
from derivant._ir.specs import Array
from derivant._linear.constants import Constant
from derivant._linear.program import Program
from derivant._linear.steps import Use
from derivant._operators.routes.subprograms import Subprogram
from derivant._operators.structure import Structure
from derivant._operators.tasks import BlockTerm, Kind


def streamed(
    structure: Structure,
    program: Program,
    sizes: Sequence[int],
    picked: Constant | None = None,
) -> NumberedPass:
    """The pass from unit vectors at the source of `program` to its sinks, which have `sizes`."""
    xp, evaluator = structure.xp, Evaluator(structure.xp, program)
    extra = () if picked is None else (Use(picked),)

    def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> list[Array]:
        results = evaluator([Units(which)], samples, constants[: len(evaluator.uses)])
        shapes = [(samples, len(which), size) for size in sizes]
        blocks = [
            xp.broadcast(xp.full((), 0, program.dtype), shape) if y is None else y.reshape(shape)
            for y, shape in zip(results, shapes, strict=True)
        ]
        return [block[:, :, constants[-1]] for block in blocks] if extra else blocks

    return Pass(run, evaluator.uses + extra, evaluator.work(), program.is_divisible)


def stream_terms(subprogram: Subprogram) -> Iterator[BlockTerm]:
    ends, program = subprogram.ends, subprogram.program
    directions, which = ends.directions(program.size(program.sources[0]))
    side = ends.structure.layout.sides(ends.forward)[1]
    sizes = [
        side.sizes[side.components[sink].leaf] if value is None else program.size(value)
        for sink, value in zip(subprogram.sinks, program.sinks, strict=True)
    ]
    rows = streamed(ends.structure, program, sizes, ends.picked if ends.picks_entries else None)
    for result, sink in enumerate(subprogram.sinks):
        # A block of zeros matters only once the mean row is taken from it.
        if program.sinks[result] is not None or ends.task.kind is Kind.CENTRED_GRAM:
            indices = subprogram.samples, directions, ends.entries(sink, sizes[result])
            block = Factor(Block(rows, which, result), indices)
            yield subprogram.term(sink, Network(indices, (block,)))
