"""Numbers and users' names as short, inert text."""

import io
import os
import re
import sys
from collections.abc import Sequence

_SPELLINGS = {"∂": "d", "×": "x", "±": "+-", "−": "-", "…": "...", "µ": "u", "·": "*", "²": "^2"}
_SPELLINGS |= {"ᴴ": "^H", "ᵀ": "^T", "∞": "inf", "⟨": "<", "⟩": ">"}
_SPELLINGS |= dict(zip("▁▂▃▄▅▆▇█", "_.:-=+*#", strict=True))
_UNLIMITED_WIDTH = 10**6
_UNSAFE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029"  # control characters and line breaks
    "\u202a-\u202e\u2066-\u2069"  # these change the direction of the text that follows
    "\ud800-\udfff\ufffe\uffff]"  # UTF-8 or XML cannot hold these
)


class Printed:
    """For a report, which has to print on a stream that lacks our symbols, such as cp1252."""

    def __str__(self) -> str:
        return for_stdout(repr(self))


def for_stdout(text: str) -> str:
    """`text` with plain spellings for the symbols that standard output cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    lacking = {ord(c): plain for c, plain in _SPELLINGS.items() if not c.encode(encoding, "ignore")}
    return text.translate(lacking).encode(encoding, "backslashreplace").decode(encoding)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal.

    Joiners and wide or unbreakable spaces are a part of ordinary writing, and stay.
    """
    return _UNSAFE.sub(lambda match: repr(match[0])[1:-1], text)


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if value < 999.5 else f"{value:,.0f} {units[-1]}"


def format_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def format_flops(count: float) -> str:
    return _scaled(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_place(file: str | None, line: int | None) -> str:
    """Such as "model.py:12", without the file's folder."""
    return "" if file is None else printable(f"{os.path.basename(file)}:{line}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def described(error: BaseException, width: int = 200) -> str:
    text = f"{type(error).__name__}: {first_line(error)}" if str(error) else type(error).__name__
    return text if len(text) <= width else text[: width - 1] + "…"


def aligned(rows: Sequence[Sequence[str]], right: str) -> list[str]:
    """The lines of a plain table. Empty columns are left out.

    `right` has an "r" at the position of each column that is aligned right, as in " rr".
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = [i for i, cells in enumerate(zip(*rows, strict=True)) if any(cells)]
    if not columns:
        return ["" for _ in rows]
    table = Table.grid(padding=(0, 2))
    for column in columns:
        is_right = right[column : column + 1] == "r"
        table.add_column(justify="right" if is_right else "left", no_wrap=True)
    for row in rows:
        # As `Text`, a user's name is not read as markup.
        table.add_row(*(Text(row[column]) for column in columns))
    console = Console(file=io.StringIO(), force_jupyter=False)
    lines = console.render_lines(table, console.options.update_width(_UNLIMITED_WIDTH), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
