"""What is worth checkpointing: each site alone, and one plan that combines them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from derivant._backends.explain import Footprint
from derivant._explain.effects import Effects, SiteEffect
from derivant._explain.heads import chunked_heads
from derivant._explain.sites import SiteKind, find_sites

_LEAST_SHARE = 0.01
_MOST_ADVICE = 50
_NEARLY_ALL = 0.9
_MOST_CANDIDATES = 400
_MOST_SIZES = 8
_SLACK = 1.02
"""Peaks within this factor count as equal."""
_NEARLY_AS_LOW, _NEARLY_AS_QUICK = 1.05, 1.15
"""Among plans within these factors of the best peak and work, the one with fewest edits wins."""


@dataclass(frozen=True)
class Advice:
    """The effect of checkpointing every call of one scope or line, and nothing else.

    Attributes:
        scope: A scope's path, or a line such as "model.py:12". The body of a scan has "scan at" and
            its line as the last part.
        bytes: By how much `saved_bytes` falls.
        flops: The arithmetic that is done a second time.
        calls: How often the scope or line is entered.
        peak_bytes: An estimate of `peak_bytes` afterwards.
        kind: "scope", "line", or "chunks" for a product and the cross-entropy of its result.
        file: That of the line, or of the line that enters the scope, if it is known.
        line: Its number.
        chunks: Into how many parts to split the rows, each under a checkpoint. Otherwise 1.
        in_library: For chunks, whether a library's model computes the cross-entropy itself. To
            split it, call the model without its labels, and compute the loss yourself.
    """

    scope: str
    bytes: int
    flops: int
    calls: int
    peak_bytes: int
    kind: SiteKind = "scope"
    file: str | None = None
    line: int | None = None
    chunks: int = 1
    in_library: bool = False


@dataclass(frozen=True)
class CheckpointPlan:
    """Checkpoints to apply together. There are none if the peak cannot be lowered by any.

    Attributes:
        checkpoints: In the order in which they run. The figures in each are for it alone.
        peak_bytes: An estimate of `peak_bytes` with all of them.
        saved_bytes: The same for `saved_bytes`.
        flops: The arithmetic that is done a second time.
    """

    checkpoints: tuple[Advice, ...]
    peak_bytes: int
    saved_bytes: int
    flops: int
    _compile: Callable[[], int | None] = field(repr=False, compare=False)

    @cached_property
    def compiled_peak_bytes(self) -> int | None:
        """In JAX, what XLA plans once the checkpoints are added, or `None`. This compiles.

        Chunks are left out, since they take a change of the program.
        """
        return self._compile()


class Adviser:
    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        self._effects = effects = Effects(footprint.execution, prunes=footprint.prunes)
        checkpoints = map(effects.of_site, find_sites(footprint.execution))
        alone = {each: effects.together([each]) for each in checkpoints if each.private}
        useful = [each for each, outcome in alone.items() if outcome.saving > 0]
        useful.sort(key=lambda each: (-alone[each].saving, each.flops))
        self._checkpoints = useful[:_MOST_CANDIDATES]
        """The largest saving first."""
        self._chunked = chunked_heads(effects)
        self._alone = alone | {each: effects.together([each]) for each in self._chunked}
        self._ops = {each: _op_mask(each) for each in (*self._checkpoints, *self._chunked)}

    def _advice(self, checkpoint: SiteEffect) -> Advice:
        site, (saving, peak) = checkpoint.site, self._alone[checkpoint]
        file, line = site.line or (None, None)
        figures = saving, checkpoint.flops, site.call_count, peak
        return Advice(
            site.name, *figures, site.kind, file, line, checkpoint.chunks, site.in_library
        )

    def _peak(self, checkpoints: Sequence[SiteEffect]) -> int:
        return self._effects.together(checkpoints).peak

    def ranked(self, *kinds: SiteKind) -> tuple[Advice, ...]:
        least = _LEAST_SHARE * self._effects.saved_bytes
        worthy = [each for each in self._checkpoints if self._alone[each].saving >= least]
        chosen = [each for each in worthy if not self._is_nearly_everything(each, worthy)]
        if self._chunked:
            chunked = self._with_fewest_chunks([])
            if _SLACK * self._alone[chunked].peak < self._effects.peak:
                chosen.append(chunked)
        advice = [self._advice(each) for each in chosen if each.site.kind in kinds]
        return tuple(sorted(advice, key=lambda each: -each.bytes)[:_MOST_ADVICE])

    def _is_nearly_everything(self, checkpoint: SiteEffect, others: Iterable[SiteEffect]) -> bool:
        """Recomputing such a site only moves the peak, so those inside it are better advice."""
        saving, peak = self._alone[checkpoint]
        passes = max(len(self._effects.execution.backward_starts), 1)
        if checkpoint.site.call_count > passes or saving < _NEARLY_ALL * self._effects.saved_bytes:
            return False
        if checkpoint.site.kind == "line":
            return peak >= _NEARLY_ALL * self._effects.peak
        ops = self._ops[checkpoint]
        inner = (each for each in others if each is not checkpoint and each.site.kind == "scope")
        return any(self._ops[each] & ops == self._ops[each] for each in inner)

    def _with_fewest_chunks(self, others: Sequence[SiteEffect]) -> SiteEffect:
        peaks = [self._peak([*others, each]) for each in self._chunked]
        good = (
            each
            for each, peak in zip(self._chunked, peaks, strict=True)
            if peak <= _NEARLY_AS_LOW * min(peaks)
        )
        return next(good)

    def _packed(self, candidates: Iterable[SiteEffect], taken: int) -> list[SiteEffect]:
        """Each in turn that shares no operation with an earlier one, or with the mask `taken`."""
        packed = []
        for each in candidates:
            if not self._ops[each] & taken:
                packed.append(each)
                taken |= self._ops[each]
        return packed

    def _proposals(self) -> Iterable[list[SiteEffect]]:
        """From coarse to fine: each covers what it can with calls up to a certain size.

        Large calls keep few inputs, but have much to recompute at once.
        """
        sizes = {
            each: self._alone[each].saving / each.site.call_count for each in self._checkpoints
        }
        limits: list[float] = []
        for size in sorted(sizes.values(), reverse=True):
            if not limits or size < limits[-1] / 1.3:
                limits.append(size)
        for limit in [*limits[:_MOST_SIZES], 0]:
            fitting = [each for each in self._checkpoints if sizes[each] <= limit]
            yield self._packed(fitting, 0)
            if self._chunked:
                beside = self._packed(fitting, self._ops[self._chunked[0]])
                yield [*beside, self._with_fewest_chunks(beside)]

    def _pruned(self, checkpoints: list[SiteEffect]) -> list[SiteEffect]:
        """Without those that the peak does not need, such as that of the last block."""
        limit, kept = _SLACK**0.5 * self._peak(checkpoints), checkpoints
        for each in sorted(checkpoints, key=lambda each: (-each.flops, -self._ops[each])):
            fewer = [other for other in kept if other is not each]
            if self._peak(fewer) <= limit:
                kept = fewer
        return kept

    def plan(self) -> CheckpointPlan:
        effects = self._effects
        proposals = [(self._peak(proposal), proposal) for proposal in self._proposals()]
        lowest = min(peak for peak, _ in proposals)
        chosen: list[SiteEffect] = []
        if _SLACK * lowest < effects.peak:
            limit = min(_NEARLY_AS_LOW * lowest, effects.peak / _SLACK)
            good = [self._pruned(each) for peak, each in proposals if peak <= limit]
            least_work = min(map(_flops, good))
            chosen = min(
                (each for each in good if _flops(each) <= _NEARLY_AS_QUICK * least_work), key=len
            )
        chosen.sort(key=lambda each: self._ops[each] & -self._ops[each])
        saving, peak = effects.together(chosen)
        plain = (each.site for each in chosen if each.site.kind != "chunks")
        wrapped = [call.wrapped for site in plain for call in site.calls]
        return CheckpointPlan(
            checkpoints=tuple(map(self._advice, chosen)),
            peak_bytes=peak,
            saved_bytes=effects.saved_bytes - saving,
            flops=_flops(chosen),
            _compile=partial(self._footprint.compiled, wrapped),
        )


def _flops(checkpoints: Sequence[SiteEffect]) -> int:
    return sum(each.flops for each in checkpoints)


def _op_mask(checkpoint: SiteEffect) -> int:
    """A bit for each operation from the first to the last of each of its calls."""
    mask = 0
    for call in checkpoint.site.calls:
        mask |= (2 << call.forward[-1].index) - (1 << call.forward[0].index)
    return mask
