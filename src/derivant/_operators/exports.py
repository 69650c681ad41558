"""The Jacobian in other forms: sparse, estimated, or as a SciPy operator."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from derivant._ir.derivative import Reason
from derivant._ir.specs import Array
from derivant._operators.estimate import Estimator
from derivant._operators.matrix import Matrix, MemberCall, over_budget, warn_once
from derivant._operators.pattern import SPARSE_ENOUGH, Entries, Pattern, indices_of, pattern_of
from derivant._operators.products import product
from derivant._operators.routes.loop import linearity
from derivant._operators.tasks import Kind, Task
from derivant._util.arguments import whole_number
from derivant._util.errors import BadStateError, BadTypeError, BadValueError
from derivant._util.progress import progress_bar


def sparse_task(matrix: Matrix, request: MemberCall) -> tuple[Task, Pattern | Reason]:
    """The task that gives the entries of the pattern: a dense matrix, if it is too full."""
    indices = indices_of(matrix.structure, matrix.linearization.slots, needed=True)
    pattern = pattern_of(matrix.structure, indices, patient=True)
    if isinstance(pattern, Pattern):
        forced = request.forced
        if pattern.density <= SPARSE_ENOUGH if forced is None else forced.uses_pattern:
            return Task(Kind.SPARSE, width=len(pattern.entries.rows), indices=indices), pattern
    return Task(Kind.DENSE), pattern


def sparse_entries(matrix: Matrix, transposed: bool, request: MemberCall) -> tuple[Array, Entries]:
    """Must be called inside a session. Without a pattern, every entry is stored."""
    xp, layout = matrix.xp, matrix.structure.layout
    (task, pattern), m, n = sparse_task(matrix, request), layout.outputs.size, layout.inputs.size
    values = matrix.compute(task, request)
    _warn_if_rule_is_lacking(matrix, pattern, request)
    if isinstance(pattern, Pattern):
        rows, columns = pattern.entries
    else:
        rows, columns = np.indices((m, n)).reshape(2, -1)
    if task.kind is Kind.DENSE:
        flat = values.reshape((layout.samples, m * n))
        values = xp.take(flat, rows.astype("int64") * n + columns, 1)
    if transposed:
        order = np.argsort(columns, kind="stable")
        return xp.take(values, order, 1), Entries(columns[order], rows[order])
    return values, Entries(rows, columns)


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


def estimate(
    matrix: Matrix, kind: Kind, probes: Any, seed: Any, request: MemberCall
) -> tuple[Array, Array]:
    """The value and its standard error, as samples × entries. Must be called inside a session."""
    structure, xp, pull = matrix.structure, matrix.xp, matrix.linearization.pull
    probes = whole_number(request.call, "probes", probes, least=1)
    negative = isinstance(seed, Integral) and int(seed) < 0
    if isinstance(seed, bool) or negative or (state := xp.seed(seed)) is None:
        raise (BadValueError if negative else BadTypeError)._at(
            request.call,
            f"seed is {seed!r}",
            "give an integer of at least 0, one JAX key for a JAX function, or a torch.Generator "
            "for a PyTorch function.",
        )
    slots, samples = matrix.linearization.slots, structure.layout.samples
    # Probes mean nothing to a backward pass that is not linear, but the exact value is unbiased.
    if structure.layout.is_empty or not _is_linear(matrix):
        value = matrix.compute(Task(kind), request)
        value = value if kind is Kind.DIAGONAL else value.reshape((samples, 1))
        return value, xp.full(tuple(value.shape), 0, structure.layout.real_dtype)

    def plan() -> tuple[Estimator, Callable[..., tuple[Array, Array]]]:
        estimator = Estimator(structure, kind, probes, matrix.budget)
        return estimator, xp.compile(partial(estimator, pull=None, tick=None))

    estimator, compiled = structure.remember(("estimate", kind, probes, matrix.budget), plan)
    if estimator.least_bytes > matrix.budget:
        raise over_budget(request.call, "estimate", matrix.budget, estimator.least_bytes)
    matrix.budget_note(estimator.peak_bytes)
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
