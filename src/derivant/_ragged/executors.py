"""Sharing work among the workers of an executor: any tasks, and the items of a map."""

import os
import uuid
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from math import ceil
from typing import Any, NamedTuple

from derivant import _backends
from derivant._backends.devices import host_budget
from derivant._backends.ragged import CannotGroupError
from derivant._ragged.groups import Pad
from derivant._ragged.items import ItemFailedError, array_bytes
from derivant._ragged.mapper import Mapper
from derivant._util.errors import BadStateError, BadTypeError
from derivant._util.progress import progress_bar
from derivant._util.text import described

_MOST_MAP_TASKS = 64
_IMPORT_ID = uuid.uuid4()


class ExecutorTask(NamedTuple):
    tag: Any
    """Comes back with the result."""
    run: Callable[[], Any]
    nbytes: int
    """What it holds until it is done."""


class _PendingTask(NamedTuple):
    """It lacks `run`, so that the task's inputs are freed as soon as the executor drops them."""

    tag: Any
    nbytes: int


def require_executor(executor: Any, call: str) -> None:
    if executor is not None and not callable(getattr(executor, "submit", None)):
        problem = f"executor is a {type(executor).__name__}, which has no `submit`"
        raise BadTypeError._at(call, problem, "pass a concurrent.futures executor.")


def _unusable(call: str, error: BaseException) -> BadStateError:
    problem = f"the executor is shut down or broken ({described(error)})"
    return BadStateError._at(call, problem, "pass one that is running.")


def _submit(executor: Any, task: ExecutorTask, call: str) -> Future[Any]:
    try:
        future = executor.submit(task.run)
    except Exception as error:  # the executor is the user's, and each kind has its own errors
        raise _unusable(call, error) from error
    if not isinstance(future, Future):
        future.cancel()
        problem = "the executor's futures are not those of concurrent.futures"
        raise BadTypeError._at(call, problem, "for Dask, pass client.get_executor().")
    return future


def completed(
    tasks: Iterable[ExecutorTask], executor: Any, call: str, *, budget: int, most: int
) -> Generator[tuple[Any, Any], None, None]:
    """Each task's tag and result, as they finish.

    At most `most` are pending. Their bytes stay within `budget`, unless one alone exceeds it.
    """
    pending: dict[Future[Any], _PendingTask] = {}

    def next_finished() -> Iterator[tuple[Any, Any]]:
        # `wait` is not woken by a future that was cancelled at a shutdown, so it has a timeout.
        while not any(future.done() for future in pending):
            wait(pending, 0.5, FIRST_COMPLETED)
        for future in [future for future in pending if future.done()]:
            try:
                yield pending.pop(future).tag, future.result()
            except (BrokenExecutor, CancelledError) as error:
                raise _unusable(call, error) from error

    try:
        for task in tasks:
            while pending and sum(p.nbytes for p in pending.values()) + task.nbytes > budget:
                yield from next_finished()
            pending[_submit(executor, task, call)] = _PendingTask(task.tag, task.nbytes)
            del task  # or its inputs would stay alive while the next task's are loaded
            while len(pending) >= most:
                yield from next_finished()
        while pending:
            yield from next_finished()
    finally:
        for future in pending:
            future.cancel()


def _process_id() -> Hashable:
    """A fork shares the first part, and a process on another machine may share the second."""
    return _IMPORT_ID, os.getpid()


def _map_in_worker(
    f: Callable[[Any], Any],
    items: Sequence[Any],
    pad: Pad,
    budget: int | None,
    settings: Mapping[str, Any],
    caller: Hashable,
    call: str,
) -> list[Any] | ItemFailedError:
    with ExitStack() as stack:
        for framework, own_settings in settings.items():
            import_module(framework)
            stack.enter_context(_backends.for_ragged(framework).using_settings(own_settings))
        try:
            results = Mapper(f, items, pad, budget, progress=False).run()
        except ItemFailedError as failure:
            return failure  # only the caller knows the item's position among all
        if caller != _process_id() and _holds_tracked_arrays(results):
            problem = "gradients cannot flow back from another process"
            raise BadStateError._at(call, problem, "use torch.no_grad(), or threads.")
    return results


def _holds_tracked_arrays(results: list[Any]) -> bool:
    for core in _backends.owners(results):
        arrays = filter(core.owns, core.flatten(results)[0])
        if any(map(_backends.for_ragged(core.name).is_tracked, arrays)):
            return True
    return False


def map_on_executor(
    f: Callable[[Any], Any],
    items: Sequence[Any],
    pad: Pad,
    budget: int | None,
    progress: bool | None,
    executor: Any,
    call: str,
) -> list[Any]:
    """Items of like size go together, so that each task needs few programs."""
    cores = _backends.owners(items[:1]) or _backends.imported()
    try:
        settings = {core.name: _backends.for_ragged(core.name).thread_settings() for core in cores}
    except CannotGroupError as reason:
        problem = f"an executor cannot be used here: {reason}"
        raise BadStateError._at(call, problem, "leave executor out.") from None
    sizes = list(map(array_bytes, items))
    order = sorted(range(len(items)), key=lambda i: -sizes[i])
    per_task = len(items) // _MOST_MAP_TASKS + 1

    def tasks() -> Iterator[ExecutorTask]:
        for start in range(0, len(order), per_task):
            positions = order[start : start + per_task]
            share = [items[i] for i in positions]
            run = partial(_map_in_worker, f, share, pad, budget, settings, _process_id(), call)
            yield ExecutorTask(positions, run, sum(sizes[i] for i in positions))

    results: list[Any] = [None] * len(items)
    finished = completed(tasks(), executor, call, budget=host_budget(budget), most=_MOST_MAP_TASKS)
    task_count, seconds = ceil(len(items) / per_task), len(items) / 1e3
    with progress_bar(progress, "Mapping", task_count, seconds) as tick, closing(finished):
        for positions, outcome in finished:
            if isinstance(outcome, ItemFailedError):
                position = positions[outcome.position]
                raise ItemFailedError(position, outcome.reason) from outcome.__cause__
            for position, result in zip(positions, outcome, strict=True):
                results[position] = result
            if tick:
                tick()
    return results
