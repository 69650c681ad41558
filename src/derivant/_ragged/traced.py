"""Exact groups and padded buckets, for a framework that compiles for each shape.

Every signature is traced. The traces that share a skeleton are called a family. One masked program
can serve many of a family, given their numbers and values as arguments. So no branch on a size is
missed, and no formula for a mean or a scale has to be guessed.
"""

import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from derivant._backends.arrays import Tick
from derivant._backends.ragged import (
    BucketProgram,
    CannotGroupError,
    ItemTrace,
    RaggedBackend,
    TracedFunction,
    Variation,
)
from derivant._ir.specs import Shape
from derivant._ragged.buckets import LAUNCH_SECONDS, choose_buckets, compile_seconds
from derivant._ragged.groups import EXACT, PADDED, Group, Pad, even_batch, not_grouped
from derivant._util.cache import BoundedCache

_MOST_FUNCTIONS, _MOST_SIGNATURES = 8, 20_000
_MOST_BATCHED, _BATCH_SECONDS = 32, 2.5e-3
"""A longer batch saves no more launches than it loses by leaving the cache."""
_MOST_FAMILIES_COMPARED = 64


@dataclass(eq=False)
class _Bucket:
    """If nothing varies in it, it is an exact group."""

    template: ItemTrace
    shapes: Sequence[Shape]
    variation: Variation
    program: BucketProgram
    batch: int
    reason: str = ""
    """Why it is not padded."""


class _ProposedBucket(NamedTuple):
    members: list[int]
    """Positions in a list of signatures."""
    template: ItemTrace
    shapes: Sequence[Shape]


@dataclass(eq=False)
class _Family:
    members: list[ItemTrace] = field(default_factory=list)
    padded_buckets: list[_Bucket] = field(default_factory=list)
    is_empty: bool = False
    """A trace with an axis of size 0 is never padded, and so has a family to itself."""


@dataclass
class _FunctionRecord:
    """What is kept between calls about one function, with one set of options."""

    traces: dict[Hashable, ItemTrace] = field(default_factory=dict)
    refusals: dict[Hashable, str] = field(default_factory=dict)
    """For each signature that has no trace, why."""
    buckets: dict[Hashable, _Bucket] = field(default_factory=dict)
    """By signature, as are the two above."""
    families: dict[Hashable, _Family] = field(default_factory=dict)
    """By skeleton."""
    lock: Any = field(default_factory=threading.RLock)
    holds_tracers: bool = False

    def has_seen(self, signature: Hashable) -> bool:
        return signature in self.traces or signature in self.refusals

    @property
    def is_reusable(self) -> bool:
        return not self.holds_tracers and len(self.traces) + len(self.refusals) <= _MOST_SIGNATURES


_records = BoundedCache[Hashable, _FunctionRecord](_MOST_FUNCTIONS)
_records_lock = threading.Lock()


def _record_for(key: Hashable) -> _FunctionRecord:
    with _records_lock:  # so that threads that start together share one record
        record = _records.get(key)
        if record is None or not record.is_reusable:
            record = _FunctionRecord()
        _records.put(key, record)
    return record


class TracedPlanner:
    def __init__(
        self,
        function: TracedFunction,
        backend: RaggedBackend,
        items: Sequence[Any],
        pad: Pad,
        budget: int,
    ) -> None:
        self._function, self._backend, self._items = function, backend, items
        self._pad, self._budget = pad, budget
        self._key = function.key, pad, budget
        self._record = _record_for(self._key)

    def count_untraced(self, signatures: Iterable[Hashable]) -> int:
        return sum(1 for signature in signatures if not self._record.has_seen(signature))

    def groups(self, by_signature: Mapping[Hashable, list[int]], tick: Tick | None) -> list[Group]:
        """With `pad=True`, this raises `CannotGroupError` in place of falling back."""
        record = self._record
        with record.lock, self._function.planning():
            try:
                unassigned: dict[_Family, dict[Hashable, int]] = {}
                for signature, positions in by_signature.items():
                    if signature not in record.buckets and (family := self._family(signature)):
                        unassigned.setdefault(family, {})[signature] = len(positions)
                    if tick:
                        tick()
                for family, counts in unassigned.items():
                    self._assign_buckets(family, counts)
            finally:
                if record.holds_tracers:
                    _records.discard(self._key)
            return self._as_groups(by_signature)

    def _family(self, signature: Hashable) -> _Family | None:
        """Traces `f` if the signature is new. `None` if it cannot be traced."""
        record = self._record
        is_new = not record.has_seen(signature)
        if is_new:
            try:
                record.traces[signature] = self._function.trace(signature)
            except CannotGroupError as reason:
                record.refusals[signature] = str(reason)
        trace = record.traces.get(signature)
        if trace is None:
            return None
        record.holds_tracers |= trace.holds_tracers
        is_empty = not trace.numbers[trace.is_size].all()
        key = trace if is_empty else trace.skeleton
        family = record.families.setdefault(key, _Family(is_empty=is_empty))
        if is_new:
            family.members.append(trace)
        return family

    def _assign_buckets(self, family: _Family, counts: Mapping[Hashable, int]) -> None:
        """Give each signature an existing bucket, or else a new padded one, or else an exact one.

        `counts` has the number of items of each signature.
        """
        traces, buckets = self._record.traces, self._record.buckets
        for signature in counts:
            if existing := self._cheapest_existing_bucket(family, traces[signature]):
                buckets[signature] = existing
        remaining = {key: count for key, count in counts.items() if key not in buckets}
        reason = ""
        if remaining and self._pad is not False and len(family.members) > 1:
            try:
                self._add_padded_buckets(family, remaining)
            except CannotGroupError as error:
                if self._pad is True:
                    raise
                reason = str(error)
        for signature, count in remaining.items():
            if signature not in buckets:
                trace, shapes = traces[signature], self._backend.shapes(signature)
                buckets[signature] = self._bucket(trace, shapes, self._variation([trace]), count)
                buckets[signature].reason = reason or self._why_not_padded(family)

    def _cheapest_existing_bucket(self, family: _Family, trace: ItemTrace) -> _Bucket | None:
        usable = (
            bucket
            for bucket in family.padded_buckets
            if self._wastes_little(trace, bucket) and self._fits(trace, bucket)
        )
        return min(usable, key=lambda bucket: trace.seconds(bucket.template.numbers), default=None)

    def _wastes_little(self, trace: ItemTrace, bucket: _Bucket) -> bool:
        padded = bucket.template.numbers
        extra_seconds = trace.seconds(padded) - trace.own_seconds
        return (
            extra_seconds < max(LAUNCH_SECONDS, trace.own_seconds)
            and trace.nbytes(padded) - trace.own_nbytes <= self._budget
        )

    def _fits(self, trace: ItemTrace, bucket: _Bucket) -> bool:
        """Whether it is no larger than the template, and differs only in what may vary."""
        template, columns = bucket.template, bucket.variation.columns
        # The numbers that the program would work with. Column -1 lands in a spare last entry.
        arguments = np.zeros(columns.max() + 2, trace.numbers.dtype)
        arguments[columns] = trace.numbers
        used = np.where(columns < 0, template.numbers, arguments[columns])
        values = zip(trace.values, template.values, bucket.variation.varying, strict=True)
        return (
            bool((trace.numbers <= template.numbers)[trace.is_size].all())
            and np.array_equal(used, trace.numbers)
            and all(varying or self._function.are_equal(x, y) for x, y, varying in values)
        )

    def _variation(self, traces: Sequence[ItemTrace]) -> Variation:
        numbers = np.array([trace.numbers for trace in traces])
        columns = np.full(numbers.shape[1], -1)
        places: dict[bytes, int] = {}
        for slot in np.flatnonzero((numbers != numbers[0]).any(0)):
            columns[slot] = places.setdefault(numbers[:, slot].tobytes(), len(places))
        varying = tuple(
            not all(self._function.are_equal(first, other) for other in others)
            for first, *others in zip(*(trace.values for trace in traces), strict=True)
        )
        return Variation(columns, varying)

    def _why_not_padded(self, family: _Family) -> str:
        """Why this shape's trace matches no other. Empty if it does, or if it is never padded."""
        if len(family.members) > 1 or self._pad is False or family.is_empty:
            return ""
        others = [f for f in self._record.families.values() if f is not family and not f.is_empty]
        if not others:
            return ""
        largest = max(others[:_MOST_FAMILIES_COMPARED], key=lambda other: len(other.members))
        difference = self._function.difference(family.members[0], largest.members[0])
        # `pad=True` allows a branch on the size, provided that other shapes can be padded.
        if self._pad is True and (difference.is_unmaskable or len(largest.members) == 1):
            self._record.buckets.clear()  # so that the next call raises too
            raise CannotGroupError(difference.reason)
        return difference.reason

    def _bucket(
        self, template: ItemTrace, shapes: Sequence[Shape], variation: Variation, count: int
    ) -> _Bucket:
        most_by_time = _BATCH_SECONDS / (template.own_seconds + 1e-9)
        most_by_memory = self._budget / (2 * template.own_nbytes + 1)
        most = min(_MOST_BATCHED, most_by_time, most_by_memory)
        batch = even_batch(count, most) if template.batchable else 1
        program = self._function.program(template, variation, batch)
        return _Bucket(template, shapes, variation, program, batch)

    def _add_padded_buckets(self, family: _Family, counts: Mapping[Hashable, int]) -> None:
        signatures, sizes = list(counts), np.array(list(counts.values()))
        proposals = list(self._proposed_buckets(signatures, sizes))
        variation = self._variation([*family.members, *(p.template for p in proposals)])
        is_verified = False
        for members, template, shapes in proposals:
            if len(members) == 1 and self._pad is not True:
                continue
            bucket = self._bucket(template, shapes, variation, int(sizes[members].sum()))
            if not is_verified:  # all share a skeleton and a variation, so one test is enough
                bucket.program.verify()
                is_verified = True
            family.padded_buckets.append(bucket)
            for signature in (signatures[i] for i in members):
                if self._fits(self._record.traces[signature], bucket):
                    self._record.buckets[signature] = bucket

    def _proposed_buckets(
        self, signatures: Sequence[Hashable], counts: Any
    ) -> Iterator[_ProposedBucket]:
        """Those that the cost model chooses, if their template turns out to be in the family."""
        traces = [self._record.traces[signature] for signature in signatures]
        shapes = [self._backend.shapes(signature) for signature in signatures]
        extents = np.array([[1, *(size for shape in each for size in shape)] for each in shapes])
        chosen = choose_buckets(traces, extents, counts, self._budget, always=self._pad is True)
        for members in chosen:
            bound = _largest_shapes([shapes[i] for i in members])
            template = next((traces[i] for i in members if shapes[i] == bound), None)
            if template is None:
                try:
                    template = self._function.trace(signatures[members[0]], bound)
                except CannotGroupError:
                    continue
            if template.skeleton == traces[0].skeleton:
                yield _ProposedBucket(members, template, bound)

    def _as_groups(self, by_signature: Mapping[Hashable, list[int]]) -> list[Group]:
        groups = []
        contents: dict[_Bucket, dict[ItemTrace, list[int]]] = {}
        for signature, positions in by_signature.items():
            if (trace := self._record.traces.get(signature)) is None:
                groups.append(not_grouped(self._record.refusals[signature]))
            else:
                contents.setdefault(self._record.buckets[signature], {})[trace] = positions
        for bucket in sorted(contents, key=lambda bucket: list(bucket.shapes)):
            groups.append(self._group(bucket, contents[bucket]))
        return groups

    def _group(self, bucket: _Bucket, by_trace: Mapping[ItemTrace, list[int]]) -> Group:
        traces = {i: trace for trace, positions in by_trace.items() for i in positions}
        seconds = len(traces) * bucket.template.own_seconds
        useful = sum(len(positions) * trace.own_seconds for trace, positions in by_trace.items())
        return Group(
            route=PADDED if (bucket.variation.columns >= 0).any() else EXACT,
            positions=list(traces),
            shapes=bucket.shapes,
            batch=bucket.batch,
            run=partial(self._run_batch, bucket, traces),
            reason=bucket.reason,
            waste=1 - useful / seconds if seconds else 0,
            nbytes=bucket.batch * bucket.template.own_nbytes,
            seconds=seconds + compile_seconds(bucket.template),
            compiles=True,
        )

    def _run_batch(
        self, bucket: _Bucket, traces: Mapping[int, ItemTrace], positions: Sequence[int]
    ) -> list[Any]:
        items = [self._items[i] for i in positions]
        return bucket.program(self._function.shared, items, [traces[i] for i in positions])


def _largest_shapes(items: Sequence[Sequence[Shape]]) -> list[Shape]:
    """For each array of an item, the largest size along each axis over all `items`."""
    return [
        tuple(max(sizes) for sizes in zip(*shapes, strict=True))
        for shapes in zip(*items, strict=True)
    ]
