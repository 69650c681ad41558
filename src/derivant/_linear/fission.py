"""Loop fission: one sample's scan, with the products that give weight gradients moved after it.

Inside the loop, each trip would form the gradient of its weights, for each sample. So the loop
gives out the cotangents of all trips, and the products become ordinary steps with one more axis,
which the contract route need not multiply out.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from derivant._ir.specs import Array, Shape
from derivant._linear import constants
from derivant._linear.constants import Constant, ancestry
from derivant._linear.loops import LinearLoop, Port, SampleScan
from derivant._linear.program import Program
from derivant._linear.reach import Trips
from derivant._linear.steps import Add, Einsum, Join, Native, Reshape, Slice, Step, Use
from derivant._linear.work import multiplies_matrices, totals

_MOVABLE = Add, Einsum, Join, Reshape, Slice
"""The steps that can be given an axis of trips."""


class Fission:
    """Splits `step`, whose `loop` has the body of one sample, in a program of that `dtype`.

    The body's `pooled` values are terms of sums over the batch. The shapes of new values are
    added to `shapes`.
    """

    def __init__(
        self,
        step: Native,
        loop: LinearLoop,
        trips: Trips,
        pooled: Container[int],
        shapes: list[Shape],
        dtype: str,
    ) -> None:
        self._step, self._trips, self._shapes, self._dtype = step, trips, shapes, dtype
        self._dtypes = {port.inner: port.dtype for port in loop.inputs + loop.outputs}
        self._trip = object()  # a label that no step of the body has
        self._stacked_constants: dict[Constant, Constant] = {}
        self._after: list[Step] = []
        self.gradients: list[int] = []
        """The results of the steps that were moved."""
        # For a value of the body, the outer value that holds it for each trip, or their sum.
        self._stacks: dict[int, int] = {}
        self._totals: dict[int, int] = {}
        self._loop, self._offsets = _without_accumulators(loop, pooled)
        self._moved = _weight_gradients(self._loop.body, pooled)

    def steps(self) -> list[Step]:
        loop, origin = self._loop, self._step.origin
        for ports, over_trips in ((loop.summed, self._total), (loop.stacked, self._stack)):
            for output, value, _ in ports:
                assert output is not None
                terms = [self._offsets[output]] if output in self._offsets else []
                if value is not None:
                    terms.append(over_trips(value))
                kind = Reshape if len(terms) == 1 else Add
                self._after.append(kind(tuple(terms), (output,), origin))
        return [self._scan(), *self._after]

    def _scan(self) -> SampleScan:
        """What is left inside the loop."""
        loop, step, trips = self._loop, self._step, self._trips
        summed, stacked = self._given_out(self._totals), self._given_out(self._stacks)
        inputs, outputs = loop.inputs, [*summed, *loop.final, *stacked]
        sources = [port.inner for port in inputs if port.inner is not None]
        body = loop.body.between(sources, [port.inner for port in outputs])
        states = [port.inner for port in loop.initial if port.inner is not None]
        sinks = [*(port.inner for port in summed), *states, *(port.inner for port in stacked)]
        source_shapes = [body.shapes[value] for value in sources]
        sink_shapes = [body.shapes[value] for value in sinks if value is not None]
        uses = tuple(dict.fromkeys(use for each in body.steps for use in each.uses))
        touched = sum(map(prod, source_shapes + sink_shapes)) + (trips.count - 1) * sum(
            body.size(port.inner) for port in (*loop.sliced, *stacked) if port.inner is not None
        )
        flops, entries = totals(body)
        return SampleScan(
            tuple(map(self._connected, inputs, source_shapes)),
            tuple(map(self._connected, outputs, sink_shapes)),
            step.origin,
            step.call,
            tuple(map(self._stacked_use, uses)),
            tuple(port.dtype for port in inputs),
            tuple(port.dtype for port in outputs),
            transposable=body.obstacle_to_transposing() is None,
            work=trips.count * flops / max(1, touched),
            scratch=trips.count * entries / max(1, touched),
            body=body,
            body_uses=uses,
            sink_shapes=tuple(sink_shapes),
            shared=len(loop.shared),
            carried=len(loop.initial),
            summed=len(summed),
            trips=trips,
            reverse=loop.reverse,
        )

    def _given_out(self, outputs: dict[int, int]) -> list[Port]:
        return [
            Port(output, value, self._dtypes.get(value, self._loop.body.dtype))
            for value, output in outputs.items()
            if value not in self._moved
        ]

    def _connected(self, port: Port, shape: Shape) -> int:
        """A state may start as a value that no step makes, or end as one that none reads."""
        return self._new(shape) if port.outer is None else port.outer

    def _new(self, shape: Shape) -> int:
        self._shapes.append(shape)
        return len(self._shapes) - 1

    def _stack(self, value: int) -> int:
        if value not in self._stacks:
            self._stacks[value] = self._new((self._trips.count, *self._loop.body.shapes[value]))
            if (step := self._moved.get(value)) is not None:
                inputs = [self._stack(each) for each in step.inputs]
                self._emit(self._for_each_trip(step), inputs, self._stacks[value])
        return self._stacks[value]

    def _total(self, value: int) -> int:
        """The sum is taken as early as it can be, so that no trip's own gradient is formed."""
        if value not in self._totals:
            total = self._totals[value] = self._new(self._loop.body.shapes[value])
            step = self._moved.get(value)
            if isinstance(step, Einsum) and any(map(self._varies, step.uses)):
                summing = replace(self._einsum_for_each_trip(step), after=step.after)
                self._emit(summing, [self._stack(step.inputs[0])], total)
            elif step is not None:
                step = self._with_outer_weight(step) if isinstance(step, Einsum) else step
                self._emit(step, [self._total(each) for each in step.inputs], total)
        return self._totals[value]

    def _emit(self, step: Step, inputs: Sequence[int], output: int) -> None:
        origin = self._step.origin
        self.gradients.append(output)
        self._after.append(replace(step, inputs=tuple(inputs), outputs=(output,), origin=origin))

    def _for_each_trip(self, step: Step) -> Step:
        if isinstance(step, Einsum):
            return self._einsum_for_each_trip(step)
        return replace(step, axis=step.axis + 1) if isinstance(step, Slice | Join) else step

    def _einsum_for_each_trip(self, step: Einsum) -> Einsum:
        trip = self._trip
        labels = (trip, *step.labels) if any(map(self._varies, step.uses)) else step.labels
        before, after = (trip, *step.before), (trip, *step.after)
        return replace(self._with_outer_weight(step), before=before, after=after, labels=labels)

    def _with_outer_weight(self, step: Einsum) -> Einsum:
        if step.weight is None:
            return step
        constant, samples = self._stacked_use(step.weight)
        return replace(step, weight=Use(constants.cast(constant, self._dtype), samples))

    def _varies(self, use: Use) -> bool:
        return len(self._stacked_constant(use.constant).shape) > len(use.constant.shape)

    def _stacked_use(self, use: Use) -> Use:
        samples = use.samples
        if samples is not None and self._varies(use):
            samples = samples._replace(axis=samples.axis + 1)
        return Use(self._stacked_constant(use.constant), samples)

    def _stacked_constant(self, root: Constant) -> Constant:
        """A constant of the body as an outer one, with an axis of trips if they differ in it."""
        known = self._stacked_constants
        for constant in ancestry([root], known):
            if constant.slot is not None:
                known[constant] = self._trips.slots[constant.slot]
            else:
                args = [known[arg] for arg in constant.args]
                known[constant] = _from_stacked(constant, args, self._trips.count)
        return known[root]


def _from_stacked(constant: Constant, args: Sequence[Constant], trips: int) -> Constant:
    """`constant`, computed from other `args`, some of which may have an axis of trips."""
    stacked = [
        len(new.shape) > len(old.shape) for new, old in zip(args, constant.args, strict=True)
    ]
    if not any(stacked):
        return replace(constant, args=tuple(args))
    shape = (trips, *constant.shape)
    if constant.pointwise:
        aligned = (constants.reshaped(x, constants.padded(x.shape, len(shape))) for x in args)
        return replace(constant, shape=shape, args=tuple(aligned))

    def compute(xp: Any, *arrays: Array) -> Array:
        def one_trip(*slices: Array) -> list[Array]:
            rest = iter(slices)
            given = [next(rest) if own else x for x, own in zip(arrays, stacked, strict=True)]
            return [constant.evaluate(xp, (), given)]

        stacks = [x for x, own in zip(arrays, stacked, strict=True) if own]
        if constant.bundle:  # the user's own code, whose random numbers `vmap` may change
            return xp.each(one_trip, *stacks)[0]
        return xp.vmap(one_trip, [True] * len(stacks))(*stacks)[0]

    return replace(constant, shape=shape, compute=compute, args=tuple(args))


def _without_accumulators(
    loop: LinearLoop, pooled: Container[int]
) -> tuple[LinearLoop, dict[int, int]]:
    """Make a summed output of each state that is only added to, as a shared weight's gradient is.

    Also gives, for such an output, the outer value from which it started.
    """
    initial, final, summed, offsets = [], [], list(loop.summed), {}
    for first, last in zip(loop.initial, loop.final, strict=True):
        if first.inner not in pooled or not _is_only_added_to(loop, first, last):
            initial.append(first)
            final.append(last)
        elif last.outer is not None:
            summed.append(last)
            if first.outer is not None:
                offsets[last.outer] = first.outer
    loop = replace(loop, initial=initial, summed=summed, final=final)
    return loop.trimmed(), offsets


def _is_only_added_to(loop: LinearLoop, first: Port, last: Port) -> bool:
    assert first.inner is not None
    others = [port.inner for port in loop.outputs if port is not last]
    alone = loop.body.between([first.inner], [last.inner, *others])
    if alone.sinks[0] is None or any(sink is not None for sink in alone.sinks[1:]):
        return False
    return all(isinstance(step, Add) and len(step.inputs) == 1 for step in alone.steps)


def _weight_gradients(body: Program, pooled: Container[int]) -> dict[int, Step]:
    """The matrix products that sum over the batch and the steps after them, by their results.

    Gradients that take no such product, as a bias's, are small, and are formed in the loop.
    """
    moved: dict[int, Step] = {}
    for step in body.steps:
        if isinstance(step, _MOVABLE) and step.outputs[0] in pooled:
            follows = any(value in moved for value in step.inputs)
            if follows or multiplies_matrices(step, body.shapes):
                moved[step.outputs[0]] = step
    return moved
