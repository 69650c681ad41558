"""The Jacobian in other forms: sparse, estimated, or as a SciPy operator."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from derivant._backends.arrays import Arrays
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array
from derivant._operators.estimate import Estimator
from derivant._operators.given_pattern import verified
from derivant._operators.matrix import Matrix, MemberCall, over_budget, warn_once
from derivant._operators.pattern import (
    SPARSE_ENOUGH,
    Entries,
    GivenPattern,
    Pattern,
    indices_of,
    pattern_of,
)
from derivant._operators.products import product
from derivant._operators.routes.loop import linearity
from derivant._operators.tasks import Kind, Task
from derivant._util.arguments import whole_number
from derivant._util.errors import BadStateError, BadTypeError, BadValueError
from derivant._util.progress import progress_bar

MOST_PROBES = 1_000_000


def sparse_task(
    matrix: Matrix, request: MemberCall, given: GivenPattern | None
) -> tuple[Task, Pattern | Reason]:
    """The task that gives the entries of the pattern: a dense matrix, if it is too full."""
    indices = given or indices_of(matrix.structure, matrix.linearization.slots, needed=True)
    pattern = pattern_of(matrix.structure, indices, patient=True)
    if isinstance(pattern, Pattern) and not matrix.structure.layout.is_empty:
        forced = request.forced
        if pattern.density <= SPARSE_ENOUGH if forced is None else forced.uses_pattern:
            return Task(Kind.SPARSE, width=len(pattern.entries.rows), indices=indices), pattern
    return Task(Kind.DENSE), pattern


def sparse_entries(
    matrix: Matrix, transposed: bool, request: MemberCall, given: GivenPattern | None
) -> tuple[Array, Entries]:
    """Must be called inside a session. Without a pattern, every entry is stored."""
    xp, layout = matrix.xp, matrix.structure.layout
    task, pattern = sparse_task(matrix, request, given)
    if isinstance(pattern, Pattern):
        entries = pattern.entries
    else:
        entries = Entries(*np.indices((layout.outputs.size, layout.inputs.size)).reshape(2, -1))
    values = _values(matrix, task, entries, request)
    _warn_if_rule_is_lacking(matrix, pattern, request)
    if given is not None:
        values = verified(matrix, given, values, request.call)
    if transposed:
        order = np.argsort(entries.columns, kind="stable")
        return xp.take(values, order, 1), Entries(entries.columns[order], entries.rows[order])
    return values, entries


def _values(matrix: Matrix, task: Task, entries: Entries, request: MemberCall) -> Array:
    structure, linearization, layout = (
        matrix.structure,
        matrix.linearization,
        matrix.structure.layout,
    )
    m, n = layout.outputs.size, layout.inputs.size

    def from_dense(matrix: Matrix, request: MemberCall) -> Array:
        flat = matrix.compute(Task(Kind.DENSE), request).reshape((layout.samples, m * n))
        return matrix.xp.take(flat, entries.rows.astype("int64") * n + entries.columns, 1)

    if task.kind is Kind.DENSE:
        return from_dense(matrix, request)
    if structure.linear:
        return matrix.compute(task, request)

    # Rows can share a backward pass only if that is linear.
    def coloured(slots: Sequence[Array]) -> tuple[Array, Array]:
        values = matrix.at(slots).compute(task, request)
        return values, linearity(structure).test(slots, linearization.pull)

    def row_by_row(slots: Sequence[Array]) -> Array:
        return from_dense(matrix.at(slots), replace(request, route=None))

    return matrix.xp.guarded(coloured, row_by_row, linearization.slots)


def _warn_if_rule_is_lacking(
    matrix: Matrix, pattern: Pattern | Reason, request: MemberCall
) -> None:
    """The user would otherwise take the matrix for one that really is dense."""
    if isinstance(pattern, Reason):
        why = pattern
    elif pattern.lacks_rule and pattern.lost and pattern.density > SPARSE_ENOUGH:
        why = pattern.lost._replace(text="it is not known which entries {op} reads")
    else:
        return
    if not matrix.structure.layout.is_empty:
        cause = why.explain(matrix.linearization.graph)
        warn_once(matrix.structure, f"{request.call} gave a dense pattern, because {cause}")


def random_state(xp: Arrays, seed: Any, call: str) -> Array:
    negative = isinstance(seed, Integral) and int(seed) < 0
    if isinstance(seed, bool) or negative or (state := xp.seed(seed)) is None:
        raise (BadValueError if negative else BadTypeError)._at(
            call,
            f"seed is {seed!r}",
            "give an integer of at least 0, one JAX key for a JAX function, or a torch.Generator "
            "for a PyTorch function.",
        )
    return state


def estimate(
    matrix: Matrix, kind: Kind, probes: Any, seed: Any, request: MemberCall
) -> tuple[Array, Array]:
    """The value and its standard error, as samples × entries. Must be called inside a session."""
    structure, xp, pull = matrix.structure, matrix.xp, matrix.linearization.pull
    probes = whole_number(request.call, "probes", probes, least=1)
    if probes > MOST_PROBES:
        raise BadValueError._at(
            request.call,
            f"probes is {probes:,}, and the limit is {MOST_PROBES:,}",
            "use fewer, or the exact quantity: it takes at most one product for each row.",
        )
    state = random_state(xp, seed, request.call)
    samples = structure.layout.samples
    # Probes mean nothing to a backward pass that is not linear, but the exact value is unbiased.
    if structure.layout.is_empty or not _is_linear(matrix):
        value = matrix.compute(Task(kind), request)
        value = value if kind is Kind.DIAGONAL else value.reshape((samples, 1))
        return value, xp.full(tuple(value.shape), 0, structure.layout.real_dtype)

    overhead = matrix.overhead(differentiated=matrix.is_differentiated)
    reads_slots = structure.remember(
        ("estimate reads slots", probes), lambda: Estimator(structure, kind, probes, 0).pure
    )
    reserved = overhead.of_route(reads_slots=reads_slots)

    def plan() -> tuple[Estimator, Callable[..., tuple[Array, Array]]]:
        estimator = Estimator(structure, kind, probes, matrix.budget - reserved)
        return estimator, xp.compile(partial(estimator, pull=None, tick=None))

    estimator, compiled = structure.remember(
        ("estimate", kind, probes, matrix.budget - reserved), plan
    )
    if (least := estimator.least_bytes + reserved) > matrix.budget:
        raise over_budget(request.call, "estimate", matrix.budget, least)
    matrix.budget_note(estimator.peak_bytes + reserved)
    slots = matrix.slots(native=not reads_slots)
    wanted = request.progress if xp.is_concrete(slots) else False
    with progress_bar(wanted, request.call, estimator.trips, estimator.seconds) as tick:
        if estimator.pure and tick is None:
            value, stderr = compiled(slots, state)
        else:
            value, stderr = estimator(slots, state, pull, tick)
    dtype = structure.layout.real_dtype
    value = xp.cast(value, dtype if kind is Kind.NORM else structure.layout.dtype)
    return value, xp.cast(stderr, dtype)


def _is_linear(matrix: Matrix) -> bool:
    structure, linearization = matrix.structure, matrix.linearization
    return structure.linear or (
        matrix.xp.is_concrete(linearization.slots)
        and matrix.xp.holds(linearity(structure).test(linearization.slots, linearization.pull))
    )


def linear_operator(matrix: Matrix, transposed: bool, conjugated: bool, call: str) -> Any:
    """For a batch, the block-diagonal matrix of the samples."""
    from scipy.sparse.linalg import LinearOperator  # slow to import

    xp, layout = matrix.xp, matrix.structure.layout
    if not xp.is_concrete(matrix.linearization.slots) or xp.is_traced():
        problem = "SciPy needs values, and inside a JAX transform or a trace there are none"
        fix = "call it outside jit, grad, vmap and dv.simplify, or use J @ v."
        raise BadStateError._at(call, problem, fix)

    def times(transposed: bool, conjugated: bool, vector: Any) -> Any:
        side, vector = layout.sides(transposed)[1], np.asarray(vector)
        vector = (vector.conj() if conjugated else vector).reshape(layout.samples, side.size)
        leaves: Sequence[Array] = [
            xp.asarray(vector[:, side.window(leaf)]) for leaf in range(len(side.specs))
        ]
        with xp.at_once(), matrix.linearization.session(call):
            result: Any = xp.known(product(matrix, transposed, leaves, MemberCall(call)))
        return np.array(result.conj() if conjugated else result).ravel()

    return LinearOperator(
        tuple(layout.samples * side.size for side in layout.sides(transposed)),
        partial(matrix.sharding_adapter.ours, times, transposed, conjugated),
        partial(matrix.sharding_adapter.ours, times, not transposed, not conjugated),
        dtype=np.dtype(layout.dtype),
    )
