"""Sharing a map among the workers of an executor."""

import os
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from typing import Any

from derivant import _backends
from derivant._backends.devices import host_budget
from derivant._backends.ragged import Unsuited
from derivant._ragged.items import Failed, weight
from derivant._ragged.mapping import Mapping
from derivant._ragged.tasks import Task, completed
from derivant._util.errors import BadStateError
from derivant._util.progress import progress_bar

_TASKS = 64
_RUN = uuid.uuid4()


def _process() -> Hashable:
    return _RUN, os.getpid()


def _work(
    f: Any, items: Any, pad: Any, budget: int | None, modes: Any, caller: Any, call: str
) -> Any:
    with ExitStack() as stack:
        for name, mode in modes.items():
            import_module(name)
            stack.enter_context(_backends.for_ragged(name).in_mode(mode))
        try:
            results = Mapping(f, items, pad, budget, False).run()
        except Failed as failure:
            return failure
        for backend in _backends.owners(results) if caller != _process() else ():
            arrays = filter(backend.owns, backend.flatten(results)[0])
            if any(map(_backends.for_ragged(backend.name).is_followed, arrays)):
                problem = "gradients cannot flow back from another process"
                raise BadStateError._at(call, problem, "use torch.no_grad(), or threads.")
    return results


def run(
    f: Callable[[Any], Any],
    items: Sequence[Any],
    pad: Any,
    budget: int | None,
    progress: Any,
    executor: Any,
    call: str,
) -> list[Any]:
    """Items of like size go together, so that each task needs few programs."""
    try:
        used = _backends.owners(items[:1]) or _backends.imported()
        modes = {backend.name: _backends.for_ragged(backend.name).mode() for backend in used}
    except Unsuited as reason:
        problem = f"an executor cannot be used here: {reason}"
        raise BadStateError._at(call, problem, "leave executor out.") from None
    sizes = list(map(weight, items))
    order, step = sorted(range(len(items)), key=lambda i: -sizes[i]), len(items) // _TASKS + 1
    results: list[Any] = [None] * len(items)

    def tasks() -> Iterator[Task]:
        for start in range(0, len(order), step):
            chunk = order[start : start + step]
            given = [items[i] for i in chunk], pad, budget, modes, _process(), call
            yield Task(chunk, partial(_work, f, *given), sum(sizes[i] for i in chunk))

    with (
        progress_bar(progress, "Mapping", -(-len(items) // step), len(items) / 1e3) as tick,
        closing(
            completed(tasks(), executor, call, budget=host_budget(budget), most=_TASKS)
        ) as finished,
    ):
        for chunk, found in finished:
            if isinstance(found, Failed):
                raise Failed(chunk[found.args[0]], found.args[1]) from found.__cause__
            for position, result in zip(chunk, found, strict=True):
                results[position] = result
            if tick:
                tick()
    return results
