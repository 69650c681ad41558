"""Sharing the cores between threads, each of which calls BLAS."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be limited)
from threadpoolctl import ThreadpoolController

_lock, _restore = threading.Lock(), ExitStack()
_users, _cores = 0, 1


@contextmanager
def shared(tasks: int) -> Iterator[int]:
    """Gives how many threads to run. BLAS's own count is global, so the last user restores it.

    That count is also the limit, so that `OMP_NUM_THREADS` and the like are respected.
    """
    global _users, _cores
    with _lock:
        if not _users:
            blas = ThreadpoolController().select(user_api="blas")
            _cores = min((pool["num_threads"] for pool in blas.info()), default=os.cpu_count() or 1)
            _restore.enter_context(blas.limit(limits=max(1, _cores // max(1, tasks))))
        _users += 1
    try:
        yield max(1, min(_cores, tasks))
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()
