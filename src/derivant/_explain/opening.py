"""Choosing which rows of a picture are open."""

import heapq

from derivant._explain.nodes import sides
from derivant._explain.outline import Outline
from derivant._explain.rows import Row

MOST_NODES = 99


_STAY_SHUT = ("op", "fusion", "more", "recompute")


def _nodes(row: Row) -> int:
    return sum(sides(row))


def first_view(outline: Outline) -> set[int]:
    """The heaviest groups are opened while the view stays readable."""
    root = outline.root
    opened, count = {root.number}, sum(map(_nodes, root.children))
    queue: list[tuple[float, int]] = []

    def offer(parent: Row) -> None:
        for row in parent.children:
            if row.children and row.kind not in _STAY_SHUT:
                weight = row.saved / max(root.saved, 1) + sum(row.counts) / max(sum(root.counts), 1)
                heapq.heappush(queue, (-weight - bool(row.labels), row.number))

    offer(root)
    while queue:
        row = outline.rows[heapq.heappop(queue)[1]]
        added = 1 + sum(map(_nodes, row.children)) - _nodes(row)
        if count + added <= MOST_NODES:
            count += added
            opened.add(row.number)
            offer(row)
    return opened


def to_depth(outline: Outline, depth: int) -> set[int]:
    """Parts and repeats are not levels of the user's, so they are open where their group is."""
    opened, stack = set(), [(outline.root, 0)]
    while stack:
        row, level = stack.pop()
        opened.add(row.number)
        for child in row.children:
            deeper = level + (child.kind not in ("part", "repeat"))
            if child.children and child.kind != "more" and deeper <= depth:
                stack.append((child, deeper))
    return opened
