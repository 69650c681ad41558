"""A picture as one HTML file that needs no network. The scripts in `page/` read its data."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from derivant._explain.clipping import clipped_face, clipped_title
from derivant._explain.faces import Style, face, frame_title, keeps
from derivant._explain.links import Link
from derivant._explain.rows import NodeId, Row
from derivant._explain.sections import as_section
from derivant._explain.sizes import Sizes
from derivant._explain.tree import RowTree
from derivant._explain.views import PictureView
from derivant._ir.execution import NAMED, Buffer
from derivant._ir.lifetimes import timeline
from derivant._util.source import Line
from derivant._util.text import printable

_SCRIPTS = "data", "layout", "graph", "camera", "keys", "panel", "search", "timeline", "start"
"""In the order in which they run. They share one scope."""
_CONTEXT_LINES = 3
_MOST_TIMELINE_BARS = 600


class _StringTable(dict[str, int]):
    """The page holds each string once, and refers to it by its position."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


class _PageData:
    """Rows and faces are plain lists, to keep the page small. `data.js` names their fields."""

    def __init__(self, style: Style | None, sizes: Sizes) -> None:
        self._style, self._sizes = style, sizes
        self.strings = _StringTable({"": 0})
        self._lines: dict[Line, None] = {}
        self._buffers: dict[Buffer, int] = {}

    def row(self, row: Row, ranked_as: str) -> list[int]:
        title, note = (frame_title(row), keeps(row)) if row.children else ("", "")
        short = clipped_title(row, title, note, self._sizes)
        texts = map(self.strings.__getitem__, (row.kind, row.scope, ranked_as, title, short, note))
        fault = 2 if row.mark else int(row.has_mark)
        return [row.end - row.number, row.saved_bytes, int(row.is_reshape), fault, *texts]

    def face(self, row: Row, *, backward: bool) -> list[int] | int:
        """0 where a row lacks that node."""
        exists = row.has_backward_node if backward else row.has_forward_node
        if not exists or row.parent is None:
            return 0
        shown = face(row, self._style, backward=backward)
        short, node = clipped_face(row, shown, self._sizes), shown.node
        line = Line(node.file, node.line) if node.file and node.line else None
        texts = [shown.title, shown.note, shown.detail, shown.place, shown.numbers, shown.fill]
        texts += [short.title, short.detail, short.place, short.numbers]
        positions = map(self.strings.__getitem__, texts)
        return [int(shown.coloured), node.bytes, *self.place(line), *positions]

    def place(self, line: Line | None) -> tuple[int, int]:
        if line is None:
            return 0, 0
        self._lines[line] = None
        return self.strings[printable(line.file)], line.number

    def links(self, links: Iterable[Link]) -> list[int]:
        """Five numbers for each."""
        numbers: list[int] = []
        for source, target, kind, buffer, nbytes in links:
            position = self._buffers.setdefault(buffer, len(self._buffers))
            numbers += source, target, kind, position, nbytes
        return numbers

    def faults(self, rows: Iterable[Row]) -> list[list[Any]]:
        return [
            [row.number, printable(row.mark.name), row.mark.verdict, *self.place(row.mark.line)]
            for row in rows
            if row.mark
        ]

    def sources(self, texts: Mapping[str, Sequence[str]]) -> dict[int, dict[int, str]]:
        """The text round each line that was placed, by file and line number."""
        sources: dict[int, dict[int, str]] = {}
        for file, middle in self._lines:
            lines = texts.get(file, ())
            near = sources.setdefault(self.strings[printable(file)], {})
            first, last = max(1, middle - _CONTEXT_LINES), min(len(lines), middle + _CONTEXT_LINES)
            for number in range(first, last + 1):
                near[number] = printable(lines[number - 1].rstrip().expandtabs(4))
        return sources


def _ranked_names(rows: Sequence[Row]) -> dict[Row, str]:
    """The name under which each scope and library call is ranked.

    The turns of a repeat share one, as in "[h.0 … h.5].mlp". Otherwise they would fill the list.
    """
    paths: dict[Row | None, str] = {None: ""}
    names = {}
    for row in rows:
        path = paths[row.parent]
        if row.parent is not None and row.kind in NAMED:
            own = row.scope.removeprefix(row.parent.scope)
            holder = next(r for r in row.parent.lineage() if r.kind not in ("more", "part"))
            if holder.kind == "repeat" and " … " in holder.name:
                own = f"{own.removesuffix(row.name)}[{holder.name}]"
            path = names[row] = path + own
        elif row.kind == "call":
            names[row] = f"{path}/{row.name}()" if path else f"{row.name}()"
        paths[row] = path
    return names


def _timeline_bars(tree: RowTree) -> list[tuple[int, NodeId]]:
    """The most bytes held in each stretch of operations, and the node at which they are."""
    ops = tree.execution.ops
    if not ops:
        return []
    totals, bars = timeline(tree.execution), []
    for stretch in np.array_split(np.arange(len(ops)), min(len(ops), _MOST_TIMELINE_BARS)):
        op = ops[stretch[totals[stretch].argmax()]]
        bars.append((int(totals[op.index]), tree.node_of(op)))
    return bars


def as_html(
    tree: RowTree,
    view: PictureView,
    style: Style | None,
    *,
    title: str,
    caption: str,
    sizes: Sizes,
    two_sided: bool,
    sources: Mapping[str, Sequence[str]],
    sections: Mapping[str, str],
) -> str:
    """`sources` has the lines of each file. `sections` are shown as text under their titles."""
    page, ranked = _PageData(style, sizes), _ranked_names(tree.rows)
    data = {
        "rows": [page.row(row, ranked.get(row, "")) for row in tree.rows],
        "faces": [page.face(row, backward=side) for row in tree.rows for side in (False, True)],
        "links": page.links(tree.links),
        "bridges": page.links(tree.bridges),
        "faults": page.faults(tree.first_marked_rows()),
        "timeline": _timeline_bars(tree) if two_sided else [],
        "opened": sorted(view.opened),
        "reshapes": view.reshapes,
        "twoSided": two_sided,
        "sizes": sizes._asdict(),
    }
    data |= {"sources": page.sources(sources), "strings": list(page.strings)}

    def asset(name: str) -> str:
        return files(__package__).joinpath("page", name).read_text("utf-8")

    parts = {
        "title": escape(title),
        "caption": escape(caption),
        "sections": "".join(as_section(name, text) for name, text in sections.items()),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "style": asset("style.css"),
        "script": "\n".join(asset(f"{name}.js") for name in _SCRIPTS),
    }
    return asset("page.html").format_map(parts)
