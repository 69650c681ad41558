"""A picture as JSON, with every row. The format is described in docs/pictures.md."""

import json
from typing import Any

from derivant._explain.faces import Style, face
from derivant._explain.links import FLOW, GIVEN, SAVED, merged
from derivant._explain.rows import NodeId, Row, is_backward
from derivant._explain.tree import RowTree

FORMAT, VERSION = "derivant-graph", 1
_LINK_NAMES = {FLOW: "flow", SAVED: "saved", GIVEN: "input"}


def as_json(tree: RowTree, title: str, style: Style | None) -> str:
    groups, nodes = [], []
    for row in tree.rows:
        if row.children or row.parent is None:
            groups.append(_json_group(row))
        else:
            nodes += [_json_node(row, node, style) for node in row.nodes()]
    ids = {node["id"] for node in nodes}
    edges = [
        {"from": source, "to": target, "kind": _LINK_NAMES[kind], "bytes": nbytes}
        for source, target, kind, nbytes in merged(tree.operand_links, lambda node: node)
        if source in ids and target in ids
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
        "reshape": row.is_reshape,
    }
