"""A whole graph as JSON. The format is described in docs/pictures.md."""

import json
from typing import Any

from derivant._explain.nodes import Style, face, sides
from derivant._explain.outline import Outline

FORMAT, VERSION = "derivant-graph", 1
_LINKS = ("flow", "saved", "input")


def as_json(outline: Outline, title: str, style: Style | None) -> str:
    nodes: list[dict[str, Any]] = []
    groups = []
    for row in outline.rows:
        parent = row.parent and row.parent.number
        if row.children or row.parent is None:
            described = {"kind": row.kind, "name": row.name, "times": row.times, "scope": row.scope}
            groups.append(
                {"id": row.number, "group": parent, **described, "saved_bytes": row.saved}
            )
            continue
        for side, op in enumerate((row.forward, row.backward)):
            if sides(row)[side]:
                shown = face(row, bool(side), style)
                node = shown.node
                nodes.append(
                    {
                        "id": 2 * row.number + side,
                        "group": parent,
                        "kind": node.kind,
                        "label": shown.title,
                        "op": op.name if op else node.op,
                        "pass": op.phase if op else ("forward", "backward")[side],
                        "shape": node.shape,
                        "dtype": node.dtype,
                        "bytes": node.bytes,
                        "saved_bytes": 0 if side else node.saved_bytes,
                        "file": node.file,
                        "line": node.line,
                        "scope": node.scope,
                        "numbers": shown.numbers or None,
                        "color": shown.fill if shown.coloured else None,
                    }
                )
    known = {node["id"] for node in nodes}
    edges = [
        {"from": a, "to": b, "kind": _LINKS[kind]}
        for a, b, kind in outline.links
        if a in known and b in known
    ]
    head = {"format": FORMAT, "version": VERSION, "title": title, "notes": outline.execution.notes}
    return json.dumps(head | {"groups": groups, "nodes": nodes, "edges": edges}) + "\n"
