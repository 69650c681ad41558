"""What `dv.grad_graph` and `dv.graph` return."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from html import escape
from itertools import takewhile
from pathlib import Path

from derivant._explain.dot import PNG_MARK, as_dot, rendered
from derivant._explain.export import FORMAT, as_json
from derivant._explain.faces import Style, face, frame_title, keeps
from derivant._explain.layout import lay_out
from derivant._explain.rows import FaultMark
from derivant._explain.sizes import PLAIN, WITH_NUMBERS, Sizes
from derivant._explain.tree import RowTree
from derivant._explain.views import first_view, view_to_depth
from derivant._explain.webpage import as_html
from derivant._ir.execution import Execution, Region
from derivant._util.arguments import require_callable, require_flags, whole_number
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.files import Output, starts_like
from derivant._util.source import current_text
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
    suffix = Path(path).suffix.lower()
    kind = suffix.removeprefix(".")
    if kind not in RECOGNISERS:
        problem = f"unknown file type {suffix!r}" if suffix else f"{str(path)!r} has no file type"
        raise BadValueError._at(
            call, problem, f"end the name in one of .{', .'.join(RECOGNISERS)}."
        )
    return kind


def _regions(execution: Execution) -> set[Region]:
    regions: set[Region] = set()
    for op in execution.ops:
        regions.update(list(takewhile(lambda r: r not in regions, op.region.lineage())))
    return regions


class Picture(Printed):
    """A graph to look at. It prints as an outline, and shows itself in a notebook."""

    def __init__(
        self, execution: Execution, title: str, *, gradient: bool, marks: Sequence[FaultMark] = ()
    ) -> None:
        self._execution, self._title, self._gradient = execution, title, gradient
        self._marks = marks
        # Read now, since a file may be edited between running it and saving its picture.
        files = {op.line.file for op in execution.ops if op.line}
        files |= {r.line.file for r in _regions(execution) if r.line}
        self._sources = {file: current_text(file) for file in files | {m.line.file for m in marks}}

    @cached_property
    def _tree(self) -> RowTree:
        return RowTree(self._execution, self._marks)

    @cached_property
    def _sizes(self) -> Sizes:
        has_numbers = any(row.result and row.result.numbers for row in self._tree.rows)
        return WITH_NUMBERS if has_numbers else PLAIN

    @cached_property
    def _caption(self) -> str:
        execution = self._execution
        forward = len(execution.forward)
        if not self._gradient:
            return f"{self._title}: {counted(forward, 'operation')}"
        saved = format_bytes(execution.saved_bytes)
        updates = sum(op.phase == "update" for op in execution.ops)
        backward = len(execution.ops) - forward - updates
        counts = f"{counted(forward, 'operation')} forward, {backward:,} backward"
        if updates:
            counts += f", {updates:,} in the update"
        caption = f"{self._title}: {counts}, {saved} saved"
        if execution.is_step and (passes := len(execution.backward_starts)) > 1:
            caption += f" over {passes:,} backward passes"  # the memory report counts one
        return caption

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        style: Style | None = None,
        depth: int | None = None,
        reshapes: bool = False,
        force: bool = False,
    ) -> None:
        """Write a .html, .svg, .png, .dot or .json file. If that fails, an old one is kept.

        Args:
            style: Given each node, returns `None` or a dict with a new "label", "color" or both.
            depth: How many levels of groups are open. By default, as many as fit on one screen.
            reshapes: Whether to show the reshapes and transposes that keep nothing.
            force: Whether to replace a file that is not an earlier picture.
        """
        kind = _format_of("p.save", path)
        require_flags("p.save", reshapes=reshapes, force=force)
        output = Output("p.save", Path(path), RECOGNISERS[kind], force)
        if style is not None:
            require_callable("p.save", {"style": style})
        if depth is not None:
            depth = whole_number("p.save", "depth", depth, least=0)
        output.write(self._content(kind, style, depth, reshapes=bool(reshapes)))

    def _content(
        self,
        kind: str,
        style: Style | None = None,
        depth: int | None = None,
        *,
        reshapes: bool = False,
        sections: Mapping[str, str] | None = None,
    ) -> bytes:
        tree, sizes, two_sided = self._tree, self._sizes, self._gradient
        if kind == "json":
            return as_json(tree, self._title, style).encode()
        if depth is None:
            view = first_view(tree, sizes, reshapes=reshapes)
        else:
            view = view_to_depth(tree, depth, reshapes=reshapes)
        if kind == "html":
            notes = {"Notes": "\n".join(self._execution.notes)} if self._execution.notes else {}
            return as_html(
                tree,
                view,
                style,
                title=self._title,
                caption=self._caption,
                sizes=sizes,
                two_sided=two_sided,
                sources=self._sources,
                sections=sections or notes,
            ).encode()

        layout = lay_out(tree, view, sizes, two_sided)
        caption = self._caption
        if not all(map(view.shows, tree.rows)):
            caption += " (reshapes hidden)"
        source = as_dot(layout, style, caption, two_sided)
        return source.encode() if kind == "dot" else rendered(source, kind, layout.height)

    def _repr_html_(self) -> str:
        content = escape(self._content("html").decode())
        look = "width: 100%; height: 640px; border: 1px solid #ccd"
        return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{content}"></iframe>'

    def __repr__(self) -> str:
        view, lines = first_view(self._tree, self._sizes), [self._caption]
        stack = [(row, 1) for row in reversed(self._tree.root.children)]
        while stack:
            row, level = stack.pop()
            if not view.shows(row) or not (row.has_forward_node or row.number in view.opened):
                continue
            if row.number in view.opened:
                parts = [frame_title(row), keeps(row)]
                stack += [(child, level + 1) for child in reversed(row.children)]
            else:
                shown = face(row, None, backward=False)
                parts = [shown.title, shown.detail, shown.place, shown.numbers, shown.note]
            lines.append("  " * level + "  ".join(filter(None, parts)))
        return "\n".join([*lines, *self._execution.notes])
