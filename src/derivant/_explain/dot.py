"""A layout as DOT with every position fixed, and as SVG or PNG from that."""

import zlib
from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from math import dist

from rich.cells import cell_len, set_cell_size

from derivant._explain.faces import Face, Style, face, heading
from derivant._explain.layout import SIZES, PictureLayout, Point, RowBox
from derivant._explain.rows import NodeId, is_backward
from derivant._explain.tree import GIVEN, SAVED
from derivant._util.text import format_bytes

_FONT = "Helvetica,Arial,sans-serif"
_LINK_LOOKS = {SAVED: ', color="#d97706", penwidth=1.4', GIVEN: ', color="#aab4be", style=dotted'}
_POINTS_PER_INCH = 72
_ARROWHEAD_LENGTH = 6
_MOST_PIXELS = 30_000
PNG_MARK = b"tEXtSoftware\0Derivant"
"""The type and data of a chunk that marks the file as ours, so that a later save may replace it."""
_PNG_HEADER_BYTES = 33


def _clipped(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else set_cell_size(text, cells - 1) + "…"


def _escaped(text: str) -> str:
    """For an HTML-like label, in which Graphviz also expands escapes such as \\N."""
    return escape(text.replace("\\", "\\\\")).replace("]", "&#93;") or " "


def _font(text: str, size: float, colour: str, cells: int, *, bold: bool = False) -> str:
    text = _escaped(_clipped(text, cells))
    text = f"<b>{text}</b>" if bold else text
    return f'<font point-size="{size}" color="{colour}">{text}</font>'


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace("&", "&amp;").replace('"', "&quot;") + '"'


def _left_aligned(content: str, width: float) -> str:
    cell = f'<td align="left" width="{width:.0f}">{content}</td>'
    return f'<<table border="0" cellpadding="0" cellspacing="0"><tr>{cell}</tr></table>>'


def _stacked(lines: Sequence[str]) -> str:
    rows = "".join(f'<tr><td height="12">{line}</td></tr>' for line in lines)
    return f'<<table border="0" cellpadding="0" cellspacing="0">{rows}</table>>'


class _DotWriter:
    def __init__(self, layout: PictureLayout, style: Style | None) -> None:
        self._layout, self._style = layout, style

    def statements(self, caption: str, two_sided: bool) -> Iterator[str]:
        layout = self._layout
        yield f'graph [layout=nop2, bb="0,0,{layout.width},{layout.height}", bgcolor=white]'
        yield "graph [outputorder=nodesfirst, notranslate=true, pad=0.12]"
        yield f'node [shape=box, style="rounded,filled", fixedsize=shape, fontname="{_FONT}"]'
        yield 'node [color="#8795a5", penwidth=0.8, margin=0]'
        yield 'edge [color="#566573", penwidth=0.9, arrowsize=0.6]'
        width = layout.width - 2 * SIZES.margin
        title = _font(caption, 11, "#1c2833", int(width / 5.6))
        yield self._text("title", title, SIZES.margin, SIZES.margin + 2, width)
        if two_sided:
            yield from self._column_heading("side0", "forward ↓", backward=False)
            yield from self._column_heading("side1", "backward ↑", backward=True)
        for box in layout.frames:
            yield from self._frame(box)
        for node, box in layout.boxes.items():
            yield from self._node(node, box)
        for link, points in layout.paths:
            spline = " ".join(map(self._position, _spline(points)))
            tip, look = self._position(points[-1]), _LINK_LOOKS.get(link.kind, "")
            yield f'n{link.source} -> n{link.target} [pos="e,{tip} {spline}"{look}]'

    def _column_heading(self, name: str, words: str, *, backward: bool) -> Iterator[str]:
        column = [box for node, box in self._layout.boxes.items() if is_backward(node) == backward]
        if column:
            content = _font(words, 9, "#566573", 12)
            yield self._text(name, content, column[0].x, SIZES.margin + 22, 80)

    def _frame(self, box: RowBox) -> Iterator[str]:
        name, title = f"group{box.row.number}", heading(box.row)
        look = 'color="#b9c2cc", fillcolor="#5d6d7e0a"'
        yield f'{name} [{self._geometry(box)}, label="", tooltip={_quoted(title)}, {look}]'
        content = _font(title, 10, "#34495e", 28, bold=True)
        yield self._text(f"{name}_title", content, self._layout.left, box.y + 14, SIZES.width)

    def _node(self, node: NodeId, box: RowBox) -> Iterator[str]:
        row = box.row
        shown = face(row, self._style, backward=is_backward(node))
        tooltip = _quoted(" | ".join(filter(None, (shown.title, shown.detail, shown.place))))
        look = f'fillcolor="{shown.fill}", tooltip={tooltip}'
        if row.children and row.kind != "op":
            look += ", penwidth=2"
        yield f"n{node} [{self._geometry(box)}, {look}, label={_label(shown)}]"
        if row.saved_bytes and not is_backward(node):
            content = _font(f"keeps {format_bytes(row.saved_bytes)}", 9, "#b45309", 20)
            yield self._text(f"kept{node}", content, box.x + box.width + 6, box.y + 9, 80)

    def _text(self, name: str, content: str, x: float, y: float, width: float) -> str:
        centre = self._position((x + width / 2, y))
        look = 'shape=plain, style="", fixedsize=false'
        return f'{name} [{look}, pos="{centre}", label={_left_aligned(content, width)}]'

    def _geometry(self, box: RowBox) -> str:
        centre = self._position((box.x + box.width / 2, box.y + box.height / 2))
        width, height = box.width / _POINTS_PER_INCH, box.height / _POINTS_PER_INCH
        return f'pos="{centre}", width={width:.3f}, height={height:.3f}'

    def _position(self, point: Point) -> str:
        """Graphviz measures upwards from the bottom."""
        x, y = point
        return f"{x:.1f},{self._layout.height - y:.1f}"


def as_dot(layout: PictureLayout, style: Style | None, caption: str, two_sided: bool) -> str:
    statements = _DotWriter(layout, style).statements(caption, two_sided)
    return "digraph derivant {\n" + "".join(f"  {line}\n" for line in statements) + "}\n"


def _label(shown: Face) -> str:
    title = shown.title
    if shown.node.kind == "input" and len(title) > 31:  # a path says most at its end
        title = f"{title[:8]}…{title[-22:]}"
    lines = [_font(title, 11, "#1c2833", 31, bold=True)]
    lines += [_font(text, 9, "#45525f", 44) for text in (shown.detail, shown.place) if text]
    if shown.numbers:
        lines.append(_font(shown.numbers, 9, "#0b5345", 44))
    return _stacked(lines)


def _spline(points: Sequence[Point]) -> list[Point]:
    """Straight Bézier pieces, which stop short by the length of the arrowhead."""
    (x, y), (u, v) = points[-2:]
    share = max(0, 1 - _ARROWHEAD_LENGTH / dist((x, y), (u, v)))
    points = [*points[:-1], (x + (u - x) * share, y + (v - y) * share)]
    return [points[0], *(point for a, b in pairwise(points) for point in (a, b, b))]


def rendered(source: str, kind: str, height: float) -> bytes:
    import pygraphviz

    drawing = pygraphviz.AGraph(string=source)
    try:
        if kind == "png":
            drawing.graph_attr["dpi"] = str(min(144, _POINTS_PER_INCH * _MOST_PIXELS / height))
        drawn = drawing.draw(format=kind, prog="nop2")
    finally:
        drawing.close()
    return _marked(drawn) if kind == "png" else drawn


def _marked(png: bytes) -> bytes:
    chunk = (len(PNG_MARK) - 4).to_bytes(4) + PNG_MARK + zlib.crc32(PNG_MARK).to_bytes(4)
    return png[:_PNG_HEADER_BYTES] + chunk + png[_PNG_HEADER_BYTES:]
