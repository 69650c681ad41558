"""Holding constant whatever is reduced over the batch, in a program of reverse mode.

The derivative of a reduction spreads a cotangent over the samples, after that of the statistic's
use has summed it over them. Leaving out the step that spreads is a stopped gradient.

A size does not show that an axis counts samples. The proof is that the spread cotangent goes on to
meet one whose samples have been followed, or ends in a sink that has them.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from derivant._ir.derivative import Reason
from derivant._linear.program import Program
from derivant._linear.reach import Nested
from derivant._linear.samples import Fate, Lost, Pooled, follow_step
from derivant._linear.steps import Einsum, Native, Position, Reshape, Step

_FIRST_AXIS = Position(0, 1)
_LOST = "the first axis of f(x) cannot be followed through {op}, and a reduction may lie before it"
_MIXED = "the samples are moved or mixed, other than by a reduction, at {op}"
_IN_BODY = "{op} may hold a reduction over the batch, and runs only as a whole"
_UNCERTAIN = "it is not known whether the reduction whose derivative is {op} is over the batch"


class Guess(NamedTuple):
    """Where the samples are taken to lie in some inputs and outputs of a step, by position."""

    step: Native
    inputs: Mapping[int, Position]
    outputs: Mapping[int, Position]


@dataclass(frozen=True)
class HeldStatistics:
    program: Program | None
    """`None` if no reduction over the batch was found."""
    guesses: list[Guess]
    """Each must be tested before `program` is used."""
    doubt: Reason | None
    """Why a reduction may remain. Only for shared sinks: others can be tested for independence."""


def hold_statistics(
    program: Program, count: int, picks: Container[int], *, batched: bool
) -> HeldStatistics:
    """The sources hold `count` samples along their first axis, and if `batched` the sinks do too.

    `picks` are the nodes that put a cotangent where a maximum or a median was found.
    """
    search = _StatisticsFinder(program, count, picks, dict.fromkeys(program.sources, _FIRST_AXIS))
    search.run()
    if batched:
        for sink in program.sinks:
            if sink is not None and isinstance(search.fates.get(sink), Pooled):
                search.drop_spreads(sink, _FIRST_AXIS)
    doubt = None if batched else search.doubt()
    if not search.dropped:
        return HeldStatistics(None, [], doubt)
    kept = replace(program, steps=[step for step in program.steps if step not in search.dropped])
    return HeldStatistics(kept.between(program.sources, program.sinks), search.guesses, doubt)


def broadcast_size(step: Step, program: Program) -> int:
    """How many times a step repeats each entry, as the derivative of a plain sum does."""
    if not isinstance(step, Einsum) or step.weight is not None:
        return 1
    return prod(program.shapes[step.outputs[0]][axis] for axis in _new_axes(step))


def _new_axes(step: Einsum) -> list[int]:
    return [axis for axis, label in enumerate(step.after) if label not in step.before]


class _StatisticsFinder:
    def __init__(
        self, program: Program, count: int, picks: Container[int], seeds: Mapping[int, Position]
    ) -> None:
        self.program, self.count, self._picks = program, count, picks
        self.fates: dict[int, Fate] = dict(seeds)
        self.dropped: set[Step] = set()
        self.guesses: list[Guess] = []
        self._makers = {value: step for step in program.steps for value in step.outputs}
        self._mixing: list[Step] = []
        """The steps that were seen to lose the samples, and do not merely hide them."""
        self._before_spread: set[int] = set()
        """The values that reach a step which, by its size, may spread over the samples."""
        for step in reversed(program.steps):
            is_pick = step.origin in picks and isinstance(step, Native)
            reaches = not self._before_spread.isdisjoint(step.outputs)
            if reaches or is_pick or _may_spread(step, program, count):
                self._before_spread.update(step.inputs)

    def run(self) -> None:
        for step in self.program.steps:
            reached = {i: self.fates[v] for i, v in enumerate(step.inputs) if v in self.fates}
            reached = self._without_statistics(step, reached)
            if reached:
                self.fates.update(zip(step.outputs, self._after(step, reached), strict=True))

    def _without_statistics(self, step: Step, reached: dict[int, Fate]) -> dict[int, Fate]:
        """The inputs that are left, where sums over the samples meet the samples again."""
        shapes = [self.program.shapes[value] for value in step.inputs]
        places = {i: fate for i, fate in reached.items() if isinstance(fate, Position)}
        left = dict(reached)
        for i, fate in reached.items():
            if isinstance(fate, Pooled):
                alike = (
                    j for j in places if shapes[j] == shapes[i] or not isinstance(step, Native)
                )
                other = next(alike, None)
                if other is not None and self.drop_spreads(step.inputs[i], places[other]):
                    del left[i]
        return left

    def _after(self, step: Step, reached: dict[int, Fate]) -> list[Fate]:
        places = {i: fate for i, fate in reached.items() if isinstance(fate, Position)}
        if isinstance(step, Native) and isinstance(step.reach, Nested) and places == reached:
            return self._after_control_flow(step, places)
        may_guess = not self._before_spread.isdisjoint(step.outputs)
        split, fates = follow_step(step, reached, self.program.shapes, self.count, may_guess)
        if isinstance(split, Native) and split.assumed:
            assert isinstance(step, Native)
            self.guesses.append(Guess(step, *(dict(enumerate(at)) for at in split.assumed)))
        is_new = not any(isinstance(fate, Lost) for fate in reached.values())
        if is_new and isinstance(fates[0], Lost) and not _hides_samples(step):
            self._mixing.append(step)
        return fates

    def _after_control_flow(self, step: Native, places: dict[int, Position]) -> list[Fate]:
        """Only results that matter get a guess, since the gradients of weights have no samples."""
        shapes = self.program.shapes
        by_shape = {shapes[step.inputs[i]]: at for i, at in places.items()}
        guessed = {}
        for i, value in enumerate(step.outputs):
            if value in self._before_spread and shapes[value] in by_shape:
                guessed[i] = by_shape[shapes[value]]
            elif value in self._before_spread and self.count in shapes[value]:
                guessed[i] = Position(shapes[value].index(self.count), 1)
        if guessed:
            self.guesses.append(Guess(step, places, guessed))
        return [guessed.get(i, Lost(step.origin)) for i in range(len(step.outputs))]

    def drop_spreads(self, value: int, at: Position) -> bool:
        """Go back from a sum over the samples that has them again, `at` this place.

        Drops the steps that brought them back, and says whether that leaves nothing of `value`.
        """
        pending, seen, is_gone = [(value, at)], {value}, True
        while pending:
            value, at = pending.pop()
            step = self._makers[value]
            for i, earlier in enumerate(step.inputs):
                if earlier not in self.fates:
                    continue
                if not isinstance(self.fates[earlier], Pooled):
                    is_gone = False  # samples in and samples out, as in attention across the batch
                    continue
                fate = self._before(step, i, value, at)
                if isinstance(fate, Position):
                    if earlier not in seen:
                        seen.add(earlier)
                        pending.append((earlier, fate))
                elif self._is_reduction(step, at):
                    self.dropped.add(step)
                else:
                    is_gone = False
        return is_gone

    def _before(self, step: Step, position: int, output: int, at: Position) -> Fate:
        """What becomes of the samples of `output` in one of the step's inputs."""
        if isinstance(step, Native):
            adjoint = replace(step.transposed(), inputs=step.outputs, outputs=step.inputs)
            given: dict[int, Fate] = {step.outputs.index(output): at}
            return follow_step(adjoint, given, self.program.shapes, self.count, False)[1][position]
        if (plain := step.adjoint(position)) is None:
            return at
        turned = replace(plain, inputs=step.outputs, outputs=(step.inputs[position],))
        return follow_step(turned, {0: at}, self.program.shapes, self.count, False)[1][0]

    def _is_reduction(self, step: Step, at: Position) -> bool:
        """Whether a step that brings the samples back is the derivative of a reduction."""
        before, after = (self.program.shapes[v[0]] for v in (step.inputs, step.outputs))
        if not isinstance(step, Einsum):
            is_pick = isinstance(step, Native) and step.origin in self._picks
            return is_pick and len(before) == len(after) and before[at.axis] == 1
        # A square matrix takes samples to samples, as in the second of two graph convolutions.
        summed = (
            n for label, n in zip(step.before, before, strict=True) if label not in step.after
        )
        return step.weight is None or after[at.axis] not in summed

    def doubt(self) -> Reason | None:
        if self.dropped and self._mixing:
            return Reason(_MIXED, self._mixing[0].origin)
        for value, fate in self.fates.items():
            if isinstance(fate, Lost) and value in self._before_spread:
                is_mixed = any(step.origin == fate.origin for step in self._mixing)
                return Reason(_MIXED if is_mixed else _LOST, fate.origin)
        live = self._live_steps()
        for step in live:
            if isinstance(step, Native) and self._has_reduction_inside(step):
                return Reason(_IN_BODY, step.origin)
            if isinstance(step, Einsum) and self._is_uncertain(step, live):
                return Reason(_UNCERTAIN, step.origin)
        return None

    def _live_steps(self) -> list[Step]:
        program = self.program
        steps = [step for step in program.steps if step not in self.dropped]
        return list(replace(program, steps=steps).between(program.sources, program.sinks).steps)

    def _has_reduction_inside(self, step: Native) -> bool:
        nested = step.reach
        if not isinstance(nested, Nested) or not _may_spread(step, self.program, self.count):
            return False
        outer = {i: self.fates.get(v) for i, v in zip(nested.inputs, step.inputs, strict=True)}
        for body in nested.bodies:
            seeds = {}
            for i, source in zip(body.inputs, body.program.sources, strict=True):
                fate, shape = outer.get(i), body.program.shapes[source]
                if isinstance(fate, Position) and i < nested.fixed + nested.carried:
                    seeds[source] = fate
                elif isinstance(fate, Position) and fate.axis > 0:
                    seeds[source] = fate._replace(axis=fate.axis - 1)  # one slice of a sequence
                elif fate is None and self.count in shape:
                    seeds[source] = Position(shape.index(self.count), 1)  # a state that starts at 0
            inner = _StatisticsFinder(body.program, self.count, (), seeds)
            inner.run()
            if inner.dropped or inner.doubt():
                return True
        return False

    def _is_uncertain(self, step: Einsum, steps: Iterable[Step]) -> bool:
        """Whether it spreads a sum along an axis like the batch, which no parameter has.

        The mean of a branch that has no other use looks like that. So does one over other data.
        """
        if step.weight is not None or not isinstance(self.fates.get(step.inputs[0]), Pooled):
            return False
        (value,), count = step.outputs, self.count
        sizes = {axis: self.program.shapes[value][axis] for axis in _new_axes(step)}
        places = [Position(axis, n // count) for axis, n in sizes.items() if n % count == 0]
        return any(not self._reaches_parameter(value, at, steps) for at in places)

    def _reaches_parameter(self, value: int, at: Position, steps: Iterable[Step]) -> bool:
        places = {value: at}
        for step in steps:
            reached: dict[int, Fate] = {
                i: places[v] for i, v in enumerate(step.inputs) if v in places
            }
            if not reached:
                continue
            fates = follow_step(step, reached, self.program.shapes, self.count, False)[1]
            for output, fate in zip(step.outputs, fates, strict=True):
                if isinstance(fate, Position):
                    places[output] = fate
                elif isinstance(fate, Lost) and isinstance(step, Reshape):
                    return True  # no reshape cuts across samples
        return not places.keys().isdisjoint(self.program.sinks)


def _may_spread(step: Step, program: Program, count: int) -> bool:
    """The batch may be only a factor of `count`, if the function flattens its result."""
    if isinstance(step, Native) and isinstance(step.reach, Nested):
        bodies = [body.program for body in step.reach.bodies]
        return any(_may_spread(inner, body, count) for body in bodies for inner in body.steps)
    return gcd(broadcast_size(step, program), count) > 1


def _hides_samples(step: Step) -> bool:
    if isinstance(step, Native):
        return step.axes is None or any("int" in use.constant.dtype for use in step.uses)
    return isinstance(step, Reshape)
