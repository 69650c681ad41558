"""Writing measured rows into `docs/benchmarks.md`, and drawing its chart from them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
CHARTED = ("speed", "sequences", "small-arrays", "checkpoint-svd", "workers")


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


def speedups(page: Path = PAGE) -> list[tuple[str, float, float]]:
    """The label, speed-up and floor of each row that has a floor."""
    found = []
    for name in CHARTED:
        for row in map(cells, rows_of(name, page)[2:]):
            label = row[0]
            if name == "speed":
                label += f" ({row[1]})" + " against plain folx" * (not row[2])
            elif name == "workers":
                label = f"two workers, {row[1]} ({row[0]})"
            if row[-1]:
                found.append((label, *(float(cell.partition("×")[0]) for cell in row[-2:])))
    return found


def draw() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    labels, ratios, floors = zip(*speedups(), strict=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "derivant", "font.size": 9}):
        figure = Figure((8, 0.23 * len(labels) + 1), layout="constrained")
        axes, places = figure.subplots(), range(len(labels))
        pairs = list(zip(ratios, floors, strict=True))
        colours = ["#4477aa" if ratio >= floor else "#dd6644" for ratio, floor in pairs]
        axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.scatter(floors, places, marker="|", color="black", zorder=3)
        for y, (ratio, floor) in zip(places, pairs, strict=True):
            axes.text(1.06 * max(ratio, floor, 1), y, f"{ratio:.3g}×", va="center")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.4, 2 * max(ratios)), ylim=(len(labels), -1))
        axes.set_yticks(places, labels)
        axes.set_xticks(
            [0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"]
        )
        axes.set_xlabel("Speed-up. Ticks mark floors, and orange bars miss theirs.")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(PAGE.parent / "images" / "speed.svg", metadata={"Date": None})
