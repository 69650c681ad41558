"""A report as HTML, with heat maps of where the two Jacobians differ."""

from collections.abc import Sequence
from html import escape

import numpy as np

from derivant._check.differences import Vector
from derivant._check.findings import Excerpt, entry
from derivant._check.rows import around
from derivant._util.text import printable

_MOST_CELLS, _SIDE = 40, 200
_POSITIVE, _NEGATIVE, _WRONG = (33, 102, 172), (217, 120, 20), (200, 0, 40)


def page(lines: Sequence[str], excerpt: Excerpt | None) -> str:
    text = escape("\n".join(lines))
    pictures = "" if excerpt is None else _pictures(excerpt)
    return f'<div><pre style="white-space:pre-wrap">{text}</pre>{pictures}</div>'


def _pictures(excerpt: Excerpt) -> str:
    sides = excerpt.wrong.any(1), excerpt.wrong.any(0)
    shown = (around(int(wrong.argmax()), len(wrong), _MOST_CELLS) for wrong in sides)
    window = tuple(slice(part.start, part.stop) for part in shown)
    rows, columns = (
        [escape(printable(entry(place))) for place in places[part]]
        for places, part in zip((excerpt.rows, excerpt.columns), window, strict=True)
    )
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
    side = min(_SIDE // max(values.shape), 32)
    cells = []
    for (i, j), value in np.ndenumerate(values):
        depth = (abs(value) / size) ** 0.5 if size else 0.0
        colour = [
            round(255 + (part - 255) * depth) for part in (_NEGATIVE if value < 0 else positive)
        ]
        cells.append(
            f'<rect x="{j * side}" y="{i * side}" width="{side}" height="{side}" '
            f'fill="#{bytes(colour).hex()}" stroke="#ddd" stroke-width="0.5">'
            f"<title>∂{rows[i]}/∂{columns[j]}: {value + 0.0:.6g}</title></rect>"
        )
    return (
        f'<div><div>{title}</div><svg role="img" aria-label="{title}" '
        f'width="{side * len(columns)}" height="{side * len(rows)}">{"".join(cells)}</svg></div>'
    )
