"""Numbers and users' names as short, inert text."""

import sys
from collections.abc import Sequence

_SPELLINGS = {"∂": "d", "×": "x", "±": "+-", "−": "-", "…": "...", "µ": "u", "·": "*", "²": "^2"}
_SPELLINGS |= {"ᴴ": "^H", "ᵀ": "^T", "∞": "inf", "⟨": "<", "⟩": ">"}
_SPELLINGS |= dict(zip("▁▂▃▄▅▆▇█", "_.:-=+*#", strict=True))


class Printed:
    """For a report, which has to print on a stream that lacks our symbols, such as cp1252."""

    def __str__(self) -> str:
        return for_stdout(repr(self))


def for_stdout(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    lacking = {ord(c): plain for c, plain in _SPELLINGS.items() if not c.encode(encoding, "ignore")}
    return text.translate(lacking).encode(encoding, "backslashreplace").decode(encoding)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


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
    return f"{count:,} {noun}" + "s" * (count != 1)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def described(error: BaseException, width: int = 200) -> str:
    text = f"{type(error).__name__}: {first_line(error)}" if str(error) else type(error).__name__
    return text if len(text) <= width else text[: width - 1] + "…"


def aligned(rows: Sequence[Sequence[str]], right: str) -> list[str]:
    """`right` has an "r" for each column that is aligned right. Empty columns are left out."""
    from rich.cells import cell_len

    widths, lines = [max(map(cell_len, column)) for column in zip(*rows, strict=True)], []
    for row in rows:
        cells = []
        for cell, width, side in zip(row, widths, right.ljust(len(row)), strict=True):
            gap = " " * (width - cell_len(cell))
            cells += [gap + cell if side == "r" else cell + gap] * bool(width)
        lines.append("  ".join(cells).rstrip())
    return lines
