"""Running tasks on an executor, a few at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from typing import Any, NamedTuple

from derivant._util.errors import BadStateError, BadTypeError
from derivant._util.text import described


class Task(NamedTuple):
    tag: Any
    run: Callable[[], Any]
    nbytes: int
    """What it holds until it is done."""


def require_executor(executor: Any, call: str) -> None:
    if executor is not None and not callable(getattr(executor, "submit", None)):
        problem = f"executor is a {type(executor).__name__}, which has no `submit`"
        raise BadTypeError._at(call, problem, "pass a concurrent.futures executor.")


def _unusable(call: str, error: BaseException) -> BadStateError:
    problem = f"the executor is shut down or broken ({described(error)})"
    return BadStateError._at(call, problem, "pass one that is running.")


def completed(
    tasks: Iterable[Task], executor: Any, call: str, *, budget: int, most: int
) -> Generator[tuple[Any, Any], None, None]:
    """Each task's tag and result. At most `most` are pending, within `budget` unless just one."""
    pending: dict[Future[Any], tuple[Any, int]] = {}

    def some() -> Iterator[tuple[Any, Any]]:
        # `wait` is not woken by a future that was cancelled at a shutdown.
        while not (done := [future for future in pending if future.done()]):
            wait(pending, 0.5, FIRST_COMPLETED)
        for future in done:
            try:
                yield pending.pop(future)[0], future.result()
            except (BrokenExecutor, CancelledError) as error:
                raise _unusable(call, error) from error

    try:
        for task in tasks:
            while pending and sum(size for _, size in pending.values()) + task.nbytes > budget:
                yield from some()
            try:
                future = executor.submit(task.run)
            except Exception as error:  # each kind of executor has its own
                raise _unusable(call, error) from error
            if not isinstance(future, Future):
                future.cancel()
                problem = "the executor's futures are not those of concurrent.futures"
                raise BadTypeError._at(call, problem, "for Dask, pass client.get_executor().")
            pending[future] = task.tag, task.nbytes
            del task
            while len(pending) >= most:
                yield from some()
        while pending:
            yield from some()
    finally:
        for future in pending:
            future.cancel()
