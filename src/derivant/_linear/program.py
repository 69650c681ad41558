"""Linear programs, and the passes that cut them down and turn them round."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

from derivant._ir.derivative import Reason
from derivant._ir.graph import needed
from derivant._ir.specs import Shape, is_complex
from derivant._linear.steps import Add, Join, Native, Pair, Step


@dataclass(frozen=True, eq=False)
class Program:
    """A linear map from `sources` to `sinks`, over values numbered by their place in `shapes`."""

    shapes: Sequence[Shape]
    steps: Sequence[Step]
    sources: tuple[int, ...]
    sinks: tuple[int | None, ...]
    """`None` is a sink that is identically zero."""
    dtype: str
    """The real dtype in which the program runs."""

    def size(self, value: int) -> int:
        return prod(self.shapes[value])

    @property
    def is_divisible(self) -> bool:
        """For the program of one sample: whether it can run on part of the batch."""
        return all(step.is_divisible for step in self.steps if isinstance(step, Native))

    def between(self, sources: Iterable[int], sinks: Iterable[int | None]) -> "Program":
        """The map from the values `sources` to the values `sinks`, with other sources at zero.

        A step is left out if any of its results is a source, so its other results are then zero.
        """
        sources = tuple(sources)
        reached = set(sources)
        steps = []
        for step in self.steps:
            if isinstance(step, Pair) and not reached.issuperset(step.inputs):
                continue
            if not reached.isdisjoint(step.inputs) and reached.isdisjoint(step.outputs):
                steps.append(_without_zeros(step, reached))
                reached.update(step.outputs)
        sinks = tuple(value if value in reached else None for value in sinks)
        steps = [steps[position] for position in needed(steps, sinks)]
        return replace(self, steps=steps, sources=sources, sinks=sinks)

    def complex_values(self) -> set[int]:
        """A complex weight makes a value complex. Only a native step makes it real again."""
        values: set[int] = set()
        for step in self.steps:
            if isinstance(step, Native):
                dtypes = zip(step.outputs, step.output_dtypes, strict=True)
                values.update(value for value, dtype in dtypes if is_complex(dtype))
            elif not values.isdisjoint(step.inputs) or any(
                is_complex(use.constant.dtype) for use in step.uses
            ):
                values.update(step.outputs)
        return values

    def obstacle_to_transposing(self) -> Reason | None:
        for step in self.steps:
            if isinstance(step, Native) and not step.transposable:
                return Reason("{op} runs in one direction only", step.origin)
        return None

    def transposed(self, sink_shapes: Sequence[Shape]) -> "Program":
        """The adjoint map. `sink_shapes` are needed because a zero sink has no value."""
        shapes = list(sink_shapes)
        steps: list[Step] = []
        parts: dict[int | None, list[int]] = defaultdict(list)
        for source, sink in enumerate(self.sinks):
            parts[sink].append(source)

        def fresh(like: int) -> int:
            shapes.append(self.shapes[like])
            return len(shapes) - 1

        def total(value: int, origin: int | None) -> int:
            if len(parts[value]) != 1:
                steps.append(Add(tuple(parts[value]), (fresh(value),), origin))
                parts[value] = [len(shapes) - 1]
            return parts[value][0]

        for step in reversed(self.steps):
            adjoints = tuple(total(value, step.origin) for value in step.outputs)
            if isinstance(step, Native):
                results = tuple(map(fresh, step.inputs))
                steps.append(replace(step.transposed(), inputs=adjoints, outputs=results))
            else:
                results = ()
                for position, value in enumerate(step.inputs):
                    adjoint = step.adjoint(position)
                    results += adjoints if adjoint is None else (fresh(value),)
                    if adjoint is not None:
                        steps.append(replace(adjoint, inputs=adjoints, outputs=results[-1:]))
            for value, result in zip(step.inputs, results, strict=True):
                parts[value].append(result)

        sinks = tuple(total(value, None) for value in self.sources)
        sources = tuple(range(len(sink_shapes)))
        return Program(shapes, steps, sources, sinks, self.dtype).between(sources, sinks)


def _without_zeros(step: Step, reached: set[int]) -> Step:
    """Drop the inputs that are zero. A native step keeps them, and is given zeros."""
    if isinstance(step, Native) or reached.issuperset(step.inputs):
        return step
    kept = [position for position, value in enumerate(step.inputs) if value in reached]
    inputs = tuple(step.inputs[position] for position in kept)
    if isinstance(step, Join):
        return replace(step, inputs=inputs, starts=tuple(step.starts[i] for i in kept))
    return replace(step, inputs=inputs)
