"""Grouping summands into loops, and sizing each loop's chunks for speed within a budget."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from derivant._backends.protocol import Device
from derivant._operators.engine.cost import Cost, estimate
from derivant._operators.engine.network import Block, Label, Summand, extent
from derivant._operators.engine.ordering import order
from derivant._operators.engine.schedule import Schedule

_MOST_LABELS = 6
_MOST_SLOWDOWN, _UNNOTICED_SECONDS = 100, 0.2
"""Chunks of single entries would fit any budget, and never finish."""


class Chunking(NamedTuple):
    job: "Job"
    chunk: Mapping[Label, int]
    cost: Cost


class Job:
    """Summands that share their passes, and so are computed in one loop."""

    def __init__(self, summands: Sequence[Summand], dtype: str, device: Device) -> None:
        self.summands, self.dtype, self.device = summands, dtype, device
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

    def chunked(self, chunk: Mapping[Label, int]) -> Chunking:
        chunk = {label: size for label, size in chunk.items() if size < label.size}
        return Chunking(self, chunk, estimate(self.schedule(frozenset(chunk)), chunk, self.device))

    def fit(self, *budgets: float) -> Chunking:
        """The fastest chunks found within the first budget that any fit; or else the smallest."""
        for budget in budgets:
            found = self._search(budget)
            if found.cost.peak_bytes <= budget:
                break
        return found

    def _search(self, budget: float) -> Chunking:
        """Change the chunk size of one label at a time, for as long as that helps."""

        def badness(chunking: Chunking) -> tuple[float, float]:
            return max(chunking.cost.peak_bytes, budget), chunking.cost.seconds

        best, labels = self.chunked({}), self._divisible()
        patience = _MOST_SLOWDOWN * best.cost.seconds + _UNNOTICED_SECONDS
        while True:
            moves = [
                self.chunked({**best.chunk, label: size})
                for label in labels
                for size in _chunk_sizes(label.size)
            ]
            found = min((m for m in moves if m.cost.seconds <= patience), key=badness, default=best)
            if badness(found) >= badness(best):
                return best
            best = found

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


def _chunk_sizes(size: int) -> list[int]:
    """Halvings of `size`, moved to a near divisor if any: an odd last chunk costs a compile."""
    sizes, target = [size], size
    while target > 1:
        target = -(-target // 2)
        near = range(target, max(target * 3 // 4, target - 200), -1)
        sizes.append(next((chunk for chunk in near if size % chunk == 0), target))
    return sizes


def group(summands: Sequence[Summand], dtype: str, device: Device) -> list[Job]:
    groups: dict[Hashable, list[Summand]] = {}
    for summand in summands:
        blocks = (factor.source for factor in summand.network.blocks)
        passes = frozenset(block.of for block in blocks if isinstance(block, Block))
        groups.setdefault(passes, []).append(summand)
    return [Job(members, dtype, device) for members in groups.values()]
