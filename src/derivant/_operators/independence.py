"""Making sure, for `batched=True`, that no sample's output depends on another's input."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from derivant._backends.operators import Linearization
from derivant._engine.passes import Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array
from derivant._linear.samples import Lost, Pooled
from derivant._linear.steps import Position
from derivant._operators.probes import keeps_samples_apart
from derivant._operators.structure import Structure
from derivant._util.errors import CoupledBatchError


class Doubt(NamedTuple):
    reason: Reason
    plain: bool = False
    """Whether the graph shows an unweighted sum over the batch."""


def doubt(structure: Structure) -> Doubt | None:
    """Why the graph does not prove that samples are independent, if it does not."""
    layout = structure.layout
    if layout.samples == 1 or layout.is_empty:
        return None
    if isinstance(structure.lowered, Reason):
        return Doubt(
            structure.lowered._replace(text=f"the graph cannot say where: {structure.lowered.text}")
        )
    doubts = []
    for source in range(len(structure.lowered.program.sources)):
        split = structure.per_sample(structure.forward, source)
        for fate, leading in zip(split.fates, split.leading, strict=True):
            if isinstance(fate, Lost | Pooled):
                return Doubt(
                    Reason("the samples are mixed by {op}", fate.origin),
                    fate.plain and not split.assumed,
                )
            if fate is not None and not leading:
                return Doubt(Reason("the samples move from axis 0 to another axis"))
        doubts += [
            Doubt(Reason("the samples are mixed by {op}", step.origin)) for step in split.assumed
        ]
    return next(iter(doubts), None)


def require_independence(structure: Structure, linearization: Linearization, call: str) -> None:
    found = structure.remember("doubt", lambda: doubt(structure))
    if found is None:
        return
    xp = structure.xp
    error = CoupledBatchError._at(
        call,
        "batched=True needs independent samples, but one sample's output depends on another's "
        f"input: {found.reason.explain(linearization.graph)}",
        "put batch normalisation in evaluation mode and avoid reductions over axis 0, or leave "
        "out batched=True to get the Jacobian of the whole batch.",
    )
    if found.plain and not xp.is_concrete(linearization.slots):
        raise error
    test: Callable[..., Array] = partial(_test, structure, linearization.pull)
    if structure.pure:
        test = structure.remember("independence", partial(xp.compile, test))
    with linearization.session(call):
        xp.require(test(linearization.slots), error)


def _test(structure: Structure, pull: Pull, slots: Sequence[Array]) -> Array:
    xp, first = structure.xp, Position(0, 1)
    sources, sinks = structure.layout.sides(structure.forward)
    slots = [xp.stop_gradient(slot) for slot in slots]

    def apply(seeds: Sequence[Array]) -> list[Array]:
        return [y[0] for y in structure.natively(slots, pull, [seed[None] for seed in seeds])]

    return keeps_samples_apart(
        xp,
        apply,
        [(part.spec, first) for part in sources.components],
        [first] * len(sinks.components),
        structure.layout.samples,
        traceable=structure.pure,
    )
