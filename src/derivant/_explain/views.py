"""Choosing which rows of a picture are open."""

import heapq
from typing import NamedTuple

from derivant._explain.rows import Row
from derivant._explain.sizes import Sizes
from derivant._explain.tree import RowTree

SCREEN_HEIGHT = 1040
"""In points. On a screen of 1,080 lines, the smallest text is then 10 pixels high."""
_MOST_NODES = 99
_STAY_SHUT = ("op", "fusion", "more", "recompute")


class PictureView(NamedTuple):
    opened: frozenset[int]
    """The numbers of the open rows."""
    reshapes: bool
    """Whether reshapes and transposes are shown."""

    def shows(self, row: Row) -> bool:
        return self.reshapes or not row.is_reshape


def first_view(tree: RowTree, sizes: Sizes, *, reshapes: bool = False) -> PictureView:
    """Opens the way to each fault, then the most important rows, while one screen holds them."""
    root = tree.root
    opened: set[int] = set()
    height, node_count = sizes.top + sizes.margin, 0
    queue: list[tuple[float, int, int]] = []

    def growth(row: Row) -> tuple[int, int]:
        """The height and the nodes that opening it adds. Its frame counts as a node."""
        children = [child for child in row.children if reshapes or not child.is_reshape]
        nodes = sum(len(child.nodes()) for child in children)
        if row is root:
            return len(children) * sizes.pitch, nodes
        frame = sizes.header + sizes.inset
        return (len(children) - 1) * sizes.pitch + frame, nodes + 1 - len(row.nodes())

    towards_faults = {
        outer for row in tree.first_marked_rows() for outer in row.lineage() if outer is not row
    }
    heapq.heappush(queue, (0.0, root.number, 1))
    while queue:
        _, number, copies = heapq.heappop(queue)
        row = tree.rows[number]
        added_height, added_nodes = growth(row)
        # A view that is too long says more than one with a few closed boxes.
        has_room = height + added_height <= SCREEN_HEIGHT or height < SCREEN_HEIGHT / 2
        fits = has_room and node_count + added_nodes <= _MOST_NODES
        if not (fits or row is root or row in towards_faults):
            continue
        opened.add(number)
        height, node_count = height + added_height, node_count + added_nodes
        # The first turn of a repeat stands for all of them.
        copies *= row.times if row.kind == "repeat" else 1
        for child in row.children:
            if child in towards_faults:
                heapq.heappush(queue, (-float("inf"), child.number, copies))
            elif _may_open(child) and (reshapes or child.shown_count):
                heapq.heappush(queue, (-_importance(child, root, copies), child.number, copies))
    return PictureView(frozenset(opened), reshapes)


def _may_open(row: Row) -> bool:
    if not row.children or row.kind in _STAY_SHUT or row.mark is not None:
        return False
    # A label on its result shows while it is closed.
    has_inner_label = any(c.has_label and c.result is not row.result for c in row.children)
    return has_inner_label or not row.is_library


def _importance(row: Row, root: Row, copies: int) -> float:
    """Its share of the saved bytes and of the operations, with a bonus if it holds a label."""
    shares = row.saved_bytes / max(root.saved_bytes, 1) + row.op_count / max(root.op_count, 1)
    return copies * shares + 1 if row.has_label else copies * shares


def view_to_depth(tree: RowTree, depth: int, *, reshapes: bool = False) -> PictureView:
    """The user made no parts, lines or repeats, so they add no depth."""
    opened, stack = set(), [(tree.root, 0)]
    while stack:
        row, level = stack.pop()
        opened.add(row.number)
        for child in row.children:
            child_level = level if child.kind in ("part", "line", "repeat") else level + 1
            if child.children and child.kind != "more" and child_level <= depth:
                stack.append((child, child_level))
    return PictureView(frozenset(opened), reshapes)
