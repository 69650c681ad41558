"""Choosing which rows of a picture are open, and placing the visible nodes and links.

Rows run down the page, forward on the left and backward on the right, so no layout is searched
for. `viewer.js` places rows by the same rules, and a test compares the two.
"""

import heapq
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from derivant._explain.rows import NodeId, Row, is_backward, node_id, row_number_of
from derivant._explain.tree import Link, RowTree

_MOST_NODES = 99
_STAY_SHUT = ("op", "fusion", "more", "recompute")


class _Sizes(NamedTuple):
    """In points."""

    width: int = 236
    """Of a node."""
    gap: int = 16
    """Between rows."""
    middle: int = 112
    """Between the forward and the backward column."""
    lane: int = 7
    """Between links that run beside a column."""
    inset: int = 7
    """Between a frame and what is in it."""
    header: int = 20
    margin: int = 12


SIZES = _Sizes()
Point = tuple[float, float]


class RowBox(NamedTuple):
    """Where a node is drawn, or the frame round an open row."""

    row: Row
    x: float
    y: float
    width: float
    height: float


class PictureLayout(NamedTuple):
    boxes: dict[NodeId, RowBox]
    frames: list[RowBox]
    paths: list[tuple[Link, list[Point]]]
    left: float
    """Where the forward column starts."""
    width: float
    height: float


def first_view(tree: RowTree) -> set[int]:
    """The numbers of the rows to open: the most important first, while the view stays readable."""
    root = tree.root
    opened, node_count = {root.number}, _nodes_inside(root)
    queue: list[tuple[float, int]] = []

    def enqueue_children(parent: Row) -> None:
        for row in parent.children:
            if row.children and row.kind not in _STAY_SHUT:
                heapq.heappush(queue, (-_importance(row, root), row.number))

    enqueue_children(root)
    while queue:
        _, number = heapq.heappop(queue)
        row = tree.rows[number]
        added = 1 + _nodes_inside(row) - len(row.nodes())  # its frame counts as one
        if node_count + added <= _MOST_NODES:
            node_count += added
            opened.add(number)
            enqueue_children(row)
    return opened


def _nodes_inside(row: Row) -> int:
    return sum(len(child.nodes()) for child in row.children)


def _importance(row: Row, root: Row) -> float:
    """Its share of the saved bytes and of the operations, with a bonus if it holds a label."""
    shares = row.saved_bytes / max(root.saved_bytes, 1) + row.op_count / max(root.op_count, 1)
    return shares + 1 if row.has_label else shares


def view_to_depth(tree: RowTree, depth: int) -> set[int]:
    """The numbers of the rows to open. The user made no parts or repeats, so they add no depth."""
    opened, stack = set(), [(tree.root, 0)]
    while stack:
        row, level = stack.pop()
        opened.add(row.number)
        for child in row.children:
            child_level = level if child.kind in ("part", "repeat") else level + 1
            if child.children and child.kind != "more" and child_level <= depth:
                stack.append((child, child_level))
    return opened


class _RowStack:
    """The vertical positions of the visible rows. Rows are named by their numbers."""

    def __init__(self, rows: Sequence[Row], opened: Collection[int], height: int) -> None:
        self.tops: dict[int, int] = {}
        """Of each visible row that is shut."""
        self.shown_by = [-1] * len(rows)
        """For each row, the shut row that is drawn for it. It is -1 for an open row."""
        self.frame_levels: dict[int, int] = {}
        self.frame_tops: dict[int, int] = {}
        self.frame_bottoms: dict[int, int] = {}
        unfinished_frames: list[int] = []
        y, number = SIZES.margin + 2 * SIZES.header, 1
        while number < len(rows) or unfinished_frames:
            if unfinished_frames and rows[unfinished_frames[-1]].end <= number:
                self.frame_bottoms[unfinished_frames.pop()] = y - SIZES.gap + SIZES.inset
                y += SIZES.inset
            elif number in opened:
                self.frame_levels[number] = len(unfinished_frames)
                self.frame_tops[number] = y - SIZES.inset
                unfinished_frames.append(number)
                y += SIZES.header
                number += 1
            else:
                end = rows[number].end
                self.tops[number] = y
                self.shown_by[number:end] = [number] * (end - number)
                y += height + SIZES.gap
                number = end
        self.bottom = y - SIZES.gap + SIZES.margin

    def visible_node(self, node: NodeId) -> NodeId:
        return node_id(self.shown_by[row_number_of(node)], backward=is_backward(node))


def lay_out(tree: RowTree, opened: Collection[int], height: int, two_sided: bool) -> PictureLayout:
    """`height` is that of a node."""
    stack = _RowStack(tree.rows, opened, height)
    nodes = [node for number in stack.tops for node in tree.rows[number].nodes()]
    forward_nodes = [node for node in nodes if not is_backward(node)]
    backward_nodes = [node for node in nodes if is_backward(node)]
    # A node's rank is its position in its column.
    ranks = {node: i for column in (forward_nodes, backward_nodes) for i, node in enumerate(column)}
    links = _visible_links(tree.links, stack, ranks)
    left_lanes = _assign_lanes([link for link in links if not is_backward(link.source)], ranks)
    right_lanes = _assign_lanes([link for link in links if is_backward(link.source)], ranks)

    border = SIZES.margin + SIZES.inset * (max(stack.frame_levels.values(), default=-1) + 1)
    forward_x = border + _width_of_lanes(left_lanes)
    backward_x = forward_x + SIZES.width + SIZES.middle
    last_x = backward_x if two_sided else forward_x
    total_width = last_x + SIZES.width + _width_of_lanes(right_lanes) + border

    boxes = {}
    for node in nodes:
        number, x = row_number_of(node), backward_x if is_backward(node) else forward_x
        boxes[node] = RowBox(tree.rows[number], x, stack.tops[number], SIZES.width, height)
    frames = []
    for number, level in stack.frame_levels.items():
        x = SIZES.margin + level * SIZES.inset
        top, bottom = stack.frame_tops[number], stack.frame_bottoms[number]
        frames.append(RowBox(tree.rows[number], x, top, total_width - 2 * x, bottom - top))
    lanes = left_lanes | right_lanes
    paths = [(link, _path(link, boxes, ranks, lanes)) for link in links]
    return PictureLayout(boxes, frames, paths, forward_x, total_width, stack.bottom)


def _visible_links(
    links: Sequence[Link], stack: _RowStack, ranks: Mapping[NodeId, int]
) -> list[Link]:
    """Links between the same two visible nodes become one, of the lowest kind among them."""
    kinds: dict[tuple[NodeId, NodeId], int] = {}
    for link in links:
        source, target = stack.visible_node(link.source), stack.visible_node(link.target)
        if source != target and source in ranks and target in ranks:
            kinds[source, target] = min(link.kind, kinds.get((source, target), link.kind))
    return [Link(source, target, kind) for (source, target), kind in sorted(kinds.items())]


def _assign_lanes(links: Sequence[Link], ranks: Mapping[NodeId, int]) -> dict[NodeId, int]:
    """Links that skip rows run in lanes outside their column. Those from one source share a lane.

    The shortest are placed first, each in the innermost lane that is free along its length.
    """
    ends: dict[NodeId, list[int]] = {}
    for source, target, _ in links:
        if is_backward(source) == is_backward(target) and abs(ranks[source] - ranks[target]) > 1:
            ends.setdefault(source, [ranks[source]]).append(ranks[target])
    lanes: dict[NodeId, int] = {}
    taken: dict[int, list[tuple[int, int]]] = {}
    for source in sorted(ends, key=lambda node: (max(ends[node]) - min(ends[node]), node)):
        low, high = min(ends[source]), max(ends[source])
        lane = 0
        while any(start < high and low < stop for start, stop in taken.get(lane, ())):
            lane += 1
        lanes[source] = lane
        taken.setdefault(lane, []).append((low, high))
    return lanes


def _width_of_lanes(lanes: Mapping[NodeId, int]) -> int:
    count = max(lanes.values(), default=-1) + 1
    return (count + 1) * SIZES.lane


def _path(
    link: Link,
    boxes: Mapping[NodeId, RowBox],
    ranks: Mapping[NodeId, int],
    lanes: Mapping[NodeId, int],
) -> list[Point]:
    source, target = boxes[link.source], boxes[link.target]
    width, height, half = source.width, source.height, source.height / 2
    goes_down = source.y < target.y
    if is_backward(link.source) != is_backward(link.target):  # across the middle
        if source.x < target.x:
            return [(source.x + width, source.y + half), (target.x, target.y + half)]
        return [(source.x, source.y + half), (target.x + width, target.y + half)]
    if abs(ranks[link.source] - ranks[link.target]) == 1:  # straight to a neighbour
        x = source.x + width * 0.8
        if goes_down:
            return [(x, source.y + height), (x, target.y)]
        return [(x, source.y), (x, target.y + height)]
    distance = (lanes[link.source] + 1.6) * SIZES.lane
    if is_backward(link.source):
        edge, lane_x = source.x + width, source.x + width + distance
    else:
        edge, lane_x = source.x, source.x - distance
    # Links that leave a node and links that enter it are kept a little apart.
    shift = half / 3 if goes_down else -half / 3
    start, stop = source.y + half + shift, target.y + half - shift
    return [(edge, start), (lane_x, start), (lane_x, stop), (edge, stop)]
