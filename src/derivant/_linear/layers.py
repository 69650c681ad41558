"""The gradient of each weight, in the program of one sample, as a sum of outer products.

A layer's gradient is Σₜ gₜ xₜᵀ, over the positions t of a sample: its tokens, pixels or time steps.
The cotangents g come from the backward pass, and the activations x are constants.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, Spec
from derivant._linear import constants
from derivant._linear.builder import Linear, ProgramBuilder
from derivant._linear.program import Program
from derivant._linear.steps import Add, Einsum, Join, Native, Reshape, Slice, Step, Use
from derivant._linear.work import multiplies_matrices

_LEAST_STACKED = 3


class OuterProduct(NamedTuple):
    """The sizes of one sample's product. `groups` of it are independent, as in a grouped filter."""

    positions: int
    groups: int
    cotangents: int
    activations: int
    is_lookup: bool
    """Whether its activations are one-hot."""


@dataclass(frozen=True)
class Layer:
    """The steps that give one sink from its products' cotangents."""

    steps: Sequence[Step]
    products: Sequence[Einsum]
    formed: Sequence[int]
    """The parts of the gradient that are no products."""
    sizes: Sequence[OuterProduct]

    @property
    def sources(self) -> list[int]:
        return [*(step.inputs[0] for step in self.products), *self.formed]


def with_products(program: Program, steps: Sequence[Native]) -> Program:
    """With these native steps spelled as products, where they can be."""
    builder, spelled = _continuing(program), set(steps)
    for step in program.steps:
        builder.origin, result = step.origin, None
        if isinstance(step, Native) and step in spelled and step.as_product is not None:
            result = step.as_product(builder, _value(program, step.inputs[0]), step.constants)
        if result is not None:
            step = Reshape((builder.value(result),), step.outputs, step.origin)
        builder.steps.append(step)
    return replace(program, shapes=builder.shapes, steps=builder.steps)


def with_stacked_products(program: Program) -> Program:
    """With one product, over more positions, for a weight that a Python loop uses many times."""
    makers, readers, builder = _makers(program), _readers(program), _continuing(program)
    builder.steps += program.steps
    sinks = [
        sink if sink is None else _stacked_sum(builder, program, makers, readers, sink)
        for sink in program.sinks
    ]
    stacked = replace(program, shapes=builder.shapes, steps=builder.steps)
    return stacked.between(program.sources, sinks)


def layers_of(program: Program) -> list[Layer | None]:
    """For each sink. `None` is one that has no product, or that shares it with another sink."""
    makers, readers = _makers(program), _readers(program)

    def layer(sink: int) -> Layer | None:
        steps: list[Step] = []
        products, formed, stack = [], [], [sink]
        while stack:
            step = makers.get(value := stack.pop())
            if step is None or readers[value] > 1:
                formed.append(value)
            elif isinstance(step, Einsum) and multiplies_matrices(step, program.shapes):
                products.append(_before_transposes(step, makers))
                steps.append(products[-1])
            elif _is_same_for_all_samples(step):
                steps.append(step)
                stack += step.inputs
            else:
                formed.append(value)
        if not products:
            return None
        sizes = [_sizes(step, program.shapes) for step in products]
        return Layer(steps[::-1], products, formed, sizes)

    return [None if sink is None else layer(sink) for sink in program.sinks]


def _continuing(program: Program) -> ProgramBuilder:
    builder = ProgramBuilder(program.dtype)
    builder.shapes += program.shapes
    return builder


def _value(program: Program, value: int) -> Linear:
    return Linear(value, program.shapes[value], program.dtype)


def _makers(program: Program) -> dict[int, Step]:
    return {value: step for step in program.steps for value in step.outputs}


def _readers(program: Program) -> Counter[int]:
    readers = Counter(value for step in program.steps for value in step.inputs)
    return readers + Counter(sink for sink in program.sinks if sink is not None)


def _is_transpose(step: Step | None) -> bool:
    return isinstance(step, Einsum) and step.weight is None and set(step.before) == set(step.after)


def _before_transposes(product: Einsum, makers: dict[int, Step]) -> Einsum:
    """The same product, of the cotangent as it lies in memory."""
    assert product.weight is not None
    is_lookup = product.weight.constant.indices is not None
    while not is_lookup and _is_transpose(step := makers.get(product.inputs[0])):
        assert isinstance(step, Einsum)
        before = tuple(product.before[step.after.index(label)] for label in step.before)
        product = replace(product, inputs=step.inputs, before=before)
    return product


def _is_same_for_all_samples(step: Step) -> bool:
    is_simple = isinstance(step, Add | Reshape | Slice | Join | Einsum)
    return is_simple and all(use.samples is None for use in step.uses)


def _sizes(step: Einsum, shapes: Sequence[Shape]) -> OuterProduct:
    assert step.weight is not None
    given = dict(zip(step.before, shapes[step.inputs[0]], strict=True))
    made = dict(zip(step.after, shapes[step.outputs[0]], strict=True))
    return OuterProduct(
        prod(n for label, n in given.items() if label not in made),
        prod(n for label, n in made.items() if label in given and label in step.labels),
        prod(n for label, n in made.items() if label not in step.labels),
        prod(n for label, n in made.items() if label not in given),
        step.weight.constant.indices is not None,
    )


def _stacked_sum(
    builder: ProgramBuilder,
    program: Program,
    makers: dict[int, Step],
    readers: Counter[int],
    total: int,
) -> int:
    """A value equal to `total`, in which the products that are alike have become one."""
    summands = list(_summands(makers, readers, total, len(program.shapes[total])))
    alike: dict[Hashable, dict[int, Einsum]] = defaultdict(dict)
    for value, order in summands:
        step = makers.get(value)
        is_product = isinstance(step, Einsum) and multiplies_matrices(step, program.shapes)
        if isinstance(step, Einsum) and is_product and readers[value] == 1:
            step = replace(step, after=tuple(step.after[axis] for axis in order))
            alike[_signature(step, program.shapes)][value] = step
    groups = [group for group in alike.values() if len(group) >= _LEAST_STACKED]
    if not groups:
        return total
    parts = [
        builder.permute(_value(program, value), order)
        for value, order in summands
        if not any(value in group for group in groups)
    ]
    for group in groups:
        steps = list(group.values())
        first, builder.origin = steps[0], steps[0].origin
        weight = _stacked_weights([use for step in steps for use in step.uses])
        stack = builder.stack([_value(program, step.inputs[0]) for step in steps], 0)
        before, labels = ("use", *first.before), ("use", *first.labels)
        parts.append(
            builder.einsum(stack, before, weight.constant, labels, first.after, weight.samples)
        )
    return builder.value(builder.add(*parts))


def _summands(
    makers: dict[int, Step], readers: Counter[int], total: int, rank: int
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The values that add up to `total`, each with the order in which it takes their axes."""
    stack = [(total, tuple(range(rank)))]
    while stack:
        value, order = stack.pop()
        step = makers.get(value) if readers[value] == 1 else None
        if isinstance(step, Add):
            stack += [(part, order) for part in step.inputs]
        elif isinstance(step, Einsum) and _is_transpose(step):
            stack.append((step.inputs[0], tuple(step.before.index(step.after[a]) for a in order)))
        else:
            yield value, order


def _signature(step: Einsum, shapes: Sequence[Shape]) -> tuple[Labels, ...]:
    assert step.weight is not None
    constant, samples = step.weight
    # Stacked rows would no longer be known to be one-hot.
    alone = None if constant.indices is None else step
    kind = constant.shape, samples, alone
    return step.before, step.labels, step.after, shapes[step.inputs[0]], kind


def _stacked_weights(uses: Sequence[Use]) -> Use:
    first, samples = uses[0]

    def stack(xp: Any, *arrays: Array) -> Array:
        return xp.concatenate([array[None] for array in arrays], 0)

    spec = Spec((len(uses), *first.shape), first.dtype)
    stacked = constants.computed(stack, spec, *(use.constant for use in uses))
    return Use(stacked, samples and samples._replace(axis=samples.axis + 1))
