"""Exact groups and padded buckets, for a framework that compiles for each shape.

Every signature is traced. Traces that differ only in numbers form a family, and one masked program
can serve many of them, given those numbers. So no branch on a size is missed, and no formula for
a mean or a scale has to be guessed.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from derivant._backends.ragged import (
    BucketProgram,
    RaggedBackend,
    Sketch,
    Tracing,
    Unsuited,
    Variation,
)
from derivant._ir.specs import Shape
from derivant._ragged import buckets
from derivant._ragged.groups import EXACT, PADDED, SINGLY, Group, even

_MOST_FUNCTIONS, _MOST_SIGNATURES = 8, 20_000
_MOST_BATCHED, _BATCH_SECONDS = 32, 2.5e-3
"""A longer batch saves no more launches than it loses by leaving the cache."""


@dataclass(eq=False)
class _Bucket:
    template: Sketch
    shapes: Sequence[Shape]
    layout: Variation
    program: BucketProgram
    batch: int
    reason: str = ""


@dataclass(eq=False)
class _Family:
    members: list[Sketch] = field(default_factory=list)
    buckets: list[_Bucket] = field(default_factory=list)


@dataclass
class Memory:
    """What is known about one function, with one set of options."""

    sketches: dict[Hashable, Sketch | str] = field(default_factory=dict)
    families: dict[Hashable, _Family] = field(default_factory=dict)
    homes: dict[Hashable, _Bucket] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.RLock)
    transient: bool = False


_memories: OrderedDict[Hashable, Memory] = OrderedDict()
_lock = threading.Lock()


def remembered(key: Hashable) -> Memory:
    with _lock:
        memory = _memories.pop(key, None)
        if memory is None or memory.transient or len(memory.sketches) > _MOST_SIGNATURES:
            memory = Memory()
        _memories[key] = memory
        while len(_memories) > _MOST_FUNCTIONS:
            _memories.popitem(last=False)
    return memory


class TracedPlanner:
    def __init__(
        self, tracing: Tracing, grouping: RaggedBackend, items: Sequence[Any], pad: Any, budget: int
    ) -> None:
        self._tracing, self._grouping, self._items = tracing, grouping, items
        self._pad, self._budget, self._key = pad, budget, (tracing.key, pad, budget)
        self._memory = remembered(self._key)

    def groups(self, kinds: Mapping[Hashable, list[int]], tick: Any = None) -> list[Group]:
        """With `pad=True`, this raises `Unsuited` in place of falling back."""
        memory = self._memory
        with memory.lock:
            try:
                new: dict[_Family, dict[Hashable, int]] = {}
                for kind, found in kinds.items():
                    if kind not in memory.homes and (family := self._family(kind)):
                        new.setdefault(family, {})[kind] = len(found)
                    if tick:
                        tick()
                for family, counts in new.items():
                    self._house(family, counts)
            finally:
                if memory.transient:
                    with _lock:
                        _memories.pop(self._key, None)
            return self._collect(kinds)

    def unseen(self, kinds: Mapping[Hashable, Any]) -> int:
        return sum(kind not in self._memory.sketches for kind in kinds)

    def _sketch(self, kind: Hashable) -> Sketch:
        sketch = self._memory.sketches[kind]
        assert isinstance(sketch, Sketch)
        return sketch

    def _family(self, kind: Hashable) -> _Family | None:
        memory = self._memory
        if is_new := kind not in memory.sketches:
            try:
                memory.sketches[kind] = self._tracing.sketch(kind)
            except Unsuited as reason:
                memory.sketches[kind] = str(reason)
        if isinstance(sketch := memory.sketches[kind], str):
            return None
        memory.transient |= sketch.transient
        empty = not sketch.numbers[sketch.is_size].all()
        family = memory.families.setdefault(sketch if empty else sketch.skeleton, _Family())
        family.members += [sketch] * is_new
        return family

    def _layout(self, members: Sequence[Sketch]) -> Variation:
        numbers = np.array([member.numbers for member in members])
        varying, columns = (numbers != numbers[0]).any(0), np.full(numbers.shape[1], -1)
        places: dict[bytes, int] = {}
        for slot in np.flatnonzero(varying):
            columns[slot] = places.setdefault(numbers[:, slot].tobytes(), len(places))
        values = zip(*(member.values for member in members), strict=True)
        same = self._tracing.same
        return Variation(columns, tuple(not all(same(xs[0], x) for x in xs[1:]) for xs in values))

    def _fits(self, sketch: Sketch, bucket: _Bucket) -> bool:
        """Whether it is no larger, and differs only in what the program is told."""
        ours, theirs, columns = sketch.numbers, bucket.template.numbers, bucket.layout.columns
        told = np.zeros(columns.max() + 2, ours.dtype)
        told[columns] = ours
        values = zip(sketch.values, bucket.template.values, bucket.layout.varying, strict=True)
        return (
            bool((ours <= theirs)[sketch.is_size].all())
            and np.array_equal(np.where(columns < 0, theirs, told[columns]), ours)
            and all(varying or self._tracing.same(x, y) for x, y, varying in values)
        )

    def _is_worth(self, sketch: Sketch, bucket: _Bucket) -> bool:
        bound = bucket.template.numbers
        extra = sketch.seconds(bound) - sketch.own_seconds
        cheap = extra < max(buckets.LAUNCH, sketch.own_seconds)
        return cheap and sketch.nbytes(bound) - sketch.nbytes(sketch.numbers) <= self._budget

    def _house(self, family: _Family, counts: dict[Hashable, int]) -> None:
        homes = self._memory.homes
        for kind in counts:
            sketch = self._sketch(kind)
            old = (b for b in family.buckets if self._is_worth(sketch, b) and self._fits(sketch, b))
            if home := min(old, key=lambda b: sketch.seconds(b.template.numbers), default=None):
                homes[kind] = home
        kinds, reason = [kind for kind in counts if kind not in homes], ""
        try:
            if kinds and self._pad is not False:
                self._pad_some(family, kinds, np.array([counts[kind] for kind in kinds]))
        except Unsuited as error:
            if self._pad is True:
                raise
            reason = str(error)
        for kind in (kind for kind in kinds if kind not in homes):
            sketch, shapes = self._sketch(kind), self._grouping.shapes(kind)
            homes[kind] = self._bucket(sketch, shapes, self._layout([sketch]), counts[kind])
            homes[kind].reason = reason or self._alone(family)

    def _alone(self, family: _Family) -> str:
        """Why a family's only member has no company."""
        sketch, families = family.members[0], self._memory.families
        if len(family.members) > 1 or self._pad is False or sketch in families:
            return ""
        others = [
            f for key, f in families.items() if f is not family and not isinstance(key, Sketch)
        ]
        if not others:
            return ""
        other = max(others[:64], key=lambda f: len(f.members))
        reason, is_operation = self._tracing.difference(sketch, other.members[0])
        if self._pad is True and (is_operation or len(other.members) == 1):
            self._memory.homes.clear()
            raise Unsuited(reason)
        return reason

    def _bucket(self, template: Sketch, shapes: Any, layout: Variation, count: int) -> _Bucket:
        seconds, nbytes = template.own_seconds, template.nbytes(template.numbers)
        most = min(
            _MOST_BATCHED, _BATCH_SECONDS / (seconds + 1e-9), self._budget / (2 * nbytes + 1)
        )
        batch = even(count, most) if template.batchable else 1
        program = self._tracing.program(template, layout, batch)
        return _Bucket(template, shapes, layout, program, batch)

    def _pad_some(self, family: _Family, kinds: Sequence[Hashable], counts: Any) -> None:
        if len(family.members) < 2:
            return
        sketches, shapes = list(map(self._sketch, kinds)), list(map(self._grouping.shapes, kinds))
        extents = np.array([[1, *(size for shape in each for size in shape)] for each in shapes])
        cells = buckets.choose(sketches, extents, counts, self._budget, always=self._pad is True)
        templates = []
        for cell in cells:
            bound = [
                tuple(map(max, *xs, xs[0])) for xs in zip(*(shapes[i] for i in cell), strict=True)
            ]
            template = next((sketches[i] for i in cell if shapes[i] == bound), None)
            try:
                template = template or self._tracing.sketch(kinds[cell[0]], bound)
            except Unsuited:
                continue
            if template.skeleton == sketches[0].skeleton:
                templates.append((cell, template, bound))
        layout, verified = self._layout([*family.members, *(t for _, t, _ in templates)]), False
        for cell, template, bound in templates:
            if len(cell) > 1 or self._pad is True:
                bucket = self._bucket(template, bound, layout, int(counts[cell].sum()))
                if not verified:
                    bucket.program.verify()
                    verified = True
                family.buckets.append(bucket)
                housed = (kinds[i] for i in cell if self._fits(sketches[i], bucket))
                self._memory.homes.update(dict.fromkeys(housed, bucket))

    def _collect(self, kinds: Mapping[Hashable, list[int]]) -> list[Group]:
        sketches: dict[int, Sketch] = {}
        rooms: dict[_Bucket, list[Hashable]] = {}
        groups = []
        for kind, found in kinds.items():
            if isinstance(sketch := self._memory.sketches[kind], str):
                groups.append(Group(SINGLY, [], reason=sketch))
            else:
                sketches.update(dict.fromkeys(found, sketch))
                rooms.setdefault(self._memory.homes[kind], []).append(kind)

        def run(bucket: _Bucket, positions: Sequence[int]) -> list[Any]:
            items, each = [self._items[i] for i in positions], [sketches[i] for i in positions]
            return bucket.program(self._tracing.shared, items, each)

        for bucket, housed in sorted(rooms.items(), key=lambda room: list(room[0].shapes)):
            template, positions = bucket.template, [i for kind in housed for i in kinds[kind]]
            seconds = len(positions) * template.own_seconds
            useful = sum(len(kinds[kind]) * self._sketch(kind).own_seconds for kind in housed)
            groups.append(
                Group(
                    PADDED if (bucket.layout.columns >= 0).any() else EXACT,
                    positions,
                    bucket.shapes,
                    bucket.batch,
                    partial(run, bucket),
                    bucket.reason,
                    waste=1 - useful / seconds if seconds else 0,
                    nbytes=bucket.batch * template.nbytes(template.numbers),
                    seconds=seconds + buckets.compile_seconds(template),
                    compiles=True,
                )
            )
        return groups
