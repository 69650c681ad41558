"""Tensor networks: products of factors, summed over the labels that no open index holds."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, TypeAlias

from derivant._engine.passes import NumberedPass
from derivant._linear.constants import Constant


class MismatchError(Exception):
    """Two ways of splitting one index have no common refinement, like 6×4 and 4×6."""


class Label(NamedTuple):
    """An index, or the digit of one that runs over the strides from `low` to `high`."""

    role: str
    """What the index counts, for plans: "samples", "rows", "columns" or "inner"."""
    name: Hashable
    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high // self.low


Index: TypeAlias = tuple[Label, ...]
"""The digits of an index, most significant first. Reshaping only regroups digits."""


def new_index(role: str, name: Hashable, size: int) -> Index:
    return (Label(role, name, 1, size),) if size != 1 else ()


def extent(index: Iterable[Label]) -> int:
    return prod(label.size for label in index)


def cut(index: Index, inner: int) -> tuple[Index, Index]:
    """The digits above and below a stride at which `index` has been refined."""
    position = next(i for i in range(len(index), -1, -1) if extent(index[i:]) == inner)
    return index[:position], index[position:]


class Block(NamedTuple):
    """One result of a pass. Its axes are samples, directions and entries."""

    of: NumberedPass
    numbers: Constant
    """The number of each direction."""
    result: int


@dataclass(frozen=True)
class Factor:
    source: Constant | Block
    axes: tuple[Index, ...]
    squared: bool = False
    minus: "Factor | None" = None
    """Subtracted from `source` before anything else is done."""
    lookup: "Lookup | None" = None
    """Set last of all, once no label will change."""

    @property
    def own_labels(self) -> Index:
        return tuple(label for index in self.axes for label in index)

    @property
    def labels(self) -> Index:
        if self.lookup is None:
            return self.own_labels
        both = dict.fromkeys(self.own_labels + self.lookup.indices.labels)
        return tuple(label for label in both if label != self.lookup.label)

    def mapped(self, change: Callable[[Index], Index]) -> "Factor":
        minus = self.minus and self.minus.mapped(change)
        return Factor(self.source, tuple(map(change, self.axes)), self.squared, minus)


class Lookup(NamedTuple):
    """A factor is read at `indices` along `label`, in place of a product with one-hot rows."""

    label: Label
    indices: Factor


@dataclass(frozen=True)
class Network:
    """`scale` times a product of real factors. A label in two open indices is an identity."""

    indices: tuple[Index, ...]
    factors: tuple[Factor, ...] = ()
    scale: complex = 1

    @property
    def blocks(self) -> list[Factor]:
        return [factor for factor in self.factors if isinstance(factor.source, Block)]

    def times(self, *factors: Factor) -> "Network":
        return replace(self, factors=self.factors + factors)

    def scaled(self, scale: complex) -> "Network":
        return replace(self, scale=self.scale * scale)

    def with_indices(self, indices: Sequence[Index]) -> "Network":
        """The network with other open indices: labels that they leave out are summed."""
        present = {label for factor in self.factors for label in factor.labels}.union(*indices)
        idle = {label for index in self.indices for label in index} - present
        return Network(tuple(indices), self.factors, self.scale * extent(idle))

    def beside(self, other: "Network", tag: Hashable) -> "Network":
        """The outer product, with the labels of `other` made distinct by `tag`."""
        other = other._mapped(lambda index: tuple(a._replace(name=(a.name, tag)) for a in index))
        factors = self.factors + other.factors
        return Network(self.indices + other.indices, factors, self.scale * other.scale)

    def refined(self, position: int, inner: int) -> "Network":
        """With a digit of an open index split, if need be, so that one ends at stride `inner`."""
        stride = 1
        for label in reversed(self.indices[position]):
            if stride < inner < stride * label.size:
                if inner % stride:
                    raise MismatchError
                return self._split(label, inner // stride)
            stride *= label.size
        return self

    def joined(self, first: int, second: int) -> "Network":
        """With two open indices of one extent made the same."""
        network = self
        while network.indices[first] != network.indices[second]:
            pairs = zip(network.indices[first][::-1], network.indices[second][::-1], strict=False)
            a, b = next((a, b) for a, b in pairs if a != b)
            if a.size == b.size:
                network = network._substituted(b, (a,))
            else:
                small, large = sorted((a, b), key=lambda label: label.size)
                network = network._split(large, small.size)
        return network

    def _split(self, label: Label, inner: int) -> "Network":
        if label.size % inner:
            raise MismatchError
        middle = label.low * inner
        return self._substituted(label, (label._replace(low=middle), label._replace(high=middle)))

    def _substituted(self, old: Label, new: Index) -> "Network":
        return self._mapped(
            lambda index: tuple(b for a in index for b in (new if a == old else (a,)))
        )

    def _mapped(self, change: Callable[[Index], Index]) -> "Network":
        factors = tuple(factor.mapped(change) for factor in self.factors)
        return Network(tuple(map(change, self.indices)), factors, self.scale)


class Summand(NamedTuple):
    """A network that is added to a window of a total. Its open indices are the total's axes."""

    network: Network
    total: int
    offsets: tuple[int, ...]
