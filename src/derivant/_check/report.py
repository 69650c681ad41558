"""The result of a check: a few lines of text, and HTML with heat maps of a wrong Jacobian."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from html import escape

import numpy as np
from rich.cells import cell_len, set_cell_size

from derivant._check.coordinates import range_around
from derivant._check.differences import Vector
from derivant._check.evidence import format_share
from derivant._check.findings import (
    KINDS,
    VERDICTS,
    Excerpt,
    Fault,
    Finding,
    Outcome,
    RelativeError,
)
from derivant._util.text import Printed, described, printable

_MOST_SHOWN, _MOST_ERRORS = 4, 8
_HEADLINES = {
    "wrong": "a derivative is wrong",
    "nonfinite": "a value or derivative is not finite",
    "nonsmooth": "f is not differentiable at this point",
    "undecided": "the derivative could be neither confirmed nor refuted",
}

_MOST_CELLS, _PANEL_PIXELS = 40, 200
"""Along each side of a heat map."""
_POSITIVE, _NEGATIVE, _WRONG = (33, 102, 172), (217, 120, 20), (200, 0, 40)


class Report(Printed):
    """What `dv.check` found. It prints as a few lines, and is true only if it is `ok`.

    Attributes:
        verdict: "correct", "wrong", "nonsmooth", "nonfinite" or "undecided".
        findings: What is amiss, the gravest first. Empty for "correct".
        checked: The names of the inputs, and then of the modes and properties, that were tested.
        sensitivity: An error in any one entry of a Jacobian that is larger than this, relative to
            its column's norm or the input's typical one, would have been seen.
        errors: With a reference, the relative error of each input's derivative in each mode,
            beside the reference's own.
    """

    def __init__(self, outcome: Outcome, inputs: Sequence[str]) -> None:
        faults = sorted(
            _merged(outcome.faults), key=lambda f: VERDICTS.index(KINDS[f.finding.kind])
        )
        self._doubts = list(dict.fromkeys(outcome.doubts))
        faults = faults or [Fault(Finding("undecided", doubt)) for doubt in self._doubts]
        # Cotangents and directions are not kept: they are as large as the user's arrays.
        self._faults = [Fault(f.finding, excerpt=f.excerpt, culprit=f.culprit) for f in faults]
        self._skipped = {
            name: error.with_traceback(None) for name, error in outcome.skipped.items()
        }
        # A trial that was skipped at one order does not count as tested for another's sake.
        self._tested = [name for name in dict.fromkeys(outcome.tested) if name not in self._skipped]
        self._inputs = list(inputs) if self._tested else []
        self._notes = list(dict.fromkeys(outcome.notes))
        self.findings: tuple[Finding, ...] = tuple(fault.finding for fault in faults)
        self.verdict: str = KINDS[self.findings[0].kind] if faults else "correct"
        self.checked: tuple[str, ...] = (*self._inputs, *self._tested)
        self.errors: tuple[RelativeError, ...] = tuple(outcome.errors)
        self.sensitivity: float = float(outcome.sensitivity) if self._tested else float("inf")

    @property
    def ok(self) -> bool:
        return self.verdict == "correct"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines(self._faults)))

    def _repr_html_(self) -> str:
        excerpt = next((fault.excerpt for fault in self._faults if fault.excerpt), None)
        return _html(list(map(printable, self._lines(self._faults))), excerpt)

    def _objection(self, allowed: Collection[str]) -> str | None:
        """Why the derivative cannot pass, once findings of the `allowed` kinds are put aside."""
        faults = [fault for fault in self._faults if fault.finding.kind not in allowed]
        faults = faults or [Fault(Finding("undecided", doubt)) for doubt in self._doubts]
        return "\n".join(map(printable, self._lines(faults))) if faults else None

    def _lines(self, faults: Sequence[Fault]) -> Iterator[str]:
        if faults:
            verdict = KINDS[faults[0].finding.kind]
            yield f"{verdict}: {_HEADLINES[verdict]}"
            yield from _fault_lines(faults)
        else:
            least = f"a relative error of {self.sensitivity:.2g} in any one entry"
            if self.errors:
                allowed = max(entry.allowed for entry in self.errors)
                least += f", or of {allowed:.2g} in a whole derivative,"
            yield f"correct: {least} would have been seen"
            if self.sensitivity > 1e-3:
                yield "  the error of a small entry counts relative to a typical one"
            yield f"  inputs: {_listed(self._inputs)}"
            yield f"  tested: {', '.join(self._tested)}"
            reasons: dict[str, list[str]] = {}
            for name, error in self._skipped.items():
                reasons.setdefault(described(error, 90), []).append(name)
            for reason, names in reasons.items():
                yield f"  not available: {', '.join(names)} ({reason})"
        yield from _error_lines(self.errors)
        yield from (f"  {note}" for note in self._notes)


def _merged(faults: Sequence[Fault]) -> list[Fault]:
    """One finding for what several modes have in common."""
    merged: dict[object, Fault] = {}
    for fault in faults:
        finding = fault.finding
        key = finding.kind, finding.op, finding.file, finding.line, finding.input
        first = merged.setdefault(key, fault)
        modes = first.finding.mode
        if modes and finding.mode and finding.mode not in modes.split(" and "):
            in_both = replace(first.finding, mode=f"{modes} and {finding.mode}")
            merged[key] = replace(first, finding=in_both)
    return list(merged.values())


def _fault_lines(faults: Sequence[Fault]) -> Iterator[str]:
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        groups.setdefault((fault.finding.kind, fault.culprit), []).append(fault)
    for first, *others in list(groups.values())[:_MOST_SHOWN]:
        finding = first.finding
        indent = "    " if first.culprit else "  "
        if first.culprit:
            yield f"  {first.culprit}"
        yield indent + (f"{finding.mode}: " if finding.mode else "") + finding.message
        if finding.hint:
            yield indent + finding.hint
        inputs = [f.finding.input for f in others if f.finding.input not in (None, finding.input)]
        if inputs:
            yield f"{indent}Also in: {_listed(list(map(str, inputs)))}"
        elif others:
            yield f"{indent}And {len(others)} more like it."
    if len(groups) > _MOST_SHOWN:
        yield f"  And {len(groups) - _MOST_SHOWN} more, in report.findings."


def _error_lines(errors: Sequence[RelativeError]) -> Iterator[str]:
    """A row for each input, in the first mode unless a later one exceeds its allowance."""
    by_input: dict[str, RelativeError] = {}
    for entry in errors:
        first = by_input.setdefault(entry.input, entry)
        if _use(entry) > 1 >= _use(first):
            by_input[entry.input] = entry
    shown = sorted(by_input.values(), key=_use, reverse=True)[:_MOST_ERRORS]
    if not shown:
        return
    rows = [("relative error in", "f", "reference", "allowed")]
    for entry in by_input.values():
        if entry in shown:
            own = "" if entry.reference_error is None else format_share(entry.reference_error)
            error, allowed = format_share(entry.error), format_share(entry.allowed)
            rows.append((f"  {entry.input}", error, own, allowed))
    width = max(cell_len(printable(row[0])) for row in rows)
    for name, *numbers in rows:
        yield "  " + set_cell_size(printable(name), width) + "".join(f"  {n:>9}" for n in numbers)
    if len(by_input) > len(shown):
        yield f"    and {len(by_input) - len(shown)} more, in report.errors"


def _use(entry: RelativeError) -> float:
    """How much of its allowance an input takes."""
    return entry.error / entry.allowed


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _html(lines: Sequence[str], excerpt: Excerpt | None) -> str:
    text = escape("\n".join(lines))
    pictures = "" if excerpt is None else _heat_maps(excerpt)
    return f'<div><pre style="white-space:pre-wrap">{text}</pre>{pictures}</div>'


def _heat_maps(excerpt: Excerpt) -> str:
    def around_first(wrong: Vector) -> range:
        return range_around(int(wrong.argmax()), len(wrong), _MOST_CELLS)

    shown_rows = around_first(excerpt.wrong.any(axis=1))
    shown_columns = around_first(excerpt.wrong.any(axis=0))
    window = np.ix_(shown_rows, shown_columns)
    rows = [escape(printable(str(excerpt.rows[i]))) for i in shown_rows]
    columns = [escape(printable(str(excerpt.columns[j]))) for j in shown_columns]
    analytic, numeric = (np.nan_to_num(m[window]) for m in (excerpt.analytic, excerpt.numeric))
    gaps = np.abs(analytic - numeric) * excerpt.wrong[window]
    size = max(np.abs(analytic).max(), np.abs(numeric).max())
    panels = (
        _panel("By the rule", analytic, size, _POSITIVE, rows, columns),
        _panel("Expected", numeric, size, _POSITIVE, rows, columns),
        _panel("Gap beyond the error bar", gaps, gaps.max(), _WRONG, rows, columns),
    )
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:16px;font:12px sans-serif">'
        f"{''.join(panels)}</div>"
        f'<p style="font:12px sans-serif">Rows: {rows[0]} to {rows[-1]}. '
        f"Columns: {columns[0]} to {columns[-1]}. Blue is positive and orange negative, up to "
        f"{size:.3g}. The largest gap is {gaps.max():.3g}. Point at a cell for its value.</p>"
    )


def _panel(
    title: str,
    values: Vector,
    size: float,
    positive: tuple[int, int, int],
    rows: Sequence[str],
    columns: Sequence[str],
) -> str:
    side = min(_PANEL_PIXELS // max(values.shape), 32)
    cells = []
    for (i, j), value in np.ndenumerate(values):
        intensity = (abs(value) / size) ** 0.5 if size else 0.0
        full_colour = _NEGATIVE if value < 0 else positive
        colour = [round(255 + (channel - 255) * intensity) for channel in full_colour]
        cells.append(
            f'<rect x="{j * side}" y="{i * side}" width="{side}" height="{side}" '
            f'fill="#{bytes(colour).hex()}" stroke="#ddd" stroke-width="0.5">'
            f"<title>∂{rows[i]}/∂{columns[j]}: {value + 0.0:.6g}</title></rect>"
        )
    return (
        f'<div><div>{title}</div><svg role="img" aria-label="{title}" '
        f'width="{side * len(columns)}" height="{side * len(rows)}">{"".join(cells)}</svg></div>'
    )
