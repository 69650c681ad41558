"""A sparsity pattern that the user gives: reading it, and noticing an entry that it misses."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np
from scipy.sparse import issparse

from derivant._backends.arrays import UnknownPositionsError
from derivant._ir.specs import Array, Spec, epsilon, is_inexact
from derivant._operators.matrix import Matrix, MemberCall
from derivant._operators.pattern import Entries, GivenPattern, pattern_at
from derivant._operators.products import product
from derivant._operators.structure import Structure
from derivant._util.errors import BadTypeError, BadValueError

_PATTERNS_KEPT = 4
_ROUNDINGS, _COARSE_ROUNDINGS, _NOISES = 32, 2, 8
_RESCALING = 0.7371
"""Any factor that changes how a product rounds."""


def read_pattern(matrix: Matrix, transposed: bool, sparse: Any, call: str) -> GivenPattern:
    """The same object for the same positions, so that its colouring and plans are found again."""
    structure = matrix.structure
    rows, columns = _positions(structure, transposed, sparse, call)
    if transposed:
        rows, columns = columns, rows
    seen: list[GivenPattern] = structure.remember("given patterns", list)
    for given in seen:
        if all(map(np.array_equal, given.positions, (rows, columns))):
            return given
    positions = np.array(rows), np.array(columns)
    given = GivenPattern({}, positions, pattern_at(structure, *positions))
    seen[:] = [given, *seen[: _PATTERNS_KEPT - 1]]
    return given


def _positions(structure: Structure, transposed: bool, sparse: Any, call: str) -> tuple[Any, Any]:
    layout = structure.layout
    shape = tuple(side.size for side in layout.sides(transposed))
    shapes = [shape] if layout.batch is None else [(layout.batch, *shape), shape]
    if hasattr(sparse, "shape") and tuple(sparse.shape) not in shapes:
        raise BadValueError._at(
            call,
            f"pattern has shape {tuple(sparse.shape)}, but the matrix has shape {shapes[0]}",
            f"give a sparse matrix of shape {' or '.join(map(str, shapes))}.",
        )
    try:
        positions = sparse.tocoo().coords[-2:] if issparse(sparse) else None
        positions = positions or structure.xp.stored_positions(sparse)
    except UnknownPositionsError:
        raise BadTypeError._at(
            call,
            "the indices of pattern are traced, and colouring needs their values",
            "close over the pattern, in place of passing it as an argument of jit or vmap.",
        ) from None
    if positions is None:
        raise BadTypeError._at(
            call,
            f"pattern is a {type(sparse).__name__}, not a sparse matrix of f's framework or SciPy",
            "give an earlier J.sparse(), or for a dense mask scipy.sparse.coo_array(mask).",
        )
    return positions


def verified(matrix: Matrix, given: GivenPattern, values: Array, call: str) -> Array:
    """The values at the pattern's entries. Raises if the matrix has others."""
    structure, xp = matrix.structure, matrix.xp
    if structure.layout.is_empty:
        return values
    fixed = matrix.at(list(map(xp.stop_gradient, matrix.linearization.slots)))
    transposed = not structure.forward
    side = structure.layout.sides(transposed)[1]

    def times(vectors: Array) -> Array:
        leaves = [vectors[:, side.window(leaf)] for leaf in range(len(side.specs))]
        request = MemberCall(call, progress=False)
        return product(fixed, transposed, leaves, request, differentiated=True)

    with xp.no_graph():
        missed = _missed(structure, given.pattern.entries, xp.stop_gradient(values), times)
    xp.require(missed, partial(_wrong_pattern, call))
    # Under `jit` the error may arrive after the result has been used.
    return xp.where(missed > 0, float("nan"), values)


def _missed(
    structure: Structure, entries: Entries, values: Array, times: Callable[[Array], Array]
) -> Array:
    """About the size of the largest entry that the pattern misses, or else 0.

    A random product is compared with that of the stored entries. The sink that agrees worst is then
    seeded only from outside its pattern, which shows a miss however small that sink's entries are.
    """
    xp, real, samples = structure.xp, structure.dtype, structure.layout.samples
    sinks, sources = entries if structure.forward else entries[::-1]
    width, height = (side.size for side in structure.layout.sides(structure.forward))

    def finite(sizes: Array) -> Array:
        return xp.where(sizes < inf, sizes, 0)

    def peak(sizes: Array) -> Array:
        return xp.largest(finite(sizes), 1)[:, None]

    # No weight is near zero, which would hide its source's entries.
    noise = xp.noise(Spec((samples, width), real), 0)
    weights = noise / 2 + xp.cast(xp.where(noise < 0, -1, 1), real)
    terms = values * xp.take(weights, sources, 1)
    stored, size = xp.put(terms, sinks, 1, height), xp.put(abs(terms), sinks, 1, height)
    actual = times(weights)
    gap = abs(actual - stored)
    # Terms may cancel inside the derivative, so its rounding is measured.
    measured = peak(abs(times(_RESCALING * weights) / _RESCALING - actual))
    rounding = max(_ROUNDINGS * epsilon(real), _COARSE_ROUNDINGS * _coarsest_epsilon(structure))
    allowed = rounding * (size + peak(abs(actual))) + _NOISES * measured
    missed = xp.where(gap > allowed, gap, 0)
    missed = xp.where((size < inf) & ~(gap < inf), inf, missed)

    share = finite(gap / (gap + size))
    worst = share == peak(share)
    listed = xp.put(xp.take(xp.cast(worst, real), sinks, 1), sources, 1, width) > 0
    outside = finite(abs(times(xp.where(listed, 0, weights))))
    unlisted = xp.where(worst & (outside > _ROUNDINGS * epsilon(real) * size), outside, 0)
    return xp.concatenate([missed, unlisted], 1).max()


def _coarsest_epsilon(structure: Structure) -> float:
    layout, derivative = structure.layout, structure.derivative
    specs: Sequence[Spec] = [*layout.inputs.specs, *layout.outputs.specs]
    if derivative is not None:
        specs = [*specs, *derivative.graph.specs]
    return epsilon(*{spec.dtype for spec in specs if is_inexact(spec.dtype)})


def _wrong_pattern(call: str, size: float) -> Exception:
    entry = f"of about {size:.2g}" if size < inf else "that is not finite"
    return BadValueError._at(
        call,
        f"the matrix has an entry {entry} outside the pattern that was given",
        "give a pattern that holds every entry, such as that of J.sparse() at the present "
        "indices; or leave out pattern=.",
    )
