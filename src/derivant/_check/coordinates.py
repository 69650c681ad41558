"""Between arrays and flat float64 vectors, in which a complex entry is two numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from derivant._backends.check import CheckBackend
from derivant._check.differences import Vector
from derivant._ir.specs import Array, Shape, Spec, is_complex, wide_dtype


class Place(NamedTuple):
    """One real coordinate."""

    name: str
    indices: Shape
    imaginary: bool | None
    """`None` in a real array."""


class Coordinates:
    """Those of a list of arrays. A `dual` vector is a cotangent or a gradient.

    In coordinates, every framework's gradient is the plain vector of partial derivatives.
    """

    def __init__(
        self,
        calculus: CheckBackend,
        names: Sequence[str],
        specs: Sequence[Spec],
        like: Sequence[Array],
    ) -> None:
        self._calculus, self._like = calculus, like
        self.names, self.specs = names, specs
        self.sizes = [spec.size * (2 if is_complex(spec.dtype) else 1) for spec in specs]
        self.starts = np.cumsum([0, *self.sizes])
        self.size = int(self.starts[-1])

    def window(self, leaf: int) -> slice:
        return slice(self.starts[leaf], self.starts[leaf + 1])

    def read(self, leaf: int, array: Array, *, dual: bool = False) -> Vector:
        dtype = wide_dtype(self.specs[leaf].dtype)
        values = np.ascontiguousarray(self._calculus.core.to_numpy(array), dtype).reshape(-1)
        return (values.conj() if self._conjugated(leaf, dual) else values).view(np.float64)

    def write(self, leaf: int, vector: Vector, *, dual: bool = False) -> Array:
        spec = self.specs[leaf]
        values = self.values(leaf, vector, dual=dual)
        return self._calculus.from_host(values, spec.dtype, self._like[leaf])

    def values(self, leaf: int, vector: Vector, *, dual: bool = False) -> Vector:
        """As a NumPy array of the leaf's shape."""
        shape, dtype = self.specs[leaf]
        values = np.ascontiguousarray(vector).view(wide_dtype(dtype))
        return (values.conj() if self._conjugated(leaf, dual) else values).reshape(shape)

    def _conjugated(self, leaf: int, dual: bool) -> bool:
        return dual and self._calculus.conjugates and is_complex(self.specs[leaf].dtype)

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
        entry, part = divmod(position, 2) if is_complex(dtype) else (position, None)
        index = tuple(map(int, np.unravel_index(entry, shape))) if shape else ()
        return Place(self.names[leaf], index, None if part is None else bool(part))

    def place_of(self, position: int) -> Place:
        leaf = self.leaf_of(position)
        return self.place(leaf, position - int(self.starts[leaf]))
