"""A layout as DOT with every position fixed, and as SVG or PNG from that."""

import zlib
from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from math import dist

from derivant._explain.clipping import DETAIL_SIZE, TITLE_SIZE, clipped, clipped_face, clipped_title
from derivant._explain.faces import Face, Style, face, frame_title, keeps, verdict
from derivant._explain.layout import LinkPath, PictureLayout, Point, RowBox
from derivant._explain.links import FLOW, GIVEN, SAVED
from derivant._explain.rows import NodeId, Row, is_backward
from derivant._explain.sizes import Sizes

_FONT = "Helvetica,Arial,sans-serif"
_INK, _GREY, _ORANGE, _RED = "#1c2833", "#45525f", "#a84a06", "#c0172b"
_LINK_LOOKS = {
    FLOW: 'color="#566573"',
    SAVED: 'color="#e08a1ec0", arrowhead=none',
    GIVEN: 'color="#9aa5b1", style=dotted, arrowhead=none',
}
_POINTS_PER_INCH = 72
_ARROWHEAD_LENGTH = 5
_MOST_PIXELS = 30_000
PNG_MARK = b"tEXtSoftware\0Derivant"
"""The type and data of a chunk that marks the file as ours, so that a later save may replace it."""
_PNG_HEADER_BYTES = 33


def _escaped(text: str) -> str:
    """For an HTML-like label, in which Graphviz also expands escapes such as \\N."""
    return escape(text.replace("\\", "\\\\")).replace("]", "&#93;") or " "


def _font(text: str, size: float, colour: str, *, bold: bool = False) -> str:
    text = f"<b>{_escaped(text)}</b>" if bold else _escaped(text)
    return f'<font point-size="{size}" color="{colour}">{text}</font>'


def _quoted(text: str) -> str:
    """For a tooltip, whose escapes Graphviz expands twice."""
    return '"' + text.replace("\\", "\\" * 4).replace("&", "&amp;").replace('"', "&quot;") + '"'


def _table(lines: Sequence[tuple[str, str]], width: float, *, indent: float = 0) -> str:
    """A label, each of whose lines has a part on the left and a part on the right."""
    look = 'border="0" cellpadding="0" cellspacing="0"'
    # Graphviz shares spare width between all cells, so the indent is outside the inner table.
    space = f'<td width="{indent:.0f}"></td>' if indent else ""
    rows = "".join(
        f'<tr>{space}<td height="13" width="{width - indent:.0f}"><table {look}><tr>'
        f'<td align="left">{left}</td><td align="right">{right}</td></tr></table></td></tr>'
        for left, right in lines
    )
    return f"<<table {look}>{rows}</table>>"


def _note(row: Row, text: str) -> str:
    colour = _RED if text == verdict(row) else _ORANGE if row.saved_bytes else _GREY
    return _font(text, DETAIL_SIZE, colour, bold=colour != _GREY)


class _DotWriter:
    def __init__(self, layout: PictureLayout, style: Style | None) -> None:
        self._layout, self._sizes, self._style = layout, layout.sizes, style

    def statements(self, caption: str, two_sided: bool) -> Iterator[str]:
        layout, margin = self._layout, self._sizes.margin
        yield f'graph [layout=nop2, bb="0,0,{layout.width},{layout.height}", bgcolor=white]'
        yield "graph [outputorder=nodesfirst, notranslate=true, pad=0.05]"
        yield f'node [shape=box, style="rounded,filled", fixedsize=shape, fontname="{_FONT}"]'
        yield 'node [color="#8795a5", penwidth=0.8, margin=0]'
        yield "edge [arrowsize=0.45]"
        width = layout.width - 2 * margin
        title = _font(clipped(caption, width, TITLE_SIZE), TITLE_SIZE, _INK)
        yield self._text("title", title, margin, margin + 4, width)
        if two_sided:
            yield from self._column_heading("side0", "forward ↓", backward=False)
            yield from self._column_heading("side1", "backward ↑", backward=True)
        for box in layout.frames:
            yield from self._frame(box)
        for node, box in layout.boxes.items():
            yield from self._node(node, box)
        yield from map(self._link, layout.paths)

    def _column_heading(self, name: str, words: str, *, backward: bool) -> Iterator[str]:
        column = [box for node, box in self._layout.boxes.items() if is_backward(node) == backward]
        if column:
            x, y = column[0].x + self._sizes.indent, self._sizes.top - 15
            yield self._text(name, _font(words, DETAIL_SIZE, _GREY), x, y, 80)

    def _frame(self, box: RowBox) -> Iterator[str]:
        row, sizes = box.row, self._sizes
        name, title, note = f"group{row.number}", frame_title(row), keeps(row)
        outline = f'color="{_RED}", penwidth=2' if row.mark else 'color="#b9c2cc"'
        look = f'{outline}, fillcolor="#5d6d7e0a"'
        yield f'{name} [{self._geometry(box)}, label="", tooltip={_quoted(title)}, {look}]'
        text = _font(clipped_title(row, title, note, sizes), TITLE_SIZE, "#34495e", bold=True)
        label = _table([(text, _note(row, note))], sizes.width - sizes.padding, indent=sizes.indent)
        centre = self._layout.left + (sizes.width - sizes.padding) / 2, box.y + sizes.header / 2 + 3
        yield self._plain(f"{name}_title", label, centre)

    def _node(self, node: NodeId, box: RowBox) -> Iterator[str]:
        row, sizes = box.row, self._sizes
        shown = face(row, self._style, backward=is_backward(node))
        tooltip = _quoted(" | ".join(filter(None, (shown.title, shown.detail, shown.place))))
        look = f'fillcolor="{shown.fill}", tooltip={tooltip}'
        if row.has_mark:
            look += f', color="{_RED}", penwidth=2.4'
        elif row.children and row.kind != "op":
            look += ", penwidth=1.8"
        label = _label(row, clipped_face(row, shown, sizes), sizes)
        yield f"n{node} [{self._geometry(box)}, {look}, label={label}]"

    def _link(self, path: LinkPath) -> str:
        link, points = path.link, path.points
        has_arrow = link.kind == FLOW
        spline = " ".join(map(self._position, _spline(points, has_arrow=has_arrow)))
        tip = f"e,{self._position(points[-1])} " if has_arrow else ""
        look = f"{_LINK_LOOKS[link.kind]}, penwidth={path.thickness:.2f}"
        return f'n{link.source} -> n{link.target} [pos="{tip}{spline}", {look}]'

    def _text(self, name: str, content: str, x: float, y: float, width: float) -> str:
        return self._plain(name, _table([(content, "")], width), (x + width / 2, y))

    def _plain(self, name: str, label: str, centre: Point) -> str:
        look = 'shape=plain, style="", fixedsize=false'
        return f'{name} [{look}, pos="{self._position(centre)}", label={label}]'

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


def _label(row: Row, shown: Face, sizes: Sizes) -> str:
    lines = [
        (_font(shown.title, TITLE_SIZE, _INK, bold=True), _note(row, shown.note)),
        (_font(shown.detail, DETAIL_SIZE, _GREY), _font(shown.place, DETAIL_SIZE, _GREY)),
    ]
    if shown.numbers:
        lines.append((_font(shown.numbers, DETAIL_SIZE, "#0b5345"), ""))
    return _table(lines, sizes.width - 2 * sizes.padding, indent=sizes.indent - sizes.padding)


def _spline(points: Sequence[Point], *, has_arrow: bool) -> list[Point]:
    """Straight Bézier pieces, which stop short by the length of any arrowhead."""
    if has_arrow:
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
