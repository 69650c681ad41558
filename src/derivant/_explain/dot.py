"""A layout as DOT with every position fixed, and as SVG or PNG from that."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import pairwise
from math import dist

from rich.cells import cell_len, set_cell_size

from derivant._explain.nodes import Face, heading
from derivant._explain.outline import GIVEN, SAVED
from derivant._explain.view import SIZES, Box, Layout, Point
from derivant._util.text import format_bytes

_FONT = "Helvetica,Arial,sans-serif"
_LINKS = {SAVED: ', color="#d97706", penwidth=1.4', GIVEN: ', color="#aab4be", style=dotted'}
_ARROW = 6
_MOST_PIXELS = 30_000
PNG_MARK = b"tEXtSoftware\0Derivant"
"""The type and data of a chunk by which a later save knows the file for ours."""
_PNG_HEADER_BYTES = 33


def _clipped(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else set_cell_size(text, cells - 1) + "…"


def _inert(text: str) -> str:
    """For an HTML-like label, in which Graphviz also expands escapes such as \\N."""
    return escape(text.replace("\\", "\\\\")).replace("]", "&#93;") or " "


def _font(text: str, size: float, colour: str, cells: int, *, bold: bool = False) -> str:
    text = _inert(_clipped(text, cells))
    text = f"<b>{text}</b>" if bold else text
    return f'<font point-size="{size}" color="{colour}">{text}</font>'


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace("&", "&amp;").replace('"', "&quot;") + '"'


def _left(content: str, width: float) -> str:
    cell = f'<td align="left" width="{width:.0f}">{content}</td>'
    return f'<<table border="0" cellpadding="0" cellspacing="0"><tr>{cell}</tr></table>>'


def _stacked(lines: Sequence[str]) -> str:
    rows = "".join(f'<tr><td height="12">{line}</td></tr>' for line in lines)
    return f'<<table border="0" cellpadding="0" cellspacing="0">{rows}</table>>'


def dot(layout: Layout, faces: Callable[[int], Face], caption: str, two_sided: bool) -> str:
    def at(point: Point) -> str:
        return f"{point[0]:.1f},{layout.height - point[1]:.1f}"

    def placed(box: Box) -> str:
        centre = box.x + box.width / 2, box.y + box.height / 2
        return f'pos="{at(centre)}", width={box.width / 72:.3f}, height={box.height / 72:.3f}'

    def text(name: str, content: str, x: float, y: float, width: float) -> str:
        where, look = at((x + width / 2, y)), 'shape=plain, style="", fixedsize=false'
        return f'{name} [{look}, pos="{where}", label={_left(content, width)}]'

    def statements() -> Iterator[str]:
        yield f'graph [layout=nop2, bb="0,0,{layout.width},{layout.height}", bgcolor=white]'
        yield "graph [outputorder=nodesfirst, notranslate=true, pad=0.12]"
        yield f'node [shape=box, style="rounded,filled", fixedsize=shape, fontname="{_FONT}"]'
        yield 'node [color="#8795a5", penwidth=0.8, margin=0]'
        yield 'edge [color="#566573", penwidth=0.9, arrowsize=0.6]'
        margin, span = SIZES["margin"], layout.width - 2 * SIZES["margin"]
        yield text(
            "title", _font(caption, 11, "#1c2833", int(span / 5.6)), margin, margin + 2, span
        )
        for side, word in enumerate(("forward ↓", "backward ↑") if two_sided else ()):
            if x := next((box.x for s, box in layout.boxes.items() if s % 2 == side), None):
                yield text(f"side{side}", _font(word, 9, "#566573", 12), x, margin + 22, 80)
        for box in layout.frames:
            name, look = f"group{box.row.number}", 'color="#b9c2cc", fillcolor="#5d6d7e0a"'
            yield f'{name} [{placed(box)}, label="", tooltip={_quoted(heading(box.row))}, {look}]'
            content = _font(heading(box.row), 10, "#34495e", 28, bold=True)
            yield text(f"{name}_title", content, layout.left, box.y + 14, SIZES["width"])
        for side, box in layout.boxes.items():
            face = faces(side)
            title = face.title
            if box.row.kind == "input" and len(title) > 31:  # a path says most at its end
                title = f"{title[:8]}…{title[-22:]}"
            lines = [_font(title, 11, "#1c2833", 31, bold=True)]
            lines += [_font(t, 9, "#45525f", 44) for t in (face.detail, face.place) if t]
            lines += [_font(face.numbers, 9, "#0b5345", 44)] * bool(face.numbers)
            tip = _quoted(" | ".join(filter(None, (face.title, face.detail, face.place))))
            look = f'fillcolor="{face.fill}", tooltip={tip}'
            look += ", penwidth=2" * bool(box.row.children and box.row.kind != "op")
            yield f"n{side} [{placed(box)}, {look}, label={_stacked(lines)}]"
            if box.row.saved and side % 2 == 0:
                content = _font(f"keeps {format_bytes(box.row.saved)}", 9, "#b45309", 20)
                yield text(f"kept{side}", content, box.x + box.width + 6, box.y + 9, 80)
        for (source, target, kind), points in layout.paths:
            look = _LINKS.get(kind, "")
            spline = " ".join(map(at, _spline(points)))
            yield f'n{source} -> n{target} [pos="e,{at(points[-1])} {spline}"{look}]'

    return "digraph derivant {\n" + "".join(f"  {line}\n" for line in statements()) + "}\n"


def _spline(points: Sequence[Point]) -> list[Point]:
    """Straight Bézier pieces, which stop short by the length of the arrowhead."""
    (x, y), (u, v) = points[-2:]
    share = max(0, 1 - _ARROW / dist((x, y), (u, v)))
    points = [*points[:-1], (x + (u - x) * share, y + (v - y) * share)]
    return [points[0], *(point for a, b in pairwise(points) for point in (a, b, b))]


def rendered(source: str, kind: str, height: float) -> bytes:
    import pygraphviz

    drawing = pygraphviz.AGraph(string=source)
    try:
        if kind == "png":
            drawing.graph_attr["dpi"] = str(min(144, 72 * _MOST_PIXELS / height))
        drawn = drawing.draw(format=kind, prog="nop2")
    finally:
        drawing.close()
    return _marked(drawn) if kind == "png" else drawn


def _marked(png: bytes) -> bytes:
    chunk = (len(PNG_MARK) - 4).to_bytes(4) + PNG_MARK + zlib.crc32(PNG_MARK).to_bytes(4)
    return png[:_PNG_HEADER_BYTES] + chunk + png[_PNG_HEADER_BYTES:]
