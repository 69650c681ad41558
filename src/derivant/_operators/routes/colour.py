"""The colour route: columns with no row in common share one product, and so do such rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from derivant._engine.network import Block, Factor, Index, Network, Summand, new_index
from derivant._engine.passes import DensePass, NumberedPass, Pass, Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Shape, Spec, complex_dtype, is_complex, itemsize
from derivant._linear.constants import counting, fixed
from derivant._linear.program import Program
from derivant._linear.sparsity.colouring import Cover, Part, cover
from derivant._linear.steps import Use
from derivant._operators.dense_passes import native_pass, per_sample_pass
from derivant._operators.pattern import SPARSE_ENOUGH, GivenPattern, Pattern, pattern_of
from derivant._operators.quantities import RESULT
from derivant._operators.routes.traits import COLOUR, LOOP
from derivant._operators.structure import Structure
from derivant._operators.tasks import Assembly, Candidate, Kind, Rejection, Task
from derivant._util.text import counted

_NORMS = (Kind.NORM, Kind.ROW_NORMS, Kind.COLUMN_NORMS)
_KINDS = (*_NORMS, Kind.TRACE, Kind.DIAGONAL, Kind.DENSE, Kind.SPARSE)
_MOST_FOLDED = 2**20
"""Seeds this small are constants, so that a compiler does the linear part of f ahead of time."""
_FEW_DIRECTIONS = 16
_FEW_SECONDS = 1e-3
"""With fewer directions, or a rival that takes less time, no pattern is looked for."""


def candidates(
    structure: Structure, task: Task, rival: float | None, *, natively: bool = False
) -> Iterator[Candidate | Rejection]:
    """`rival` is the time of the best other route, or `None` if there is none.

    `natively` asks for what a sparse matrix falls back to: the framework's own derivative.
    With a given pattern and no program, the caller has to test that the backward pass is linear.
    """
    layout, patient = structure.layout, rival is None or task.kind is Kind.SPARSE
    directions = min(layout.outputs.size, layout.inputs.size)
    if task.kind not in _KINDS or layout.is_empty:
        return
    has_program = not isinstance(structure.lowered, Reason)
    if isinstance(structure.lowered, Reason) and not isinstance(task.indices, GivenPattern):
        yield Rejection(COLOUR, "", structure.lowered)
        return
    if rival is not None and not patient and (rival < _FEW_SECONDS or directions < _FEW_DIRECTIONS):
        yield Rejection(COLOUR, "", Reason("the problem is too small to look for a pattern"))
        return
    pattern = pattern_of(structure, task.indices, patient=patient)
    if isinstance(pattern, Reason):
        yield Rejection(COLOUR, "", pattern)
        return
    recorded = structure.forward
    modes = [recorded]
    if not natively and isinstance(structure.program(not recorded), Program):
        modes.append(not recorded)
    most = float("inf") if patient else 2 * SPARSE_ENOUGH * directions
    covering = (task.indices or structure).remember(
        ("cover", patient, natively),
        partial(cover, pattern.matrix, modes, pattern.symmetric, most),
    )
    if isinstance(covering, int):
        lost = pattern.lost or Reason("the pattern is full")
        text = f"it needs at least {covering:,} products of {directions:,}: {lost.text}"
        yield Rejection(COLOUR, "", lost._replace(text=text))
        return
    # Where it is compiled, the framework's derivative costs no more, and needs no guard.
    unguarded = (
        structure.discards and structure.pure and [p.forward for p in covering.parts] == [recorded]
    )
    candidate = _ColourAssembler(
        structure, task, pattern, covering, natively or unguarded or not has_program
    ).candidate()
    yield replace(candidate, route=LOOP) if natively else candidate


@dataclass(frozen=True)
class _ColourAssembler:
    structure: Structure
    task: Task
    pattern: Pattern
    cover: Cover
    native: bool
    """Whether the products are the framework's own."""

    def candidate(self) -> Candidate:
        names = {True: "columns in forward mode", False: "rows in reverse mode"}
        parts = [part for part in self.cover.parts if part.products]
        method = " and ".join(
            f"{counted(p.products, 'colour')} of {names[p.forward]}" for p in parts
        )
        if self.cover.mirrored:
            method += ", mirrored by symmetry"
        share = f"{100 * self.pattern.density:.2g}% of the matrix"
        notes = [Reason(f"the pattern has {self.pattern.matrix.nnz:,} entries, {share}")]
        if self.pattern.lost and self.pattern.density > SPARSE_ENOUGH:
            notes.append(self.pattern.lost)
        direct = self.task.kind is Kind.NORM or all(part.forward == self._by_rows for part in parts)
        if self.task.kind in _NORMS and direct and not self.cover.mirrored:
            assembly = Assembly([summand for part in parts for summand in self._norms(part)])
        else:
            assembly = self._stored()
        return Candidate(COLOUR, method or "no products", [], (), notes, assembly, self.native)

    @property
    def _by_rows(self) -> bool:
        """Whether norms are wanted for the rows of the Jacobian before it is transposed."""
        return (self.task.kind is Kind.ROW_NORMS) != self.task.transposed

    @property
    def _samples(self) -> Index:
        return new_index("samples", None, self.structure.layout.samples)

    def _derivative(self, part: Part) -> DensePass:
        if self.native:
            return native_pass(self.structure)
        return per_sample_pass(self.structure, part.forward)

    def _pass(
        self, part: Part, table: Any, finish: Callable[[Array, Array, Sequence[Array]], list[Array]]
    ) -> NumberedPass:
        """The products of `part`, given to `finish(which, table, blocks)`."""
        xp, dtype, derivative = self.structure.xp, self.structure.dtype, self._derivative(part)
        sources = self.structure.layout.sides(part.forward)[0]
        ends = np.cumsum([0, *(sources.sizes[each.leaf] for each in sources.components)]).tolist()

        def run(pull: Pull, samples: int, which: Array, constants: Sequence[Array]) -> list[Array]:
            colours, table, *rest = constants
            small = xp.device.fuses and len(which) * len(colours) <= _MOST_FOLDED
            if small and len(which) == part.products:
                marks = xp.asarray((np.arange(len(which))[:, None] == part.colours).astype(dtype))
            else:
                marks = xp.cast(which[:, None] == colours, dtype)
            seeds = [marks[None, :, start:stop] for start, stop in pairwise(ends)]
            return finish(which, table, derivative.run(pull, samples, seeds, rest))

        uses = Use(fixed(part.colours)), Use(fixed(table)), *derivative.uses
        work = derivative.work.with_results(len(part.owned))
        return Pass(run, uses, work, derivative.divisible, derivative.pure)

    def _norms(self, part: Part) -> Iterator[Summand]:
        """Each product holds whole entries, so their squares add up without being put in place."""
        xp, sinks = self.structure.xp, self.structure.layout.sides(part.forward)[1]
        sizes = [sinks.sizes[each.leaf] for each in sinks.components]
        starts = np.cumsum([0, *sizes]).tolist()

        def masked(which: Array, owned: Array, blocks: Sequence[Array]) -> list[Array]:
            windows = zip(blocks, starts, sizes, strict=False)
            return [xp.where(owned[start : start + size], y, 0) for y, start, size in windows]

        def unmasked(which: Array, owned: Array, blocks: Sequence[Array]) -> list[Array]:
            return list(blocks)

        products = self._pass(part, part.owned, unmasked if part.owned.all() else masked)
        colours = new_index("colours", part.forward, part.products)
        numbers = counting(part.products)
        for sink, (each, size) in enumerate(zip(sinks.components, sizes, strict=True)):
            entries = new_index("inner", sink, size)
            block = Factor(Block(products, numbers, sink), (self._samples, colours, entries))
            if size and self.task.kind is Kind.NORM:
                yield Summand(Network((self._samples,), (block, block)), RESULT, (0,))
            elif size:
                network = Network((self._samples, entries), (block, block))
                yield Summand(network, RESULT, (0, sinks.offsets[each.leaf]))

    def _stored(self) -> Assembly:
        """The products are kept, and the entries that are wanted are then read out of them."""
        structure, pattern = self.structure, self.pattern
        rows, columns = pattern.matrix.nonzero()
        if self.task.kind in (Kind.TRACE, Kind.DIAGONAL):
            diagonal = pattern.rows[rows] == columns
            rows, columns = rows[diagonal], columns[diagonal]
        owner, colour, sink = self.cover.locate(rows, columns)
        summands, places, size = [], np.zeros(len(rows), int), 0
        for number, part in enumerate(self.cover.parts):
            if (own := owner == number).any():
                summand, local, length = self._kept(part, colour[own], sink[own], size)
                summands.append(summand)
                places[own], size = size + local, size + length
        samples = structure.layout.samples
        read = self._reader(places, pattern.rows[rows], columns, pattern.units[rows])
        # The entries and their places, both twice for an outer gradient.
        scratch = 2 * len(rows) * (samples * itemsize(structure.layout.dtype) + 8)
        return Assembly(summands, Spec((samples, size), structure.dtype), read, scratch)

    def _kept(self, part: Part, colour: Any, sink: Any, offset: int) -> tuple[Summand, Any, int]:
        """A summand that stores the products, the place of each entry in it, and its length."""
        xp, width = self.structure.xp, len(part.owned)
        counts = np.bincount(colour, minlength=part.products)
        packed = 2 * counts.max() <= width
        table = np.zeros((part.products, counts.max() if packed else 0), int)
        if packed:
            order, rank = np.argsort(colour, kind="stable"), np.zeros(len(colour), int)
            rank[order] = np.arange(len(colour)) - np.repeat(np.cumsum(counts) - counts, counts)
            table[colour, rank], sink = sink, rank

        def finish(which: Array, table: Array, blocks: Sequence[Array]) -> list[Array]:
            block = blocks[0] if len(blocks) == 1 else xp.concatenate(blocks, 2)
            return [block[:, xp.arange(0, len(which))[:, None], table[which]] if packed else block]

        length = table.shape[1] if packed else width
        colours, entries = (
            new_index("colours", offset, part.products),
            new_index("inner", 0, length),
        )
        products = Block(self._pass(part, table, finish), counting(part.products), 0)
        block = Factor(products, (self._samples, colours, entries))
        network = Network((self._samples, colours + entries), (block,))
        return Summand(network, RESULT, (0, offset)), colour * length + sink, part.products * length

    def _reader(self, places: Any, rows: Any, columns: Any, units: Any) -> Callable[[Array], Array]:
        """From the stored products to the quantity."""
        xp, layout, kind = self.structure.xp, self.structure.layout, self.task.kind
        m, n = layout.outputs.size, layout.inputs.size
        shape: Shape = ()
        targets = np.zeros_like(rows)
        if kind is Kind.SPARSE:
            wanted = self.pattern.entries
            keys = wanted.rows.astype("int64") * n + wanted.columns
            targets, shape = np.searchsorted(keys, rows.astype("int64") * n + columns), keys.shape
        elif kind is Kind.DENSE:
            shape = (n, m) if self.task.transposed else (m, n)
            position = (columns, rows) if self.task.transposed else (rows, columns)
            targets = np.ravel_multi_index(position, shape)
        elif kind not in (Kind.NORM, Kind.TRACE):
            by_rows = kind is not Kind.DIAGONAL and self._by_rows
            targets, shape = (rows, (m,)) if by_rows else (columns, (n,))
        size = int(np.prod(shape))
        in_order = np.array_equal(targets, np.arange(size))
        dtype = complex_dtype(self.structure.dtype)

        def read(stored: Array) -> Array:
            values = xp.take(stored, places, 1)
            if kind in _NORMS:
                values = values * values
            elif is_complex(layout.dtype):
                values = values * xp.asarray(units.astype(dtype))
            if not shape:
                return values.sum(1)
            values = values if in_order else xp.put(values, targets, 1, size)
            return values.reshape((layout.samples, *shape))

        return read
