"""Making sure, for `batched=True`, that no sample's output depends on another's input."""

from collections.abc import Callable, Sequence
from functools import partial

from derivant._backends.operators import Linearization
from derivant._engine.passes import Pull
from derivant._ir.specs import Array
from derivant._linear.steps import Position
from derivant._operators import coupling
from derivant._operators.probes import coupling_size
from derivant._operators.structure import Structure
from derivant._util.errors import CoupledBatchError
from derivant._util.source import calling_line

_NEED = "batched=True needs independent samples, but one sample's output depends on another's input"


def require_independence(structure: Structure, linearization: Linearization, call: str) -> None:
    doubt = structure.remember("doubt", lambda: coupling.doubt(structure, structure.forward))
    if doubt is None:
        return
    xp, graph, line = structure.xp, linearization.graph, calling_line()

    def error(source: coupling.Source, size: float | None) -> CoupledBatchError:
        problem = f"{_NEED}{_in_words(size)}: {source.reason.explain(graph)}"
        return CoupledBatchError._called_at(line, call, problem, coupling.advice(source, graph))

    measure: Callable[..., Array] = partial(_measure, structure, linearization.pull)
    if structure.pure:
        measure = structure.remember("independence", partial(xp.compile, measure))
    with linearization.session(call):
        slots = [xp.stop_gradient(slot) for slot in linearization.slots]
        if xp.is_concrete(slots):
            xp.require(
                measure(slots), lambda size: error(coupling.locate(structure, slots) or doubt, size)
            )
            return
        # A traced test outlives this call, so its error must not hold this call's arrays.
        suspect = structure.remember("suspect", lambda: coupling.suspect(structure)) or doubt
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
