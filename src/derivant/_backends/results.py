"""Finding the arrays in a result, waiting for them, and comparing two results."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from derivant import _backends
from derivant._ir.specs import epsilon

_NUMBERS = (np.ndarray, np.number, np.bool_, int, float, complex)
ROUNDINGS = 16
"""How many roundings of TF32 two ways of computing one result may differ by."""


def leaves(result: Any) -> Iterator[Any]:
    """The leaves of a result of either framework, in an order that does not depend on which."""
    if isinstance(result, Mapping):
        children = [result[key] for key in sorted(result, key=str)]
    elif isinstance(result, tuple | list):
        children = list(result)
    elif dataclasses.is_dataclass(result):
        fields = [field.name for field in dataclasses.fields(result)]
        children = [getattr(result, name) for name in fields if not name.startswith("_")]
    else:
        inside = _pytree_leaves(result)
        if inside is None:
            yield result
            return
        children = inside
    for child in children:
        yield from leaves(child)


def _pytree_leaves(result: Any) -> list[Any] | None:
    """`None` unless some framework knows `result` as a container."""
    for backend in _backends.imported():
        inside, _ = backend.flatten(result)
        if len(inside) != 1 or inside[0] is not result:
            return inside
    return None


class HostArray(NamedTuple):
    values: Any
    tolerance: float
    """The share of its largest entry by which rounding may change it. Zero for integers."""


def host_arrays(result: Any) -> list[HostArray]:
    """Copies, on the host, of the arrays and numbers in a result."""
    copies = []
    for leaf in leaves(result):
        owner = _backends.owner(leaf)
        if owner is not None or isinstance(leaf, _NUMBERS):
            values = np.array(leaf if owner is None else owner.to_numpy(leaf))
            dtype = str(getattr(leaf, "dtype", values.dtype)).removeprefix("torch.")
            tolerance = epsilon(dtype) ** 0.5 if values.dtype.kind in "fc" else 0.0
            if owner is not None and dtype in ("float32", "complex64"):
                rounding = owner.arrays([leaf]).product_epsilon(dtype, native=True)
                tolerance = max(tolerance, ROUNDINGS * rounding)
            copies.append(HostArray(values, tolerance))
    return copies


def disagreement(
    first: list[HostArray], second: list[HostArray], tolerance: float | None
) -> str | None:
    """How two results differ, if they do by more than `tolerance` of an array's largest entry."""
    if len(first) != len(second):
        return f"they return {len(first)} and {len(second)} arrays"
    for position, (a, b) in enumerate(zip(first, second, strict=True)):
        if difference := _difference(a, b, tolerance):
            which = f"array {position}" if len(first) > 1 else "the result"
            return f"{which} {difference}"
    return None


def _difference(first: HostArray, second: HostArray, tolerance: float | None) -> str | None:
    a, b = first.values, second.values
    if a.shape != b.shape:
        return f"has shapes {a.shape} and {b.shape}"
    rounding = max(first.tolerance, second.tolerance)
    if a.dtype.kind not in "biufc" or not rounding:
        if np.array_equal(a, b):
            return None
        return f"differs in {np.count_nonzero(a != b):,} of its entries"
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return "is NaN or infinite in different places"
    wide = np.result_type(a, b, np.float64)
    a, b = a[finite].astype(wide), b[finite].astype(wide)
    gap, scale = np.abs(a - b).max(initial=0), np.abs([a, b]).max(initial=0)
    allowed = rounding if tolerance is None else tolerance
    if gap > allowed * scale:
        return f"differs by {gap / scale:.2g} of its largest entry, and {allowed:.2g} is allowed"
    return None
