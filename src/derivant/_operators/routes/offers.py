"""Asking the routes for their candidates, in each mode that is worth planning."""

from collections.abc import Iterator, Sequence

from derivant._engine.network import MismatchError
from derivant._ir.derivative import Reason
from derivant._linear.program import Program
from derivant._operators.dense_passes import whole_batch_pass
from derivant._operators.routes import contract, joined, laplacian, layers, loop
from derivant._operators.routes.expand import NoExpansionError
from derivant._operators.routes.stream import stream_terms
from derivant._operators.routes.subprograms import Subprogram, folded_subprograms, plain_subprograms
from derivant._operators.routes.traits import CONTRACT, ROUTES, STREAM
from derivant._operators.structure import Structure
from derivant._operators.tasks import BlockTerm, Candidate, Kind, Rejection, Task
from derivant._util.text import counted

_WORTH_TRYING = 4
"""A mode with this many times the directions of the other is not planned."""
_MOST_SOURCES = 16
_PER_SAMPLE = "rows, split along the first axis of f(x)"
MISMATCH = Reason("two paths split an axis in different ways")


def candidates(
    structure: Structure, task: Task, *, patient: bool = False
) -> Iterator[Candidate | Rejection]:
    """Those of every route but colour, which the planner asks only if it could pay.

    If `patient`, it also offers those that take too long to plan.
    """
    if task.kind is Kind.SPARSE:
        return
    if task.kind is Kind.LAPLACIAN:
        yield from laplacian.candidates(structure, task)
        return
    if structure.layout.is_empty:
        yield from (Candidate(route, "nothing to compute", []) for route in ROUTES)
        return
    if not patient and joined.pays(structure, task):
        yield from joined.candidates(structure, task)
        return
    if isinstance(structure.lowered, Reason):
        yield from (Rejection(route, "", structure.lowered) for route in ROUTES if route.streams)
    else:
        for forward in (structure.forward, not structure.forward):
            yield from _in_mode(structure, task, forward)
        if (
            structure.layout.batch is None
            and not structure.forward
            and task.kind is not Kind.COLUMNS
        ):
            subprograms, notes = folded_subprograms(structure, task)
            if any(subprogram.folded is not None for subprogram in subprograms):
                yield from _from_subprograms(subprograms, _PER_SAMPLE, notes)
            else:
                yield from (Rejection(CONTRACT, "per-sample gradients", note) for note in notes)
    yield from loop.candidates(structure, task)


def _in_mode(structure: Structure, task: Task, forward: bool) -> Iterator[Candidate | Rejection]:
    mode = "columns in forward mode" if forward else "rows in reverse mode"
    sources, sinks = structure.layout.sides(forward)
    # Gram matrices and blocks of columns cost one pass only if the columns are the directions.
    suits = task.kind in (Kind.GRAM, Kind.CENTRED_GRAM, Kind.COLUMNS) and forward != task.transposed
    suits &= task.kind is Kind.COLUMNS or len(sources.specs) <= _MOST_SOURCES
    if forward != structure.forward and not suits and sources.size > _WORTH_TRYING * sinks.size:
        yield Rejection(STREAM, mode, Reason(f"{sources.size:,} of them, against {sinks.size:,}"))
        return
    program = structure.program(forward)
    if not isinstance(program, Program):
        yield Rejection(STREAM, mode, program)
        return
    subprograms = plain_subprograms(structure, task, forward)
    if isinstance(subprograms, Reason):
        yield Rejection(CONTRACT, mode, subprograms)
    else:
        yield from _from_subprograms(subprograms, mode, [], first=forward == structure.forward)
    if isinstance(subprograms, Reason) or any(subprogram.checks for subprogram in subprograms):
        derivative = whole_batch_pass(structure, forward)
        terms = list(loop.whole_batch_terms(structure, task, forward, derivative))
        notes = [subprograms] if isinstance(subprograms, Reason) else []
        yield Candidate(STREAM, f"{mode}, the whole batch at once", terms, notes=notes)


def layered(parts: Sequence[layers.Layers], notes: Sequence[Reason]) -> Candidate:
    checks = [check for part in parts for check in part.subprogram.checks]
    terms = [term for part in parts for term in part.terms()]
    replays = any(part.replay for part in parts)
    backward = "the framework's kernels" if replays else "chunks of samples"
    factored = [layer is not None for part in parts for layer in part.factored]
    gram, formed = counted(sum(factored), "gradient"), factored.count(False)
    method = f"layer by layer, on {backward} ({gram} by Gram matrices, and {formed:,} formed)"
    # Some of PyTorch's kernels have a wrong derivative, or none.
    only_values = replays and not parts[0].subprogram.ends.structure.pure
    return Candidate(
        CONTRACT, method, terms, checks, notes, only_values=only_values, by_layers=True
    )


def _from_subprograms(
    subprograms: Sequence[Subprogram], mode: str, notes: Sequence[Reason], *, first: bool = True
) -> Iterator[Candidate | Rejection]:
    checks = [check for subprogram in subprograms for check in subprogram.checks]
    streams = [list(stream_terms(subprogram)) for subprogram in subprograms]
    yield Candidate(STREAM, mode, [term for terms in streams for term in terms], checks, notes)
    if not subprograms or subprograms[0].ends.task.kind is Kind.COLUMNS:
        return
    folded = any(subprogram.folded is not None for subprogram in subprograms)
    by_layers = folded and layers.sums_over_columns(subprograms[0].ends.task)
    if by_layers:
        parts = [layers.by_layers(subprogram) for subprogram in subprograms]
        yield layered(parts, notes)
        replaying = [part.with_replay() or part for part in parts]
        if any(part.replay for part in replaying):
            yield layered(replaying, notes)
    # Only the method that streams from the sources depends on the mode.
    for name, method in contract.METHODS.items():
        if by_layers if method is contract.last_products else not first:
            continue
        title = f"{name} ({mode})" if method is contract.last_products or folded else name
        terms: list[BlockTerm] = []
        failures = []
        for subprogram, streamed in zip(subprograms, streams, strict=True):
            try:
                terms += method(subprogram)
            except (NoExpansionError, MismatchError) as error:
                failures.append(error.reason if isinstance(error, NoExpansionError) else MISMATCH)
                terms += streamed
        if len(failures) == len(subprograms):
            yield Rejection(CONTRACT, title, failures[0])
        else:
            yield Candidate(CONTRACT, title, terms, checks, [*notes, *failures])
