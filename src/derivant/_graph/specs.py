"""Shapes and dtypes, named the same way for every framework."""

import re
from functools import cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


class Spec(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * itemsize(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@cache
def itemsize(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits.group()) // 8) if bits else 1


def is_real(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat")) and dtype != "float0"


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def is_inexact(dtype: str) -> bool:
    return is_real(dtype) or is_complex(dtype)


def working_dtype(*dtypes: str) -> str:
    """The real dtype, at least float32, that holds the precision of all of `dtypes`."""
    return "float64" if "float64" in dtypes or "complex128" in dtypes else "float32"


def complex_dtype(real: str) -> str:
    return "complex128" if real == "float64" else "complex64"


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
