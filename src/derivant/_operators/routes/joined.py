"""For many leaves on both sides: the whole matrix as one block, and not a block for each pair.

Planning each pair takes time in the square of the leaves. Colouring still finds the empty blocks.
"""

from collections.abc import Iterator, Sequence

from derivant._backends.devices import speeds
from derivant._engine.network import Block, Factor, Network, new_index
from derivant._engine.passes import DensePass, Pass, Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, is_complex
from derivant._linear import constants
from derivant._linear.program import Program
from derivant._operators.dense_passes import native_pass, whole_batch_pass
from derivant._operators.routes.traits import CONTRACT, LOOP, STREAM
from derivant._operators.structure import Structure
from derivant._operators.tasks import BlockTerm, Candidate, Kind, Rejection, Task

_FEW_LEAVES = 8
_SECONDS_A_PAIR = 1e-3
_CALLS_TO_REPAY = 100
_BY_LEAF = (Kind.CENTRED_GRAM, Kind.COLUMNS, Kind.PRODUCT)
"""These read a vector for each leaf."""


def pays(structure: Structure, task: Task) -> bool:
    """Whether planning each pair would take longer than many calls without it."""
    layout = structure.layout
    sources, sinks = layout.sides(structure.forward)
    if min(len(sources.specs), len(sinks.specs)) <= _FEW_LEAVES or task.kind in _BY_LEAF:
        return False
    if is_complex(layout.dtype) or not structure.linear:
        return False
    work = native_pass(structure).work
    seconds = layout.samples * sources.size * work.flops / speeds(structure.xp.device).small_flops
    return _CALLS_TO_REPAY * seconds < _SECONDS_A_PAIR * len(sources.specs) * len(sinks.specs)


def candidates(structure: Structure, task: Task) -> Iterator[Candidate | Rejection]:
    forward = structure.forward
    method = f"{'columns' if forward else 'rows'} of all the leaves at once"
    yield Candidate(LOOP, method, [_term(structure, native_pass(structure))])
    program = structure.program(forward)
    if isinstance(program, Program):
        yield Candidate(STREAM, method, [_term(structure, whole_batch_pass(structure, forward))])
    else:
        yield Rejection(STREAM, "", program)
    yield Rejection(CONTRACT, "", Reason("planning each pair of leaves would not repay itself"))


def _term(structure: Structure, derivative: DensePass) -> BlockTerm:
    xp, forward, count = structure.xp, structure.forward, structure.layout.samples
    sources, sinks = structure.layout.sides(forward)

    def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> list[Array]:
        units = xp.cast(which[:, None] == xp.arange(0, sources.size), structure.dtype)[None]
        seeds = [units[:, :, sources.window(leaf)] for leaf in range(len(sources.specs))]
        return [xp.concatenate(derivative.run(pull, count, seeds, constants), 2)]

    work = derivative.work.with_results(sinks.size)
    block = Block(
        Pass(run, derivative.uses, work, divisible=False, pure=derivative.pure),
        constants.counting(sources.size),
        0,
    )
    first, second = ("columns", "rows") if forward else ("rows", "columns")
    indices = (
        new_index("samples", None, count),
        new_index(first, 0, sources.size),
        new_index(second, 0, sinks.size),
    )
    term = BlockTerm(0, 0, Network(indices, (Factor(block, indices),)))
    return term.transposed() if forward else term
