"""Sharing the cores between threads, each of which calls BLAS."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be limited)
from threadpoolctl import ThreadpoolController

from derivant._util.settings import process_wide


@process_wide
@contextmanager
def shared(tasks: int) -> Iterator[int]:
    """Gives how many threads to run: as many as BLAS had, which respects `OMP_NUM_THREADS`."""
    blas = ThreadpoolController().select(user_api="blas")
    cores = min((pool["num_threads"] for pool in blas.info()), default=os.cpu_count() or 1)
    with blas.limit(limits=max(1, cores // max(1, tasks))):
        yield max(1, min(cores, tasks))
