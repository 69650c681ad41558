"""Making sure, for `batched=True`, that no sample's output depends on another's input.

The search for the operation that mixes the samples runs in forward mode. In reverse mode, they
first meet where a statistic of the batch is used, which may be far from the line that computes it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from derivant._backends.arrays import Arrays
from derivant._backends.operators import Linearization
from derivant._engine.evaluate import Evaluator, compute_constants
from derivant._engine.passes import Pull
from derivant._ir.derivative import Reason
from derivant._ir.graph import Graph, Node
from derivant._ir.specs import Array, Spec
from derivant._linear.program import Program
from derivant._linear.samples import Lost, Pooled, per_sample
from derivant._linear.steps import Add, Einsum, Position, Step, Use
from derivant._operators.probes import coupling_size, halves, restricted
from derivant._operators.structure import Structure
from derivant._util.errors import CoupledBatchError
from derivant._util.source import calling_line

# The graph holds the derivative's operations, such as a broadcast where the user wrote a sum.
_MIXED = "the samples are mixed by the operation whose derivative is {op}"
_MOVED = "the samples are first moved or mixed by the operation whose derivative is {op}"
_REDUCED = "the samples are mixed by a reduction over the batch, whose derivative is {op}"
_ONE_NUMBER = "the samples are mixed by a reduction to one number, whose derivative is {op}"
_BATCH_NORM_MODULE = re.compile(r"batch_?norm(_\d+|\dd)?$", re.IGNORECASE)
_WHOLE_BATCH = "leave out batched=True to get the Jacobian of the whole batch."


class Source(NamedTuple):
    reason: Reason
    plain: bool = False
    """Whether the graph shows an unweighted sum over the batch."""


def doubt_of(structure: Structure, forward: bool) -> Source | None:
    """Why the graph, in this mode, does not prove that samples are independent, if it does not."""
    layout, program = structure.layout, structure.program(forward)
    if layout.samples == 1 or layout.is_empty:
        return None
    if isinstance(program, Reason):
        return Source(program._replace(text=f"the graph cannot say where: {program.text}"))
    guesses = []
    for source in range(len(program.sources)):
        split = structure.per_sample(forward, source)
        for fate, leading in zip(split.fates, split.leading, strict=True):
            if isinstance(fate, Lost | Pooled):
                reason = _reason_for(program, fate, forward)
                return Source(reason, fate.plain and not split.assumed)
            if fate is not None and not leading:
                return Source(Reason("the samples move from axis 0 to another axis"))
        guesses += [Source(Reason(_MOVED, step.origin)) for step in split.assumed]
    return next(iter(guesses), None)


def known_doubt(structure: Structure) -> Source | None:
    """In the mode that was recorded."""
    return structure.remember("doubt", lambda: doubt_of(structure, structure.forward))


def suspect_of(structure: Structure) -> Source | None:
    """The likeliest source, by the graph alone."""
    return doubt_of(structure, _has_forward_mode(structure))


def locate(structure: Structure, slots: Sequence[Array]) -> Source | None:
    """The source, by values: what the graph doubts first may be harmless, as a gather often is."""
    xp, count, forward = structure.xp, structure.layout.samples, _has_forward_mode(structure)
    program = structure.program(forward)
    if isinstance(program, Reason):
        return None
    uses = Evaluator(xp, program).uses
    constants = dict(zip(uses, compute_constants(xp, uses, slots), strict=True))
    for half in halves(count):
        step = _first_meeting(xp, program, constants, xp.asarray(half))
        if step is None:
            continue
        if not isinstance(step, Add):
            return Source(_mixed_by(program, [step], forward))
        # Adding is harmless in itself: an earlier step moved the samples of one term.
        (fate,) = per_sample(program.between(program.sources, step.outputs), count).fates
        if isinstance(fate, Lost | Pooled):
            return Source(Reason(_MOVED, fate.origin))
    return suspect_of(structure)


def advice(source: Source, graph: Graph | None) -> str:
    node = None if graph is None or source.reason.node is None else graph.nodes[source.reason.node]
    if node is not None and _is_batch_norm(node):
        return (
            'hold its statistics constant with dv.jacobian(..., coupling="constant"), put batch '
            f"normalisation in evaluation mode, or {_WHOLE_BATCH}"
        )
    if source.reason.text == _ONE_NUMBER:
        return (
            "compute that number for each sample, or stop its gradient. If it is the error norm "
            "that sets an adaptive solver's step size, fix the steps (the first one too), or solve "
            f"for each sample alone. Or {_WHOLE_BATCH}"
        )
    return f"compute each sample's output from its own input alone, or {_WHOLE_BATCH}"


def _has_forward_mode(structure: Structure) -> bool:
    return isinstance(structure.program(True), Program)


def _reason_for(program: Program, fate: Lost | Pooled, forward: bool) -> Reason:
    if not fate.plain:
        return Reason(_MOVED, fate.origin)
    return _mixed_by(program, [s for s in program.steps if s.origin == fate.origin], forward)


def _mixed_by(program: Program, steps: Sequence[Step], forward: bool) -> Reason:
    """`steps` are those of one operation."""
    origin = steps[0].origin
    # In reverse mode a sum is the derivative of a broadcast.
    if not forward:
        return Reason(_MIXED, origin)
    if any(program.size(value) == 1 for step in steps for value in step.outputs):
        return Reason(_ONE_NUMBER, origin)
    return Reason(_REDUCED if any(map(_is_sum, steps)) else _MIXED, origin)


def _is_sum(step: Step) -> bool:
    return (
        isinstance(step, Einsum) and step.weight is None and not set(step.before) <= set(step.after)
    )


def _is_batch_norm(node: Node) -> bool:
    """Where it runs as elementary operations, only the innermost module tells."""
    return "batch_norm" in node.op.name or is_batch_norm_module(node)


def is_batch_norm_module(node: Node) -> bool:
    return node.site is not None and _BATCH_NORM_MODULE.search(node.site.layer) is not None


def _first_meeting(
    xp: Arrays, program: Program, constants: dict[Use, Array], half: Array
) -> Step | None:
    """The first step with an entry that both halves of the batch move, and that moves a sink."""

    def run(part: Program, seeds: Sequence[Array]) -> list[Array]:
        evaluator = Evaluator(xp, part)
        return evaluator(seeds, 1, [constants[use] for use in evaluator.uses])

    seeds = []
    for seed, value in enumerate(program.sources):
        noise = xp.noise(Spec(program.shapes[value], program.dtype), seed)
        directions = [restricted(xp, noise, mask, Position(0, 1))[None] for mask in (half, ~half)]
        seeds.append(xp.concatenate(directions, 0)[None])
    values = tuple(value for step in program.steps for value in step.outputs)
    tangents = dict(zip(values, run(replace(program, sinks=values), seeds), strict=True))
    for step in program.steps:
        shared = [_where_both_move(xp, tangents[value]) for value in step.outputs]
        if _any_nonzero(shared):
            rest = program.between(step.outputs, program.sinks)
            if _any_nonzero(run(rest, shared)):
                return step
    return None


def _where_both_move(xp: Arrays, tangents: Array) -> Array:
    """The first of two directions' tangents, kept where the second is not zero."""
    return xp.where(abs(tangents[:, 1:]) > 0, tangents[:, :1], 0)


def _any_nonzero(arrays: Sequence[Array | None]) -> bool:
    return any(bool((abs(array) > 0).any()) for array in arrays if array is not None)


_NEED = "batched=True needs independent samples, but one sample's output depends on another's input"


def require_independence(
    structure: Structure, linearization: Linearization, call: str, fix: str | None = None
) -> None:
    """`fix` takes the place of the usual advice."""
    doubt = known_doubt(structure)
    if doubt is None:
        return
    if linearization.deferred and linearization.pull is not None:  # only the error needs slots
        with linearization.session(call):
            if structure.xp.holds(_measure(structure, linearization.pull, ()) == 0):
                return
    xp, graph, line = structure.xp, linearization.graph, calling_line()

    def error(source: Source, size: float | None) -> CoupledBatchError:
        problem = f"{_NEED}{_in_words(size)}: {source.reason.explain(graph)}"
        return CoupledBatchError._called_at(line, call, problem, fix or advice(source, graph))

    measure: Callable[..., Array] = partial(_measure, structure, linearization.pull)
    if structure.pure:
        measure = structure.remember("independence", partial(xp.compile, measure))
    with linearization.session(call):
        slots = [xp.stop_gradient(slot) for slot in linearization.slots]
        if xp.is_concrete(slots):
            xp.require(measure(slots), lambda size: error(locate(structure, slots) or doubt, size))
            return
        # A traced test outlives this call, so its error must not hold this call's arrays.
        suspect = structure.remember("suspect", lambda: suspect_of(structure)) or doubt
        if doubt.plain:
            raise error(suspect, None)
        xp.require(measure(slots), partial(error, suspect))


def _in_words(size: float | None) -> str:
    if size is None:
        return ", by an amount that is not known while tracing"
    if size > 0.5:
        return ", about as much as on its own, or more"
    return f", about {size:.1g} times as much as on its own"


def _measure(structure: Structure, pull: Pull, slots: Sequence[Array]) -> Array:
    xp, first = structure.xp, Position(0, 1)
    sources, sinks = structure.layout.sides(structure.forward)

    def apply(seeds: Sequence[Array]) -> list[Array]:
        return [y[0] for y in structure.natively(slots, pull, [seed[None] for seed in seeds])]

    return coupling_size(
        xp,
        apply,
        [(part.spec, first) for part in sources.components],
        [first] * len(sinks.components),
        structure.layout.samples,
        traceable=structure.pure,
    )
