"""The tables of a printed memory report."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import ceil

import numpy as np

from derivant._explain.advice import Advice, CheckpointPlan
from derivant._explain.buffers import Alive, Residual, call_name
from derivant._ir.execution import BACKWARD, Execution, Op
from derivant._ir.specs import Spec
from derivant._util.text import aligned, format_bytes, format_flops, format_place

_Cells = Sequence[str]
_MOST_ROWS = 8
_MOST_BARS = 28
_BARS = " ▁▂▃▄▅▆▇█"
_WIDTH = 96
_LEAST_FALL = 0.02
_TOTAL_NAMES = {
    "saved": "saved for backward",
    "gradient": "gradients",
    "optimiser state": "optimiser state",
    "result": "results of the step",
}
"""The kinds of buffer that share one row at the peak. Temporaries are listed."""
_MOMENTS = {
    "forward": "the forward pass of",
    "recompute": "the recomputation of",
    "backward": "the backward pass of",
    "update": "the update, at",
}


def table(title: str, rows: Sequence[_Cells], right: str, attribute: str = "") -> Iterator[str]:
    """`attribute` is where the reader finds the rows that are left out."""
    if not rows:
        return
    yield f"\n{title}"
    yield from (f"  {line}" for line in aligned(rows[:_MOST_ROWS], right))
    if len(rows) > _MOST_ROWS:
        yield f"  and {len(rows) - _MOST_ROWS:,} more, in {attribute}"


def paragraph(text: str) -> str:
    return "\n" + textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


def chart(execution: Execution, timeline: Sequence[int]) -> str:
    """The timeline in bars: up to the first backward pass, to the end of the last, and after."""
    backward = [op.index for op in execution.ops if op.phase in BACKWARD]
    start, stop = (backward[0], backward[-1] + 1) if backward else (len(execution.forward),) * 2
    peak, most = max(timeline, default=0), _MOST_BARS
    if stop == len(timeline):
        before, after = (_bars(part, peak, most) for part in (timeline[:start], timeline[start:]))
        return f"  forward {before}|{after} backward"
    parts = timeline[:start], timeline[start:stop], timeline[stop:]
    before, during, after = (_bars(part, peak, 2 * most // 3) for part in parts)
    return f"  forward {before}| backward {during}| update {after}"


def _bars(totals: Sequence[int], peak: int, most: int) -> str:
    if not totals:
        return ""
    stretches = np.array_split(np.asarray(totals), min(len(totals), most))
    tallest = len(_BARS) - 1
    return "".join(_BARS[ceil(tallest * int(part.max()) / max(peak, 1))] for part in stretches)


def _share(nbytes: int, total: int) -> str:
    return f"{nbytes / max(total, 1):.0%}"


def _alike(buffers: Sequence[Residual]) -> list[list[Residual]]:
    """Buffers that differ only in their scope share a row."""
    groups: dict[object, list[Residual]] = {}
    for r in buffers:
        groups.setdefault((r.op, r.call, r.shape, r.dtype, r.file, r.line, r.label), []).append(r)
    return list(groups.values())


def _bytes_in(group: Sequence[Residual]) -> int:
    return sum(buffer.bytes for buffer in group)


def _row_of(group: Sequence[Residual], total: int) -> _Cells:
    first, nbytes = group[0], _bytes_in(group)
    count = f"{len(group):,} ×" if len(group) > 1 else ""
    spec = str(Spec(first.shape, first.dtype))
    name = first.label or first.call
    if not name.startswith(first.op.strip("_")):
        name += f" ({first.op})"
    scope, *other_scopes = sorted({r.scope for r in group})
    if other_scopes:
        scope += f" and {len(other_scopes):,} more"
    place = format_place(first.file, first.line)
    return format_bytes(nbytes), _share(nbytes, total), count, spec, name, place, scope


def peak_table(op: Op | None, alive: Sequence[Alive]) -> Iterator[str]:
    if op is None:
        return
    total = _bytes_in(alive)
    rows: list[tuple[int, _Cells]] = []
    for kind, name in _TOTAL_NAMES.items():
        if group := [buffer for buffer in alive if buffer.kind == kind]:
            nbytes, count = _bytes_in(group), f"{len(group):,} ×" if len(group) > 1 else ""
            row = format_bytes(nbytes), _share(nbytes, total), count, name, "", "", ""
            rows.append((nbytes, row))
    temporaries = _alike([buffer for buffer in alive if buffer.kind == "temporary"])
    rows += [(_bytes_in(group), _row_of(group, total)) for group in temporaries]
    rows.sort(key=lambda row: -row[0])
    shown = [row for nbytes, row in rows if nbytes >= total / 200]  # less would print as 0%
    place = ", ".join(filter(None, (format_place(*op.line or (None, None)), op.region.scope)))
    title = f"Alive at the peak, in {_MOMENTS[op.phase]} {call_name(op)}"
    yield from table(f"{title} ({place})" if place else title, shown, "rrr", ".at_peak")


def saved_tables(residuals: Sequence[Residual], scopes: Mapping[str, int]) -> Iterator[str]:
    total = _bytes_in(residuals)
    groups = sorted(_alike(residuals), key=lambda group: -_bytes_in(group))
    yield from table("Saved values", [_row_of(each, total) for each in groups], "rrr", ".residuals")
    rows = [(format_bytes(nbytes), _share(nbytes, total), path) for path, nbytes in scopes.items()]
    yield from table("By scope", rows, "rr", ".scopes")


def _site(advice: Advice) -> str:
    if advice.chunks > 1:
        return f"{advice.scope}, in {advice.chunks} chunks of rows"
    name = f"the line {advice.scope}" if advice.kind == "line" else advice.scope
    return f"{name}, each of {advice.calls:,} calls" if advice.calls > 1 else name


def advice_table(advice: Sequence[Advice]) -> Iterator[str]:
    rows = [
        (
            f"saves {format_bytes(each.bytes)}",
            f"recomputes {format_flops(each.flops)}",
            f"peak about {format_bytes(each.peak_bytes)}",
            _site(each),
        )
        for each in advice
    ]
    title = "Worth checkpointing (each figure is for that change alone)"
    return table(title, rows, "", ".advice and .line_advice")


def _numbered(advice: Advice) -> tuple[str, int, str] | None:
    """A scope's path, split at its last number, such as that of a block in a list."""
    match = re.fullmatch(r"(.*\.)(\d+)(\D*)", advice.scope)
    if advice.kind != "scope" or match is None:
        return None
    return match[1], int(match[2]), match[3]


def _plan_sites(checkpoints: Sequence[Advice]) -> Iterator[str]:
    """Scopes with consecutive numbers share a row."""
    families: dict[object, list[Advice]] = {}
    for advice in checkpoints:
        parts = _numbered(advice)
        families.setdefault((parts[0], parts[2]) if parts else advice, []).append(advice)
    for family in families.values():
        numbers = [parts[1] if (parts := _numbered(each)) else 0 for each in family]
        offsets = [number - position for position, number in enumerate(numbers)]
        for _, pairs in groupby(zip(offsets, family, strict=True), lambda pair: pair[0]):
            first, *others = (advice for _, advice in pairs)
            if others:
                yield f"each of {first.scope} {'to' if others[1:] else 'and'} {others[-1].scope}"
            else:
                yield _site(first)


def library_loss_note(advice: Sequence[Advice]) -> Iterator[str]:
    if any(each.in_library for each in advice):
        yield paragraph(
            "The model computes that cross-entropy itself. To chunk it, leave out labels= and "
            "compute the loss yourself: call the model's body for the hidden states, and pass each "
            "chunk of them through the head and the cross-entropy under one checkpoint."
        )


def plan_table(
    plan: CheckpointPlan, peak: int, compiled: int | None, compiled_with_plan: int | None
) -> Iterator[str]:
    if not plan.checkpoints:
        yield paragraph("Plan: no checkpoint round a scope or a line would lower the peak.")
        return
    title = (
        f"Plan: the peak falls from {format_bytes(peak)} to about {format_bytes(plan.peak_bytes)}, "
        f"for {format_flops(plan.flops)} more, if you checkpoint"
    )
    yield from table(title, [(site,) for site in _plan_sites(plan.checkpoints)], "", ".plan")
    if compiled is None or compiled_with_plan is None:
        return
    has_chunks = any(advice.chunks > 1 for advice in plan.checkpoints)
    subject = "these checkpoints, but no chunks," if has_chunks else "these checkpoints,"
    before, after = format_bytes(compiled), format_bytes(compiled_with_plan)
    if compiled_with_plan < (1 - _LEAST_FALL) * compiled:
        yield paragraph(f"With {subject} the compiled peak falls from {before} to {after}.")
    else:
        yield paragraph(
            f"With {subject} the compiled peak would not fall: XLA plans {after}, against {before} "
            "now. It is free to reorder and merge what is recomputed, except in the body of a scan."
        )
