"""A printed report as a section of the page, whose panel is narrower than a terminal."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, zip_longest

_TABLE_ROW = re.compile(r"  +\S[^|`]*\S  +\S[^|`]*")
"""Indented, with a gap between columns. A chart has a bar, and a finding has backticks."""
_FIGURE = re.compile(r"[\d.,]+(%| ×| \w?B)|")
_FILLED_LINE = re.compile(r"^(\S.{68,94}[^.\n])\n(?=\S)", re.MULTILINE)
"""One that a paragraph goes on from."""
_JOINT = re.compile(r"(?<=\w)(?=[./_][a-zA-Z])")
"""Where a name is best broken."""
_LONGEST_UNBROKEN = 20
"""A column of longer cells may wrap."""


def as_section(title: str, text: str) -> str:
    """Prose wraps below its own start, and a table's cells wrap within their columns."""
    parts: list[str] = []
    lines = _FILLED_LINE.sub(r"\1 ", text).split("\n")
    for is_table, run in groupby(lines, lambda line: bool(_TABLE_ROW.fullmatch(line))):
        if is_table:
            parts.append(_table(list(run)))
        else:
            parts += (f"<div>{escape(line)}</div>" for line in run)
    return f'<h2>{escape(title)}</h2><div class="listing report">{"".join(parts)}</div>'


def _columns(lines: Sequence[str]) -> Iterator[list[str]]:
    """They are apart where every line has two spaces."""
    places = zip_longest(*lines, fillvalue=" ")
    outline = "".join(" " if set(place) == {" "} else "x" for place in places)
    for column in re.finditer(r"x+( x+)*", outline):
        yield [line[column.start() : column.end()].strip() for line in lines]


def _cells(column: Sequence[str]) -> list[str]:
    kind = "long" if max(map(len, column)) > _LONGEST_UNBROKEN else "short"
    if all(map(_FIGURE.fullmatch, column)):
        kind = "figure"
    texts = [escape(cell) for cell in column]
    if kind == "long":
        texts = [_JOINT.sub("<wbr>", text) for text in texts]
    return [f'<td class="{kind}">{text}</td>' for text in texts]


def _table(lines: Sequence[str]) -> str:
    rows = zip(*map(_cells, _columns(lines)), strict=True)
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<section><div class="table"><table>{body}</table></div></section>'
