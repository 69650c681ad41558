"""What `dv.grad_graph` and `dv.graph` return."""

import os
from collections.abc import Mapping
from functools import cached_property
from html import escape
from pathlib import Path

from derivant._explain.dot import PNG_MARK, dot, rendered
from derivant._explain.export import FORMAT, as_json
from derivant._explain.nodes import Face, Style, face, heading, sides
from derivant._explain.opening import first_view, to_depth
from derivant._explain.outline import Outline
from derivant._explain.page import page
from derivant._explain.view import lay_out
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


def _format_of(call: str, path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError._at(call, f"path is a {type(path).__name__}", "give a file name.")
    if (suffix := Path(path).suffix.lower())[1:] not in RECOGNISERS:
        problem = f"unknown file type {suffix!r}" if suffix else f"{str(path)!r} has no file type"
        raise BadValueError._at(
            call, problem, f"end the name in one of .{', .'.join(RECOGNISERS)}."
        )
    return suffix[1:]


class Picture(Printed):
    """A graph to look at. It prints as an outline, and shows itself in a notebook."""

    def __init__(self, execution: Execution, title: str, *, gradient: bool) -> None:
        self._execution, self._title, self._gradient = execution, title, gradient

    @cached_property
    def _outline(self) -> Outline:
        return Outline(self._execution)

    @cached_property
    def _caption(self) -> str:
        execution = self._execution
        forward = len(execution.forward)
        if not self._gradient:
            return f"{self._title}: {counted(forward, 'operation')}"
        saved = format_bytes(sum(buffer.nbytes for buffer in execution.saved))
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
        outline, two_sided = self._outline, self._gradient
        if kind == "json":
            return as_json(outline, self._title, style).encode()
        opened = first_view(outline) if depth is None else to_depth(outline, depth)
        height = 58 if any(row.result and row.result.numbers for row in outline.rows) else 46
        if kind == "html":
            notes = {"Notes": "\n".join(self._execution.notes)} if self._execution.notes else {}
            return page(
                outline,
                opened,
                style,
                title=self._title,
                caption=self._caption,
                height=height,
                two_sided=two_sided,
                sections=sections or notes,
            ).encode()

        def faces(side: int) -> Face:
            return face(outline.rows[side // 2], bool(side % 2), style)

        layout = lay_out(outline, opened, height, two_sided)
        source = dot(layout, faces, self._caption, two_sided)
        return source.encode() if kind == "dot" else rendered(source, kind, layout.height)

    def _repr_html_(self) -> str:
        content = escape(self._content("html").decode())
        look = "width: 100%; height: 640px; border: 1px solid #ccd"
        return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{content}"></iframe>'

    def __repr__(self) -> str:
        opened, lines = first_view(self._outline), [self._caption]
        stack = [(row, 1) for row in reversed(self._outline.root.children)]
        while stack:
            row, level = stack.pop()
            if row.number in opened:
                lines.append("  " * level + heading(row))
                stack += [(child, level + 1) for child in reversed(row.children)]
            elif sides(row)[0]:
                shown = face(row, False, None)
                kept = f"keeps {format_bytes(row.saved)}" * bool(row.saved)
                parts = shown.title, shown.detail, shown.place, shown.numbers, kept
                lines.append("  " * level + "  ".join(filter(None, parts)))
        return "\n".join([*lines, *self._execution.notes])
