"""The formats that hold every row: JSON, and one HTML file that needs no network.

The JSON format is described in docs/pictures.md. The page's data is read by `viewer.js`.
"""

import json
import linecache
from collections.abc import Collection, Iterable, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from derivant._explain.faces import Style, face, heading
from derivant._explain.layout import SIZES
from derivant._explain.rows import NodeId, Row, is_backward
from derivant._explain.tree import FLOW, GIVEN, SAVED, RowTree
from derivant._ir.lifetimes import timeline
from derivant._util.source import Line
from derivant._util.text import printable

FORMAT, VERSION = "derivant-graph", 1
_LINK_NAMES = {FLOW: "flow", SAVED: "saved", GIVEN: "input"}
_CONTEXT_LINES = 3
_MOST_TIMELINE_BARS = 600


def as_json(tree: RowTree, title: str, style: Style | None) -> str:
    groups, nodes = [], []
    for row in tree.rows:
        if row.children or row.parent is None:
            groups.append(_json_group(row))
        else:
            nodes += [_json_node(row, node, style) for node in row.nodes()]
    ids = {node["id"] for node in nodes}
    edges = [
        {"from": link.source, "to": link.target, "kind": _LINK_NAMES[link.kind]}
        for link in tree.links
        if link.source in ids and link.target in ids
    ]
    head = {"format": FORMAT, "version": VERSION, "title": title, "notes": tree.execution.notes}
    return json.dumps(head | {"groups": groups, "nodes": nodes, "edges": edges}) + "\n"


def _json_group(row: Row) -> dict[str, Any]:
    return {
        "id": row.number,
        "group": row.parent.number if row.parent else None,
        "kind": row.kind,
        "name": row.name,
        "times": row.times,
        "scope": row.scope,
        "saved_bytes": row.saved_bytes,
    }


def _json_node(row: Row, number: NodeId, style: Style | None) -> dict[str, Any]:
    backward = is_backward(number)
    op, side = (row.backward, "backward") if backward else (row.forward, "forward")
    shown = face(row, style, backward=backward)
    node = shown.node
    return {
        "id": number,
        "group": row.parent.number if row.parent else None,
        "kind": node.kind,
        "label": shown.title,
        "op": op.name if op else node.op,
        "pass": op.phase if op else side,
        "shape": node.shape,
        "dtype": node.dtype,
        "bytes": node.bytes,
        "saved_bytes": 0 if backward else node.saved_bytes,
        "file": node.file,
        "line": node.line,
        "scope": node.scope,
        "numbers": shown.numbers or None,
        "color": shown.fill if shown.coloured else None,
    }


class _StringTable(dict[str, int]):
    """The page holds each string once, and refers to it by its position."""

    def position(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _page_data(tree: RowTree, opened: Collection[int], style: Style | None) -> dict[str, Any]:
    """Rows and faces are plain lists, to keep the page small. `viewer.js` names their fields."""
    strings = _StringTable({"": 0})
    lines: dict[Line, None] = {}
    rows = []
    faces: list[Any] = []  # by node, with 0 where a row lacks one
    for row in tree.rows:
        title = heading(row) if row.children else ""
        names = map(strings.position, (row.kind, title, row.scope))
        rows.append([row.end - row.number, row.saved_bytes, *names])
        for backward, exists in (False, row.has_forward_node), (True, row.has_backward_node):
            if not exists or row.parent is None:
                faces.append(0)
                continue
            shown = face(row, style, backward=backward)
            node = shown.node
            if node.file and node.line:
                lines[Line(node.file, node.line)] = None
            file = strings.position(printable(node.file or ""))
            texts = shown.title, shown.detail, shown.place, shown.numbers, shown.fill
            positions = map(strings.position, texts)
            faces.append([*positions, int(shown.coloured), node.bytes, file, node.line or 0])
    return {
        "rows": rows,
        "faces": faces,
        "links": [number for link in tree.links for number in link],
        "sources": _sources(lines, strings),
        "strings": list(strings),
        "opened": sorted(opened),
        "sizes": SIZES._asdict(),
    }


def _sources(lines: Iterable[Line], strings: _StringTable) -> dict[int, dict[int, str]]:
    """The source text round each of `lines`, by file and line number."""
    sources: dict[int, dict[int, str]] = {}
    for file, middle in lines:
        for number in range(middle - _CONTEXT_LINES, middle + _CONTEXT_LINES + 1):
            if text := linecache.getline(file, number):
                text = printable(text.rstrip().expandtabs(4))
                sources.setdefault(strings.position(printable(file)), {})[number] = text
    return sources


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
    opened: Collection[int],
    style: Style | None,
    *,
    title: str,
    caption: str,
    height: int,
    two_sided: bool,
    sections: Mapping[str, str],
) -> str:
    """`sections` are shown beside the graph, as plain text under their titles."""
    data = _page_data(tree, opened, style) | {"height": height, "twoSided": two_sided}
    data["timeline"] = _timeline_bars(tree) if two_sided else []
    assets = files(__package__)
    parts = {
        "title": escape(title),
        "caption": escape(caption),
        "sections": "".join(
            f"<h2>{escape(name)}</h2><pre>{escape(text)}</pre>" for name, text in sections.items()
        ),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "style": assets.joinpath("viewer.css").read_text("utf-8"),
        "script": assets.joinpath("viewer.js").read_text("utf-8"),
    }
    return assets.joinpath("viewer.html").read_text("utf-8").format_map(parts)
