"""Exact groups, for a framework that compiles nothing. Batching saves the cost of each launch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import inf, prod
from typing import Any

from derivant._backends.devices import Speeds
from derivant._backends.ragged import (
    CallProfile,
    CannotGroupError,
    EagerFunction,
    RaggedBackend,
    UserFunctionError,
)
from derivant._backends.results import disagreement, host_arrays
from derivant._ir.specs import Shape
from derivant._ragged.groups import EXACT, Group, even_batch, not_grouped
from derivant._ragged.items import ItemFailedError

_LAUNCH, _BATCHED_LAUNCH, _VMAP = 2e-6, 1e-5, 8e-5
"""Seconds: for an operator that the user calls directly, for one under `vmap`, and to enter it."""
_FEWEST_ITEMS = 256
"""With fewer items in sizeable groups, finding out whether batching pays costs too much."""
_FEWEST_OPERATIONS = 3
"""Sorting, stacking and unstacking an item, and watching its shape, cost about two launches."""
_TOO_LITTLE = "batching would save too little"


def _break_even(operations: int, seconds: float) -> float:
    """The size of batch above which `vmap` wins, if an item's arithmetic takes `seconds`."""
    # Stacking is a copy, and a batch is further from the processor than one item.
    saved = _LAUNCH * (operations + 0.5) - seconds / 2
    return (_VMAP + _BATCHED_LAUNCH * (operations + 1)) / saved if saved > 0 else inf


def _entries(shapes: Sequence[Shape]) -> int:
    return max(1, sum(map(prod, shapes)))


class EagerPlanner:
    def __init__(
        self,
        function: EagerFunction,
        backend: RaggedBackend,
        items: Sequence[Any],
        budget: int,
        speeds: Speeds,
    ) -> None:
        self._function, self._backend, self._items = function, backend, items
        self._budget, self._speeds = budget, speeds
        self.known_results: dict[int, Any] = {}
        """Of the calls that it profiled, by position."""
        self._is_verified = False
        """Whether a batch has agreed with a plain call."""
        self._first_batch_failure = ""

    def groups(self, by_signature: Callable[[], Mapping[Hashable, list[int]]]) -> list[Group]:
        """The first item is profiled, and then the largest, whose costs are scaled for the rest.

        `by_signature` reads every item, so it is called only if batching may pay.
        """
        if len(self._items) < _FEWEST_ITEMS:
            return [not_grouped("there are too few items for batching to pay")]
        profile = self._profile(0)
        if profile.obstacle or profile.operations < _FEWEST_OPERATIONS:
            return [not_grouped(profile.obstacle or _TOO_LITTLE)]
        least = _break_even(profile.operations, 0)
        sizeable = {key: each for key, each in by_signature().items() if len(each) > least}
        if sum(map(len, sizeable.values())) < _FEWEST_ITEMS:
            return [not_grouped("too few items share a shape")]
        shapes = {signature: self._backend.shapes(signature) for signature in sizeable}
        largest = max(shapes, key=lambda signature: _entries(shapes[signature]))
        if sizeable[largest][0] != 0:
            profile = self._profile(sizeable[largest][0])
            if profile.obstacle:
                return [not_grouped(profile.obstacle)]
        return [
            self._group(positions, shapes[signature], profile, _entries(shapes[largest]))
            for signature, positions in sizeable.items()
        ]

    def _profile(self, position: int) -> CallProfile:
        try:
            profile = self._function.profile(self._items[position])
        except UserFunctionError as failure:
            raise ItemFailedError(position, str(failure)) from failure.__cause__
        self.known_results[position] = profile.result
        return profile

    def _group(
        self, positions: list[int], shapes: list[Shape], profile: CallProfile, profiled_entries: int
    ) -> Group:
        speeds, entries = self._speeds, _entries(shapes)
        scale = entries / profiled_entries
        nbytes = scale * profile.nbytes + 8 * entries
        seconds = scale * profile.flops / speeds.small_flops + nbytes / speeds.uncached_bytes
        batch = even_batch(len(positions), min(self._budget, speeds.cache) / nbytes)
        if batch <= _break_even(profile.operations, seconds):
            return not_grouped(_TOO_LITTLE)
        return Group(
            EXACT,
            positions,
            shapes,
            batch,
            self._run_batch,
            nbytes=batch * nbytes,
            seconds=len(positions) * seconds,
        )

    def _run_batch(self, positions: Sequence[int]) -> list[Any]:
        """If the first batch fails, no other is tried."""
        if self._first_batch_failure:
            raise CannotGroupError(self._first_batch_failure)
        items = [self._items[position] for position in positions]
        if self._is_verified:
            return self._function.batched(items)
        try:
            results = self._function.batched(items)
            self._verify(items[-1], results[-1])
        except CannotGroupError as error:
            self._first_batch_failure = str(error)
            raise
        self._is_verified = True
        return results

    def _verify(self, last_item: Any, batched: Any) -> None:
        """Some batching rules are right for the first item only, so the last is tested."""
        try:
            plain = self._function.profile(last_item).result
        except UserFunctionError as failure:
            raise CannotGroupError(str(failure)) from failure.__cause__
        if not self._agree(plain, batched):
            raise CannotGroupError("vmap gives another result")

    def _agree(self, plain: Any, batched: Any) -> bool:
        if self._backend.signature(plain) != self._backend.signature(batched):
            return False
        tolerance = self._function.batch_tolerance((plain, batched))
        plain, batched = self._function.to_host((plain, batched))
        return not disagreement(host_arrays(plain), host_arrays(batched), tolerance)
