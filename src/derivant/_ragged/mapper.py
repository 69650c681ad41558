"""Planning and running a map over items that are all in memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from derivant import _backends
from derivant._backends.arrays import Tick
from derivant._backends.core import Backend
from derivant._backends.devices import default_budget, host_budget, speeds
from derivant._backends.ragged import CannotGroupError, EagerFunction, RaggedBackend
from derivant._ragged.eager import EagerPlanner
from derivant._ragged.groups import SINGLY, BatchRunner, Group, Pad, not_grouped
from derivant._ragged.items import ItemFailedError
from derivant._ragged.traced import TracedPlanner
from derivant._util.errors import warn_at_callers_line
from derivant._util.progress import progress_bar
from derivant._util.text import described

_SECONDS_PER_TRACE, _SECONDS_PER_CALL = 0.01, 1e-3
_MOST_REASONS = 3
_FRAMEWORK_ERRORS = (RuntimeError, MemoryError, TypeError)
"""Raised if a batch does not fit the device, or if its arrays cannot be stacked or copied."""


class Mapper:
    def __init__(
        self,
        f: Callable[[Any], Any],
        items: Sequence[Any],
        pad: Pad,
        budget: int | None,
        progress: bool | None,
    ) -> None:
        self._f, self._items, self._pad, self._progress = f, items, pad, progress
        self._given_budget = budget
        self.budget = host_budget(budget)
        """Once the items' device is known, the default is that device's."""
        self._known_results: dict[int, Any] = {}
        """Of the calls that were made for planning, by position."""

    def groups(self) -> list[Group]:
        """The last group holds the items that no other takes, which are called one by one."""
        planned = self._planned_groups()
        groups = [group for group in planned if group.route != SINGLY]
        is_left = np.ones(len(self._items), bool)
        for group in groups:
            is_left[group.positions] = False
        if is_left.any():
            reasons = list(dict.fromkeys(g.reason for g in planned if g.route == SINGLY))
            reason = "; ".join(reasons[:_MOST_REASONS])
            groups.append(Group(SINGLY, np.flatnonzero(is_left).tolist(), reason=reason))
        return groups

    def run(self) -> list[Any]:
        """The items of a batch that fails are called one by one, which raises any error of f's."""
        groups = self.groups()
        results: list[Any] = [None] * len(self._items)
        singles = [i for group in groups if group.run is None for i in group.positions]
        seconds = sum(group.seconds for group in groups) + _SECONDS_PER_CALL * len(singles)
        first_failure = ""
        with progress_bar(self._progress, "Mapping", len(results), seconds) as tick:
            for run, positions in _batches(groups):
                try:
                    batch_results = run(positions)
                except (CannotGroupError, *_FRAMEWORK_ERRORS) as error:
                    reason = str(error) if isinstance(error, CannotGroupError) else described(error)
                    first_failure = first_failure or reason
                    singles += positions
                    continue
                for position, result in zip(positions, batch_results, strict=True):
                    results[position] = result
                    if tick:
                        tick()
            self._call_singly(sorted(singles), results, tick)
        if first_failure:
            warn_at_callers_line(
                f"some items ran one by one, since a batch failed: {first_failure}"
            )
        return results

    def _call_singly(
        self, positions: Sequence[int], results: list[Any] | dict[int, Any], tick: Tick | None
    ) -> None:
        f, items, known = self._f, self._items, self._known_results
        for position in positions:
            try:
                results[position] = known[position] if position in known else f(items[position])
            except Exception as error:  # the user's function may raise anything
                raise ItemFailedError(position, described(error)) from error
            if tick:
                tick()

    def _framework(self) -> Backend | None:
        """That of the first item. For NumPy arrays, that of its result, if that one traces."""
        first = self._items[0]
        owners = _backends.owners(first)
        if not owners and _backends.imported():
            self._call_singly([0], self._known_results, None)
            owners = [
                core
                for core in _backends.owners(self._known_results[0])
                if _holds_numpy(core, first) and core.arrays([]).device.fuses
            ]
        return owners[0] if len(owners) == 1 else None

    def _by_signature(self, backend: RaggedBackend) -> dict[Hashable, list[int]]:
        """The positions of the items of each signature."""
        positions: dict[Hashable, list[int]] = {}
        signature = backend.signature
        for position, item in enumerate(self._items):
            try:
                positions.setdefault(signature(item), []).append(position)
            except (TypeError, ValueError, RuntimeError):  # an odd item joins no group
                continue
        return positions

    def _planned_groups(self) -> list[Group]:
        core = self._framework() if self._items else None
        if core is None:
            return [not_grouped("the items are not arrays of f's framework")]
        device = core.arrays(core.flatten(self._items[0])[0]).device
        self.budget = default_budget(device) if self._given_budget is None else self._given_budget
        backend = _backends.for_ragged(core.name)
        function = backend.wrap(self._f, device)
        if isinstance(function, EagerFunction):
            eager = EagerPlanner(function, backend, self._items, self.budget, speeds(device))
            self._known_results = eager.known_results
            return eager.groups(lambda: self._by_signature(backend))

        by_signature = self._by_signature(backend)
        try:
            function.prepare(by_signature)
        except CannotGroupError as reason:
            if self._pad is True:
                raise
            return [not_grouped(str(reason))]
        traced = TracedPlanner(function, backend, self._items, self._pad, self.budget)
        seconds = _SECONDS_PER_TRACE * traced.count_untraced(by_signature)
        progress = self._progress if seconds else False
        with progress_bar(progress, "Tracing", len(by_signature), seconds) as tick:
            groups = traced.groups(by_signature, tick)
        refusals = [group.reason for group in groups if group.route == SINGLY]
        if self._pad is True and refusals:
            raise CannotGroupError(refusals[0])
        return groups


def _batches(groups: Sequence[Group]) -> Iterator[tuple[BatchRunner, Sequence[int]]]:
    for group in groups:
        if group.run is not None:
            for start in range(0, len(group.positions), group.batch):
                yield group.run, group.positions[start : start + group.batch]


def _holds_numpy(core: Backend, item: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in core.flatten(item)[0])
