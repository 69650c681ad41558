"""Rows of the analytic Jacobian, from any function from a cotangent to gradients."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from derivant._backends.check import CheckBackend
from derivant._check.differences import Vector
from derivant._ir.specs import Array, Spec


class MalformedError(Exception):
    """A rule's result is not like the array that it belongs to."""

    def __init__(self, kind: str, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.kind, self.name = kind, name


def require_alike(
    calculus: CheckBackend,
    noun: str,
    results: Sequence[Array],
    names: Sequence[str],
    specs: Sequence[Spec],
    devices: Sequence[str | None],
) -> None:
    """Check one gradient, or one tangent, against each array."""
    if len(results) != len(specs):
        raise MalformedError("size", f"there are {len(results)} {noun}s for {len(specs)} arrays")
    for result, name, spec, device in zip(results, names, specs, devices, strict=True):
        subject = f"the {noun} of {name}"
        if not calculus.core.owns(result):
            raise MalformedError("dtype", f"{subject} is a {type(result).__name__}", name)
        found = calculus.core.spec(result)
        for kind, has, wanted in (
            ("size", found.size, spec.size),
            ("shape", found.shape, spec.shape),
            ("dtype", found.dtype, spec.dtype),
            ("device", calculus.device(result), device),
        ):
            if has != wanted:
                has, wanted = (found.shape, spec.shape) if kind == "size" else (has, wanted)
                what = "shape" if kind == "size" else kind
                raise MalformedError(kind, f"{subject} has {what} {has}, not {wanted}", name)


def unit(size: int, position: int, length: float = 1.0) -> Vector:
    vector = np.zeros(size)
    vector[position] = length
    return vector


def around(middle: int, size: int, most: int) -> range:
    start = max(0, min(middle - most // 2, size - most))
    return range(start, min(size, start + most))


def analytic_rows(
    pull: Callable[[Vector], Sequence[Vector]], size: int, rows: Iterable[int]
) -> Iterable[Sequence[Vector]]:
    """For each of `rows`, out of `size`, its part in each input."""
    return (pull(unit(size, row)) for row in rows)


def combine(rows: Iterable[Sequence[Vector]]) -> list[Vector]:
    """A block of the Jacobian for each input."""
    return [np.stack(parts) for parts in zip(*rows, strict=True)]
