"""Reading one-hot rows as the indices that they stand for, so that they are never formed."""

from dataclasses import replace
from typing import NamedTuple

from derivant._backends.arrays import Arrays
from derivant._engine.network import Block, Factor, Index, Label, Lookup, Network
from derivant._ir.specs import Array
from derivant._linear import constants
from derivant._linear.constants import Constant


def indices_of(factor: Factor) -> Factor | None:
    """For one-hot rows: their indices."""
    if not isinstance(factor.source, Constant) or factor.source.indices is None:
        return None
    return Factor(factor.source.indices, factor.axes[:-1])


def with_lookups(network: Network) -> Network:
    """Without the one-hot rows that are summed alone, with other such rows, or with a block."""
    factors = list(network.factors)
    open_labels = {label for index in network.indices for label in index}
    for position, rows in enumerate(network.factors):
        indices = indices_of(rows)
        if indices is None or factors[position] is not rows or len(rows.axes[-1]) != 1:
            continue
        (label,) = rows.axes[-1]
        readers = [i for i, other in enumerate(factors) if i != position and label in other.labels]
        if label in open_labels or len(readers) > 1:
            continue
        if readers:
            table = factors[readers[0]]
            if not _can_be_read(table, label):
                continue
            factors[readers[0]] = replace(table, lookup=Lookup(label, indices))
        factors[position] = _in_range(rows, indices)
    return replace(network, factors=tuple(factors))


def _can_be_read(table: Factor, label: Label) -> bool:
    """A loop never cuts the entries of a block, so every index finds its own."""
    if table.lookup is not None or table.squared or table.minus is not None:
        return False
    if isinstance(table.source, Block):
        return label in table.axes[-1]
    return indices_of(table) is not None and table.axes[-1] == (label,)


def _in_range(rows: Factor, indices: Factor) -> Factor:
    """The sum of each row."""
    assert isinstance(rows.source, Constant) and isinstance(indices.source, Constant)
    size, dtype = rows.source.shape[-1], rows.source.dtype
    marks = constants.pointwise(
        lambda xp, index: xp.cast(constants.in_range(index, size), dtype), dtype, indices.source
    )
    return Factor(marks, indices.axes)


class Alignment(NamedTuple):
    """The labels of the arrays of a lookup."""

    table: Index
    indices: Index
    label: Label
    result: Index
    dtype: str


def coincidences(xp: Arrays, alignment: Alignment, table: Array, indices: Array) -> Array:
    """The product of two sets of one-hot rows, from their indices."""
    first = _aligned(xp, table, alignment.table, alignment.result)
    second = _aligned(xp, indices, alignment.indices, alignment.result)
    return xp.cast(first == second, alignment.dtype)


def look_up(xp: Arrays, alignment: Alignment, table: Array, indices: Array) -> Array:
    """An index out of range reads the first entry. `_in_range` then masks it."""
    inside = constants.in_range(indices, alignment.label.size)
    indices = _aligned(xp, xp.where(inside, indices, 0), alignment.indices, alignment.result)
    positions = (
        indices
        if label == alignment.label
        else _aligned(xp, xp.arange(0, size), (label,), alignment.result)
        for label, size in zip(alignment.table, table.shape, strict=True)
    )
    return table[tuple(positions)]


def _aligned(xp: Arrays, array: Array, labels: Index, result: Index) -> Array:
    """With an axis for each label of `result`, of size 1 for those that it lacks."""
    sizes = dict(zip(labels, array.shape, strict=True))
    ordered = xp.permute(array, [labels.index(label) for label in result if label in sizes])
    return ordered.reshape(tuple(sizes.get(label, 1) for label in result))
