"""Running a scan whose body is a linear program, on many samples and directions at once."""

from collections.abc import Callable, Mapping, Sequence

from derivant._backends.arrays import Arrays
from derivant._ir.specs import Array, is_complex
from derivant._linear.loops import SampleScan
from derivant._linear.steps import Use

BodyRunner = Callable[[Sequence[Array], Mapping[Use, Array]], Sequence[Array | None]]
"""From the body's sources and constants to its sinks, of which a zero one is `None`."""


def run_scan(
    xp: Arrays,
    step: SampleScan,
    run_body: BodyRunner,
    inputs: Sequence[Array],
    constants: Sequence[Array],
) -> list[Array]:
    """Inputs and results are arrays of samples × directions × their own shape."""
    lead = inputs[0].shape[:2]

    def working(dtype: str) -> str:
        return dtype if is_complex(dtype) else step.body.dtype

    same, stacks = {}, {}
    for inner, outer, array in zip(step.body_uses, step.constants, constants, strict=True):
        if len(outer.constant.shape) == len(inner.constant.shape):
            same[inner] = array
        else:
            stacks[inner] = array if outer.samples is None else _moved(xp, array, 1, 0)

    inputs = [
        xp.cast(x, working(dtype)) for x, dtype in zip(inputs, step.input_dtypes, strict=True)
    ]
    unsliced, kept = step.shared + step.carried, step.summed + step.carried
    sliced = [_moved(xp, x, 2, 0) for x in inputs[unsliced:]]
    sinks = list(zip(step.sink_shapes, map(working, step.output_dtypes), strict=True))
    sums = [xp.full((*lead, *shape), 0, dtype) for shape, dtype in sinks[: step.summed]]

    def trip(state: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        sources = [*inputs[: step.shared], *state[step.summed :], *slices[: len(sliced)]]
        arrays = same | dict(zip(stacks, slices[len(sliced) :], strict=True))
        results = [
            xp.full((*lead, *shape), 0, dtype) if y is None else xp.cast(y, dtype)
            for y, (shape, dtype) in zip(run_body(sources, arrays), sinks, strict=True)
        ]
        sums = [state[i] + results[i] for i in range(step.summed)]
        return [*sums, *results[step.summed : kept]], results[kept:]

    start = [*sums, *inputs[step.shared : unsliced]]
    state, stacked = step.trips.run(trip, start, [*sliced, *stacks.values()], step.reverse)
    return [*state, *(_moved(xp, y, 0, 2) for y in stacked)]


def _moved(xp: Arrays, array: Array, source: int, target: int) -> Array:
    order = [axis for axis in range(len(array.shape)) if axis != source]
    order.insert(target, source)
    return xp.permute(array, order)
