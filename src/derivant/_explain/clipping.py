"""Cutting text to fit its node. No font is known here, so widths are those of a wide one."""

from functools import lru_cache

from rich.cells import cell_len

from derivant._explain.faces import Face
from derivant._explain.rows import Row
from derivant._explain.sizes import Sizes

TITLE_SIZE, DETAIL_SIZE = 12, 10
"""In points, as in `page/style.css`."""
_NARROW, _WIDE = frozenset(" .,:;'()[]·-ijltfr"), frozenset("mwMW%…→×")
_BOLD_FACTOR = 1.12
_SPACE_BETWEEN = 8


@lru_cache(maxsize=4096)
def _width(text: str, size: float, *, bold: bool = False) -> float:
    """About that of DejaVu Sans, which is wider than Helvetica and Arial."""
    ems = sum(0.36 if c in _NARROW else 0.96 if c in _WIDE else 0.63 * cell_len(c) for c in text)
    return ems * size * (_BOLD_FACTOR if bold else 1)


def clipped(text: str, room: float, size: float, *, bold: bool = False, head: float = 1) -> str:
    """`head` is the share of the room that goes to its start. The rest goes to its end."""
    if _width(text, size, bold=bold) <= room:
        return text
    room -= _width("…", size, bold=bold)

    def fitting(letters: str, room: float) -> str:
        for count, letter in enumerate(letters):
            room -= _width(letter, size, bold=bold)
            if room < 0:
                return letters[:count]
        return letters

    return f"{fitting(text, room * head)}…{fitting(text[::-1], room * (1 - head))[::-1]}"


def _room(sizes: Sizes) -> float:
    return sizes.width - sizes.indent - sizes.padding


def clipped_title(row: Row, title: str, note: str, sizes: Sizes) -> str:
    room = _room(sizes) - _width(note, DETAIL_SIZE, bold=True) - _SPACE_BETWEEN
    # A path says most at its end.
    return clipped(title, room, TITLE_SIZE, bold=True, head=0.25 if row.kind == "input" else 1)


def clipped_face(row: Row, shown: Face, sizes: Sizes) -> Face:
    room = _room(sizes)
    detail = clipped(shown.detail, 0.7 * room if shown.place else room, DETAIL_SIZE, head=0.6)
    rest = room - _width(detail, DETAIL_SIZE) - _SPACE_BETWEEN
    return shown._replace(
        title=clipped_title(row, shown.title, shown.note, sizes),
        detail=detail,
        place=clipped(shown.place, rest, DETAIL_SIZE, head=0.3),
        numbers=clipped(shown.numbers, room, DETAIL_SIZE),
    )
