"""Between arrays and flat float64 vectors, in which a complex entry is two numbers."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from derivant._backends.check import CheckBackend
from derivant._check.differences import Vector
from derivant._ir.specs import Array, Shape, Spec, is_complex, wide_dtype

Direction: TypeAlias = dict[int, Vector]
"""A tangent vector for some of the inputs, by their positions. It is zero in the others."""


class Place(NamedTuple):
    """One real coordinate."""

    name: str
    indices: Shape
    imaginary: bool | None
    """`None` in a real array."""

    def __str__(self) -> str:
        entry = f"{self.name}{list(self.indices)}" if self.indices else self.name
        if self.imaginary is None:
            return entry
        return f"Im {entry}" if self.imaginary else f"Re {entry}"


class Coordinates:
    """The coordinates of a list of arrays, each of which is called a leaf.

    A `dual` vector is a cotangent or a gradient. In coordinates, every framework's gradient is the
    plain vector of partial derivatives.
    """

    def __init__(
        self,
        backend: CheckBackend,
        names: Sequence[str],
        specs: Sequence[Spec],
        like: Sequence[Array],
    ) -> None:
        self._backend, self._like = backend, like
        self.names, self.specs = names, specs
        self.sizes = [spec.size * (2 if is_complex(spec.dtype) else 1) for spec in specs]
        self.starts = np.cumsum([0, *self.sizes])
        self.size = int(self.starts[-1])

    def window(self, leaf: int) -> slice:
        """Where a leaf lies in the vector of all of them."""
        return slice(self.starts[leaf], self.starts[leaf + 1])

    def read(self, leaf: int, array: Array, *, dual: bool = False) -> Vector:
        dtype = wide_dtype(self.specs[leaf].dtype)
        values = np.ascontiguousarray(self._backend.core.to_numpy(array), dtype).reshape(-1)
        return (values.conj() if self._conjugated(leaf, dual) else values).view(np.float64)

    def write(self, leaf: int, vector: Vector, *, dual: bool = False) -> Array:
        spec = self.specs[leaf]
        values = self.values(leaf, vector, dual=dual)
        return self._backend.from_host(values, spec.dtype, self._like[leaf])

    def values(self, leaf: int, vector: Vector, *, dual: bool = False) -> Vector:
        """As a NumPy array of the leaf's shape."""
        shape, dtype = self.specs[leaf]
        values = np.ascontiguousarray(vector).view(wide_dtype(dtype))
        return (values.conj() if self._conjugated(leaf, dual) else values).reshape(shape)

    def _conjugated(self, leaf: int, dual: bool) -> bool:
        return dual and self._backend.conjugates and is_complex(self.specs[leaf].dtype)

    def join(self, arrays: Sequence[Array]) -> Vector:
        return np.concatenate([self.read(leaf, array) for leaf, array in enumerate(arrays)])

    def split(self, vector: Vector, *, dual: bool = False) -> list[Array]:
        leaves = range(len(self.specs))
        return [self.write(leaf, vector[self.window(leaf)], dual=dual) for leaf in leaves]

    def conjugate(self, leaf: int, vector: Vector) -> Vector:
        return self.values(leaf, vector).conj().reshape(-1).view(np.float64)

    def leaf_of(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position, "right")) - 1

    def place(self, leaf: int, position: int) -> Place:
        """`position` counts within the leaf."""
        shape, dtype = self.specs[leaf]
        entry, imaginary = position, None
        if is_complex(dtype):
            entry, imaginary = position // 2, position % 2 == 1
        index = tuple(map(int, np.unravel_index(entry, shape))) if shape else ()
        return Place(self.names[leaf], index, imaginary)

    def place_of(self, position: int) -> Place:
        """`position` counts through all the leaves."""
        leaf = self.leaf_of(position)
        return self.place(leaf, position - int(self.starts[leaf]))


def unit_vector(size: int, position: int, length: float = 1.0) -> Vector:
    vector = np.zeros(size)
    vector[position] = length
    return vector


def range_around(middle: int, size: int, most: int) -> range:
    """At most `most` positions below `size`, centred on `middle` where they can be."""
    start = max(0, min(middle - most // 2, size - most))
    return range(start, min(size, start + most))


def dot(gradients: Sequence[Vector], direction: Direction) -> float:
    return float(sum(gradients[leaf] @ vector for leaf, vector in direction.items()))
