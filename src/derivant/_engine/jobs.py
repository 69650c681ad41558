"""Grouping summands into loops, and sizing each loop's chunks for speed within a budget."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from derivant._backends.devices import Device
from derivant._engine.cost import Cost, estimate
from derivant._engine.network import Block, Label, Summand, extent
from derivant._engine.ordering import order
from derivant._engine.schedule import Schedule

_MOST_LABELS = 6
_MOST_SLOWDOWN, _UNNOTICED_SECONDS = 100, 0.2
"""Chunks of single entries would fit any budget, and never finish."""


class Chunking(NamedTuple):
    job: "Job"
    chunk: Mapping[Label, int]
    cost: Cost
    split: Label | None = None
    """The label that workers share."""
    kept: bool = False
    """Whether an outer gradient keeps the values of every chunk, and recomputes none."""


class Job:
    """Summands that share their passes, and so are computed in one loop."""

    def __init__(
        self, summands: Sequence[Summand], dtype: str, device: Device, differentiated: bool
    ) -> None:
        self.summands, self.dtype, self.device = summands, dtype, device
        self._differentiated = differentiated
        self._schedules: dict[frozenset[Label], Schedule] = {}
        self._orders = []
        for network, _, _ in summands:
            factors = [factor.labels for factor in network.factors]
            present = set().union(*factors)
            result = tuple(a for index in network.indices for a in index if a in present)
            self._orders.append(order(factors, result) if factors else [])

    @cached_property
    def pure(self) -> bool:
        sources = (factor.source for s in self.summands for factor in s.network.factors)
        return all(source.of.pure for source in sources if isinstance(source, Block))

    def schedule(self, looped: frozenset[Label]) -> Schedule:
        if looped not in self._schedules:
            schedule = self._schedules[looped] = Schedule(looped, self.dtype)
            for summand, products in zip(self.summands, self._orders, strict=True):
                schedule.add(summand, products)
        return self._schedules[looped]

    def chunked(
        self, chunk: Mapping[Label, int], split: Label | None = None, budget: float = 0
    ) -> Chunking:
        """Its chunks are kept for an outer gradient if that is faster, and fits `budget`."""
        chunk = {label: size for label, size in chunk.items() if size < label.size}
        value, recomputed, kept = estimate(
            self.schedule(frozenset(chunk)), chunk, self.device, split
        )
        if not self._differentiated:
            return Chunking(self, chunk, value, split)
        if split is None and kept.peak_bytes <= budget and kept.seconds <= recomputed.seconds:
            return Chunking(self, chunk, kept, kept=True)
        return Chunking(self, chunk, recomputed, split)

    def fit(self, *budgets: float) -> Chunking:
        """The fastest chunks found within the first budget that any fit; or else the smallest."""
        for budget in budgets:
            searches = (self._search(budget, split) for split in self._splits())
            fastest = min(searches, key=partial(_badness, budget))
            if fastest.cost.peak_bytes <= budget:
                break
        return fastest

    def _splits(self) -> Sequence[Label | None]:
        """Samples where there are enough, since they may be sharded and need no summing."""
        if (workers := self.device.workers) == 1:
            return [None]
        labels = self._divisible()
        samples = [a for a in labels if a.role == "samples" and a.size >= workers]
        return samples[:1] or labels[:3] or [None]

    def _search(self, budget: float, split: Label | None) -> Chunking:
        """Change the chunk size of one label at a time, for as long as that helps."""
        badness, labels = partial(_badness, budget), self._divisible()
        share = {} if split is None else {split: -(-split.size // self.device.workers)}
        best = self.chunked(share, split, budget)
        patience = _MOST_SLOWDOWN * best.cost.seconds + _UNNOTICED_SECONDS
        while True:
            moves = [
                self.chunked({**best.chunk, label: size}, split, budget)
                for label in labels
                for size in _chunk_sizes(share.get(label, label.size))
            ]
            tolerable = (move for move in moves if move.cost.seconds <= patience)
            best_move = min(tolerable, key=badness, default=best)
            if badness(best_move) >= badness(best):
                return best
            best = best_move

    def _divisible(self) -> list[Label]:
        """The labels that a loop may run over, those of the largest arrays first."""
        whole: set[Label] = set()
        for network, _, _ in self.summands:
            # A window of a total is contiguous only along the leading digit of each index.
            whole.update(label for index in network.indices for label in index[1:])
            for factor in network.blocks:
                assert isinstance(factor.source, Block)
                samples, _, entries = factor.axes
                whole.update(entries if factor.source.of.divisible else entries + samples)
        named = {a for s in self.summands for factor in s.network.factors for a in factor.labels}
        weights = dict.fromkeys(sorted(named - whole, key=repr), 0.0)
        for instruction in self.schedule(frozenset(named)).instructions:
            labels = [label for label in instruction.dims if label is not None]
            labels += instruction.summed if instruction.elementwise else ()
            for label in weights.keys() & labels:
                weights[label] += instruction.entries * extent(labels)
        return sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_LABELS]


def _badness(budget: float, chunking: Chunking) -> tuple[float, float]:
    return max(chunking.cost.peak_bytes, budget), chunking.cost.seconds


def _chunk_sizes(size: int) -> list[int]:
    """Halvings of `size`, moved to a near divisor if any: an odd last chunk costs a compile."""
    sizes, target = [size], size
    while target > 1:
        target = -(-target // 2)
        near = range(target, max(target * 3 // 4, target - 200), -1)
        sizes.append(next((chunk for chunk in near if size % chunk == 0), target))
    return sizes


def group(
    summands: Sequence[Summand], dtype: str, device: Device, differentiated: bool = False
) -> list[Job]:
    groups: dict[Hashable, list[Summand]] = {}
    for summand in summands:
        blocks = (factor.source for factor in summand.network.blocks)
        passes = frozenset(block.of for block in blocks if isinstance(block, Block))
        groups.setdefault(passes, []).append(summand)
    return [Job(members, dtype, device, differentiated) for members in groups.values()]
