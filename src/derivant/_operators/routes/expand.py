"""Expanding the steps of a linear program into sums of tensor networks, computing nothing."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import prod

from derivant._engine.network import Factor, Index, MismatchError, Network, cut, new_index
from derivant._ir.derivative import Reason
from derivant._ir.specs import Shape
from derivant._linear import constants
from derivant._linear.program import Program
from derivant._linear.steps import Add, Einsum, Join, Reshape, Slice, Step

MOST_TERMS = 8
"""A norm takes every pair of terms, so more than this is slower to plan than to stream."""
MOST_FACTORS = 12

_AXES = 2
"""While a value is expanded, the open indices are samples, directions and then its own axes."""


class NoExpansionError(Exception):
    def __init__(self, text: str, origin: int | None) -> None:
        self.reason = Reason(text, origin)


def shaped(network: Network, shape: Shape) -> Network:
    """Regroup a value's axes into `shape`."""
    network = flattened(network)
    strides = [prod(shape[axis:]) for axis in range(1, len(shape) + 1)]
    for stride in strides:
        network = network.refined(_AXES, stride)
    axes, rest = [], network.indices[_AXES]
    for stride in strides:
        axis, rest = cut(rest, stride)
        axes.append(axis)
    return network.with_indices([*network.indices[:_AXES], *axes])


def flattened(network: Network) -> Network:
    entries = tuple(label for index in network.indices[_AXES:] for label in index)
    return network.with_indices([*network.indices[:_AXES], entries])


def expand(program: Program, seeds: Mapping[int, Network]) -> list[list[Network]]:
    """For each sink, its terms, given a network for each source. All have flat entries."""
    try:
        values = {value: [shaped(seed, program.shapes[value])] for value, seed in seeds.items()}
        for step in program.steps:
            networks = [
                result
                for position, value in enumerate(step.inputs)
                for network in values.get(value, ())
                for result in _through(step, position, network, program)
            ]
            if len(networks) > MOST_TERMS:
                raise NoExpansionError(f"more than {MOST_TERMS} paths meet at {{op}}", step.origin)
            if any(len(network.factors) > MOST_FACTORS for network in networks):
                raise NoExpansionError("the chain of products is too long at {op}", step.origin)
            values[step.outputs[0]] = networks
    except MismatchError:
        raise NoExpansionError("a reshape cuts across the axes of a product", None) from None
    return [[] if sink is None else list(map(flattened, values[sink])) for sink in program.sinks]


def _through(step: Step, position: int, network: Network, program: Program) -> Iterator[Network]:
    shape = program.shapes[step.outputs[0]]
    match step:
        case Add():
            yield network
        case Reshape():
            yield shaped(network, shape)
        case Einsum():
            yield _einsum(step, network, shape)
        case Slice() | Join():
            before = program.shapes[step.inputs[position]][step.axis]
            shift = -step.start if isinstance(step, Slice) else step.starts[position]
            selection = constants.shifted_identity(before, shape[step.axis], shift, program.dtype)
            indices = list(network.indices)
            old = indices[_AXES + step.axis]
            new = indices[_AXES + step.axis] = new_index("inner", step.outputs, shape[step.axis])
            yield network.times(Factor(selection, (old, new))).with_indices(indices)
        case _:
            raise NoExpansionError("{op} is not a product or an index map", step.origin)


def _einsum(step: Einsum, network: Network, shape: Shape) -> Network:
    weight = step.weight
    sizes = dict(zip(step.after, shape, strict=True))
    names: list[Hashable] = [*step.before, *(a for a in step.after if a not in step.before)]
    fresh: Sequence[Index] = [
        new_index("inner", (step.outputs, step.after.index(a)), sizes[a])
        for a in names[len(step.before) :]
    ]
    network = network.with_indices([*network.indices, *fresh])
    if weight is not None and weight.samples is not None:
        at = _AXES + names.index(step.labels[weight.samples.axis])
        network = network.refined(at, weight.samples.inner)
    index_of = dict(zip(names, network.indices[_AXES:], strict=True))
    if weight is not None:
        axes = [index_of.get(label, ()) for label in step.labels]
        if weight.samples is not None:
            outer, inner = cut(axes[weight.samples.axis], weight.samples.inner)
            axes[weight.samples.axis] = outer + network.indices[0] + inner
        network = network.times(Factor(weight.constant, tuple(axes)))
    return network.with_indices([*network.indices[:_AXES], *(index_of[a] for a in step.after)])
