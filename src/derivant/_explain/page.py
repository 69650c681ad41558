"""A whole graph as one HTML file, which needs no network."""

import json
import linecache
from collections.abc import Collection, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from derivant._explain.nodes import Style, face, heading, sides
from derivant._explain.outline import Outline
from derivant._explain.view import SIZES
from derivant._ir.lifetimes import timeline
from derivant._util.text import printable

_CONTEXT = 3
_MOST_MOMENTS = 600


def _timeline(outline: Outline) -> list[tuple[int, int]]:
    """The highest total in each stretch of operations, and the side of the row at which it is."""
    totals, ops = timeline(outline.execution), outline.execution.ops
    moments = []
    for stretch in np.array_split(np.arange(len(ops)), min(len(ops), _MOST_MOMENTS)) if ops else ():
        op = ops[stretch[totals[stretch].argmax()]]
        side = 2 * outline.row_of(op).number + (op.phase != "forward")
        moments.append((int(totals[op.index]), side))
    return moments


def _data(outline: Outline, opened: Collection[int], style: Style | None) -> dict[str, Any]:
    strings: dict[str, int] = {"": 0}
    places: dict[tuple[str, int], None] = {}

    def intern(text: str) -> int:
        return strings.setdefault(text, len(strings))

    rows, faces = [], list[Any]()
    for row in outline.rows:
        texts = row.kind, heading(row) if row.children else "", row.scope
        rows.append([row.end - row.number, row.saved, *map(intern, texts)])
        for side, present in enumerate(sides(row)):
            if not present or row.parent is None:
                faces.append(0)
                continue
            shown = face(row, bool(side), style)
            node = shown.node
            if node.file and node.line:
                places[node.file, node.line] = None
            said = shown.title, shown.detail, shown.place, shown.numbers, shown.fill
            file = intern(printable(node.file or ""))
            faces.append(
                [*map(intern, said), int(shown.coloured), node.bytes, file, node.line or 0]
            )
    sources: dict[int, dict[int, str]] = {}
    for name, line in places:
        for number in range(line - _CONTEXT, line + _CONTEXT + 1):
            if text := linecache.getline(name, number):
                text = printable(text.rstrip().expandtabs(4))
                sources.setdefault(intern(printable(name)), {})[number] = text
    links = [number for link in outline.links for number in link]
    found = {"rows": rows, "faces": faces, "links": links, "sources": sources}
    return found | {"strings": list(strings), "opened": sorted(opened), "sizes": SIZES}


def page(
    outline: Outline,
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
    data = _data(outline, opened, style) | {"height": height, "twoSided": two_sided}
    data["timeline"] = _timeline(outline) if two_sided else []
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
