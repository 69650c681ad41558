"""Planning and running a map over items that are all in memory."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from derivant import _backends
from derivant._backends.core import Backend
from derivant._backends.devices import default_budget, host_budget, speeds
from derivant._backends.ragged import Batched, Eager, RaggedBackend, Unsuited
from derivant._ragged.eager import EagerPlanner
from derivant._ragged.groups import SINGLY, Group
from derivant._ragged.items import Failed
from derivant._ragged.traced import TracedPlanner
from derivant._util.progress import progress_bar
from derivant._util.text import described, printable

_SECONDS_PER_TRACE, _SECONDS_PER_CALL = 0.01, 1e-3


class Mapping:
    def __init__(
        self,
        f: Callable[[Any], Any],
        items: Sequence[Any],
        pad: Any,
        budget: int | None,
        progress: Any,
    ) -> None:
        self._f, self._items, self._pad, self._asked = f, items, pad, budget
        self.budget = host_budget(budget)
        self._progress, self._done = progress, dict[int, Any]()

    def _singly(self, positions: Sequence[int], results: list[Any], tick: Any) -> None:
        f, items, done = self._f, self._items, self._done
        try:
            for position in positions:
                results[position] = done[position] if position in done else f(items[position])
                if tick:
                    tick()
        except Exception as error:
            raise Failed(position, described(error)) from error

    def _backend(self) -> Backend | None:
        """That of the first item. For NumPy arrays, that of its result, if it traces."""
        owners = _backends.owners(self._items[0])
        if not owners and _backends.imported():
            self._singly([0], first := [None], None)
            self._done[0] = first[0]
            owners = [b for b in _backends.owners(self._done[0]) if _is_numpy(b, self._items[0])]
            owners = [b for b in owners if b.arrays([]).device.fuses]
        return owners[0] if len(owners) == 1 else None

    def _kinds(self, grouping: RaggedBackend) -> dict[Hashable, list[int]]:
        kinds: dict[Hashable, list[int]] = {}
        signature = grouping.signature
        for position, item in enumerate(self._items):
            try:
                kinds.setdefault(signature(item), []).append(position)
            except (TypeError, ValueError, RuntimeError):  # it is left to f, alone
                continue
        return kinds

    def _grouped(self) -> list[Group]:
        if not self._items or (backend := self._backend()) is None:
            return [Group(SINGLY, [], reason="the items are not arrays of f's framework")]
        device = backend.arrays(backend.flatten(self._items[0])[0]).device
        self.budget = default_budget(device) if self._asked is None else self._asked
        grouping = _backends.for_ragged(backend.name)
        if isinstance(subject := grouping.subject(self._f, device), Eager):
            planner = EagerPlanner(subject, grouping, self._items, self.budget, speeds(device))
            self._done = planner.done
            return planner.groups(lambda: self._kinds(grouping))
        kinds = self._kinds(grouping)
        traced = TracedPlanner(subject, grouping, self._items, self._pad, self.budget)
        seconds = _SECONDS_PER_TRACE * traced.unseen(kinds)
        with progress_bar(seconds > 0 and self._progress, "Tracing", len(kinds), seconds) as tick:
            groups = traced.groups(kinds, tick)
        if self._pad is True and (refused := [g.reason for g in groups if g.route == SINGLY]):
            raise Unsuited(refused[0])
        return groups

    def groups(self) -> list[Group]:
        """Whatever no group takes is called one by one, in order."""
        found = self._grouped()
        groups = [group for group in found if group.route != SINGLY]
        left = np.ones(len(self._items), bool)
        for group in groups:
            left[group.positions] = False
        reasons = dict.fromkeys(group.reason for group in found if group.route == SINGLY)
        rest = Group(SINGLY, np.flatnonzero(left).tolist(), reason="; ".join([*reasons][:3]))
        return groups + [rest] * bool(rest.positions)

    def run(self) -> list[Any]:
        groups, results, trouble = self.groups(), [None] * len(self._items), ""
        rest = [i for group in groups if group.run is None for i in group.positions]
        seconds = sum(group.seconds for group in groups) + _SECONDS_PER_CALL * len(rest)
        with progress_bar(self._progress, "Mapping", len(results), seconds) as tick:
            for run, chunk in _chunks(groups):
                try:
                    found = run(chunk)
                except Exception as error:  # the plain call will raise it, if it is f's own
                    reason = str(error) if isinstance(error, Unsuited) else described(error)
                    rest, trouble = [*rest, *chunk], trouble or reason
                    continue
                for position, result in zip(chunk, found, strict=True):
                    results[position] = result
                    if tick:
                        tick()
            self._singly(sorted(rest), results, tick)
        if trouble:
            message = f"derivant: some items ran one by one, since a batch failed: {trouble}"
            warnings.warn(printable(message), RuntimeWarning, stacklevel=3)
        return results


def _chunks(groups: Sequence[Group]) -> Iterator[tuple[Batched, Sequence[int]]]:
    for group in groups:
        if group.run is not None:
            for start in range(0, len(group.positions), group.batch):
                yield group.run, group.positions[start : start + group.batch]


def _is_numpy(backend: Any, item: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in backend.flatten(item)[0])
