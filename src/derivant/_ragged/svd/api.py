"""`dv.ragged.svd`: checking matrices, and sharing them among threads, devices or workers.

`methods` is imported only when it is needed, because SciPy is slow to load.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from math import inf
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from derivant import _backends
from derivant._backends.arrays import Tick
from derivant._backends.compiler import outside_compiler
from derivant._backends.devices import host_budget
from derivant._ir.specs import Array, Spec, is_complex, is_real
from derivant._ragged.executors import ExecutorTask, completed, require_executor
from derivant._ragged.items import Items
from derivant._util.arguments import parse_budget, require_flags, whole_number
from derivant._util.errors import BadTypeError, BadValueError, MemoryBudgetError
from derivant._util.progress import progress_bar
from derivant._util.settings import process_wide
from derivant._util.text import format_bytes

_CALL = "dv.ragged.svd"
FLOPS_PER_SECOND = 5e9
_MOST_PENDING = 256


class Factors(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@outside_compiler
def svd(
    matrices: Any,
    rank: int | None = None,
    *,
    full_matrices: bool = False,
    memory: int | str | None = None,
    executor: Any = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Any:
    """`(U, S, Vh)` for each matrix, with canonical signs, as a list or a dict.

    Args:
        matrices: A list or mapping of NumPy, JAX or PyTorch matrices. A mapping may load lazily.
        rank: How many singular values to keep, at most.
        full_matrices: Whether `U` and `Vh` are square.
        memory: The most working memory, in bytes or as a string such as `"2GB"`.
        executor: A `concurrent.futures` executor to use in place of this machine's cores.
        devices: The framework's devices to share the matrices among.
        progress: Whether to show a bar. By default long runs on a terminal do.
    """
    require_flags(_CALL, full_matrices=full_matrices)
    require_flags(_CALL, allow_none=True, progress=progress)
    full_matrices = bool(full_matrices)
    items, budget = Items(matrices, _CALL, "matrices"), parse_budget(memory, _CALL)
    rank = None if rank is None else whole_number(_CALL, "rank", rank, least=0)
    require_executor(executor, _CALL)
    if full_matrices and rank is not None:
        raise BadValueError._at(_CALL, "full_matrices contradicts rank", "give one of them.")
    if devices is not None and (executor is not None or not len(devices)):
        raise BadValueError._at(_CALL, "devices is empty, or comes with an executor", "give one.")
    factors = _factor_all(items, rank, full_matrices, budget, executor, devices, progress)
    return items.with_keys(factors)


def _factor_all(
    items: Items,
    rank: int | None,
    full: bool,
    budget: int | None,
    executor: Any,
    devices: Sequence[Any] | None,
    progress: bool | None,
) -> list[Factors]:
    factoriser = _Factoriser(items, rank, full, budget, devices)
    order, seconds = list(range(len(items))), inf  # a lazy mapping may take any time
    if not items.lazy:
        shapes = (factoriser.checked_spec(position, items[position]).shape for position in order)
        work = [m * n * min(m, n) for m, n in shapes]
        order.sort(key=lambda position: -work[position])  # the largest first leaves no straggler
        seconds = sum(work) / FLOPS_PER_SECOND
    with ExitStack() as stack:
        most = _MOST_PENDING
        if executor is None:
            most = len(devices) if devices else stack.enter_context(shared_cores(len(items)))
            executor = stack.enter_context(ThreadPoolExecutor(most, "derivant"))
        tick = stack.enter_context(progress_bar(progress, "SVD", len(items), seconds))
        tasks = factoriser.tasks(order, tick)
        finished = completed(tasks, executor, items.call, budget=host_budget(budget), most=most)
        for (position, place), factors in stack.enter_context(closing(finished)):
            factoriser.keep(position, None if factors is None else map(place, factors))
            if tick:
                tick()
    return factoriser.results


@process_wide
@contextmanager
def shared_cores(tasks: int) -> Iterator[int]:
    """Gives how many threads to run, and divides BLAS's among them. `OMP_NUM_THREADS` counts."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be limited)
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    cores = min((pool["num_threads"] for pool in blas.info()), default=os.cpu_count() or 1)
    with blas.limit(limits=max(1, cores // max(1, tasks))):
        yield max(1, min(cores, tasks))


class _Destination(NamedTuple):
    position: int
    place: Callable[[Any], Array]
    """Puts a factor where the matrix was."""


class _Factoriser:
    """Makes a task for each matrix, and collects the factors."""

    def __init__(
        self,
        items: Items,
        rank: int | None,
        full: bool,
        budget: int | None,
        devices: Sequence[Any] | None,
    ) -> None:
        self._items, self._rank, self._full, self._budget = items, rank, full, budget
        self.results: list[Any] = [None] * len(items)
        self._has_devices = bool(devices)
        self._idle_devices = SimpleQueue[Any]()
        for device in devices or ():
            self._idle_devices.put(device)

    def checked_spec(self, position: int, matrix: Any) -> Spec:
        """The matrix's shape, with the dtype of its factors."""
        items, is_numpy = self._items, _backends.owner(matrix) is None
        if is_numpy and not isinstance(matrix, np.ndarray):
            problem = f"{items.name(position)} is a {type(matrix).__name__}"
            raise BadTypeError._at(items.call, problem, "pass arrays.")
        if matrix.ndim != 2:
            problem = f"{items.name(position)} has shape {tuple(matrix.shape)}"
            raise BadValueError._at(items.call, problem, "reshape it to two axes, or leave it out.")
        dtype = getattr(matrix.dtype, "name", str(matrix.dtype)).removeprefix("torch.")
        is_integer = dtype.startswith(("int", "uint", "bool"))
        if not (is_integer or is_real(dtype) or is_complex(dtype)) or dtype == "float128":
            problem = f"{items.name(position)} is {dtype}"
            raise BadTypeError._at(items.call, problem, "convert it to float32 or float64.")
        if is_integer and is_numpy:
            dtype = "float64"
        elif dtype not in ("float64", "complex128"):
            dtype = "complex64" if is_complex(dtype) else "float32"
        return Spec(tuple(matrix.shape), dtype)

    def keep(self, position: int, factors: Iterable[Array] | None) -> None:
        if factors is None:
            problem = f"{self._items.name(position)} holds NaN or infinity"
            raise BadValueError._at(self._items.call, problem, "repair it, or leave it out.")
        self.results[position] = Factors(*factors)

    def tasks(self, order: Sequence[int], tick: Tick | None) -> Iterator[ExecutorTask]:
        """A matrix that is tracked, or is to stay on its accelerator, is factored on the way."""
        from derivant._ragged.svd import methods

        items, rank, full = self._items, self._rank, self._full
        for position in order:
            matrix = items[position]
            spec = self.checked_spec(position, matrix)
            needed = methods.working_bytes(spec, rank, full)
            if items.lazy:
                needed += spec.nbytes
            if self._budget is not None and needed > self._budget:
                problem = f"{items.name(position)} needs {format_bytes(needed)}"
                raise MemoryBudgetError._at(items.call, problem, "raise memory, or lower rank.")
            core = _backends.owner(matrix)
            if core is None:
                if self._has_devices:
                    problem = f"{items.name(position)} is a NumPy array, which has no device"
                    raise BadTypeError._at(items.call, problem, "leave devices out.")
                run = partial(_on_host, np.asarray(matrix), spec.dtype, rank, full)
                yield ExecutorTask(_Destination(position, np.asarray), run, needed)
                continue
            backend = _backends.for_ragged(core.name)
            native_svd = partial(backend.svd, matrix, spec.dtype, rank, full, methods.canonical)
            destination = _Destination(position, backend.placer(matrix))
            if backend.is_tracked(matrix) or not (self._has_devices or backend.is_on_host(matrix)):
                self.keep(position, native_svd(None))
                if tick:
                    tick()
            elif self._has_devices:
                yield ExecutorTask(destination, partial(self._on_idle_device, native_svd), needed)
            else:
                run = partial(_on_host, core.to_numpy(matrix), spec.dtype, rank, full)
                yield ExecutorTask(destination, run, needed)

    def _on_idle_device(self, native_svd: Callable[[Any], Any]) -> Any:
        device = self._idle_devices.get()
        try:
            return native_svd(device)
        finally:
            self._idle_devices.put(device)


def _on_host(matrix: Any, dtype: str, rank: int | None, full: bool) -> Factors | None:
    from derivant._ragged.svd.methods import factor

    factored = factor(matrix.astype(dtype, copy=False), rank, full)
    return None if factored is None else Factors(factored.u, factored.s, factored.vh)
