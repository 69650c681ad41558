"""The linear program from one leaf, for one sample, ready for a route to write as terms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from derivant._engine.evaluate import compute_constants, whole_shape
from derivant._engine.network import Index, Network, new_index
from derivant._engine.passes import Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Spec
from derivant._linear import constants
from derivant._linear.constants import Constant
from derivant._linear.program import Program
from derivant._linear.samples import Lost, PerSample, Pooled
from derivant._linear.steps import Native
from derivant._operators.probes import keeps_samples_apart
from derivant._operators.structure import Structure
from derivant._operators.tasks import BlockTerm, Check, Kind, Task


@dataclass(frozen=True)
class Ends:
    """The leaves between which a pass runs: from one source component to every sink component."""

    structure: Structure
    task: Task
    forward: bool
    source: int

    @property
    def samples(self) -> Index:
        return new_index("samples", None, self.structure.layout.samples)

    @property
    def picks_sources(self) -> bool:
        """Whether the task's block of columns is a choice among the directions."""
        return self.task.kind is Kind.COLUMNS and self.forward != self.task.transposed

    @property
    def picks_entries(self) -> bool:
        return self.task.kind is Kind.COLUMNS and self.forward == self.task.transposed

    @property
    def picked(self) -> Constant:
        return Constant((self.task.width,), "int64", self.structure.slot_count, view=True)

    def wants(self, sink: int) -> bool:
        part = self.structure.layout.sides(self.forward)[1].components[sink]
        return part.spec.size > 0 and (not self.picks_entries or part.leaf == self.task.leaf)

    def directions(self, size: int) -> tuple[Index, Constant]:
        """The index of the directions, and the unit vector that each stands for."""
        which = self.picked if self.picks_sources else constants.counting(size)
        return new_index("columns" if self.forward else "rows", self.source, which.shape[0]), which

    def entries(self, sink: int, size: int) -> Index:
        size = self.task.width if self.picks_entries else size
        return new_index("rows" if self.forward else "columns", sink, size)

    def term(self, sink: int, network: Network) -> BlockTerm:
        """From a network whose open indices are samples, directions and entries."""
        sources, sinks = self.structure.layout.sides(self.forward)
        start, end = sources.components[self.source], sinks.components[sink]
        term = BlockTerm(start.leaf, end.leaf, network.scaled(start.unit * end.unit))
        return term.transposed() if self.forward else term


def all_ends(structure: Structure, task: Task, forward: bool) -> Iterator[Ends]:
    for source, part in enumerate(structure.layout.sides(forward)[0].components):
        ends = Ends(structure, task, forward, source)
        if part.spec.size and (not ends.picks_sources or part.leaf == task.leaf):
            yield ends


@dataclass(frozen=True)
class Subprogram:
    ends: Ends
    program: Program
    sinks: tuple[int, ...]
    """The sink components that this subprogram answers for."""
    samples: Index = ()
    folded: frozenset[int] | None = None
    """Set where there is no batch, but the source's first axis was found to act as one.

    It then holds the sinks that have this axis too; the others are shared, as parameters are.
    """
    checks: tuple[Check, ...] = ()

    def term(self, sink: int, network: Network) -> BlockTerm:
        if self.folded is not None:
            samples, directions, entries = network.indices
            entries = samples + entries if sink in self.folded else entries
            network = network.with_indices([(), samples + directions, entries])
        return self.ends.term(sink, network)


def plain_subprograms(structure: Structure, task: Task, forward: bool) -> list[Subprogram] | Reason:
    """A subprogram for each source, split by sample if there is a batch."""
    program = structure.program(forward)
    if isinstance(program, Reason):
        return program
    subprograms = []
    for ends in all_ends(structure, task, forward):
        sinks = tuple(filter(ends.wants, range(len(program.sinks))))
        if not ends.samples:
            subprograms.append(_subprogram(ends, structure.subprogram(forward, ends.source), sinks))
            continue
        split = structure.per_sample(forward, ends.source)
        for fate, leading in zip(split.fates, split.leading, strict=True):
            if fate is not None and not leading:
                origin = fate.origin if isinstance(fate, Lost | Pooled) else None
                return Reason("the samples cannot be followed through {op}", origin)
        subprogram = _subprogram(ends, split.program, sinks)
        subprograms.append(
            replace(subprogram, samples=ends.samples, checks=_checks(structure, split))
        )
    return subprograms


def folded_subprograms(structure: Structure, task: Task) -> tuple[list[Subprogram], list[Reason]]:
    """For an unbatched function of parameters: split along the first axis of the output.

    Sinks that this axis cannot be followed to get a plain subprogram, and a note that says why.
    """
    subprograms: list[Subprogram] = []
    notes = []
    for ends in all_ends(structure, task, False):
        whole = structure.subprogram(False, ends.source)
        rest = tuple(filter(ends.wants, range(len(whole.sinks))))
        shape = whole.shapes[whole.sources[0]]
        if shape and shape[0] > 1:
            split = structure.per_sample(False, ends.source)
            shared = [sink for sink in rest if isinstance(split.fates[sink], Pooled)]
            # Centring fills the zeros of a block-diagonal matrix.
            own = [i for i in rest if split.leading[i] and task.kind is not Kind.CENTRED_GRAM]
            rest = tuple(sink for sink in rest if sink not in shared and sink not in own)
            lost = (fate for fate in split.fates if isinstance(fate, Lost))
            notes += [Reason("the first axis of f(x) is mixed by {op}", f.origin) for f in lost][:1]
            if shared or own:
                subprogram = _subprogram(ends, split.program, (*shared, *own))
                samples = new_index("samples", ends.source, split.count)
                checks = _checks(structure, replace(split, program=subprogram.program))
                subprograms.append(
                    replace(subprogram, samples=samples, folded=frozenset(own), checks=checks)
                )
        if rest:
            subprograms.append(_subprogram(ends, whole, rest))
    return subprograms, notes


def _subprogram(ends: Ends, program: Program, sinks: tuple[int, ...]) -> Subprogram:
    return Subprogram(
        ends, program.between(program.sources, [program.sinks[i] for i in sinks]), sinks
    )


def _checks(structure: Structure, split: PerSample) -> tuple[Check, ...]:
    return tuple(
        Check(
            Reason("{op} keeps the samples apart", step.origin),
            partial(_test, structure, split, step),
        )
        for step in split.assumed
    )


def _test(
    structure: Structure, split: PerSample, step: Native, slots: Sequence[Array], pull: Pull
) -> Array:
    assert step.assumed is not None
    xp, (before, after) = structure.xp, step.assumed
    inputs, outputs = (
        [
            whole_shape(split.program.shapes[v], at, split.count)
            for v, at in zip(values, places, strict=True)
        ]
        for values, places in ((step.inputs, before), (step.outputs, after))
    )
    given = compute_constants(xp, step.uses, [xp.stop_gradient(slot) for slot in slots])
    specs = list(zip(map(Spec, inputs, step.input_dtypes), before, strict=True))
    return keeps_samples_apart(
        xp, lambda seeds: step.call(xp, seeds, given, outputs), specs, after, split.count
    )
