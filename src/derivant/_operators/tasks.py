"""What is asked of the planner, and what a route offers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from derivant._engine.network import Network, Summand
from derivant._engine.passes import Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Spec
from derivant._operators.overhead import Overhead
from derivant._operators.routes.traits import Route
from derivant._operators.structure import Indices


class Kind(Enum):
    NORM = "squared norm"
    ROW_NORMS = "squared norm of each row"
    COLUMN_NORMS = "squared norm of each column"
    TRACE = "trace"
    DIAGONAL = "diagonal"
    GRAM = "Gram matrix"
    CENTRED_GRAM = "centred Gram matrix"
    """Takes the real and imaginary parts of the mean row, leaf by leaf, as extra slots."""
    DENSE = "dense matrix"
    COLUMNS = "block of columns"
    """Takes the columns' positions in their leaf as an extra slot."""
    PRODUCT = "product with a vector"
    """Takes the leaves of a real vector as extra slots."""
    SPARSE = "sparse matrix"
    """Its entries, in the order of the pattern."""
    LAPLACIAN = "Laplacian"
    """Of a forward graph. A row for it, then one for each direction of the gradient, if wanted."""


class Task(NamedTuple):
    kind: Kind
    transposed: bool = False
    leaf: int = 0
    width: int = 0
    """For `COLUMNS`: how many, all from the leaf `leaf`. For `SPARSE`: how many entries.

    For `LAPLACIAN`: the rows for the gradient, with padding.
    """
    indices: Indices | None = None
    weighted: bool = False
    """For `LAPLACIAN`: whether it takes a weight for each direction as an extra slot."""
    differentiated: bool = False
    """Whether the result is part of a training step, whose backward pass then counts too."""
    overhead: Overhead = Overhead()


class BlockTerm(NamedTuple):
    """Part of the block of the Jacobian at two leaves. Open: samples, rows and columns."""

    row: int
    column: int
    network: Network

    @property
    def is_plain(self) -> bool:
        """Whether a pass gives it, so that it is no product."""
        return len(self.network.factors) == len(self.network.blocks) == 1

    def transposed(self) -> "BlockTerm":
        samples, rows, columns = self.network.indices
        return BlockTerm(self.column, self.row, self.network.with_indices([samples, columns, rows]))


class Check(NamedTuple):
    """Something that a candidate takes for granted, and its numerical test."""

    claim: Reason
    test: Callable[[Sequence[Array], Pull], Array]


class Assembly(NamedTuple):
    """The quantity itself, from a route that does not write the Jacobian as terms."""

    summands: Sequence[Summand]
    total: Spec | None = None
    """What the summands add up to, if not to the result. `finish` then gives the result."""
    finish: Callable[[Array], Array] = lambda total: total
    scratch: int = 0
    """The bytes that `finish` needs."""


@dataclass(frozen=True)
class Candidate:
    route: Route
    method: str
    terms: Sequence[BlockTerm]
    checks: Sequence[Check] = ()
    notes: Sequence[Reason] = ()
    assembly: Assembly | None = None
    native: bool = False
    """Whether it runs the framework's own derivative, although its route does not always."""
    only_values: bool = False
    """Whether its result must not be differentiated."""
    by_layers: bool = False
    """Whether it runs the whole backward pass by choice. Its plan then blames no operation."""

    @property
    def is_expanded(self) -> bool:
        return self.route.expands and bool(self.terms)


class Rejection(NamedTuple):
    route: Route
    method: str
    reason: Reason

    @property
    def title(self) -> str:
        return f"{self.route.name}, {self.method}" if self.method else self.route.name
