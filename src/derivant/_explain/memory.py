"""The report of `dv.memory`, and its text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from derivant._backends.explain import Footprint
from derivant._explain.advice import Advice, advise
from derivant._ir.execution import NAMED, Buffer, Execution
from derivant._ir.lifetimes import forward_peak, timeline
from derivant._ir.specs import Shape, Spec
from derivant._util.text import Printed, aligned, counted, format_bytes, format_flops, format_place

_MOST_OPS_TO_COMPILE = 5_000
"""Printing compiles no more operations than this unasked."""
_MOST_ROWS = 8
_MOST_BARS = 28
_BARS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Residual:
    """A buffer that the backward pass needs, described by the operation that made it.

    `call` is the framework's function that ran `op`, such as "dropout".
    """

    bytes: int
    op: str
    call: str
    shape: Shape
    dtype: str
    file: str | None
    line: int | None
    scope: str
    label: str | None


@dataclass(frozen=True)
class Input:
    """An argument, parameter or constant. `saved` says whether the backward pass reads it."""

    name: str
    bytes: int
    shape: Shape
    dtype: str
    saved: bool


def ratio_of(footprint: Footprint) -> float:
    return footprint.execution.saved_bytes / max(forward_peak(footprint.plain), 1)


class Memory(Printed):
    """What reverse mode keeps. Arguments and parameters are listed, and counted nowhere.

    Attributes:
        saved_bytes: What is kept from the forward pass for the backward pass, each buffer once.
        forward_peak_bytes: The most that a plain evaluation needs between two operations.
        ratio: `saved_bytes` over `forward_peak_bytes`.
        residuals: The saved buffers, largest first.
        scopes: Saved bytes by scope, nested scopes included, largest first.
        inputs: The arguments, parameters and constants.
        timeline: The bytes that exist during each operation, forward and then backward.
        peak_bytes: The most of these. It includes the gradients.
        measured_peak_bytes: In PyTorch, the allocator's own peak in an eager run, or `None`.
    """

    def __init__(self, footprint: Footprint, title: str) -> None:
        self._footprint, self._title = footprint, title
        execution = footprint.execution
        self.residuals = _residuals(execution)
        self.scopes = _saved_by_scope(execution)
        self.saved_bytes = execution.saved_bytes
        self.forward_peak_bytes = forward_peak(footprint.plain)
        self.ratio = self.saved_bytes / max(self.forward_peak_bytes, 1)
        self.inputs = tuple(
            Input(x.name or x.label or "constant", x.spec.nbytes, *x.spec, x.buffer.saved)
            for x in execution.inputs
        )
        self.timeline: tuple[int, ...] = tuple(timeline(execution).tolist())
        self.peak_bytes = max(self.timeline, default=0)
        self.measured_peak_bytes = footprint.measured

    @cached_property
    def compiled_peak_bytes(self) -> int | None:
        """In JAX, what XLA plans for the jitted value and gradient, or `None`. This compiles."""
        return self._footprint.compiled()

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """The scopes that are worth checkpointing, the largest saving first."""
        return advise(self._footprint.execution, prunes=self._footprint.prunes)

    def __repr__(self) -> str:
        execution = self._footprint.execution
        notes, compiled = list(execution.notes), None
        is_compiled = "compiled_peak_bytes" in vars(self)
        if is_compiled or len(execution.ops) <= _MOST_OPS_TO_COMPILE:
            compiled = self.compiled_peak_bytes
        elif self._footprint.prunes:
            notes.append("Read compiled_peak_bytes to see XLA's plan too. That compiles.")
        backward_start = len(execution.forward)
        forward = _bars(self.timeline[:backward_start], self.peak_bytes)
        backward = _bars(self.timeline[backward_start:], self.peak_bytes)
        advice_title = "Worth checkpointing (each figure is for that scope alone)"
        lines = [
            *_table(f"Memory of the gradient of {self._title}", _total_rows(self, compiled), " r"),
            f"  forward {forward}|{backward} backward",
            *_table("Saved values", _residual_rows(self), "rrr", ".residuals"),
            *_table("By scope", _scope_rows(self), "rr", ".scopes"),
            *_table(advice_title, _advice_rows(self), "", ".advice"),
            *(f"\n{note}" for note in notes),
        ]
        return "\n".join(lines).lstrip("\n")


def _residuals(execution: Execution) -> tuple[Residual, ...]:
    labels = {y.buffer: y.label for op in execution.ops for y in op.outputs if y.label}
    residuals = [_residual(buffer, labels.get(buffer)) for buffer in execution.saved]
    return tuple(sorted(residuals, key=lambda residual: -residual.bytes))


def _residual(buffer: Buffer, label_of_view: str | None) -> Residual:
    value = buffer.original_value()
    op = value.maker
    assert op is not None and buffer.value is not None
    file, line = op.line or (None, None)
    return Residual(
        bytes=buffer.nbytes,
        op=op.name,
        call=op.region.name if op.region.kind == "op" else op.name,
        shape=buffer.value.spec.shape,
        dtype=buffer.value.spec.dtype,
        file=file,
        line=line,
        scope=op.region.scope,
        label=value.label or label_of_view,
    )


def _saved_by_scope(execution: Execution) -> dict[str, int]:
    saved = Counter[str]()
    for buffer in execution.saved:
        op = buffer.original_value().maker
        assert op is not None
        for path in {region.scope for region in op.region.lineage() if region.kind in NAMED}:
            saved[path] += buffer.nbytes
    return {path: saved[path] for path in sorted(saved, key=lambda path: (-saved[path], path))}


def _table(
    title: str, rows: Sequence[Sequence[str]], right: str, attribute: str = ""
) -> Iterator[str]:
    """`attribute` is where the reader finds the rows that are left out."""
    if not rows:
        return
    yield f"\n{title}"
    yield from (f"  {line}" for line in aligned(rows[:_MOST_ROWS], right))
    if len(rows) > _MOST_ROWS:
        yield f"  and {len(rows) - _MOST_ROWS:,} more, in {attribute}"


def _bars(totals: Sequence[int], peak: int) -> str:
    if not totals:
        return ""
    stretches = np.array_split(np.asarray(totals), min(len(totals), _MOST_BARS))
    tallest = len(_BARS) - 1
    return "".join(_BARS[ceil(tallest * int(part.max()) / max(peak, 1))] for part in stretches)


def _share(nbytes: int, memory: Memory) -> str:
    return f"{nbytes / max(memory.saved_bytes, 1):.0%}"


def _total_rows(memory: Memory, compiled: int | None) -> list[Sequence[str]]:
    buffers, arrays = counted(len(memory.residuals), "buffer"), counted(len(memory.inputs), "array")
    totals = [
        ("saved for backward", memory.saved_bytes, f"in {buffers}"),
        ("forward peak", memory.forward_peak_bytes, f"ratio {memory.ratio:,.1f}"),
        ("peak, by the graph", memory.peak_bytes, "forward and backward, gradients included"),
        ("peak, measured", memory.measured_peak_bytes, "by PyTorch's allocator"),
        ("peak, compiled", compiled, "as XLA plans it"),
        ("inputs", sum(x.bytes for x in memory.inputs), f"in {arrays}, not counted above"),
    ]
    return [(name, format_bytes(size), note) for name, size, note in totals if size is not None]


def _residual_rows(memory: Memory) -> list[Sequence[str]]:
    """Residuals that differ only in their scope share a row."""
    groups: dict[object, list[Residual]] = {}
    for r in memory.residuals:
        groups.setdefault((r.op, r.call, r.shape, r.dtype, r.file, r.line, r.label), []).append(r)
    rows: list[Sequence[str]] = []
    for group in sorted(groups.values(), key=lambda group: -sum(r.bytes for r in group)):
        first, nbytes = group[0], sum(r.bytes for r in group)
        count = f"{len(group):,} ×" if len(group) > 1 else ""
        spec = str(Spec(first.shape, first.dtype))
        name = first.label or first.call
        if not name.startswith(first.op.strip("_")):
            name += f" ({first.op})"
        scope, *other_scopes = sorted({r.scope for r in group})
        if other_scopes:
            scope += f" and {len(other_scopes):,} more"
        place = format_place(first.file, first.line)
        rows.append((format_bytes(nbytes), _share(nbytes, memory), count, spec, name, place, scope))
    return rows


def _scope_rows(memory: Memory) -> list[Sequence[str]]:
    scopes = memory.scopes.items()
    return [(format_bytes(nbytes), _share(nbytes, memory), path) for path, nbytes in scopes]


def _advice_rows(memory: Memory) -> list[Sequence[str]]:
    return [
        (
            f"{advice.scope}, each of {advice.calls:,} calls" if advice.calls > 1 else advice.scope,
            f"saves {format_bytes(advice.bytes)}",
            f"recomputes {format_flops(advice.flops)}",
            f"peak about {format_bytes(advice.peak_bytes)}",
        )
        for advice in memory.advice
    ]
