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
    if dtype.startswith("key<"):
        return 8 if dtype == "key<fry>" else 16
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


def wide_dtype(dtype: str) -> str:
    return "complex128" if is_complex(dtype) else "float64"


_FORMATS = {
    **dict.fromkeys(("float64", "complex128", "float128", "complex256"), (52, -1022)),
    "float32": (23, -126),
    "complex64": (23, -126),
    "tfloat32": (10, -126),
    "float16": (10, -24),
    "complex32": (10, -24),
    "bfloat16": (7, -126),
    "bfloat32": (7, -126),
}
"""Bits of fraction, and the exponent below which values may be flushed to zero."""
_EIGHT_BITS = (2, -6)
ROUNDED_FLOAT32 = frozenset({"tfloat32", "bfloat32"})
"""No array has these dtypes. They stand for float32 that products round to TF32 or bfloat16."""


def epsilon(*dtypes: str) -> float:
    """The spacing of numbers just above 1, in the coarsest of `dtypes`."""
    return 2.0 ** -min(_FORMATS.get(dtype, _EIGHT_BITS)[0] for dtype in ("float64", *dtypes))


def tiniest(*dtypes: str) -> float:
    return 2.0 ** max(_FORMATS.get(dtype, _EIGHT_BITS)[1] for dtype in ("float64", *dtypes))


def complex_dtype(real: str) -> str:
    return "complex128" if real == "float64" else "complex64"


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(axis: int, part: slice) -> tuple[slice, ...]:
    """The subscript that takes `part` of one axis, and all of every other."""
    return (slice(None),) * axis + (part,)


def squeezed(array: Any, first: int = 0) -> Any:
    """A NumPy array, with size 1 for each axis, from `first` on, along which it is constant."""
    for axis in range(first, array.ndim):
        if array.shape[axis] > 1:
            start = array[along(axis, slice(1))]
            last = array[along(axis, slice(-1, None))]
            if not array.strides[axis] or ((start == last).all() and (start == array).all()):
                array = start
    return array
