"""Placing the visible rows of a picture, and the links between them.

Rows run down the page, forward on the left and backward on the right, so no layout is searched
for. `viewer.js` places rows by the same rules, and a test compares the two.
"""

from collections.abc import Collection
from typing import NamedTuple

from derivant._explain.nodes import sides
from derivant._explain.outline import Link, Outline
from derivant._explain.rows import Row

SIZES = {"width": 236, "gap": 16, "middle": 112, "lane": 7, "inset": 7, "header": 20, "margin": 12}

Point = tuple[float, float]


class Box(NamedTuple):
    row: Row
    x: float
    y: float
    width: float
    height: float


class Layout(NamedTuple):
    boxes: dict[int, Box]
    """By side."""
    frames: list[Box]
    paths: list[tuple[Link, list[Point]]]
    left: float
    """Where the forward column starts."""
    width: float
    height: float


def lay_out(outline: Outline, opened: Collection[int], height: int, two_sided: bool) -> Layout:
    width, gap, middle, lane, inset, header, margin = SIZES.values()
    tops: dict[int, int] = {}
    frames: list[list[int]] = []
    owner = [-1] * len(outline.rows)
    y, position, around = margin + 2 * header, 1, list[list[int]]()
    while position < len(outline.rows) or around:
        if around and outline.rows[around[-1][0]].end <= position:
            around.pop()[3] = y - gap + inset
            y += inset
        elif position in opened:
            frames.append([position, len(around), y - inset, 0])
            around.append(frames[-1])
            y, position = y + header, position + 1
        else:
            tops[position], end = y, outline.rows[position].end
            owner[position:end] = [position] * (end - position)
            y, position = y + height + gap, end

    shown = [2 * n + side for n in tops for side in (0, 1) if sides(outline.rows[n])[side]]
    ranks = {s: i for side in (0, 1) for i, s in enumerate(s for s in shown if s % 2 == side)}
    ends = ((2 * owner[a // 2] + a % 2, 2 * owner[b // 2] + b % 2, k) for a, b, k in outline.links)
    kinds: dict[tuple[int, int], int] = {}
    for a, b, kind in ends:
        if a != b and a in ranks and b in ranks:
            kinds[a, b] = min(kind, kinds.get((a, b), kind))
    links = [Link(a, b, kind) for (a, b), kind in sorted(kinds.items())]

    # Links that skip rows run in lanes outside their column, one lane for each source.
    spans: dict[int, list[int]] = {}
    for a, b, _ in links:
        if a % 2 == b % 2 and abs(ranks[a] - ranks[b]) > 1:
            spans.setdefault(a, [ranks[a]]).append(ranks[b])
    lanes: dict[int, int] = {}
    used: list[list[list[tuple[int, int]]]] = [[], []]
    for a in sorted(spans, key=lambda a: (max(spans[a]) - min(spans[a]), a)):
        low, high, taken = min(spans[a]), max(spans[a]), used[a % 2]
        free = (i for i, runs in enumerate(taken) if all(q <= low or high <= p for p, q in runs))
        lanes[a] = next(free, len(taken))
        taken += [[]] * (lanes[a] == len(taken))
        taken[lanes[a]].append((low, high))

    levels = max((frame[1] + 1 for frame in frames), default=0)
    left = margin + levels * inset + (len(used[0]) + 1) * lane
    columns = left, left + width + middle
    total = columns[two_sided] + width + (len(used[1]) + 1) * lane + levels * inset + margin
    boxes = {
        s: Box(outline.rows[s // 2], columns[s % 2], tops[s // 2], width, height) for s in shown
    }
    paths = []
    for link in links:
        a, b, _ = link
        (_, xa, ya, _, _), (_, xb, yb, _, _), half = boxes[a], boxes[b], height / 2
        if a % 2 != b % 2:
            points = [(xa + width * (xa < xb), ya + half), (xb + width * (xb < xa), yb + half)]
        elif abs(ranks[a] - ranks[b]) == 1:
            x = xa + width * 0.8
            points = [(x, ya + height * (ya < yb)), (x, yb + height * (yb < ya))]
        else:
            edge, turn = xa + width * (a % 2), half / 3 if ya < yb else -half / 3
            x = edge + (lanes[a] + 1.6) * lane * (1 if a % 2 else -1)
            start, stop = ya + half + turn, yb + half - turn
            points = [(edge, start), (x, start), (x, stop), (edge, stop)]
        paths.append((link, points))
    framed = [
        Box(outline.rows[n], (x := margin + level * inset), top, total - 2 * x, bottom - top)
        for n, level, top, bottom in frames
    ]
    return Layout(boxes, framed, paths, left, total, y - gap + margin)
