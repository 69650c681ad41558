"""How each tensor differs from the base's, measured a block of rows at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from derivant._cli.svd.checkpoints import FLOATING, StoredTensor
from derivant._cli.svd.pairs import TensorPair
from derivant._ir.specs import wide_dtype
from derivant._ragged.svd.api import shared_cores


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
    norm: float = 0.0
    """Of the difference in the rows that both have, or of the tensor if it is new."""
    is_finite: bool = True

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

    def matrix(self) -> Any:
        matrix = np.empty(self.compared.matrix_shape, self.dtype)
        for rows in self.compared.row_blocks():
            base = self.subtracted and self.subtracted.read(rows)
            matrix[rows] = _subtract(self.tuned.read(rows), base, self.dtype)
        return matrix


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


def measure(pairs: Sequence[TensorPair]) -> list[Change]:
    distinct = {pair.sources: pair for pair in pairs}
    with shared_cores(len(distinct)) as threads, ThreadPoolExecutor(threads, "derivant") as pool:
        changes = dict(zip(distinct, pool.map(_measured, distinct.values()), strict=True))
    return [changes[pair.sources]._replace(pair=pair) for pair in pairs]


def _measured(pair: TensorPair) -> Change:
    change = Change(pair, _kind_by_shape(pair))
    if change.kind in (ChangeKind.MISSING, ChangeKind.QUANTIZED):
        return change
    tuned, base = change.tuned, change.subtracted
    if not tuned.is_floating:  # a count or an index has no norm that could be set beside a weight's
        if base and all(np.array_equal(tuned.read(r), base.read(r)) for r in base.row_blocks()):
            return Change(pair, ChangeKind.NONE)
        return change
    norms, is_finite, is_same = [], True, True
    is_rounded = base is not None and tuned.dtype != base.dtype and base.dtype != "C64"
    for rows in change.compared.row_blocks():
        ours, theirs = tuned.read(rows), base and base.read(rows)
        difference = _subtract(ours, theirs, change.dtype)
        is_same = is_same and not difference.any()
        with np.errstate(all="ignore"):
            is_rounded = is_rounded and np.array_equal(ours, np.asarray(theirs, ours.dtype))
            norm = np.linalg.norm(difference.astype(wide_dtype(change.dtype)))
        if np.isfinite(norm):
            norms.append(float(norm))
        else:
            is_finite = False
    if change.kind is ChangeKind.VALUES and is_same:
        return Change(pair, ChangeKind.NONE)
    if change.kind is ChangeKind.VALUES and is_rounded:
        change = Change(pair, ChangeKind.ROUNDING)
    return change._replace(norm=hypot(*norms), is_finite=is_finite)
