"""Each quantity as a sum of networks that hold the Jacobian's terms once or twice."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, product

from derivant._engine.lookups import with_lookups
from derivant._engine.network import Factor, MismatchError, Network, Summand, extent
from derivant._ir.specs import Spec, is_complex
from derivant._linear import constants
from derivant._linear.constants import Constant
from derivant._operators.layout import Layout
from derivant._operators.structure import Structure
from derivant._operators.tasks import BlockTerm, Candidate, Kind, Task

RESULT, MAGNITUDE = 0, 1
"""The totals: the quantity, and what its entries would be if no two paths cancelled."""

_SAMPLES, _ROWS, _COLUMNS, _COPY = 0, 1, 2, 3
_NORM_AXES = {Kind.NORM: [], Kind.ROW_NORMS: [_ROWS], Kind.COLUMN_NORMS: [_COLUMNS]}
GRAMS = (Kind.GRAM, Kind.CENTRED_GRAM)
QUADRATIC = (*_NORM_AXES, *GRAMS)


def result_spec(layout: Layout, task: Task) -> Spec:
    """With an axis for the samples, even if there is no batch."""
    m, n = (side.size for side in layout.sides(task.transposed))
    shapes = {
        **dict.fromkeys([Kind.NORM, Kind.TRACE], ()),
        **dict.fromkeys([Kind.ROW_NORMS, Kind.PRODUCT], (m,)),
        **dict.fromkeys([Kind.COLUMN_NORMS, Kind.DIAGONAL], (n,)),
        **dict.fromkeys(GRAMS, (m, m)),
        Kind.DENSE: (m, n),
        Kind.COLUMNS: (m, task.width),
        Kind.SPARSE: (task.width,),
        Kind.LAPLACIAN: (1 + task.width, m),
    }
    dtype = layout.real_dtype if task.kind in _NORM_AXES else layout.dtype
    return Spec((layout.samples, *shapes[task.kind]), dtype)


def summands_of(structure: Structure, task: Task, candidate: Candidate) -> Sequence[Summand]:
    if candidate.assembly is not None:
        return candidate.assembly.summands
    return Quantity(structure, task, candidate.route.expands).summands(candidate.terms)


@dataclass(frozen=True)
class Quantity:
    structure: Structure
    task: Task
    expanded: bool
    """Whether terms are products, whose Gram forms can cancel, and not plain blocks."""

    def summands(self, terms: Sequence[BlockTerm]) -> list[Summand]:
        kind = self.task.kind
        terms = [term.transposed() if self.task.transposed else term for term in terms]
        if kind is Kind.CENTRED_GRAM and not self.expanded:
            terms = [centred for term in terms for centred in self._centred(term)]
        if kind in _NORM_AXES:
            summands = self._norms(terms)
        elif kind in GRAMS:
            summands = self._gram(terms)
        else:
            summands = (summand for term in terms for summand in self._linear(term))
        return [*summands, *map(self._magnitude, self._may_cancel(terms))]

    def _may_cancel(self, terms: Sequence[BlockTerm]) -> list[BlockTerm]:
        """All but plain blocks that are alone at their leaves. Centring can cancel any."""
        if not self.expanded or self.task.kind not in QUADRATIC:
            return []
        return [
            term
            for group in _grouped(terms, lambda term: (term.row, term.column))
            for term in group
            if len(group) > 1 or not term.is_plain or self.task.kind is Kind.CENTRED_GRAM
        ]

    def _offsets(self, term: BlockTerm) -> tuple[int, int, int]:
        rows, columns = self.structure.layout.sides(self.task.transposed)
        return 0, rows.offsets[term.row], columns.offsets[term.column]

    def _extra(self, position: int, term: BlockTerm) -> Factor:
        """An extra slot that holds a vector over the samples and columns of `term`."""
        axes = term.network.indices[_SAMPLES], term.network.indices[_COLUMNS]
        slot = self.structure.slot_count + position
        return Factor(
            Constant(tuple(map(extent, axes)), self.structure.dtype, slot, view=True), axes
        )

    def _summand(
        self, network: Network, kept: Sequence[int], offsets: Sequence[int], total: int = RESULT
    ) -> Summand:
        """Sum all but the open indices `kept`. An identity between those becomes a factor."""
        indices, seen = [], set()
        for axis, position in enumerate([_SAMPLES, *kept]):
            index = []
            for label in network.indices[position]:
                if label in seen:
                    twin = label._replace(name=(label.name, "twin", axis))
                    size, dtype = label.size, self.structure.dtype
                    identity = constants.shifted_identity(size, size, 0, dtype)
                    network, label = network.times(Factor(identity, ((label,), (twin,)))), twin
                seen.add(label)
                index.append(label)
            indices.append(tuple(index))
        network = with_lookups(network.with_indices(indices))
        return Summand(network, total, (0, *(offsets[i] for i in kept)))

    def _linear(self, term: BlockTerm) -> Iterator[Summand]:
        kind, network, offsets = self.task.kind, term.network, self._offsets(term)
        if kind is Kind.DENSE:
            yield self._summand(network, [_ROWS, _COLUMNS], offsets)
        elif kind is Kind.COLUMNS:
            yield self._summand(network, [_ROWS, _COLUMNS], (*offsets[:2], 0))
        elif kind is Kind.PRODUCT:
            yield self._summand(network.times(self._extra(term.column, term)), [_ROWS], offsets)
        elif (diagonal := self._diagonal(network, offsets[_ROWS] - offsets[_COLUMNS])) is not None:
            yield self._summand(diagonal, [_COLUMNS] if kind is Kind.DIAGONAL else [], offsets)

    def _diagonal(self, network: Network, shift: int) -> Network | None:
        """The entries of a block whose column is their row plus `shift`."""
        _, rows, columns = network.indices
        m, n = extent(rows), extent(columns)
        if not -m < shift < n:
            return None
        if shift == 0 and m == n:
            try:
                joined = network.joined(_ROWS, _COLUMNS)
            except MismatchError:
                pass
            else:
                # A pass gives all entries of each direction, so the two cannot share a label.
                if all(set(f.axes[2]).isdisjoint(f.axes[0] + f.axes[1]) for f in joined.blocks):
                    return joined
        mask = constants.shifted_identity(m, n, shift, self.structure.dtype)
        return network.times(Factor(mask, (rows, columns)))

    def _norms(self, terms: Sequence[BlockTerm]) -> Iterator[Summand]:
        for group in _grouped(terms, lambda term: (term.row, term.column)):
            for a, b in combinations_with_replacement(group, 2):
                network = _pair(a, b, _ROWS, _COLUMNS)
                scale = network.scale.real * (1 if a is b else 2)
                if scale:
                    kept = _NORM_AXES[self.task.kind]
                    yield self._summand(replace(network, scale=scale), kept, self._offsets(a))

    def _gram(self, terms: Sequence[BlockTerm]) -> Iterator[Summand]:
        for group in _grouped(terms, lambda term: term.column):
            for a, b in product(group, repeat=2):
                offsets = self._offsets(a) + self._offsets(b)
                yield self._summand(_pair(a, b, _COLUMNS), [_ROWS, _COPY + _ROWS], offsets)

    def _magnitude(self, term: BlockTerm) -> Summand:
        squares = tuple(replace(factor, squared=True) for factor in term.network.factors)
        network = Network(term.network.indices, squares, abs(term.network.scale) ** 2)
        kept = _NORM_AXES.get(self.task.kind, [_ROWS])
        return self._summand(network, kept, self._offsets(term), MAGNITUDE)

    def _centred(self, term: BlockTerm) -> Iterator[BlockTerm]:
        """Subtract the mean row from a plain block, before it is multiplied and can cancel."""
        network, layout = term.network, self.structure.layout
        (block,) = network.factors
        real_part, imaginary_part = 2 * term.column, 2 * term.column + 1
        mean = self._extra(imaginary_part if network.scale == 1j else real_part, term)
        yield term._replace(network=replace(network, factors=(replace(block, minus=mean),)))
        real_rows = not self.task.transposed and not is_complex(
            layout.outputs.specs[term.row].dtype
        )
        if real_rows and is_complex(layout.dtype):
            imaginary = self._extra(imaginary_part, term)
            yield term._replace(network=Network(network.indices, (imaginary,), -1j))


def _grouped(
    terms: Sequence[BlockTerm], key: Callable[[BlockTerm], Hashable]
) -> list[list[BlockTerm]]:
    groups = defaultdict(list)
    for term in terms:
        groups[key(term)].append(term)
    return list(groups.values())


def _pair(a: BlockTerm, b: BlockTerm, *shared: int) -> Network:
    """One term times the conjugate of another, over the same samples and `shared` indices."""
    network = a.network.beside(replace(b.network, scale=b.network.scale.conjugate()), "copy")
    for position in (_SAMPLES, *shared):
        network = network.joined(position, _COPY + position)
    return network
