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
        flattened = (backend.flatten(result)[0] for backend in _backends.imported())
        opened = next((xs for xs in flattened if len(xs) != 1 or xs[0] is not result), None)
        if opened is None:
            yield result
        children = opened or []
    for child in children:
        yield from leaves(child)


class Numbers(NamedTuple):
    values: Any
    tolerance: float
    """The share of its largest entry by which rounding may change it. Zero for integers."""


def numbers(result: Any) -> list[Numbers]:
    """Copies, on the host, of the arrays and numbers in a result."""
    collected = []
    for leaf in leaves(result):
        owner = _backends.owner(leaf)
        if owner is not None or isinstance(leaf, _NUMBERS):
            values = np.array(leaf if owner is None else owner.to_numpy(leaf))
            dtype = str(getattr(leaf, "dtype", values.dtype)).removeprefix("torch.")
            tolerance = epsilon(dtype) ** 0.5 if values.dtype.kind in "fc" else 0.0
            if owner is not None and dtype in ("float32", "complex64"):
                rounding = owner.arrays([leaf]).product_epsilon(dtype, native=True)
                tolerance = max(tolerance, ROUNDINGS * rounding)
            collected.append(Numbers(values, tolerance))
    return collected


def disagreement(first: list[Numbers], other: list[Numbers], tolerance: float | None) -> str | None:
    """How two results differ, if they do by more than `tolerance` of an array's largest entry."""
    if len(first) != len(other):
        return f"they return {len(first)} and {len(other)} arrays"
    for position, ((a, slack_a), (b, slack_b)) in enumerate(zip(first, other, strict=True)):
        which = f"array {position}" if len(first) > 1 else "the result"
        if a.shape != b.shape:
            return f"{which} has shapes {a.shape} and {b.shape}"
        if a.dtype.kind not in "biufc" or not (slack_a or slack_b):
            if not np.array_equal(a, b):
                return f"{which} differs in {np.count_nonzero(a != b):,} of its entries"
            continue
        finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return f"{which} is NaN or infinite in different places"
        wide = np.result_type(a, b, np.float64)
        a, b = a[finite].astype(wide), b[finite].astype(wide)
        gap, scale = np.abs(a - b).max(initial=0), np.abs([a, b]).max(initial=0)
        allowed = max(slack_a, slack_b) if tolerance is None else tolerance
        if gap > allowed * scale:
            share = f"{gap / scale:.2g} of its largest entry"
            return f"{which} differs by {share}, and {allowed:.2g} is allowed"
    return None
