"""The laplacian route: tangents and their summed second derivatives, in one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from derivant._engine.evaluate import Evaluator
from derivant._engine.network import Block, Factor, Network, Summand, new_index
from derivant._engine.passes import NumberedPass, Pass, Pull, work_of
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array
from derivant._linear.constants import Constant, counting
from derivant._linear.jets import seeding
from derivant._linear.jets.slots import TooManySlotsError
from derivant._linear.program import Program
from derivant._linear.steps import SecondDerivative, Use
from derivant._operators.dense_passes import one_sample
from derivant._operators.quantities import RESULT
from derivant._operators.routes.traits import LAPLACIAN
from derivant._operators.structure import Structure
from derivant._operators.tasks import Assembly, Candidate, Rejection, Task
from derivant._util.text import counted

_GROUP = 16
"""Dense directions that share one pass of their summed second derivatives."""


def gradient_rows(directions: int) -> int:
    return directions if directions <= _GROUP else -(-directions // _GROUP) * _GROUP


def split_program(structure: Structure) -> Program | None:
    """The program of one sample, if the forward graph proves that the samples stay apart."""
    whole = structure.program(True)
    assert isinstance(whole, Program)
    return structure.remember("one sample", partial(one_sample, whole, structure.layout.samples))


def candidates(structure: Structure, task: Task) -> Iterator[Candidate | Rejection]:
    whole, split = structure.program(True), split_program(structure)
    n = structure.layout.inputs.size
    assert isinstance(whole, Program)
    program, half = split or whole, len(whole.sinks) // 2
    if not task.width:
        program = program.between(program.sources, [None] * half + list(program.sinks[half:]))
    general = [step.origin for step in program.steps if isinstance(step, SecondDerivative)]
    notes = [Reason("no rule, so the framework differentiates {op}", node) for node in general[:3]]
    assembler, weighted = _LaplacianAssembler(structure, task, split is None, notes), task.weighted

    sparse: dict[str, Callable[[], Program]] = {
        "all directions at once": partial(seeding.all_at_once, program, n, weighted, split is None)
    }
    cut = None if split is None else seeding.narrowest(program)
    if cut is not None and 2 * program.size(cut) < n:
        method = f"the {program.size(cut):,} directions of a linear map of x"
        sparse[method] = partial(seeding.from_cut, program, cut, n, weighted)
    for method, write in sparse.items():
        try:
            yield assembler.candidate(f"{method}, sparse where they can be", write(), None)
        except TooManySlotsError:
            yield Rejection(LAPLACIAN, method, Reason("too many, with too little sparsity"))
    for size in [_GROUP, 1] if n > _GROUP else [1]:
        method = f"groups of {counted(size, 'dense direction')}"
        yield assembler.candidate(method, seeding.in_groups(program, size, weighted), size)


@dataclass(frozen=True)
class _LaplacianAssembler:
    structure: Structure
    task: Task
    whole: bool
    """Whether the program is that of the whole batch."""
    notes: Sequence[Reason]

    def candidate(self, method: str, program: Program, group: int | None) -> Candidate:
        layout = self.structure.layout
        size = group or layout.inputs.size
        count = -(-layout.inputs.size // size)
        products = self._pass(program, group)
        numbers = counting(count)
        samples, groups = new_index("samples", None, layout.samples), new_index("groups", 0, count)
        within, summands, half = new_index("inner", "group", size), [], len(program.sinks) // 2
        for sink, value in enumerate(program.sinks):
            entries = new_index("rows", sink, layout.outputs.sizes[sink % half])
            offset, is_tangent = layout.outputs.offsets[sink % half], sink < half
            if value is None:
                continue
            # Row 0 of the result is the Laplacian, summed over the groups. The gradient follows.
            if is_tangent:
                inner, rows, first_row = within + entries, groups + within, 1
            else:
                inner, rows, first_row = entries, (), 0
            block = Factor(Block(products, numbers, sink), (samples, groups, inner))
            network = Network((samples, rows, entries), (block,))
            summands.append(Summand(network, RESULT, (0, first_row, offset)))
        return Candidate(LAPLACIAN, method, [], (), self.notes, Assembly(summands))

    def _pass(self, program: Program, group: int | None) -> NumberedPass:
        structure, xp, layout = self.structure, self.structure.xp, self.structure.layout
        evaluator, dtype, n = Evaluator(xp, program), program.dtype, layout.inputs.size
        shapes = [program.shapes[value] for value in program.sources]
        windows = list(pairwise(accumulate(layout.inputs.sizes, initial=0)))
        weights = Constant((n,), dtype, structure.slot_count, view=True)
        extra = (Use(weights),) if self.task.weighted else ()

        def seeds(which: Array, constants: Sequence[Array]) -> list[Array]:
            arrays = [xp.broadcast(xp.full((), 1, dtype), (1, len(which), *s)) for s in shapes]
            directions = which[:, None] * (group or n) + xp.arange(0, group or n)
            for source, window in enumerate(windows if group else ()):
                units = xp.cast(directions[:, :, None] == xp.arange(*window), dtype)
                local = (1, *shapes[source][2:]) if self.whole else shapes[source][1:]
                units = units.reshape((1, *directions.shape, *local))
                arrays[source] = xp.broadcast(units, (1, len(which), *shapes[source]))
            if extra:
                arrays[len(windows)] = constants[-1][directions % n][None]
            return arrays

        def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> list[Array]:
            given = constants[: len(evaluator.uses)]
            results = evaluator(seeds(which, constants), 1 if self.whole else samples, given)
            if not self.whole:
                return results
            slots = [group or n] * (len(results) // 2) + [1] * (len(results) // 2)
            return [
                y
                if y is None
                else xp.permute(y.reshape((len(which), k, samples, -1)), (2, 0, 1, 3))
                for y, k in zip(results, slots, strict=True)
            ]

        work = work_of(program)
        if self.whole:
            work = work.per_sample(layout.samples)
        return Pass(run, evaluator.uses + extra, work, not self.whole)
