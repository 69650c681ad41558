"""Finding the rows of a picture that a gradient check blames."""

from collections.abc import Iterable, Iterator, Sequence

from derivant._explain.rows import FaultMark, Row, depth_first


def place_marks(root: Row, marks: Iterable[FaultMark]) -> list[Row]:
    """Marks each call of each operation at fault, and gives the rows that have a mark."""
    rows, marked = list(depth_first(root)), []
    for mark in dict.fromkeys(marks):
        for row in _outermost(_rows_at_fault(rows, mark)):
            if row.mark is None:
                row.mark = mark
                marked.append(row)
    return marked


def _rows_at_fault(rows: Sequence[Row], mark: FaultMark) -> list[Row]:
    """Empty if the picture does not show the operation: a mark is never placed by a guess."""
    if mark.is_hook:
        return _hooked(rows, mark)
    # The checker and the recorder spell some names differently: "my.square", "square.default".
    words = set(mark.name.split("."))
    named = [row for row in rows if _is_operation(row) and words.intersection(_names(row))]
    on_line = [row for row in named if row.line == mark.line]
    # An error's line is inside the rule, not at its call.
    return on_line or [row for row in named if row.kind == "custom"]


def _is_operation(row: Row) -> bool:
    return row.kind not in ("root", "scope", "module") and bool(row.children or row.forward)


def _names(row: Row) -> Iterator[str]:
    yield row.name.removesuffix(".default")
    if row.forward is not None:
        yield row.forward.name


def _hooked(rows: Sequence[Row], mark: FaultMark) -> list[Row]:
    """A hook has no row. Its operations run in the backward pass of what it was put on."""
    ruled = {inner for row in rows if row.kind == "custom" for inner in depth_first(row)}
    hooked = [
        (row, row.backward)
        for row in rows
        if row.backward is not None
        and row not in ruled
        and row.backward.phase == "backward"
        and row.backward.line not in (None, row.backward.region.line)
    ]
    ops = {op for _, op in hooked if op.line == mark.line}
    # A hook that is written on other lines is known only if one call has any.
    if not ops and len({op.region.line for _, op in hooked}) == 1:
        ops = {op for _, op in hooked}
    regions = {op.region for op in ops if op.region.kind == "op"}
    loose = [row for row, op in hooked if op in ops and op.region not in regions]
    return [row for row in rows if row.region in regions] + loose


def _outermost(rows: Sequence[Row]) -> list[Row]:
    inside = {inner for row in rows for child in row.children for inner in depth_first(child)}
    return [row for row in rows if row not in inside]
