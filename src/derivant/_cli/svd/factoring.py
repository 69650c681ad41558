"""Factoring the matrices on threads, each read when its turn comes and written when it is done."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from derivant._backends.devices import host_budget
from derivant._cli.inputs import UsageError
from derivant._cli.svd.changes import Change, ChangeKind, frobenius_norm
from derivant._cli.svd.plan import Retention
from derivant._ir.specs import Spec
from derivant._ragged.executors import ExecutorTask, completed
from derivant._ragged.svd import methods, quick
from derivant._ragged.svd.api import FLOPS_PER_SECOND, Factors, shared_cores
from derivant._util.progress import progress_bar
from derivant._util.text import format_bytes

CALL = "derivant svd"
ENERGY_ROUNDING = 1e-6
"""The share of the energy that singular values in float32 cannot resolve."""


class FactorLimits(NamedTuple):
    rank: int | None
    energy: float | None
    budget: int | None


def factor_each(
    changes: Sequence[Change], limits: FactorLimits, write: Callable[[Change, Factors], None]
) -> dict[str, Retention]:
    by_sources = defaultdict(list)  # a tied weight is factored once
    for change in changes:
        by_sources[change.pair.sources].append(change)
    # The largest first leaves no straggler.
    groups = sorted(by_sources.values(), key=lambda group: -_work(group[0]))
    tasks = [
        ExecutorTask(group, partial(_factors, group[0], limits), _bytes_needed(group[0], limits))
        for group in groups
    ]
    seconds = sum(_work(group[0]) for group in groups) / FLOPS_PER_SECOND
    budget, retentions = host_budget(limits.budget), {}
    with (
        shared_cores(len(tasks)) as threads,
        ThreadPoolExecutor(threads, "derivant") as pool,
        progress_bar(None, "SVD", len(tasks), seconds) as tick,
        closing(completed(tasks, pool, CALL, budget=budget, most=threads)) as finished,
    ):
        for group, (factors, norm) in finished:
            for change in group:
                write(change, factors)
                retentions[change.name] = Retention(norm, frobenius_norm(factors.S), len(factors.S))
            if tick:
                tick()
    return retentions


def _work(change: Change) -> int:
    rows, columns = change.compared.matrix_shape
    return rows * columns * min(rows, columns)


def _bytes_needed(change: Change, limits: FactorLimits) -> int:
    spec = Spec(change.compared.matrix_shape, change.dtype)
    needed = spec.nbytes + methods.working_bytes(spec, limits.rank, full=False)
    if limits.budget is not None and needed > limits.budget:
        raise UsageError(
            f"{change.name!r} needs {format_bytes(needed)}: "
            "raise --memory, lower --rank, or leave it out with --skip"
        )
    return needed


def _factors(change: Change, limits: FactorLimits) -> tuple[Factors, float]:
    """Also the norm of the change."""
    rows, columns = change.compared.matrix_shape
    rank = min(rows, columns, limits.rank or rows)
    if change.kind is ChangeKind.NONE:  # any orthonormal vectors are singular vectors of zero
        u, vh = np.eye(rows, rank, dtype=change.dtype), np.eye(rank, columns, dtype=change.dtype)
        s, norm = np.zeros(rank, u.real.dtype), 0.0
    else:
        matrix = change.matrix()
        norm = frobenius_norm(matrix)
        if (factored := quick.factor(matrix, rank, norm)) is None:
            raise change.not_finite()
        u, s, vh, _ = factored
    if limits.energy is not None:
        wanted = min(limits.energy, 1 - ENERGY_ROUNDING) * norm**2
        rank = int(np.searchsorted(np.cumsum(s.astype(float) ** 2), wanted)) + 1
    return Factors(u[:, :rank], s[:rank], vh[:rank]), norm
