"""A memory report as text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from derivant._ir.specs import Spec
from derivant._util.text import aligned, counted, format_bytes, format_flops, printable

if TYPE_CHECKING:
    from derivant._explain.memory import Memory, Residual

_ROWS = 8
_BARS = " ▁▂▃▄▅▆▇█"


def place(file: str | None, line: int | None) -> str:
    return "" if file is None else printable(f"{os.path.basename(file)}:{line}")


def _table(title: str, rows: Sequence[Sequence[str]], right: str, rest: str = "") -> Iterator[str]:
    if not rows:
        return
    yield f"\n{title}"
    yield from (f"  {line}" for line in aligned(rows[:_ROWS], right))
    if len(rows) > _ROWS:
        yield f"  and {len(rows) - _ROWS:,} more, in {rest}"


def _bars(totals: Sequence[int], top: int) -> str:
    parts = np.array_split(np.asarray(totals), min(len(totals), 28)) if totals else []
    return "".join(_BARS[-(-8 * int(part.max()) // max(top, 1))] for part in parts)


def _alike(residuals: Sequence[Residual]) -> list[tuple[int, list[Residual]]]:
    groups: dict[object, list[Residual]] = {}
    for r in residuals:
        groups.setdefault((r.op, r.call, r.shape, r.dtype, r.file, r.line, r.label), []).append(r)
    totals = [(sum(r.bytes for r in group), group) for group in groups.values()]
    return sorted(totals, key=lambda pair: -pair[0])


def memory_text(m: Memory, title: str, turn: int, compiled: int | None, notes: list[str]) -> str:
    def share(nbytes: int) -> str:
        return f"{nbytes / max(m.saved_bytes, 1):.0%}"

    given = sum(x.bytes for x in m.inputs)
    totals = [
        ("saved for backward", m.saved_bytes, f"in {counted(len(m.residuals), 'buffer')}"),
        ("forward peak", m.forward_peak_bytes, f"ratio {m.ratio:,.1f}"),
        ("peak, by the graph", m.peak_bytes, "forward and backward, gradients included"),
        ("peak, measured", m.measured_peak_bytes, "by PyTorch's allocator"),
        ("peak, compiled", compiled, "as XLA plans it"),
        ("inputs", given, f"in {counted(len(m.inputs), 'array')}, not counted above"),
    ]
    rows: list[Sequence[str]] = [(a, format_bytes(b), c) for a, b, c in totals if b is not None]
    lines = [*_table(f"Memory of the gradient of {title}", rows, " r")]
    forward, backward = (_bars(p, m.peak_bytes) for p in (m.timeline[:turn], m.timeline[turn:]))
    lines.append(f"  forward {forward}|{backward} backward")

    rows = []
    for nbytes, group in _alike(m.residuals):
        first, scopes = group[0], sorted({r.scope for r in group})
        name = first.label or first.call
        what = name if name.startswith(first.op.strip("_")) else f"{name} ({first.op})"
        count = f"{len(group):,} ×" * (len(group) > 1)
        where = scopes[0] + f" and {len(scopes) - 1:,} more" * (len(scopes) > 1)
        spec, line = str(Spec(first.shape, first.dtype)), place(first.file, first.line)
        rows.append((format_bytes(nbytes), share(nbytes), count, spec, what, line, where))
    lines += _table("Saved values", rows, "rrr", ".residuals")
    rows = [(format_bytes(nbytes), share(nbytes), path) for path, nbytes in m.scopes.items()]
    lines += _table("By scope", rows, "rr", ".scopes")
    rows = [
        (
            a.scope + f", each of {a.calls:,} calls" * (a.calls > 1),
            f"saves {format_bytes(a.bytes)}",
            f"recomputes {format_flops(a.flops)}",
            f"peak about {format_bytes(a.peak_bytes)}",
        )
        for a in m.advice
    ]
    lines += _table(
        "Worth checkpointing (each figure is for that scope alone)", rows, "", ".advice"
    )
    return "\n".join([*lines, *(f"\n{note}" for note in notes)]).lstrip("\n")
