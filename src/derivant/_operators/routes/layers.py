"""Per-sample gradients layer by layer: each is formed, or left as cotangents and activations.

The norm of Σₜ gₜ xₜᵀ is the sum of the entries of (g gᵀ) ∘ (x xᵀ). Those two Gram matrices are
cheaper than the gradient where a sample has few positions and the layer is wide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

from derivant._engine.network import MismatchError, Network, extent, new_index
from derivant._engine.passes import NumberedPass
from derivant._linear.layers import Layer, layers_of, with_products, with_stacked_products
from derivant._linear.program import Program
from derivant._linear.steps import Einsum, Native
from derivant._operators.replay import replayed
from derivant._operators.routes.contract import terms_from
from derivant._operators.routes.expand import MOST_TERMS, NoExpansionError, expand
from derivant._operators.routes.stream import streamed
from derivant._operators.routes.subprograms import Subprogram
from derivant._operators.tasks import BlockTerm, Kind, Task

_FLOPS_PER_ENTRY = 60
"""What it costs to write an entry of a large array, and to read it again."""
_FLOPS_TO_GUARD = 10
"""For each cotangent and activation: see `Recipe`."""


def sums_over_columns(task: Task) -> bool:
    """Whether the task needs only the products of rows with each other."""
    if task.transposed:
        return task.kind in (Kind.NORM, Kind.COLUMN_NORMS)
    return task.kind in (Kind.NORM, Kind.ROW_NORMS, Kind.GRAM, Kind.CENTRED_GRAM)


@dataclass(frozen=True)
class Layers:
    subprogram: Subprogram
    factored: Sequence[Layer | None]
    """For each sink, its layer if the gradient is not formed."""
    replay: NumberedPass | None = None
    """The backward pass by the framework's kernels, if it is to be run so."""

    @cached_property
    def frontier(self) -> list[int]:
        """The values that the backward pass gives: cotangents, and formed gradients."""
        values: list[int] = []
        for sink, layer in zip(self.subprogram.program.sinks, self.factored, strict=True):
            if layer is not None:
                values += layer.sources
            elif sink is not None:
                values.append(sink)
        return list(dict.fromkeys(values))

    @cached_property
    def tail(self) -> Program:
        """From the frontier to the gradients."""
        steps = [step for layer in self.factored if layer for step in layer.steps]
        return replace(self.subprogram.program, steps=steps, sources=tuple(self.frontier))

    @property
    def products(self) -> list[Einsum]:
        return [step for layer in self.factored if layer for step in layer.products]

    @cached_property
    def _body(self) -> Program:
        program = self.subprogram.program
        return program.between(program.sources, self.frontier)

    @cached_property
    def backward(self) -> NumberedPass:
        sizes = list(map(self._body.size, self.frontier))
        return self.replay or streamed(self.subprogram.ends.structure, self._body, sizes)

    def with_replay(self) -> "Layers | None":
        if self.subprogram.folded is None:
            return None
        structure, count = self.subprogram.ends.structure, extent(self.subprogram.samples)
        replay = replayed(structure, self._body, count)
        return None if replay is None else replace(self, replay=replay)

    def terms(self, backward: NumberedPass | None = None) -> list[BlockTerm]:
        return terms_from(self.subprogram, backward or self.backward, self.tail)


def by_layers(subprogram: Subprogram, *, summed: bool = False) -> Layers:
    """If the rows are also to be `summed`, a formed gradient serves for that too."""
    program = subprogram.program
    kernels = [step for step in program.steps if isinstance(step, Native) and step.as_product]

    def choose(kernels: Sequence[Native]) -> Layers:
        spelled = with_stacked_products(with_products(program, kernels))
        chosen = [
            layer
            if layer and _prefers_gram(subprogram, layer, summed) and _expands(spelled, sink, layer)
            else None
            for sink, layer in zip(spelled.sinks, layers_of(spelled), strict=True)
        ]
        return Layers(replace(subprogram, program=spelled), chosen)

    layers = choose(kernels)
    # Where a gradient is formed after all, its kernel does that best.
    made = {step.outputs[0] for step in layers.tail.steps}
    factored = [kernel for kernel in kernels if kernel.outputs[0] in made]
    return layers if len(factored) == len(kernels) else choose(factored)


def _prefers_gram(subprogram: Subprogram, layer: Layer, summed: bool) -> bool:
    """By the FLOPs for each row."""
    if len(layer.products) + len(layer.formed) > MOST_TERMS // 2:
        return False
    program = subprogram.program
    directions = program.size(program.sources[0])
    is_kernel = subprogram.ends.task.kind in (Kind.GRAM, Kind.CENTRED_GRAM)
    # The other rows that a row meets, and how many rows share each product of activations.
    others = extent(subprogram.samples) * directions if is_kernel else 1
    sharing = directions**2 if is_kernel else directions

    multiplying = forming = gram = 0.0
    for positions, groups, cotangents, activations, is_lookup in layer.sizes:
        entries = groups * cotangents * activations
        multiplying += 0 if is_lookup else 2 * positions * entries
        forming += entries * (_FLOPS_PER_ENTRY + 2 * others)
        gram += _FLOPS_TO_GUARD * positions * groups * (cotangents + activations * (not is_lookup))
    for a, b in combinations_with_replacement(layer.sizes, 2):
        activations = 0 if a.is_lookup or b.is_lookup else a.activations
        each = 2 * min(a.cotangents, b.cotangents) + 2 * activations / sharing + _FLOPS_PER_ENTRY
        gram += others * a.positions * b.positions * a.groups * each
    gram += multiplying * (summed + others * len(layer.formed))
    return gram < multiplying + forming


def _expands(program: Program, sink: int | None, layer: Layer) -> bool:
    sources = tuple(layer.sources)
    samples = new_index("samples", None, 2)
    seeds = {
        value: Network((samples, (), new_index("inner", value, program.size(value))))
        for value in sources
    }
    try:
        expand(replace(program, steps=layer.steps, sources=sources, sinks=(sink,)), seeds)
    except (NoExpansionError, MismatchError):
        return False
    return True
