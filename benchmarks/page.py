"""Writing measured rows into `docs/benchmarks.md`, and drawing its chart from them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
CHARTED = {
    # For each table, the column that has the ratio, and a bar's label from the cells of its row.
    "steps": ("Traced", "{0}, traced (torch)"),
    "pdes-torch": ("Traced", "{0}, traced (torch)"),
    "pdes-jax": ("`dv.partials`", "{0} (jax)"),
    "ordinary": ("Best plain way", "{0} ({1})"),
    "speed": ("Speed-up (95% interval)", "{0} ({1})"),
}
_RATIO = re.compile(r"([\d.]+)×")


def cells(row: str) -> list[str]:
    return [cell.strip() for cell in row.strip().strip("|").split("|")]


def _table(name: str) -> re.Pattern[str]:
    return re.compile(rf"<!-- {re.escape(name)} -->\n\n((?:\|.*\n)*)")


def rows_of(name: str, page: Path = PAGE) -> list[str]:
    """The header, the rule and the rows of the table after the comment `name`."""
    found = _table(name).search(page.read_text("utf-8"))
    assert found, f"{page} has no table called {name}"
    return found[1].splitlines()


def write(
    name: str,
    header: str,
    rows: Sequence[str],
    place: Callable[[str], tuple[int, ...]] | None = None,
    page: Path = PAGE,
) -> None:
    """Given `place`, which orders rows, only old rows in the same places are replaced."""
    old = rows_of(name, page)[2:]
    if place is not None:
        taken = set(map(place, rows))
        rows = sorted([*(row for row in old if place(row) not in taken), *rows], key=place)
    lines = [f"<!-- {name} -->\n", f"| {header} |", "|" + "---|" * (header.count("|") + 1), *rows]
    text = _table(name).sub(lambda _: "\n".join(lines) + "\n", page.read_text("utf-8"))
    page.write_text(text, "utf-8")


def speedups(page: Path = PAGE) -> list[tuple[str, float]]:
    """The label and speed-up of each row of the charted tables."""
    bars = []
    for name, (column, label) in CHARTED.items():
        header, _, *rows = map(cells, rows_of(name, page))
        # A row without a time of ours gives a further baseline for the row above.
        for row in (row for row in rows if name != "speed" or row[2]):
            ratio = _RATIO.findall(row[header.index(column)])[-1]
            bars.append((label.format(*row), float(ratio)))
    return bars


def draw() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    labels, ratios = zip(*speedups(), strict=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "derivant", "font.size": 9}):
        figure = Figure((8, 0.23 * len(labels) + 1), layout="constrained")
        axes, places = figure.subplots(), range(len(labels))
        axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color="#4477aa")
        for y, ratio in zip(places, ratios, strict=True):
            axes.text(1.06 * max(ratio, 1), y, f"{ratio:.3g}×", va="center")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.4, 2 * max(ratios)), ylim=(len(labels), -1))
        axes.set_yticks(places, labels)
        axes.set_xticks(
            [0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"]
        )
        axes.set_xlabel("Speed-up over the baseline")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(PAGE.parent / "images" / "speed.svg", metadata={"Date": None})
