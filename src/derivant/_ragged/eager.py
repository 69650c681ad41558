"""Exact groups, for a framework that compiles nothing. Batching saves the cost of each launch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import inf, prod
from typing import Any

from derivant._backends.devices import Speeds
from derivant._backends.ragged import CallProfile, Eager, RaggedBackend, Unsuited
from derivant._backends.results import disagreement, numbers
from derivant._ragged.groups import EXACT, SINGLY, Group, even
from derivant._ragged.items import Failed
from derivant._util.text import described

_LAUNCH, _BATCHED_LAUNCH, _VMAP = 2e-6, 1e-5, 8e-5
"""Seconds: for an operator that the user calls directly, for one under `vmap`, and to enter it."""
_FEWEST = 256
"""With fewer items in sizeable groups, finding out whether batching pays costs too much."""
_FEWEST_OPERATIONS = 2
"""Stacking and unstacking an item cost about as much as one launch."""
_TOO_LITTLE = "batching would save too little"


def _break_even(operations: int, seconds: float) -> float:
    """The size of batch above which `vmap` wins, if an item's arithmetic takes `seconds`."""
    # Stacking is a copy, and a batch is further from the processor than one item.
    saved = _LAUNCH * (operations + 0.5) - seconds / 2
    return (_VMAP + _BATCHED_LAUNCH * (operations + 1)) / saved if saved > 0 else inf


class EagerPlanner:
    def __init__(
        self,
        eager: Eager,
        grouping: RaggedBackend,
        items: Sequence[Any],
        budget: int,
        speeds: Speeds,
    ) -> None:
        self._speeds = speeds
        self._eager, self._grouping, self._items, self._budget = eager, grouping, items, budget
        self.done: dict[int, Any] = {}
        """The results of the calls that it watched."""
        self._compared, self._obstacle = False, ""

    def _survey(self, position: int) -> CallProfile:
        try:
            survey = self._eager.survey(self._items[position])
        except Exception as error:
            raise Failed(position, described(error)) from error
        self.done[position] = survey.result
        return survey

    def groups(self, sort: Callable[[], Mapping[Hashable, list[int]]]) -> list[Group]:
        """The first item is watched, and then the largest, by which the others are judged."""
        if len(self._items) < _FEWEST:
            return [Group(SINGLY, [], reason="there are too few items for batching to pay")]
        survey = self._survey(0)
        if survey.obstacle or survey.operations < _FEWEST_OPERATIONS:
            return [Group(SINGLY, [], reason=survey.obstacle or _TOO_LITTLE)]
        least = _break_even(survey.operations, 0)
        kinds = {kind: found for kind, found in sort().items() if len(found) > least}
        if sum(map(len, kinds.values())) < _FEWEST:
            return [Group(SINGLY, [], reason="too few items share a shape")]
        shapes = {kind: self._grouping.shapes(kind) for kind in kinds}
        sizes = {kind: max(1, sum(map(prod, found))) for kind, found in shapes.items()}
        largest = max(sizes, key=sizes.__getitem__)
        if kinds[largest][0] and (survey := self._survey(kinds[largest][0])).obstacle:
            return [Group(SINGLY, [], reason=survey.obstacle)]
        speeds, groups = self._speeds, []
        for kind, found in kinds.items():
            share = sizes[kind] / sizes[largest]
            nbytes = share * survey.nbytes + 8 * sizes[kind]
            seconds = share * survey.flops / speeds.small_flops + nbytes / speeds.uncached_bytes
            batch = even(len(found), min(self._budget, speeds.cache) / nbytes)
            if batch > _break_even(survey.operations, seconds):
                group = Group(EXACT, found, shapes[kind], batch, self._run)
                groups.append(group._replace(nbytes=batch * nbytes, seconds=len(found) * seconds))
            else:
                groups.append(Group(SINGLY, [], reason=_TOO_LITTLE))
        return groups

    def _run(self, positions: Sequence[int]) -> list[Any]:
        """Some operators' batching rules are right for the first element only, so one is tested."""
        if self._obstacle:
            raise Unsuited(self._obstacle)
        items = [self._items[position] for position in positions]
        try:
            results = self._eager.batched(items)
        except Exception as error:
            self._obstacle = "" if self._compared else described(error)
            raise
        if not self._compared:
            if not self._agree(self._eager.survey(items[-1]).result, results[-1]):
                self._obstacle = "vmap gives another result"
                raise Unsuited(self._obstacle)
            self._compared = True
        return results

    def _agree(self, alone: Any, batched: Any) -> bool:
        if self._grouping.signature(alone) != self._grouping.signature(batched):
            return False
        (alone, batched), tolerance = self._eager.on_host((alone, batched))
        return not disagreement(numbers(alone), numbers(batched), tolerance)
