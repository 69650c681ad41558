"""What checkpointing each scope would save, and what it would cost.

A checkpoint frees the buffers that only its own backward pass reads, and keeps its inputs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from derivant._ir.execution import NAMED, Buffer, Execution, Op, Region, Value
from derivant._ir.lifetimes import Lifetime, last_reads, span, timeline, totals
from derivant._util.source import Line

_LEAST_SHARE = 0.01
_MOST_ADVICE = 50
_NEARLY_ALL = 0.9
_CLOSED = ("checkpoint", "custom", "op", "while")
"""Scopes inside these cannot be checkpointed to any purpose."""


@dataclass(frozen=True)
class Advice:
    """The effect of checkpointing every call of one scope, and nothing else.

    Attributes:
        scope: Its path. The body of a scan has "scan at" and its line as the last part.
        bytes: By how much `saved_bytes` falls.
        flops: The arithmetic that is done a second time.
        calls: How often the scope is entered.
        peak_bytes: An estimate of `peak_bytes` afterwards.
    """

    scope: str
    bytes: int
    flops: int
    calls: int
    peak_bytes: int


@dataclass(eq=False)
class _ScopeCall:
    """One entry into a scope, module or scan, with all the operations inside it."""

    region: Region
    path: str
    forward: list[Op] = field(default_factory=list)
    backward: list[Op] = field(default_factory=list)


class _Surroundings(NamedTuple):
    calls: tuple[_ScopeCall, ...]
    """Those round a region that could be checkpointed, outermost first."""
    closed: bool
    """Whether it is inside a region of a `_CLOSED` kind."""


class _Recomputation(NamedTuple):
    ops: set[Op]
    inputs: set[Buffer]
    """The buffers from outside the scope that they read."""


class _Effect(NamedTuple):
    saving: int
    flops: int
    changes: list[Lifetime]
    """To add to the timeline. The bytes are negative where memory is freed."""


def _path(region: Region) -> str:
    if region.kind in NAMED:
        return region.scope
    if region.line is None:
        return f"{region.scope}/scan"
    line = Line(region.line.file.rpartition("/")[2], region.line.number)
    return f"{region.scope}/scan at {line}".lstrip("/")


class _Adviser:
    def __init__(self, execution: Execution, prunes: bool) -> None:
        self._execution, self._prunes = execution, prunes
        forward = execution.forward
        self._backward_start = len(forward)
        self._last_forward_read = last_reads(execution, forward)
        self._read_forward = {x.buffer for op in forward for x in op.inputs}
        self._saved_stacks = {b.source: b for b in execution.saved if b.source is not None}
        """For a buffer inside a scan, the saved buffer that stacks it over all steps."""
        self._surroundings: dict[Region | None, _Surroundings] = {None: _Surroundings((), False)}
        self.calls: dict[str, list[_ScopeCall]] = {}
        """By path."""
        for op in execution.ops:
            for call in self._calls_around(op.region):
                if op.phase == "forward":
                    call.forward.append(op)
                else:
                    call.backward.append(op)
        self._private = self._private_buffers()

    def _calls_around(self, region: Region) -> tuple[_ScopeCall, ...]:
        """Makes the calls that have not been seen yet."""
        unseen = []
        for outer in region.lineage():
            if outer in self._surroundings:
                break
            unseen.append(outer)
        for inner in reversed(unseen):
            calls, closed = self._surroundings[inner.parent]
            if not closed and inner.kind in (*NAMED, "scan"):
                call = _ScopeCall(inner, _path(inner))
                self.calls.setdefault(call.path, []).append(call)
                calls = (*calls, call)
            self._surroundings[inner] = _Surroundings(calls, closed or inner.kind in _CLOSED)
        return self._surroundings[region].calls

    def _private_buffers(self) -> dict[str, dict[Buffer, _ScopeCall]]:
        """By path, the saved buffers that nothing outside it needs, and the call that does."""
        readers: dict[Buffer, list[Region]] = {buffer: [] for buffer in self._execution.saved}
        for op in self._execution.ops:
            if op.phase != "forward":
                for x in op.inputs:
                    if x.buffer in readers:
                        readers[x.buffer].append(op.region)
        private: dict[str, dict[Buffer, _ScopeCall]] = {}
        for buffer, regions in readers.items():
            # PyTorch may save a buffer that it never reads. That belongs to the scope that made it.
            if not regions and not self._prunes and buffer.value and buffer.value.maker:
                regions = [buffer.value.maker.region]
            if not regions:
                continue
            paths = [{call.path for call in self._calls_around(region)} for region in set(regions)]
            round_every_reader = set.intersection(*paths)
            for call in self._calls_around(regions[0]):
                if call.path in round_every_reader:
                    private.setdefault(call.path, {})[buffer] = call
        return private

    def _recomputation(self, call: _ScopeCall) -> _Recomputation:
        """Follows what is needed back through the forward pass, as far as the scope's inputs."""
        inside, again, inputs = set(call.forward), set[Op](), set[Buffer]()
        if self._prunes:
            read_backward = (x for op in call.backward for x in op.inputs)
            needed = [x for x in read_backward if x.buffer.born < self._backward_start]
        else:
            needed = [x for op in call.forward for x in op.inputs]
        seen: set[Buffer | Region] = set()
        while needed:
            buffer = needed.pop().buffer
            if buffer in seen or buffer.given or buffer.value is None:
                continue
            seen.add(buffer)
            value, loop = buffer.value, buffer.loop
            if buffer.source and buffer.source.value and buffer not in self._read_forward:
                needed.append(buffer.source.value)  # stacked only for the backward pass
            elif loop and loop.parent and call.region in loop.parent.lineage():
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
        return _Recomputation(again if self._prunes else self._until_all_is_saved(call), inputs)

    def _until_all_is_saved(self, call: _ScopeCall) -> set[Op]:
        """PyTorch runs the scope again from its start, up to the last value that it saves."""
        starts = {op.region: op.index for op in reversed(call.forward)}
        stop = 0
        for op in call.backward:
            for x in op.inputs:
                if x.buffer.born < self._backward_start and x.buffer.saved:
                    made = x.maker.index + 1 if x.maker and x.maker.phase == "forward" else 0
                    stop = max(stop, made, starts.get(op.region, 0))
        return {op for op in call.forward if op.index < stop}

    def effect(self, path: str) -> _Effect:
        if path not in self._private:
            return _Effect(0, 0, [])
        freed = dict(self._private[path])
        newly_kept: dict[Buffer, _ScopeCall] = {}
        flops = 0
        for call in self.calls[path]:
            if not call.backward:
                continue
            recomputation = self._recomputation(call)
            flops += sum(op.flops for op in recomputation.ops)
            for buffer in recomputation.inputs:
                saved_as = buffer if buffer.saved else self._saved_stacks.get(buffer)
                if saved_as is None:
                    newly_kept.setdefault(buffer, call)
                else:
                    freed.pop(saved_as, None)
        saving = sum(b.nbytes for b in freed) - sum(b.nbytes * b.times for b in newly_kept)
        return _Effect(saving, flops, list(self._timeline_changes(freed, newly_kept)))

    def _timeline_changes(
        self, freed: Mapping[Buffer, _ScopeCall], newly_kept: Mapping[Buffer, _ScopeCall]
    ) -> Iterator[Lifetime]:
        length = len(self._execution.ops)
        for buffer, call in freed.items():
            if buffer.source and any(region.kind == "scan" for region in call.region.lineage()):
                # The stack goes altogether, and one step's value is held in its place.
                yield span(buffer, length)._replace(nbytes=-buffer.nbytes)
                if call.backward:
                    first, last = call.backward[0], call.backward[-1]
                    yield Lifetime(buffer.source.nbytes, first.index, last.index + 1)
            else:
                # It is absent from its last forward use until the scope's backward pass.
                last_use = self._last_forward_read.get(buffer, buffer.born)
                start = buffer.born if buffer.source else last_use + 1
                stop = call.backward[0].index if call.backward else self._backward_start
                yield Lifetime(-buffer.nbytes, start, stop)
        for buffer, call in newly_kept.items():
            start = span(buffer, length).stop
            yield Lifetime(buffer.nbytes * buffer.times, start, call.backward[-1].index + 1)

    def call_count(self, path: str) -> int:
        """Counts each step of a scan, and only calls that have a backward pass."""
        return sum(
            prod(region.times for region in call.region.lineage())
            for call in self.calls[path]
            if call.backward
        )


def _outputs_in(call: _ScopeCall, loop: Region) -> Iterator[Value]:
    return (y for op in call.forward if loop in op.region.lineage() for y in op.outputs)


def advise(execution: Execution, *, prunes: bool) -> tuple[Advice, ...]:
    """`prunes` is that of a `Footprint`."""
    adviser, saved_bytes = _Adviser(execution, prunes), execution.saved_bytes
    effects = {path: adviser.effect(path) for path in adviser.calls}
    least = max(_LEAST_SHARE * saved_bytes, 1)
    effects = {path: effect for path, effect in effects.items() if effect.saving >= least}

    def is_nearly_everything(path: str) -> bool:
        """Recomputing such a scope only moves the peak, so its inner scopes are better advice."""
        if adviser.call_count(path) > 1 or effects[path].saving < _NEARLY_ALL * saved_bytes:
            return False
        region = adviser.calls[path][0].region
        others = (adviser.calls[other][0].region for other in effects if other != path)
        return any(region in other.lineage() for other in others)

    ranked = sorted(effects, key=lambda path: (-effects[path].saving, effects[path].flops))
    ranked = [path for path in ranked if not is_nearly_everything(path)]
    before, advice = timeline(execution), []
    for path in ranked[:_MOST_ADVICE]:
        effect = effects[path]
        peak = int((before + totals(effect.changes, len(before))).max())
        advice.append(Advice(path, effect.saving, effect.flops, adviser.call_count(path), peak))
    return tuple(advice)
