"""Control flow as loops round linear programs: as it was recorded, and as a step that we run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from derivant._ir.specs import Shape
from derivant._linear.program import Program
from derivant._linear.reach import Body, Nested, Trips
from derivant._linear.steps import Native, Use


class Port(NamedTuple):
    """A value outside a loop, and the body's value for it. `None` is zero, or is not read."""

    outer: int | None
    inner: int | None
    dtype: str


@dataclass(frozen=True, eq=False)
class LinearLoop:
    """A scan, a `while` loop, or one branch of a choice, which is a loop of one trip."""

    body: Program
    shared: Sequence[Port]
    """Inputs that every trip reads whole."""
    initial: Sequence[Port]
    """The state before the first trip."""
    sliced: Sequence[Port]
    """Inputs of which each trip reads one slice along the first axis."""
    summed: Sequence[Port]
    """Outputs that are added up over the trips."""
    final: Sequence[Port]
    """The state after the last trip, in the order of `initial`."""
    stacked: Sequence[Port]
    """Outputs to which each trip gives one slice along the first axis."""
    reverse: bool

    @property
    def inputs(self) -> list[Port]:
        return [*self.shared, *self.initial, *self.sliced]

    @property
    def outputs(self) -> list[Port]:
        return [*self.summed, *self.final, *self.stacked]

    def trimmed(self) -> "LinearLoop":
        """With a body whose sources and sinks are those of the ports, in their order."""
        sources = [port.inner for port in self.inputs if port.inner is not None]
        body = self.body.between(sources, [port.inner for port in self.outputs])
        summed, final, stacked = _rewired([self.summed, self.final, self.stacked], body.sinks)
        return replace(self, body=body, summed=summed, final=final, stacked=stacked)

    def transposed(self, shapes: Sequence[Shape]) -> "LinearLoop":
        """The adjoint, between the same outer values, which have `shapes`."""
        sink_shapes = [
            *(shapes[port.outer] for port in self.summed if port.outer is not None),
            *(self.body.shapes[port.inner] for port in self.initial if port.inner is not None),
            *(shapes[port.outer][1:] for port in self.stacked if port.outer is not None),
        ]
        body = self.trimmed().body.transposed(sink_shapes)
        shared, initial, sliced = _rewired([self.summed, self.final, self.stacked], body.sources)
        summed, final, stacked = _rewired([self.shared, self.initial, self.sliced], body.sinks)
        return LinearLoop(body, shared, initial, sliced, summed, final, stacked, not self.reverse)


def _rewired(groups: Sequence[Sequence[Port]], values: Sequence[int | None]) -> list[list[Port]]:
    inner = iter(values)
    return [[port._replace(inner=next(inner)) for port in ports] for ports in groups]


def loops_of(step: Native, shapes: Sequence[Shape]) -> list[LinearLoop]:
    """One for each body of a step that is control flow, or the transpose of it."""
    if step.transpose_of is not None:
        recorded = replace(step.transposed(), inputs=step.outputs, outputs=step.inputs)
        return [loop.transposed(shapes) for loop in loops_of(recorded, shapes)]
    assert isinstance(step.reach, Nested)
    return [_loop(step, step.reach, body) for body in step.reach.bodies]


def _loop(step: Native, nested: Nested, body: Body) -> LinearLoop:
    sinks = dict(zip(body.outputs, body.program.sinks, strict=True))
    summed, final, stacked = [], [], []
    for position, value, dtype in zip(
        nested.outputs, step.outputs, step.output_dtypes, strict=True
    ):
        port = Port(value, sinks.get(position), dtype)
        if nested.is_choice:
            summed.append(port)
        elif position < nested.carried:
            final.append(port)
        else:
            stacked.append(port)

    given = dict(zip(nested.inputs, zip(step.inputs, step.input_dtypes, strict=True), strict=True))
    shared, sliced = [], []
    initial: list[Port] = []
    for position, source in zip(body.inputs, body.program.sources, strict=True):
        if position not in given:  # a state that starts at zero
            initial.append(Port(None, source, final[len(initial)].dtype))
            continue
        value, dtype = given[position]
        if position < nested.fixed:
            shared.append(Port(value, source, dtype))
        elif position < nested.fixed + nested.carried:
            initial.append(Port(value, source, dtype))
        else:
            sliced.append(Port(value, source, dtype))
    return LinearLoop(body.program, shared, initial, sliced, summed, final, stacked, nested.reverse)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleScan(Native):
    """A scan whose body is a program of one sample, so that it runs on any chunk of samples.

    Its inputs and outputs are the body's sources and sinks, in the order of `LinearLoop`'s ports.
    The engine runs the body, and has no use for `call`.
    """

    body: Program
    body_uses: tuple[Use, ...]
    """How the body reads each of `constants`. One with an axis more has a slice for each trip."""
    sink_shapes: tuple[Shape, ...]
    shared: int
    carried: int
    summed: int
    trips: Trips
    reverse: bool

    @property
    def is_divisible(self) -> bool:
        return self.body.is_divisible

    def transposed(self) -> "SampleScan":
        return replace(
            self,
            body=self.body.transposed(self.sink_shapes),
            sink_shapes=tuple(self.body.shapes[value] for value in self.body.sources),
            input_dtypes=self.output_dtypes,
            output_dtypes=self.input_dtypes,
            shared=self.summed,
            summed=self.shared,
            reverse=not self.reverse,
        )
