"""What each side of a row says, and how a user's `style` changes that."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from derivant._explain.rows import Row
from derivant._explain.tables import place
from derivant._ir.execution import Value
from derivant._ir.specs import Shape
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.text import counted, format_bytes, printable

_TITLES = {"custom": "custom rule {}", "jit": "jit {}", "fusion": "fusion: {}", "pass": "turn {}"}
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}|#[0-9a-fA-F]{3}|[a-zA-Z]{3,24}")
_FILLS = {"input": "#f1f3f5", "forward": "#e7f0fb", "backward": "#fbeaea", "recompute": "#f3e8fb"}


@dataclass(frozen=True, slots=True)
class Node:
    """One box of a picture, as `style` is given it.

    Attributes:
        label: Its title.
        kind: "op", "input", or a kind of group, such as "scope", "module", "scan" or "repeat".
        op: The name of the operation, input or group.
        backward: Whether it is on the backward side.
        shape, dtype, bytes: Of what it gives out.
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


Style = Callable[[Node], Mapping[str, str] | None]


class Face(NamedTuple):
    node: Node
    title: str
    detail: str
    place: str
    numbers: str
    fill: str
    coloured: bool = False
    """Whether the user chose the fill."""


def heading(row: Row) -> str:
    title = _TITLES.get(row.kind, "{}").format(row.name)
    if row.kind == "module" and row.region and row.region.rule != row.name:
        title += f" ({row.region.rule})" * bool(row.region.rule)
    if row.kind == "repeat":
        return f"× {row.times:,}  {title}"
    return f"{title} × {row.times:,}" if row.times != 1 else title


def sides(row: Row) -> tuple[bool, bool]:
    if row.kind == "inputs":
        return True, any(sides(child)[1] for child in row.children)
    value = row.result
    followed = value is not None and value.adjoint is not None and not row.children
    shown = followed and value and (row.kind == "input" or value.label or value.numbers)
    return bool(row.counts[0] or row.kind == "input"), bool(row.counts[1] or shown)


def _size(value: Value | None) -> str:
    return "" if value is None else f"{value.spec} · {format_bytes(value.spec.nbytes)}"


def face(row: Row, backward: bool, style: Style | None) -> Face:
    value, single = row.result, row.kind in ("op", "input")
    label = value.label if value and single else ""
    title, line, name = label or heading(row), row.line, row.name
    if not backward:
        what = row.name if label else "" if single else counted(row.counts[0], "op")
        what = "" if row.kind == "inputs" else what
        title += f" → {value.label}" if value and value.label and not single else ""
        numbers, phase = value.numbers if value else "", "forward"
        phase = "input" if row.kind in ("input", "inputs") else phase
    else:
        adjoint, op = value and value.adjoint, row.gradient
        numbers = f"adjoint {adjoint.numbers}" if adjoint and adjoint.numbers else ""
        value = op.outputs[0] if op and op.outputs else adjoint
        phase = op.phase if op else "backward" if row.kind not in ("input", "inputs") else "input"
        what = counted(row.counts[1], "op") if row.counts[1] > 1 else op.name if op else ""
        if row.backward is not None:
            line, name = row.backward.line or line, row.backward.name
        if row.backward is not None and (row.region is None or row.forward is None) and not label:
            title, what = name, ""
            numbers = value.numbers if value else ""
        elif row.counts[0] or row.kind in ("input", "inputs"):
            title = f"∂ {title}"
        if phase == "recompute" and row.kind != "recompute":
            what = f"{what} recomputed".strip()
    shape, dtype = value.spec if value else (None, None)
    file, number = line or (None, None)
    nbytes = value.spec.nbytes if value else 0
    described = backward, shape, dtype, nbytes, row.saved, file, number, row.scope
    node = Node(title, row.kind, name, *described)
    where = " · ".join(filter(None, (what, place(file, number))))
    found = Face(node, title, _size(value), where, numbers, _FILLS[phase])
    return found if style is None else _styled(found, style(node))


def _styled(found: Face, changes: Any) -> Face:
    if changes is None:
        return found
    if not isinstance(changes, Mapping) or not set(changes) <= {"label", "color"}:
        fix = 'return None, or a dict with "label", "color" or both.'
        raise BadTypeError._at("p.save", f"style returned {changes!r}", fix)
    if "label" in changes:
        found = found._replace(title=printable(str(changes["label"])))
    if (colour := changes.get("color")) is not None:
        if not isinstance(colour, str) or not _COLOUR.fullmatch(colour):
            fix = 'give a colour such as "gold" or "#ffd700".'
            raise BadValueError._at("p.save", f"style gave the color {colour!r}", fix)
        short = colour.startswith("#") and len(colour) == 4
        colour = "#" + "".join(2 * digit for digit in colour[1:]) if short else colour
        found = found._replace(fill=colour, coloured=True)
    return found
