"""What checkpoints would do to the saved bytes and to the timeline.

A checkpoint frees the buffers that only its own backward pass reads, and keeps its inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from derivant._explain.sites import CheckpointSite, SiteCall
from derivant._ir.execution import BACKWARD, Buffer, Execution, Op, Region, Value
from derivant._ir.lifetimes import Lifetime, last_reads, saved_at_once, span, timeline, totals


@dataclass(eq=False)
class SiteEffect:
    """One site, and what is known of wrapping it before any other is."""

    site: CheckpointSite
    flops: int = 0
    private: dict[Buffer, list[Lifetime]] = field(default_factory=dict)
    """The saved buffers that nothing outside it reads, each with the change if it is freed."""
    inputs: dict[Buffer, int] = field(default_factory=dict)
    """What it needs in order to run again, each with the index of an operation to last until."""
    changes: list[Lifetime] = field(default_factory=list)
    """What else to add to the timeline. The bytes are negative where memory is freed."""
    chunks: int = 1


class Prediction(NamedTuple):
    saving: int
    """By how much the saved bytes fall."""
    peak: int


class _Recomputation(NamedTuple):
    ops: list[Op]
    inputs: set[Buffer]
    """The buffers from outside the call that they read."""


class Effects:
    def __init__(self, execution: Execution, *, prunes: bool) -> None:
        """`prunes` is that of a `Footprint`."""
        self.execution, self.prunes = execution, prunes
        self._timeline = timeline(execution)
        self.peak = int(self._timeline.max(initial=0))
        self._counted = set(saved_at_once(execution))
        self.saved_bytes = sum(buffer.nbytes for buffer in self._counted)
        forward = execution.forward
        self._last_forward_read = last_reads(execution, forward)
        self._read_forward = {x.buffer for op in forward for x in op.inputs}
        self._saved_stacks = {b.source: b for b in execution.saved if b.source is not None}
        """For a buffer inside a scan, the saved buffer that stacks it over all steps."""
        self._readers: dict[Buffer, set[Op]] = {buffer: set() for buffer in execution.saved}
        for op in execution.ops:
            if op.phase in BACKWARD:
                for x in op.inputs:
                    if x.buffer in self._readers:
                        self._readers[x.buffer].add(op)
        self._counted_ops = self._counted_pass()

    def _counted_pass(self) -> range:
        """The operations of the forward pass whose saved bytes the report gives."""
        births = [buffer.born for buffer in self._counted]
        starts = [0, *self.execution.backward_starts, len(self.execution.ops)]
        first = max(start for start in starts if start <= min(births, default=0))
        return range(first, min(start for start in starts[1:] if start >= max(births, default=0)))

    def span(self, buffer: Buffer) -> Lifetime:
        return span(buffer, len(self.execution.ops))

    def of_site(self, site: CheckpointSite) -> SiteEffect:
        checkpoint = SiteEffect(site)
        calls = [call for call in site.calls if call.backward]
        all_backward = {op for call in calls for op in call.backward}
        for call in sorted(calls, key=lambda call: call.backward[0].index):
            private = [b for b in self._saved_by(call) if self._readers[b] <= all_backward]
            for buffer in private:
                checkpoint.private.setdefault(buffer, list(self._freeing(buffer, call)))
            recomputation = self._recomputation(call)
            checkpoint.flops += sum(op.flops for op in recomputation.ops)
            # JAX lets go of the inputs once it has recomputed. PyTorch does so at the very end.
            until = call.backward[0 if self.prunes and not call.is_scanned else -1].index + 1
            checkpoint.inputs.update(dict.fromkeys(recomputation.inputs, until))
            if not call.is_scanned:
                remade = sum(
                    b.nbytes for b in private if self._readers[b] and b not in recomputation.inputs
                )
                checkpoint.changes.append(self._temporaries(call, recomputation.ops, remade))
        return checkpoint

    def together(self, checkpoints: Sequence[SiteEffect]) -> Prediction:
        """No two of them may share an operation."""
        freed = {b: changes for each in checkpoints for b, changes in each.private.items()}
        changes = [change for each in checkpoints for change in each.changes]
        needed: dict[Buffer, int] = {}
        for each in checkpoints:
            for buffer, until in each.inputs.items():
                needed[buffer] = max(until, needed.get(buffer, 0))
        saving = 0
        for buffer, until in needed.items():
            saved_as = buffer if buffer.saved else self._saved_stacks.get(buffer)
            if saved_as is not None:
                freed.pop(saved_as, None)
            elif buffer.born in self._counted_ops:
                saving -= buffer.nbytes * buffer.times
            if saved_as is None or (saved_as is buffer and not self.prunes):
                nbytes = buffer.nbytes * buffer.times
                changes.append(Lifetime(nbytes, self.span(buffer).stop, until))
        saving += sum(buffer.nbytes for buffer in freed if buffer in self._counted)
        changes += [change for some in freed.values() for change in some]
        after = self._timeline + totals(changes, len(self._timeline))
        return Prediction(saving, int(after.max(initial=0)))

    def _saved_by(self, call: SiteCall) -> set[Buffer]:
        saved = {x.buffer for op in call.backward for x in op.inputs if x.buffer in self._readers}
        # A buffer may be saved and never read. That belongs to the call that made it.
        made = (y.buffer for op in call.forward for y in op.outputs)
        return saved | {b for b in made if b in self._readers and not self._readers[b]}

    def _freeing(self, buffer: Buffer, call: SiteCall) -> Iterator[Lifetime]:
        first, last = call.backward[0].index, call.backward[-1].index
        if buffer.source and call.is_scanned:
            # The stack goes altogether, and one step's value is held in its place.
            yield self.span(buffer)._replace(nbytes=-buffer.nbytes)
            yield Lifetime(buffer.source.nbytes, first, last + 1)
            return
        # It is absent from its last forward use until the call's backward pass.
        last_use = self._last_forward_read.get(buffer, buffer.born)
        if not self.prunes:  # a Python variable may hold it until the call returns
            last_use = max(last_use, call.forward[-1].index)
        start = buffer.born if buffer.source else last_use + 1
        yield Lifetime(-buffer.nbytes, start, min(first, self.span(buffer).stop))

    def _temporaries(self, call: SiteCall, again: Sequence[Op], remade: int) -> Lifetime:
        """What running the call again needs for a moment, beyond the `remade` saved bytes."""
        first = call.backward[0]
        start, stop = call.forward[0].index, max((op.index + 1 for op in again), default=0)
        made = {y.buffer for op in again for y in op.outputs if y.buffer.born >= start}
        spans = (
            Lifetime(b.nbytes, b.born - start, self.span(b).stop - start)
            for b in made
            if not b.given
        )
        most = int(totals(spans, max(stop - start, 0)).max(initial=0))
        # The first backward operation has not allocated its results yet.
        results = sum(y.buffer.nbytes for y in first.outputs if y.buffer.born == first.index)
        return Lifetime(max(most - remade - results, 0), first.index, first.index + 1)

    def _recomputation(self, call: SiteCall) -> _Recomputation:
        """Follows what is needed back through the forward pass, as far as the call's inputs."""
        inside, again, inputs = set(call.forward), set[Op](), set[Buffer]()
        if self.prunes:
            read_backward = (x for op in call.backward for x in op.inputs)
            needed = [x for x in read_backward if x.buffer.saved]
        else:
            needed = [x for op in call.forward for x in op.inputs]
        wrapped = set(call.wrapped.regions)
        seen: set[Buffer | Region] = set()
        while needed:
            buffer = needed.pop().buffer
            if buffer in seen or buffer.given or buffer.value is None:
                continue
            seen.add(buffer)
            value, loop = buffer.value, buffer.loop
            is_own_loop = call.wrapped.is_body and loop in wrapped
            if buffer.source and buffer.source.value and buffer not in self._read_forward:
                needed.append(buffer.source.value)  # stacked only for the backward pass
            elif loop and not is_own_loop and not wrapped.isdisjoint(loop.lineage()):
                if value.stands_for is not None:
                    needed.append(value.stands_for)
                if loop not in seen:  # a carry may depend on all of the step before
                    seen.add(loop)
                    needed += _outputs_in(call, loop)
            elif value.maker is not None and value.maker in inside:
                again.add(value.maker)
                needed += value.maker.inputs
            else:
                inputs.add(buffer)
        return _Recomputation(list(again) if self.prunes else _until_all_is_saved(call), inputs)


def _until_all_is_saved(call: SiteCall) -> list[Op]:
    """PyTorch runs the call again from its start, up to the last value that it saves."""
    starts = {op.region: op.index for op in reversed(call.forward)}
    stop = 0
    for op in call.backward:
        for x in op.inputs:
            if x.buffer.saved:
                made = x.maker.index + 1 if x.maker and x.maker.phase == "forward" else 0
                stop = max(stop, made, starts.get(op.region, 0))
    return [op for op in call.forward if op.index < stop]


def _outputs_in(call: SiteCall, loop: Region) -> Iterator[Value]:
    return (y for op in call.forward if loop in op.region.lineage() for y in op.outputs)
