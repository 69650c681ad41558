"""Following the sample axis through a linear program, to get the program of one sample."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, TypeAlias

from derivant._ir.axes import Labels
from derivant._ir.specs import Shape, with_size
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


@dataclass(frozen=True, eq=False)
class PerSample:
    program: Program
    """Sinks whose fate is `Lost` are absent from it."""
    count: int
    fates: tuple[Fate | None, ...]
    """What became of the samples in each sink."""
    leading: tuple[bool, ...]
    """For each sink, whether the samples are its outermost index."""

    @property
    def assumed(self) -> list[Native]:
        return [step for step in self.program.steps if isinstance(step, Native) and step.assumed]


def per_sample(program: Program, count: int) -> PerSample:
    """Split a program whose sources hold `count` samples along their first axis.

    Where a native step hides the samples, their place is guessed: see `PerSample.assumed`.
    """
    shapes = program.shapes
    fates: dict[int, Fate] = {value: Position(0, 1) for value in program.sources}
    feeding = _feeding_products(program)
    steps = []
    for step in program.steps:
        reached = {i: fates[value] for i, value in enumerate(step.inputs) if value in fates}
        step, results = _follow(step, reached, shapes, count, not feeding.isdisjoint(step.outputs))
        fates.update(zip(step.outputs, results, strict=True))
        if isinstance(step, Native) and step.assumed:  # inputs that are zero get a place too
            fates.update(zip(step.inputs, step.assumed[0], strict=True))
        if not isinstance(results[0], Lost):
            steps.append(step)

    local = list(shapes)
    for value, fate in fates.items():
        if isinstance(fate, Position):
            local[value] = with_size(shapes[value], fate.axis, shapes[value][fate.axis] // count)
    ends = tuple(None if value is None else fates[value] for value in program.sinks)
    leading = tuple(
        value is not None
        and isinstance(fate, Position)
        and fate.stride(shapes[value]) * count == prod(shapes[value])
        for value, fate in zip(program.sinks, ends, strict=True)
    )
    split = replace(program, shapes=local, steps=steps)
    return PerSample(split.between(program.sources, program.sinks), count, ends, leading)


def _follow(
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
    return replace(step, assumed=(inputs, outputs)), list(outputs)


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
