"""Following the sample axis through a linear program, to get the program of one sample."""

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeAlias

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, with_size
from derivant._linear.fission import Fission
from derivant._linear.loops import LinearLoop, Port, loops_of
from derivant._linear.program import Program
from derivant._linear.steps import (
    Einsum,
    Join,
    Native,
    Pair,
    Position,
    Reshape,
    SecondDerivative,
    Slice,
    Step,
    Use,
)


class Pooled(NamedTuple):
    """A value that is a sum over the samples. One sample's program computes its own term."""

    origin: int | None
    plain: bool
    """Whether the sum was unweighted, as in a batch mean."""


class Lost(NamedTuple):
    """A value in which the samples can no longer be told apart."""

    origin: int | None
    plain: bool = False


Fate: TypeAlias = Position | Pooled | Lost
_LOST = Lost(None)


@dataclass(frozen=True, eq=False)
class PerSample:
    program: Program
    """Sinks whose fate is `Lost` are absent from it."""
    count: int
    fates: tuple[Fate | None, ...]
    """What became of the samples in each sink."""
    leading: tuple[bool, ...]
    """For each sink, whether the samples are its outermost index."""
    places: Mapping[int, Fate]
    """What became of them in every value."""

    @property
    def assumed(self) -> list[Native]:
        return [step for step in self.program.steps if isinstance(step, Native) and step.assumed]


def per_sample(program: Program, count: int) -> PerSample:
    """Split a program whose sources hold `count` samples along their first axis.

    Where a native step hides the samples, their place is guessed: see `PerSample.assumed`.
    """
    seeds = dict.fromkeys(program.sources, Position(0, 1))
    split, fates = _follow_program(program, seeds, count, _feeding_products(program))
    ends = tuple(None if value is None else fates.get(value) for value in program.sinks)
    leading = tuple(
        value is not None
        and isinstance(fate, Position)
        and fate.stride(program.shapes[value]) * count == prod(program.shapes[value])
        for value, fate in zip(program.sinks, ends, strict=True)
    )
    return PerSample(split.between(program.sources, program.sinks), count, ends, leading, fates)


def _follow_program(
    program: Program, seeds: Mapping[int, Fate], count: int, may_guess: Set[int] = frozenset()
) -> tuple[Program, dict[int, Fate]]:
    """The steps of one sample, and the fate of each value. One that has none is zero."""
    fates = dict(seeds)
    shapes = list(program.shapes)
    read = {*program.sinks, *(value for step in program.steps for value in step.inputs)}
    steps: list[Step] = []
    for step in program.steps:
        reached = {i: fates[value] for i, value in enumerate(step.inputs) if value in fates}
        if not reached:
            continue
        may_assume = not may_guess.isdisjoint(step.outputs)
        has_samples = any(isinstance(fate, Position) for fate in reached.values())
        if isinstance(step, Native) and step.nested is not None and has_samples:
            proof = _through_control_flow(step, fates, read, shapes, count, program.dtype)
            if proof is not None:
                steps += proof[0]
                fates.update(proof[1])
                continue
        step, results = follow_step(step, reached, shapes, count, may_assume)
        fates.update(zip(step.outputs, results, strict=True))
        if isinstance(step, Native) and step.assumed:  # inputs that are zero get a place too
            fates.update(zip(step.inputs, step.assumed[0], strict=True))
        if not isinstance(results[0], Lost):
            steps.append(step)

    for value, fate in fates.items():
        if isinstance(fate, Position):
            shapes[value] = with_size(shapes[value], fate.axis, shapes[value][fate.axis] // count)
    return replace(program, shapes=shapes, steps=steps), fates


def _through_control_flow(
    step: Native,
    fates: Mapping[int, Fate],
    read: Set[int | None],
    shapes: list[Shape],
    count: int,
    dtype: str,
) -> tuple[list[Step], dict[int, Fate]] | None:
    """The steps that stand for `step` and the fates of their results, if its bodies show them."""
    assert step.nested is not None
    loops = loops_of(step, shapes)
    followed = [_follow_loop(loop, fates, count) for loop in loops]
    results: dict[int, Fate] = {}
    for loop, (_, inner) in zip(loops, followed, strict=True):
        for value, fate in _results_of(loop, inner).items():
            if value in read:
                agree = _agree(results.get(value, fate), fate)
                results[value] = _blamed_on(step, fate if agree else _LOST)

    trips, (body, inner) = step.nested.opened, followed[0]
    pooled = any(isinstance(fate, Pooled) for fate in results.values())
    apart = all(isinstance(fate, Position) for fate in results.values())
    if not results:
        return [], results
    # Only per-sample gradients are worth holding what a rematerialised body would recompute.
    if trips is not None and (pooled or (apart and body.is_divisible and not trips.recomputes)):
        loop = _surviving(replace(loops[0], body=body), inner, fates.keys(), results)
        terms = {value for value, fate in inner.items() if isinstance(fate, Pooled)}
        fission = Fission(step, loop, trips, terms, shapes, dtype)
        steps = fission.steps()
        # A loop round this one moves the same products out again.
        return steps, results | dict.fromkeys(fission.gradients, Pooled(step.origin, False))
    return ([_on_whole_batch(step, fates, results, shapes)], results) if apart else None


def _follow_loop(
    loop: LinearLoop, outer: Mapping[int, Fate], count: int
) -> tuple[Program, dict[int, Fate]]:
    """Follow the body until each state has a fate that a trip leaves as it is."""
    seeds: dict[int, Fate] = {}
    for port in loop.inputs:
        if port.inner is not None and port.outer is not None and port.outer in outer:
            fate = outer[port.outer]
            seeds[port.inner] = _in_slice(fate) if port in loop.sliced else fate
    while True:
        body, fates = _follow_program(loop.body, seeds, count)
        started: dict[int, Fate] = {}
        spoilt: dict[int, Fate] = {}
        for first, last in zip(loop.initial, loop.final, strict=True):
            assert first.inner is not None
            before, after = seeds.get(first.inner), _fate_of(last, fates)
            if after is None or isinstance(before, Lost) or _agree(before, after):
                continue
            if before is None and not isinstance(after, Lost):
                started[first.inner] = after
            else:
                spoilt[first.inner] = _LOST
        if not started and not spoilt:
            return body, fates
        # States that start at zero come first: a step may lose the samples for want of them.
        seeds.update(started or spoilt)


def _fate_of(port: Port, inner: Mapping[int, Fate]) -> Fate | None:
    return None if port.inner is None else inner.get(port.inner)


def _results_of(loop: LinearLoop, inner: Mapping[int, Fate]) -> dict[int, Fate]:
    """The fates of a loop's outputs, from those in its body."""
    states = (
        last._replace(inner=first.inner)
        for first, last in zip(loop.initial, loop.final, strict=True)
    )
    results = {}
    for port in (*loop.summed, *states, *loop.stacked):
        if port.outer is not None and (fate := _fate_of(port, inner)) is not None:
            if port in loop.stacked and isinstance(fate, Position):
                fate = fate._replace(axis=fate.axis + 1)
            results[port.outer] = fate
    return results


def _in_slice(fate: Fate) -> Fate:
    if not isinstance(fate, Position):
        return fate
    # Along the axis of trips, a state could take one sample to the next.
    return fate._replace(axis=fate.axis - 1) if fate.axis else _LOST


def _agree(one: Fate | None, other: Fate) -> bool:
    return type(one) is type(other) and (not isinstance(one, Position) or one == other)


def _blamed_on(step: Step, fate: Fate) -> Fate:
    """A body's nodes have no number outside it. Its sums are not plain: it may never run."""
    return fate if isinstance(fate, Position) else fate._replace(origin=step.origin, plain=False)


def _surviving(
    loop: LinearLoop, inner: Mapping[int, Fate], reached: Set[int], results: Mapping[int, Fate]
) -> LinearLoop:
    """Without the ports that are zero, are not read, or have lost the samples."""

    def survives(port: Port) -> bool:
        return isinstance(_fate_of(port, inner), Position | Pooled)

    initial, final = [], []
    for first, last in zip(loop.initial, loop.final, strict=True):
        if survives(first):
            initial.append(first if first.outer in reached else first._replace(outer=None))
            final.append(last if last.outer in results else last._replace(outer=None))
    return replace(
        loop,
        shared=list(filter(survives, loop.shared)),
        initial=initial,
        sliced=list(filter(survives, loop.sliced)),
        summed=[port for port in loop.summed if port.outer in results and survives(port)],
        final=final,
        stacked=[port for port in loop.stacked if port.outer in results and survives(port)],
    )


def _on_whole_batch(
    step: Native, fates: Mapping[int, Fate], results: Mapping[int, Fate], shapes: Sequence[Shape]
) -> Native:
    """`step` between the values that hold samples. Its other inputs do not reach those outputs."""

    def placed(values: Sequence[int], known: Mapping[int, Fate]) -> dict[int, Position]:
        pairs = ((i, known.get(value)) for i, value in enumerate(values))
        return {i: fate for i, fate in pairs if isinstance(fate, Position)}

    before, after = placed(step.inputs, fates), placed(step.outputs, results)
    specs = list(zip((shapes[value] for value in step.inputs), step.input_dtypes, strict=True))
    wanted = [shapes[value] for value in step.outputs]

    def call(
        xp: Any, inputs: Sequence[Array], constants: Sequence[Array], _: Sequence[Shape]
    ) -> Sequence[Array]:
        given = dict(zip(before, inputs, strict=True))
        filled = [
            given[i] if i in given else xp.full(shape, 0, dtype)
            for i, (shape, dtype) in enumerate(specs)
        ]
        outputs = step.call(xp, filled, constants, wanted)
        return [outputs[i] for i in after]

    return replace(
        step,
        inputs=tuple(step.inputs[i] for i in before),
        outputs=tuple(step.outputs[i] for i in after),
        call=call,
        input_dtypes=tuple(step.input_dtypes[i] for i in before),
        output_dtypes=tuple(step.output_dtypes[i] for i in after),
        whole_batch=(tuple(before.values()), tuple(after.values())),
        reach=None,
        transpose_of=None,
    )


def follow_step(
    step: Step, fates: dict[int, Fate], shapes: Sequence[Shape], count: int, may_assume: bool
) -> tuple[Step, list[Fate]]:
    def everywhere(fate: Fate) -> tuple[Step, list[Fate]]:
        return step, [fate] * len(step.outputs)

    mixed = [fate for fate in fates.values() if not isinstance(fate, Position)]
    if mixed:
        linear = not isinstance(step, Pair | SecondDerivative)
        pooled = (
            linear and len(mixed) == len(fates) and all(isinstance(fate, Pooled) for fate in mixed)
        )
        return everywhere(mixed[0] if pooled else Lost(*mixed[0]))

    positions = {i: fate for i, fate in fates.items() if isinstance(fate, Position)}
    if isinstance(step, Native):
        followed = _through_native(step, positions, shapes, count)
        hidden = step.axes is None or any("int" in use.constant.dtype for use in step.uses)
        if may_assume and hidden and (followed is None or not isinstance(followed[1][0], Position)):
            followed = _assume(step, positions, shapes, count) or followed
        return followed or everywhere(Lost(step.origin))

    position = next(iter(positions.values()))
    if isinstance(step, Einsum):
        label = step.before[position.axis]
        weight = step.weight and _split(step.weight, step.labels, label, position)
        after = _find(step.after, label, position) or Pooled(step.origin, step.weight is None)
        return replace(step, weight=weight), [after]
    if isinstance(step, Pair):
        label, other = step.left[position.axis], positions[1]
        apart = (step.right[other.axis], other.inner) == (label, position.inner)
        return everywhere((apart and _find(step.after, label, position)) or Lost(step.origin))
    if isinstance(step, Reshape):
        stride = position.stride(shapes[step.inputs[0]])
        return everywhere(_locate(shapes[step.outputs[0]], stride, count) or Lost(step.origin))
    cut = isinstance(step, Slice | Join) and step.axis == position.axis
    return everywhere(Lost(step.origin) if cut or len(set(positions.values())) > 1 else position)


def _through_native(
    step: Native, positions: dict[int, Position], shapes: Sequence[Shape], count: int
) -> tuple[Step, list[Fate]] | None:
    if step.axes is None or len(positions) < len(step.inputs):
        return None
    (label, inner), *others = {
        (step.axes.inputs[i][at.axis], at.inner) for i, at in positions.items()
    }
    if others or label is None:
        return None
    position = Position(0, inner)
    uses = zip(step.constants, step.axes.constants, strict=True)
    return replace(step, constants=tuple(_split(*use, label, position) for use in uses)), [
        _find(labels, label, position) or Pooled(step.origin, False) for labels in step.axes.outputs
    ]


def _assume(
    step: Native, positions: dict[int, Position], shapes: Sequence[Shape], count: int
) -> tuple[Step, list[Fate]] | None:
    """Guess that the samples lie along the first axis of the right length."""

    def guess(value: int) -> Position:
        return Position(shapes[value].index(count), 1)

    try:
        inputs = tuple(positions.get(i) or guess(value) for i, value in enumerate(step.inputs))
        outputs = tuple(map(guess, step.outputs))
    except ValueError:
        return None
    return replace(step, whole_batch=(inputs, outputs), guessed=True), list(outputs)


def _feeding_products(program: Program) -> set[int]:
    """The values that a later step multiplies or convolves: only there can a guess pay off."""
    feeding: set[int] = set()
    for step in reversed(program.steps):
        if step.uses or not feeding.isdisjoint(step.outputs):
            feeding.update(step.inputs)
    return feeding


def _find(labels: Labels, label: Hashable, like: Position) -> Position | None:
    return Position(labels.index(label), like.inner) if label in labels else None


def _split(use: Use, labels: Labels, label: Hashable, like: Position) -> Use:
    return Use(use.constant, _find(labels, label, like))


def _locate(shape: Shape, stride: int, count: int) -> Position | None:
    for axis, size in enumerate(shape):
        inner, rest = divmod(stride, prod(shape[axis + 1 :]) or stride + 1)
        if inner and not rest and size % (inner * count) == 0:
            return Position(axis, inner)
    return None
