"""How each tensor differs from the base's."""

from enum import Enum, auto
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from derivant._cli.inputs import UsageError
from derivant._cli.svd.checkpoints import FLOATING, StoredTensor
from derivant._cli.svd.pairs import TensorPair
from derivant._ir.specs import wide_dtype

_WIDENED_AT_A_TIME = 2**15


class ChangeKind(Enum):
    NONE = auto()
    ROUNDING = auto()
    """The tuned tensor is the base's, rounded to a narrower dtype."""
    VALUES = auto()
    GROWN = auto()
    """It has more rows, as an embedding has after tokens were added."""
    NEW = auto()
    """The base has nothing that could be subtracted from it."""
    MISSING = auto()
    QUANTIZED = auto()


class Change(NamedTuple):
    pair: TensorPair
    kind: ChangeKind

    @property
    def name(self) -> str:
        return self.pair.name

    @property
    def tuned(self) -> StoredTensor:
        assert self.pair.tuned is not None
        return self.pair.tuned

    @property
    def subtracted(self) -> StoredTensor | None:
        return None if self.kind is ChangeKind.NEW else self.pair.base

    @property
    def compared(self) -> StoredTensor:
        """The tensor whose shape the difference has."""
        return self.subtracted or self.tuned

    @property
    def dtype(self) -> str:
        """That of the difference. In half precision, it would be rounded a second time."""
        stored = {FLOATING[tensor.dtype] for tensor in (self.tuned, self.compared)}
        return np.result_type(np.float32, *(stored - {"bfloat16"})).name

    def _difference(self, rows: slice) -> Any:
        base = self.subtracted and self.subtracted.read(rows)
        return _subtract(self.tuned.read(rows), base, self.dtype)

    def matrix(self) -> Any:
        """The difference in the rows that both have, or the tensor itself if it is new."""
        matrix = np.empty(self.compared.matrix_shape, self.dtype)
        for rows in self.compared.row_blocks():
            matrix[rows] = self._difference(rows)
        return matrix

    def norm(self) -> float:
        """That of `matrix`. A count or an index has none that could be set beside a weight's."""
        if self.kind in (ChangeKind.MISSING, ChangeKind.QUANTIZED) or not self.tuned.is_floating:
            return 0.0
        return hypot(*map(frobenius_norm, map(self._difference, self.compared.row_blocks())))

    def has_nan_in_new_rows(self) -> bool:
        """An infinity there may be a mask's."""
        if self.kind not in (ChangeKind.NEW, ChangeKind.GROWN) or not self.tuned.is_floating:
            return False
        blocks = self.tuned.row_blocks(self.subtracted.shape[0] if self.subtracted else 0)
        return any(np.isnan(self.tuned.read(rows)).any() for rows in blocks)

    def not_finite(self) -> UsageError:
        holder = "or the base's tensor holds" if self.subtracted else "holds"
        problem = f"{self.name!r} {holder} NaN or infinity"
        return UsageError(f"{problem}: repair it, or leave it out with --skip")


def _subtract(tuned: Any, base: Any, dtype: str) -> Any:
    tuned = tuned.astype(dtype, copy=False)
    if base is None:
        return tuned
    base = base.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        difference = tuned - base
    if not np.isfinite(difference).all():  # a mask's infinities are no change
        difference[(tuned == base) | (np.isnan(tuned) & np.isnan(base))] = 0
    return difference


def _kind_by_shape(pair: TensorPair) -> ChangeKind:
    """`VALUES` stands for all that only the values can tell apart."""
    tuned, base = pair.sources
    if tuned is None:
        return ChangeKind.MISSING
    if tuned.quantization or (base and base.quantization):
        return ChangeKind.QUANTIZED
    if base is None or tuned.is_floating != base.is_floating:
        return ChangeKind.NEW
    if tuned.shape == base.shape:
        return ChangeKind.VALUES
    has_more_rows = tuned.shape[1:] == base.shape[1:] and tuned.shape > base.shape
    is_grown = has_more_rows and base.is_matrix and base.is_floating
    return ChangeKind.GROWN if is_grown else ChangeKind.NEW


def compare(pair: TensorPair) -> Change:
    """Reads only as far as the first difference, which is nearly always in the first row."""
    change = Change(pair, _kind_by_shape(pair))
    if change.kind is not ChangeKind.VALUES:
        return change
    tuned, base = change.tuned, change.compared
    is_same = True
    is_rounded = tuned.is_floating and tuned.dtype != base.dtype and base.dtype != "C64"
    blocks = base.row_blocks()
    for rows in [slice(0, 1), *blocks] if blocks else ():
        ours, theirs = tuned.read(rows), base.read(rows)
        if tuned.is_floating:
            is_same = is_same and not _subtract(ours, theirs, change.dtype).any()
        else:
            is_same = np.array_equal(ours, theirs)
        with np.errstate(all="ignore"):
            is_rounded = is_rounded and np.array_equal(ours, theirs.astype(ours.dtype))
        if not (is_same or is_rounded):
            return change
    return Change(pair, ChangeKind.NONE if is_same else ChangeKind.ROUNDING)


def frobenius_norm(array: Any) -> float:
    """In double precision, widening only as much at a time as stays in the processor's cache."""
    entries, wide = array.reshape(-1), wide_dtype(array.dtype.name)
    starts = range(0, len(entries), _WIDENED_AT_A_TIME)
    with np.errstate(all="ignore"):
        parts = [np.linalg.norm(entries[i : i + _WIDENED_AT_A_TIME].astype(wide)) for i in starts]
    return hypot(*parts)
