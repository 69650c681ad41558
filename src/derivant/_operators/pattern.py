"""The sparsity pattern of a Jacobian, cached by its structure and by any indices that it reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from derivant._backends.arrays import Arrays
from derivant._backends.devices import capacity
from derivant._engine.evaluate import compute_constants
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Shape, epsilon, is_real
from derivant._linear.constants import ancestry
from derivant._linear.program import Program
from derivant._linear.reach import Moves, Pairs
from derivant._linear.sparsity.detect import Detector, matrix_of, numbered_sources
from derivant._linear.sparsity.sets import Links, TooDenseError, Unions, empty, links
from derivant._linear.steps import Native, Step
from derivant._linear.work import totals
from derivant._operators.layout import Side
from derivant._operators.structure import Indices, Structure

SPARSE_ENOUGH = 0.25
_LEAST_WORK, _MOST_WORK, _MOST_ENTRIES = 2e6, 1e9, 1e8
_BYTES_PER_ENTRY = 64
_INDICES_KEPT = 4


class Entries(NamedTuple):
    """Positions in the Jacobian, sorted."""

    rows: Any
    columns: Any


@dataclass(frozen=True, eq=False)
class Pattern:
    matrix: Links
    """One sample's. A complex output has rows for its real part, and then for its imaginary."""
    rows: Any
    """The row of the Jacobian that each row of `matrix` belongs to."""
    units: Any
    """1 or 1j, for each row of `matrix`."""
    lost: Reason | None
    lacks_rule: bool
    """Whether nothing is known of what the step that is `lost` reads."""
    symmetric: bool
    """Whether both the matrix and this pattern of it are."""

    @property
    def density(self) -> float:
        return self.matrix.nnz / max(1, prod(self.matrix.shape))

    @cached_property
    def entries(self) -> Entries:
        if not self.matrix.nnz:
            return Entries(*self.matrix.nonzero())
        merge = links((self.rows, np.arange(len(self.rows))), (self.rows.max() + 1, len(self.rows)))
        merged = merge @ self.matrix
        merged.sort_indices()
        return Entries(*merged.nonzero())


@dataclass(eq=False)
class GivenPattern(Indices):
    """The user's pattern. It takes the place of the indices from which one would be detected."""

    positions: tuple[Any, Any]
    """The rows and columns, as they were given."""
    pattern: Pattern


def pattern_at(structure: Structure, rows: Any, columns: Any) -> Pattern:
    """Positions may repeat, in any order."""
    layout = structure.layout
    matrix = links((rows, columns), (layout.outputs.size, layout.inputs.size))
    symmetric = structure.symmetric and matrix.shape[0] == matrix.shape[1]
    symmetric = symmetric and not (matrix != matrix.T).nnz
    owners, units = _component_rows(layout.outputs)
    matrix = matrix[owners]
    matrix.sort_indices()
    return Pattern(matrix, owners, units, None, False, symmetric)


def pattern_of(structure: Structure, indices: Indices | None, *, patient: bool) -> Pattern | Reason:
    """Unless `patient`, a pattern that is too dense to save work is abandoned."""
    if isinstance(indices, GivenPattern):
        return indices.pattern
    memo = indices or structure
    return memo.remember(("pattern", patient), partial(_detect, structure, indices, patient))


def _detect(structure: Structure, indices: Indices | None, patient: bool) -> Pattern | Reason:
    program, layout = structure.program(structure.forward), structure.layout
    if isinstance(program, Reason):
        return program
    batched, (m, n) = layout.batch is not None, (layout.outputs.size, layout.inputs.size)
    if patient:
        work, most = float("inf"), capacity(structure.xp.device) / _BYTES_PER_ENTRY
    else:
        work = min(max(min(m, n) * totals(program)[1], _LEAST_WORK), _MOST_WORK)
        most = min(2 * SPARSE_ENOUGH * m * n, _MOST_ENTRIES)
    sources, sinks = layout.sides(structure.forward)
    seeds = numbered_sources([part.spec.shape for part in sources.components], batched)
    unions = Unions(work, most)
    detector = Detector(
        program, unions, partial(probe, structure.xp, indices.arrays if indices else {})
    )
    try:
        reached = zip(detector.run(seeds, patient=patient), sinks.components, strict=True)
        total = seeds[0].table.shape[1]
        filled = [sets or empty(part.spec.shape, total) for sets, part in reached]
        matrix = matrix_of(filled, unions, batched)
    except TooDenseError:
        matrix = None
    if detector.blind:
        structure.remember("blind", bool)
    lost = Reason("sparsity is lost at {op}", detector.lost.origin) if detector.lost else None
    if matrix is None:
        return lost or Reason("the pattern is too large")
    matrix = matrix if structure.forward else matrix.T.tocsr()
    if structure.symmetric:
        matrix = matrix.multiply(matrix.T).tocsr()
    matrix.sort_indices()
    rows, units = _component_rows(layout.outputs)
    return Pattern(matrix, rows, units, lost, _lacks_rule(detector.lost), structure.symmetric)


def _component_rows(outputs: Side) -> tuple[Any, Any]:
    """`Pattern.rows` and `Pattern.units`."""
    parts = outputs.components
    rows = [outputs.offsets[part.leaf] + np.arange(outputs.sizes[part.leaf]) for part in parts]
    units = np.repeat([part.unit for part in parts], list(map(len, rows)))
    return np.concatenate(rows), units


def _lacks_rule(step: Step | None) -> bool:
    return isinstance(step, Native) and step.axes is None and step.reach is None


def _index_slots(program: Program) -> Iterator[int]:
    for step in program.steps:
        if isinstance(step, Native) and isinstance(step.reach, Moves):
            read = ancestry(use.constant for use in step.uses)
            yield from (constant.slot for constant in read if constant.slot is not None)


def indices_of(structure: Structure, slots: Sequence[Array], *, needed: bool) -> Indices | None:
    """The values that gathers and scatters index by, as far as they are known now.

    Indices that change from call to call are data. They are given only where they are `needed`,
    because each new set costs a detection.
    """
    program = structure.program(structure.forward)
    seen: list[Indices] = structure.remember("indices", list)
    if isinstance(program, Reason) or not (needed or (structure.knows("blind") and len(seen) < 2)):
        return None
    if len(seen) == 1:
        before = seen[0].arrays
        if structure.xp.assume_equal([slots[slot] for slot in before], [*before.values()]):
            return seen[0]
    wanted = structure.remember("index slots", lambda: set(_index_slots(program)))
    known = {slot: structure.xp.known(slots[slot]) for slot in wanted}
    arrays = {slot: array for slot, array in known.items() if array is not None}
    if not arrays:
        return None
    for indices in seen:
        if indices.arrays.keys() == arrays.keys() and all(
            np.array_equal(array, indices.arrays[slot]) for slot, array in arrays.items()
        ):
            return indices
    new = Indices({slot: array.copy() for slot, array in arrays.items()})
    seen[:] = [new, *seen[: _INDICES_KEPT - 1]]
    return new if needed or len(seen) == 1 else None


def probe(
    xp: Arrays,
    slots: Mapping[int, Any],
    step: Native,
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
) -> list[Pairs] | None:
    """For each output, the entries of all inputs that it reads. `None` if that cannot be told."""
    read = {constant.slot for constant in ancestry(use.constant for use in step.uses)} - {None}
    if not read <= set(slots) or not all(map(is_real, step.input_dtypes + step.output_dtypes)):
        return None
    with xp.at_once():
        given: Any = slots
        constants = compute_constants(xp, step.uses, given)
        if (origins := _origins(xp, step, constants, inputs, outputs)) is not None:
            return [(np.flatnonzero(origin >= 0), origin[origin >= 0]) for origin in origins]
        if not step.transposable:
            return None
        # An output adds up several entries. Then each of those goes to one output only.
        if (targets := _origins(xp, step.transposed(), constants, outputs, inputs)) is None:
            return None
    target, pairs, start = np.concatenate(targets), [], 0
    for size in map(prod, outputs):
        entries = np.flatnonzero((target >= start) & (target < start + size))
        pairs.append((target[entries] - start, entries))
        start += size
    return pairs


def _origins(
    xp: Arrays,
    step: Native,
    constants: Sequence[Array],
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
) -> list[Any] | None:
    """For each entry of each output, the one entry of the inputs that it is, or -1."""
    sizes = list(map(prod, inputs))

    def run(values: Any) -> list[Any]:
        parts = zip(np.split(values, np.cumsum(sizes)[:-1]), inputs, step.input_dtypes, strict=True)
        arrays = [xp.cast(xp.asarray(x.astype("float32").reshape(s)), t) for x, s, t in parts]
        results = step.call(xp, arrays, constants, outputs)
        known: list[Any] = [xp.known(xp.cast(y, "float32")) for y in results]
        return [np.nan_to_num(y).ravel() for y in known]

    counts = run(np.ones(sum(sizes)))
    if not all(((count == 0) | (count == 1)).all() for count in counts):
        return None
    # A number goes through in digits that the narrowest dtype holds exactly.
    base = round(1 / epsilon("float32", *step.input_dtypes, *step.output_dtypes))
    origins, place = [count.astype("int64") - 1 for count in counts], 1
    while place < sum(sizes):
        for origin, digit in zip(origins, run(np.arange(sum(sizes)) // place % base), strict=True):
            origin += digit.astype("int64") * place
        place *= base
    return origins
