"""`dv.ragged.map` and `dv.ragged.plan`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from derivant._backends.compiler import outside_compiler
from derivant._backends.devices import host_budget
from derivant._backends.ragged import CannotGroupError
from derivant._ragged.executors import map_on_executor, require_executor
from derivant._ragged.groups import Group, Pad, RaggedPlan
from derivant._ragged.items import ItemFailedError, Items
from derivant._ragged.mapper import Mapper
from derivant._util.arguments import is_boolean, parse_budget, require_callable, require_flags
from derivant._util.errors import BadValueError


@outside_compiler
def map(
    f: Callable[[Any], Any],
    items: Any,
    *,
    pad: Pad = "auto",
    memory: int | str | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Any:
    """`[f(item) for item in items]`, or a dict for a mapping, without a compile for each shape.

    Args:
        f: A function of one item.
        items: A list or mapping of arrays or pytrees. A mapping may load lazily.
        pad: In JAX, `True` insists on padded buckets, and `False` forbids them.
        memory: The most working memory, beyond that of one call of `f`.
        executor: A `concurrent.futures` executor to share the items among.
        progress: Whether to show a bar. By default long runs on a terminal do.
    """
    call = "dv.ragged.map"
    pad = _checked_pad(call, pad)
    require_flags(call, allow_none=True, progress=progress)
    source, budget = _read(call, f, items, memory)
    require_executor(executor, call)
    results: list[Any] = []
    for window in source.windows(host_budget(budget) // 2):
        with _user_errors(source, len(results)):
            if executor is None:
                results += Mapper(f, window, pad, budget, progress).run()
            else:
                results += map_on_executor(f, window, pad, budget, progress, executor, call)
    return source.with_keys(results)


@outside_compiler
def plan(
    f: Callable[[Any], Any], items: Any, *, pad: Pad = "auto", memory: int | str | None = None
) -> RaggedPlan:
    """How `map` would group the items, and why. It traces `f`, or in PyTorch calls it twice."""
    pad = _checked_pad("dv.ragged.plan", pad)
    source, budget = _read("dv.ragged.plan", f, items, memory)
    groups: list[Group] = []
    start, budget_used = 0, host_budget(budget)
    for window in source.windows(host_budget(budget) // 2):
        with _user_errors(source, start):
            mapper = Mapper(f, window, pad, budget, None)
            for group in mapper.groups():
                positions = [start + position for position in group.positions]
                groups.append(group._replace(positions=positions, run=None))
        start += len(window)
        budget_used = mapper.budget
    return RaggedPlan(groups, budget_used)


def _checked_pad(call: str, pad: Any) -> Pad:
    if is_boolean(pad):
        return bool(pad)
    if isinstance(pad, str) and pad == "auto":
        return "auto"
    raise BadValueError._at(call, f"pad is {pad!r}", 'give True, False or "auto".')


def _read(call: str, f: Any, items: Any, memory: Any) -> tuple[Items, int | None]:
    require_callable(call, {"f": f})
    return Items(items, call, "items"), parse_budget(memory, call)


@contextmanager
def _user_errors(items: Items, start: int) -> Iterator[None]:
    """Rewords our own errors for the user. `start` is the position of the window's first item."""
    try:
        yield
    except ItemFailedError as failure:
        problem = f"f failed on {items.name(start + failure.position)}: {failure.reason}"
        fix = "call f on that item alone to see more."
        raise BadValueError._at(items.call, problem, fix) from failure.__cause__
    except CannotGroupError as reason:
        problem = f"pad=True, but the items cannot be padded: {reason}"
        raise BadValueError._at(items.call, problem, 'use pad="auto".') from None
