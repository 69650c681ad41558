"""What checkpointing each scope would save, and what it would cost.

A checkpoint frees the buffers that only its own backward pass reads, and keeps its inputs.
"""

from collections.abc import Iterator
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
class _Call:
    region: Region
    path: str
    forward: list[Op] = field(default_factory=list)
    backward: list[Op] = field(default_factory=list)


class _Effect(NamedTuple):
    nbytes: int
    flops: int
    changes: list[Lifetime]


def _path(region: Region) -> str:
    if region.kind in NAMED:
        return region.scope
    line = region.line and Line(region.line.file.rpartition("/")[2], region.line.number)
    return f"{region.scope}/scan at {line}".lstrip("/") if line else f"{region.scope}/scan"


class _Adviser:
    def __init__(self, execution: Execution, prunes: bool) -> None:
        self._execution, self._prunes = execution, prunes
        self._around: dict[Region | None, tuple[tuple[_Call, ...], bool]] = {None: ((), False)}
        self.calls: dict[str, list[_Call]] = {}
        forward = execution.forward
        self._turn, self._last = len(forward), last_reads(execution, forward)
        self._read = {x.buffer for op in forward for x in op.inputs}
        saved = execution.saved
        self._stacks = {b.source: b for b in saved if b.source is not None}
        readers: dict[Buffer, list[Op]] = {buffer: [] for buffer in saved}
        for op in execution.ops:
            for call in self._calls_around(op.region):
                (call.forward if op.phase == "forward" else call.backward).append(op)
            if op.phase != "forward":
                for x in op.inputs:
                    readers.get(x.buffer, []).append(op)
        self.saved_bytes = sum(buffer.nbytes for buffer in saved)
        self._private: dict[str, dict[Buffer, _Call]] = {}
        """By scope, the saved buffers that nothing outside it needs."""
        for buffer, ops in readers.items():
            unread = not prunes and buffer.value and buffer.value.maker
            keepers = [op.region for op in ops or ([unread] if unread else [])]
            paths = [{call.path for call in self._calls_around(r)} for r in set(keepers)]
            for call in self._calls_around(keepers[0]) if keepers else ():
                if all(call.path in others for others in paths):
                    self._private.setdefault(call.path, {})[buffer] = call

    def _calls_around(self, region: Region) -> tuple[_Call, ...]:
        unknown = []
        for outer in region.lineage():
            if outer in self._around:
                break
            unknown.append(outer)
        for inner in reversed(unknown):
            calls, closed = self._around[inner.parent]
            if not closed and inner.kind in (*NAMED, "scan"):
                calls = (*calls, call := _Call(inner, _path(inner)))
                self.calls.setdefault(call.path, []).append(call)
            self._around[inner] = calls, closed or inner.kind in _CLOSED
        return self._around[region][0]

    def _recomputed(self, call: _Call) -> tuple[set[Op], set[Buffer]]:
        """The operations that would run again, and the buffers from outside that they read."""
        inside, again, inputs = set(call.forward), set[Op](), set[Buffer]()
        if self._prunes:
            stack = [x for op in call.backward for x in op.inputs if x.buffer.born < self._turn]
        else:
            stack = [x for op in call.forward for x in op.inputs]
        seen: set[Buffer | Region] = set()
        while stack:
            buffer = stack.pop().buffer
            if buffer in seen or buffer.given or buffer.value is None:
                continue
            seen.add(buffer)
            value, loop = buffer.value, buffer.loop
            if buffer.source and buffer.source.value and buffer not in self._read:
                stack.append(buffer.source.value)
            elif loop and loop.parent and call.region in loop.parent.lineage():
                stack += filter(None, [value.stands_for])
                if loop not in seen:  # a carry may depend on all of the step before
                    seen.add(loop)
                    stack += self._outputs_in(call, loop)
            elif value.maker in inside and value.maker is not None:
                again.add(value.maker)
                stack += value.maker.inputs
            else:
                inputs.add(buffer)
        return again if self._prunes else self._until_all_is_saved(call), inputs

    def _until_all_is_saved(self, call: _Call) -> set[Op]:
        """PyTorch runs the scope again from its start, up to the last value that it saves."""
        starts = {op.region: op.index for op in reversed(call.forward)}
        stop = 0
        for op in call.backward:
            for x in op.inputs:
                if x.buffer.born < self._turn and x.buffer.saved:
                    made = x.maker.index + 1 if x.maker and x.maker.phase == "forward" else 0
                    stop = max(stop, made, starts.get(op.region, 0))
        return {op for op in call.forward if op.index < stop}

    @staticmethod
    def _outputs_in(call: _Call, loop: Region) -> Iterator[Value]:
        return (y for op in call.forward if loop in op.region.lineage() for y in op.outputs)

    def effect(self, path: str) -> _Effect:
        freed, length = dict(self._private.get(path, {})), len(self._execution.ops)
        kept: dict[Buffer, _Call] = {}
        flops = 0
        for call in self.calls[path] if freed else ():
            if call.backward:
                again, inputs = self._recomputed(call)
                flops += sum(op.flops for op in again)
                for buffer in inputs:
                    held = buffer if buffer.saved else self._stacks.get(buffer)
                    if held is None:
                        kept.setdefault(buffer, call)
                    else:
                        freed.pop(held, None)
        changes = []
        for buffer, call in freed.items():
            if buffer.source and any(r.kind == "scan" for r in call.region.lineage()):
                changes.append((-buffer.nbytes, *span(buffer, length)[1:]))
                if call.backward:
                    steps = call.backward[0].index, call.backward[-1].index + 1
                    changes.append((buffer.source.nbytes, *steps))
            else:
                start = buffer.born if buffer.source else self._last.get(buffer, buffer.born) + 1
                stop = call.backward[0].index if call.backward else self._turn
                changes.append((-buffer.nbytes, start, stop))
        for buffer, call in kept.items():
            start = span(buffer, length)[2]
            changes.append((buffer.nbytes * buffer.times, start, call.backward[-1].index + 1))
        nbytes = sum(b.nbytes for b in freed) - sum(b.nbytes * b.times for b in kept)
        return _Effect(nbytes, flops, changes)

    def count(self, path: str) -> int:
        total = 0
        for call in self.calls[path]:
            total += bool(call.backward) * prod(region.times for region in call.region.lineage())
        return total


def advise(execution: Execution, *, prunes: bool) -> tuple[Advice, ...]:
    adviser = _Adviser(execution, prunes)
    effects = {path: adviser.effect(path) for path in adviser.calls}
    least = max(_LEAST_SHARE * adviser.saved_bytes, 1)
    effects = {path: effect for path, effect in effects.items() if effect.nbytes >= least}

    def is_whole(path: str) -> bool:
        """Recomputing nearly everything at once moves the peak, where its parts would lower it."""
        if adviser.count(path) > 1 or effects[path].nbytes < _NEARLY_ALL * adviser.saved_bytes:
            return False
        region = adviser.calls[path][0].region
        return any(p != path and region in adviser.calls[p][0].region.lineage() for p in effects)

    ranked = sorted(effects, key=lambda path: (-effects[path].nbytes, effects[path].flops))
    before, advice = timeline(execution), []
    for path in [path for path in ranked if not is_whole(path)][:_MOST_ADVICE]:
        nbytes, flops, changes = effects[path]
        peak = int((before + totals(changes, len(before))).max())
        advice.append(Advice(path, nbytes, flops, adviser.count(path), peak))
    return tuple(advice)
