"""`dv.ragged.svd`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from derivant import _backends
from derivant._backends.arrays import Tick
from derivant._backends.devices import host_budget
from derivant._backends.ragged import RaggedBackend
from derivant._ir.specs import Array, Spec, is_complex, is_real
from derivant._ragged.items import Items
from derivant._ragged.tasks import Task, completed, require_executor
from derivant._util.arguments import parse_budget, require_flags, whole_number
from derivant._util.errors import BadTypeError, BadValueError, MemoryBudgetError
from derivant._util.progress import progress_bar
from derivant._util.text import format_bytes

_CALL = "dv.ragged.svd"
_FLOPS_PER_SECOND = 5e9
_MOST_PENDING = 256


class Factors(NamedTuple):
    U: Array
    S: Array
    Vh: Array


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
    return items.like(factor_all(items, rank, full_matrices, budget, executor, devices, progress))


def factor_all(
    items: Items,
    rank: int | None,
    full: bool = False,
    budget: int | None = None,
    executor: Any = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> list[Factors]:
    from derivant._ragged.svd import cores

    run, order, seconds = _Run(items, rank, full, budget, devices), [*range(len(items))], 1e9
    if not items.lazy:
        shapes = (run.spec(position, items[position]).shape for position in order)
        work = [m * n * min(m, n) for m, n in shapes]
        order.sort(key=lambda position: -work[position])  # the largest first leaves no straggler
        seconds = sum(work) / _FLOPS_PER_SECOND
    with ExitStack() as stack:
        most = _MOST_PENDING
        if executor is None:
            most = len(devices) if devices else stack.enter_context(cores.shared(len(items)))
            executor = stack.enter_context(ThreadPoolExecutor(most, "derivant"))
        tick = stack.enter_context(progress_bar(progress, "SVD", len(items), seconds))
        limit = host_budget(budget)
        finished = completed(run.tasks(order, tick), executor, items.call, budget=limit, most=most)
        for (position, finish), found in stack.enter_context(closing(finished)):
            run.keep(position, found and map(finish, found[:3]))
            if tick:
                tick()
    return run.results


def _grouping(matrix: Any) -> RaggedBackend | None:
    return _backends.for_ragged(owner.name) if (owner := _backends.owner(matrix)) else None


class _Run:
    def __init__(
        self, items: Items, rank: int | None, full: bool, budget: int | None, devices: Any
    ) -> None:
        self._items, self._rank, self._full, self._budget = items, rank, full, budget
        self._devices, self._free = devices, SimpleQueue[Any]()
        self.results: list[Any] = [None] * len(items)
        for device in devices or ():
            self._free.put(device)

    def spec(self, position: int, matrix: Any) -> Spec:
        """With the dtype of its factors."""
        items, grouping = self._items, _grouping(matrix)
        if grouping is None and not isinstance(matrix, np.ndarray):
            problem = f"{items.name(position)} is a {type(matrix).__name__}"
            raise BadTypeError._at(items.call, problem, "pass arrays.")
        if matrix.ndim != 2:
            problem = f"{items.name(position)} has shape {tuple(matrix.shape)}"
            raise BadValueError._at(items.call, problem, "reshape it to two axes, or leave it out.")
        dtype = getattr(matrix.dtype, "name", str(matrix.dtype)).removeprefix("torch.")
        whole = dtype.startswith(("int", "uint", "bool"))
        if not (whole or is_real(dtype) or is_complex(dtype)) or dtype == "float128":
            problem = f"{items.name(position)} is {dtype}"
            raise BadTypeError._at(items.call, problem, "convert it to float32 or float64.")
        if dtype not in ("float64", "complex128"):
            plain = "float64" if whole and grouping is None else "float32"
            dtype = "complex64" if is_complex(dtype) else plain
        return Spec(tuple(matrix.shape), dtype)

    def keep(self, position: int, factors: Any) -> None:
        if factors is None:
            problem = f"{self._items.name(position)} holds NaN or infinity"
            raise BadValueError._at(self._items.call, problem, "repair it, or leave it out.")
        self.results[position] = Factors(*factors)

    def tasks(self, order: Sequence[int], tick: Tick | None) -> Iterator[Task]:
        """What has to stay in this thread is done on the way."""
        from derivant._ragged.svd import methods

        items, rank, full = self._items, self._rank, self._full
        for position in order:
            matrix = items[position]
            spec, grouping = self.spec(position, matrix), _grouping(matrix)
            needed = methods.working_bytes(spec, rank, full) + spec.nbytes * items.lazy
            if self._budget is not None and needed > self._budget:
                problem = f"{items.name(position)} needs {format_bytes(needed)}"
                raise MemoryBudgetError._at(items.call, problem, "raise memory, or lower rank.")
            if grouping is None:
                if self._devices:
                    problem = f"{items.name(position)} is a NumPy array, which has no device"
                    raise BadTypeError._at(items.call, problem, "leave devices out.")
                run = partial(_on_host, np.asarray(matrix), spec.dtype, rank, full)
                yield Task((position, np.asarray), run, needed)
                continue
            native = partial(grouping.svd, matrix, spec.dtype, rank, full, methods.canonical)
            back = grouping.placer(matrix)
            if grouping.is_followed(matrix) or not (self._devices or grouping.on_host(matrix)):
                self.keep(position, native(None))
                if tick:
                    tick()
            elif self._devices:
                yield Task((position, back), partial(self._on_device, native), needed)
            else:
                run = partial(_on_host, grouping.to_numpy(matrix), spec.dtype, rank, full)
                yield Task((position, back), run, needed)

    def _on_device(self, native: Callable[[Any], Any]) -> Any:
        device = self._free.get()
        try:
            return native(device)
        finally:
            self._free.put(device)


def _on_host(matrix: Any, dtype: str, rank: int | None, full: bool) -> Any:
    from derivant._ragged.svd.methods import factor

    return factor(matrix.astype(dtype, copy=False), rank, full)
