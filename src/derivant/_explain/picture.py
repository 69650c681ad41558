"""What `dv.grad_graph` and `dv.graph` return."""

import os
from collections.abc import Mapping
from functools import cached_property
from html import escape
from pathlib import Path

from derivant._explain.dot import PNG_MARK, as_dot, rendered
from derivant._explain.export import FORMAT, as_html, as_json
from derivant._explain.faces import Style, face, heading
from derivant._explain.layout import first_view, lay_out, view_to_depth
from derivant._explain.tree import RowTree
from derivant._ir.execution import Execution
from derivant._util.arguments import require_callable, require_flags, whole_number
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.files import Output, starts_like
from derivant._util.text import Printed, counted, format_bytes

RECOGNISERS = {
    "html": starts_like(rb'<!DOCTYPE html>.*"Search names, scopes, lines".*<g id="scene">'),
    "svg": starts_like(rb"<\?xml.*<!-- Title: derivant Pages: 1 -->"),
    "png": starts_like(rb"\x89PNG.{33}" + PNG_MARK),
    "dot": starts_like(rb"digraph derivant \{\s+graph \[layout=nop2"),
    "json": starts_like(rb'\{\s*"format": "%b"' % FORMAT.encode()),
}
"""For each format, how to tell a file that we wrote."""
_NODE_HEIGHT, _HEIGHT_WITH_NUMBERS = 46, 58


def _format_of(call: str, path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError._at(call, f"path is a {type(path).__name__}", "give a file name.")
    suffix = Path(path).suffix.lower()
    kind = suffix.removeprefix(".")
    if kind not in RECOGNISERS:
        problem = f"unknown file type {suffix!r}" if suffix else f"{str(path)!r} has no file type"
        raise BadValueError._at(
            call, problem, f"end the name in one of .{', .'.join(RECOGNISERS)}."
        )
    return kind


class Picture(Printed):
    """A graph to look at. It prints as an outline, and shows itself in a notebook."""

    def __init__(self, execution: Execution, title: str, *, gradient: bool) -> None:
        self._execution, self._title, self._gradient = execution, title, gradient

    @cached_property
    def _tree(self) -> RowTree:
        return RowTree(self._execution)

    @cached_property
    def _caption(self) -> str:
        execution = self._execution
        forward = len(execution.forward)
        if not self._gradient:
            return f"{self._title}: {counted(forward, 'operation')}"
        saved = format_bytes(execution.saved_bytes)
        counts = (
            f"{counted(forward, 'operation')} forward, {len(execution.ops) - forward:,} backward"
        )
        return f"{self._title}: {counts}, {saved} saved"

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        style: Style | None = None,
        depth: int | None = None,
        force: bool = False,
    ) -> None:
        """Write a .html, .svg, .png, .dot or .json file. If that fails, an old one is kept.

        Args:
            style: Given each node, returns `None` or a dict with a new "label", "color" or both.
            depth: How many levels of groups are open. By default, as many as give under 100 nodes.
            force: Whether to replace a file that is not an earlier picture.
        """
        kind = _format_of("p.save", path)
        require_flags("p.save", force=force)
        output = Output("p.save", Path(path), RECOGNISERS[kind], force)
        if style is not None:
            require_callable("p.save", {"style": style})
        if depth is not None:
            depth = whole_number("p.save", "depth", depth, least=0)
        output.write(self._content(kind, style, depth))

    def _content(
        self,
        kind: str,
        style: Style | None = None,
        depth: int | None = None,
        sections: Mapping[str, str] | None = None,
    ) -> bytes:
        tree, two_sided = self._tree, self._gradient
        if kind == "json":
            return as_json(tree, self._title, style).encode()
        opened = first_view(tree) if depth is None else view_to_depth(tree, depth)
        has_numbers = any(row.result and row.result.numbers for row in tree.rows)
        height = _HEIGHT_WITH_NUMBERS if has_numbers else _NODE_HEIGHT
        if kind == "html":
            notes = {"Notes": "\n".join(self._execution.notes)} if self._execution.notes else {}
            return as_html(
                tree,
                opened,
                style,
                title=self._title,
                caption=self._caption,
                height=height,
                two_sided=two_sided,
                sections=sections or notes,
            ).encode()

        layout = lay_out(tree, opened, height, two_sided)
        source = as_dot(layout, style, self._caption, two_sided)
        return source.encode() if kind == "dot" else rendered(source, kind, layout.height)

    def _repr_html_(self) -> str:
        content = escape(self._content("html").decode())
        look = "width: 100%; height: 640px; border: 1px solid #ccd"
        return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{content}"></iframe>'

    def __repr__(self) -> str:
        opened, lines = first_view(self._tree), [self._caption]
        stack = [(row, 1) for row in reversed(self._tree.root.children)]
        while stack:
            row, level = stack.pop()
            if row.number in opened:
                lines.append("  " * level + heading(row))
                stack += [(child, level + 1) for child in reversed(row.children)]
            elif row.has_forward_node:
                shown = face(row, None, backward=False)
                kept = f"keeps {format_bytes(row.saved_bytes)}" if row.saved_bytes else ""
                parts = shown.title, shown.detail, shown.place, shown.numbers, kept
                lines.append("  " * level + "  ".join(filter(None, parts)))
        return "\n".join([*lines, *self._execution.notes])
