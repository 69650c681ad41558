"""The face of each node: its text and colour, and how a user's `style` changes them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from derivant._explain.rows import Row
from derivant._ir.specs import Shape, Spec
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.source import Line
from derivant._util.text import counted, format_bytes, format_place, printable

_TITLES = {"custom": "custom rule {}", "jit": "jit {}", "fusion": "fusion: {}", "pass": "turn {}"}
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}|#[0-9a-fA-F]{3}|[a-zA-Z]{3,24}")
_FILLS = {
    "input": "#f1f3f5",
    "forward": "#e7f0fb",
    "backward": "#fbeaea",
    "recompute": "#f3e8fb",
    "update": "#e8f6ec",
}
_FAULT_SIGN = "✗"
_LEAST_SHARE_SHOWN = 0.05


@dataclass(frozen=True, slots=True)
class PictureNode:
    """One box of a picture, as `style` is given it.

    Attributes:
        label: Its title.
        kind: "op", "input", or a kind of group, such as "scope", "module", "scan" or "repeat".
        op: The name of the operation, input or group.
        backward: Whether it is on the backward side.
        shape, dtype, bytes: Of what it gives out, or of the adjoint that it is named after.
        saved_bytes: What its row keeps for the backward pass.
    """

    label: str
    kind: str
    op: str
    backward: bool
    shape: Shape | None
    dtype: str | None
    bytes: int
    saved_bytes: int
    file: str | None
    line: int | None
    scope: str


Style = Callable[[PictureNode], Mapping[str, str] | None]


class Face(NamedTuple):
    """Two lines of text, a third for numbers, and a colour."""

    node: PictureNode
    title: str
    note: str
    """Beside the title: what its row keeps or, on the backward side, the check's verdict."""
    detail: str
    """The dtype, shape and size of its value."""
    place: str
    """What computes it, and at which source line."""
    numbers: str
    fill: str
    coloured: bool = False
    """Whether the user chose the fill."""


class _Description(NamedTuple):
    """What differs between a row's forward and backward nodes."""

    title: str
    op: str
    work: str
    """An operation's name, or a count of operations, where the title does not say it."""
    spec: Spec | None
    numbers: str
    line: Line | None
    fill: str


def heading(row: Row) -> str:
    title = _TITLES.get(row.kind, "{}").format(row.name)
    if row.kind == "module" and row.region and row.region.rule not in ("", row.name):
        title += f" ({printable(row.region.rule)})"
    if row.kind == "repeat":
        return f"× {row.times:,}  {title}"
    return f"{title} × {row.times:,}" if row.times != 1 else title


def frame_title(row: Row) -> str:
    """That of an open row, which has no node to show its mark."""
    return _with_sign(row, heading(row))


def keeps(row: Row) -> str:
    """What a row keeps for the backward pass. A group of a gradient says so even if nothing."""
    if row.saved_bytes:
        *_, root = row.lineage()
        share = row.saved_bytes / root.saved_bytes
        text = f"keeps {format_bytes(row.saved_bytes)}"
        return f"{text} · {share:.0%}" if share >= _LEAST_SHARE_SHOWN else text
    if row.children and row.kind != "op" and row.forward_count:
        *_, root = row.lineage()
        return "keeps nothing" if root.backward_count else ""
    return ""


def verdict(row: Row) -> str:
    """The note of a row that is at fault, or that holds one which is."""
    if row.mark is not None:
        return row.mark.verdict
    return "fault inside" if row.has_mark else ""


def _with_sign(row: Row, title: str) -> str:
    return title if row.mark is None else f"{_FAULT_SIGN} {title}"


def face(row: Row, style: Style | None, *, backward: bool) -> Face:
    described = _describe_backward(row) if backward else _describe_forward(row)
    if row.mark is not None:
        title = described.title
        if row.kind == "op" and row.forward_count and not row.mark.is_hook:
            title = f"∂ {row.mark.name}" if backward else row.mark.name
        work = described.work if row.mark.name in title else row.mark.name
        described = described._replace(title=_with_sign(row, title), work=work, line=row.mark.line)
    spec = described.spec
    file, line = described.line or (None, None)
    node = PictureNode(
        label=described.title,
        kind=row.kind,
        op=described.op,
        backward=backward,
        shape=spec.shape if spec else None,
        dtype=spec.dtype if spec else None,
        bytes=spec.nbytes if spec else 0,
        saved_bytes=row.saved_bytes,
        file=file,
        line=line,
        scope=row.scope,
    )
    detail = f"{spec} · {format_bytes(spec.nbytes)}" if spec else ""
    place = " · ".join(filter(None, (described.work, format_place(file, line))))
    note = verdict(row) if backward else keeps(row) or _unpaired_verdict(row)
    plain = Face(node, described.title, note, detail, place, described.numbers, described.fill)
    return plain if style is None else _styled(plain, style(node))


def _unpaired_verdict(row: Row) -> str:
    return "" if row.has_backward_node else verdict(row)


def _describe_forward(row: Row) -> _Description:
    value = row.result
    label = value.label if value else ""
    if row.kind in ("op", "input") or (row.kind == "call" and label):
        title = label or heading(row)
        work = row.name if label else ""
    else:
        title = f"{heading(row)} → {label}" if label else heading(row)
        work = "" if row.kind == "inputs" else counted(row.forward_count, "op")
    numbers = value.numbers if value else ""
    fill = _FILLS["input" if row.is_input else "forward"]
    spec = value.spec if value else None
    return _Description(title, row.name, work, spec, numbers, row.line, fill)


def _describe_backward(row: Row) -> _Description:
    primal, last = row.result, row.last_backward
    adjoint = primal.adjoint if primal else None
    value = row.input_gradient or (last.outputs[0] if last and last.outputs else adjoint)
    label = primal.label if primal and row.kind in ("op", "input", "call") else ""
    op, line = row.name, row.line
    if row.backward is not None:
        op, line = row.backward.name, row.backward.line or row.line

    is_derivative_of_row = row.region is not None and row.forward is not None
    if row.backward is not None and not is_derivative_of_row and not label:
        title, work = op, ""
        numbers = value.numbers if value else ""
    else:
        title = label or heading(row)
        if row.has_forward_node:
            title = f"∂ {title}"
        if row.backward_count > 1:
            work = counted(row.backward_count, "op")
        else:
            work = last.name if last else ""
        numbers = f"adjoint {adjoint.numbers}" if adjoint and adjoint.numbers else ""
        if label or numbers:
            # The node is read as that adjoint, whatever its operations go on to compute.
            value = adjoint or primal

    if last is None:
        fill = _FILLS["input" if row.is_input else "backward"]
    else:
        fill = _FILLS[last.phase]
        if last.phase == "recompute" and row.kind != "recompute":
            work = f"{work} recomputed".strip()
    spec = value.spec if value else None
    return _Description(title, op, work, spec, numbers, line, fill)


def _styled(plain: Face, changes: Any) -> Face:
    if changes is None:
        return plain
    if not isinstance(changes, Mapping) or not set(changes) <= {"label", "color"}:
        fix = 'return None, or a dict with "label", "color" or both.'
        raise BadTypeError._at("p.save", f"style returned {changes!r}", fix)
    styled = plain
    if "label" in changes:
        styled = styled._replace(title=printable(str(changes["label"])))
    if (colour := changes.get("color")) is not None:
        if not isinstance(colour, str) or not _COLOUR.fullmatch(colour):
            fix = 'give a colour such as "gold" or "#ffd700".'
            raise BadValueError._at("p.save", f"style gave the color {colour!r}", fix)
        if colour.startswith("#") and len(colour) == 4:  # Graphviz needs all six digits
            colour = "#" + "".join(2 * digit for digit in colour[1:])
        styled = styled._replace(fill=colour, coloured=True)
    return styled
