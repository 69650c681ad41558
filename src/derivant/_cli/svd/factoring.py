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
from derivant._cli.svd.changes import Change
from derivant._ir.specs import Spec
from derivant._ragged.executors import ExecutorTask, completed
from derivant._ragged.svd import methods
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


class Truncation(NamedTuple):
    rank: int
    norm: float
    """Of the product of the factors."""


def factor_each(
    changes: Sequence[Change], limits: FactorLimits, write: Callable[[Change, Factors], None]
) -> dict[str, Truncation]:
    namesakes = defaultdict(list)  # a tied weight is factored once
    for change in changes:
        namesakes[change.pair.sources].append(change)
    # The largest first leaves no straggler.
    groups = sorted(namesakes.values(), key=lambda group: -_work(group[0]))
    tasks = [
        ExecutorTask(group, partial(_factors, group[0], limits), _bytes_needed(group[0], limits))
        for group in groups
    ]
    seconds = sum(_work(group[0]) for group in groups) / FLOPS_PER_SECOND
    budget, truncations = host_budget(limits.budget), {}
    with (
        shared_cores(len(tasks)) as threads,
        ThreadPoolExecutor(threads, "derivant") as pool,
        progress_bar(None, "SVD", len(tasks), seconds) as tick,
        closing(completed(tasks, pool, CALL, budget=budget, most=threads)) as finished,
    ):
        for group, factors in finished:
            norm = float(np.linalg.norm(factors.S.astype(float)))
            for change in group:
                write(change, factors)
                truncations[change.name] = Truncation(len(factors.S), norm)
            if tick:
                tick()
    return truncations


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


def _factors(change: Change, limits: FactorLimits) -> Factors:
    shape = change.compared.matrix_shape
    rank = min(*shape, limits.rank or min(shape))
    if change.norm:
        factored = methods.factor(change.matrix(), rank, False)
        if factored is None:  # it was finite when it was measured
            raise UsageError(f"{str(change.tuned.shard)!r} changed while it was being read")
        u, s, vh = factored.u, factored.s, factored.vh
    else:  # any orthonormal vectors are singular vectors of zero
        u, vh = np.eye(shape[0], rank, dtype=change.dtype), np.eye(rank, shape[1], 0, change.dtype)
        s = np.zeros(rank, u.real.dtype)
    if limits.energy is not None:
        wanted = min(limits.energy, 1 - ENERGY_ROUNDING) * change.norm**2
        rank = int(np.searchsorted(np.cumsum(s.astype(float) ** 2), wanted)) + 1
    return Factors(u[:, :rank], s[:rank], vh[:rank])
