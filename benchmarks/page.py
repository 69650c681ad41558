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


def speedups(page: Path = PAGE) -> list[tuple[str, float]]:
    """The label and speed-up of each row of the charted tables."""
    bars = []
    for name in CHARTED:
        for row in map(cells, rows_of(name, page)[2:]):
            label = row[0]
            if name == "speed":
                label += f" ({row[1]})"
                if not row[2]:  # a further baseline for the row above
                    label += f" against {row[3].partition('(')[2].removesuffix(')')}"
            elif name == "workers":
                label = f"two workers, {row[1]} ({row[0]})"
            bars.append((label, float(row[-1].partition("×")[0])))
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
