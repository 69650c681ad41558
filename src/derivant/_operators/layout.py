"""How the leaves of x and f(x) make up the columns and rows of a Jacobian."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import NamedTuple

from derivant._ir.specs import Shape, Spec, complex_dtype, is_complex, working_dtype


class Component(NamedTuple):
    """A real array that the derivative takes or gives: `leaf` is the sum of `unit` times these."""

    leaf: int
    unit: complex
    spec: Spec


@dataclass(frozen=True)
class Side:
    """The floating leaves of x, or of f(x)."""

    specs: tuple[Spec, ...]
    batched: bool

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shape of each leaf for one sample."""
        return [spec.shape[1:] if self.batched else spec.shape for spec in self.specs]

    @cached_property
    def sizes(self) -> list[int]:
        return [prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def offsets(self) -> list[int]:
        return list(accumulate(self.sizes, initial=0))

    def window(self, leaf: int) -> slice:
        """Where a leaf's entries lie among all."""
        return slice(*self.offsets[leaf : leaf + 2])

    @cached_property
    def components(self) -> list[Component]:
        components = []
        for leaf, spec in enumerate(self.specs):
            if is_complex(spec.dtype):
                real = Spec(spec.shape, working_dtype(spec.dtype))
                components += [Component(leaf, 1, real), Component(leaf, 1j, real)]
            else:
                components.append(Component(leaf, 1, spec))
        return components


@dataclass(frozen=True)
class Layout:
    outputs: Side
    inputs: Side
    batch: int | None

    @cached_property
    def samples(self) -> int:
        return 1 if self.batch is None else self.batch

    @cached_property
    def is_empty(self) -> bool:
        return self.samples * self.outputs.size * self.inputs.size == 0

    @cached_property
    def real_dtype(self) -> str:
        return working_dtype(*(spec.dtype for spec in self.outputs.specs + self.inputs.specs))

    @cached_property
    def dtype(self) -> str:
        """The dtype of the Jacobian's entries."""
        if any(is_complex(spec.dtype) for spec in self.outputs.specs):
            return complex_dtype(self.real_dtype)
        return self.real_dtype

    def sides(self, transposed: bool) -> tuple[Side, Side]:
        """The rows and the columns; or, for a pass in forward mode, the sources and the sinks."""
        return (self.inputs, self.outputs) if transposed else (self.outputs, self.inputs)
