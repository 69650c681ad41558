"""Placing the visible nodes and links of a picture.

Rows run down the page, forward on the left and backward on the right, so no layout is searched
for. `page/layout.js` places rows by the same rules, and a test compares the two.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from derivant._explain.links import FLOW, GIVEN, MergedLink, merged
from derivant._explain.rows import NodeId, Row, is_backward, node_id, row_number_of
from derivant._explain.sizes import Sizes
from derivant._explain.tree import RowTree
from derivant._explain.views import PictureView

Point = tuple[float, float]
_THINNEST, _THICKEST_FLOW, _THICKEST_SAVED = 0.8, 3.0, 11.0


class RowBox(NamedTuple):
    """Where a node is drawn, or the frame round an open row."""

    row: Row
    x: float
    y: float
    width: float
    height: float


class LinkPath(NamedTuple):
    link: MergedLink
    points: list[Point]
    thickness: float


class PictureLayout(NamedTuple):
    sizes: Sizes
    boxes: dict[NodeId, RowBox]
    frames: list[RowBox]
    paths: list[LinkPath]
    left: float
    """Where the forward column starts."""
    width: float
    height: float


class _RowStack:
    """The vertical positions of the visible rows. Rows are named by their numbers."""

    def __init__(self, rows: Sequence[Row], view: PictureView, sizes: Sizes) -> None:
        self._rows, self._view = rows, view
        self.tops: dict[int, int] = {}
        """Of each visible row that is shut."""
        self.shown_by = [-1] * len(rows)
        """For each row, the shut row that is drawn for it. It is -1 for an open row."""
        self.frame_levels: dict[int, int] = {}
        self.frame_tops: dict[int, int] = {}
        self.frame_bottoms: dict[int, int] = {}
        unfinished_frames: list[int] = []
        y, number = sizes.top, 1
        while number < len(rows) or unfinished_frames:
            if unfinished_frames and rows[unfinished_frames[-1]].end <= number:
                self.frame_bottoms[unfinished_frames.pop()] = y - sizes.gap + sizes.inset
                y += sizes.inset
            elif not view.shows(rows[number]):
                number = rows[number].end
            elif number in view.opened:
                self.frame_levels[number] = len(unfinished_frames)
                self.frame_tops[number] = y - sizes.inset
                unfinished_frames.append(number)
                y += sizes.header
                number += 1
            else:
                end = rows[number].end
                self.tops[number] = y
                self.shown_by[number:end] = [number] * (end - number)
                y += sizes.pitch
                number = end
        self.bottom = y - sizes.gap + sizes.margin

    def visible_node(self, node: NodeId) -> NodeId | None:
        number = row_number_of(node)
        if not self._view.shows(self._rows[number]):
            return None
        return node_id(self.shown_by[number], backward=is_backward(node))


def lay_out(tree: RowTree, view: PictureView, sizes: Sizes, two_sided: bool) -> PictureLayout:
    stack = _RowStack(tree.rows, view, sizes)
    nodes = [node for number in stack.tops for node in tree.rows[number].nodes()]
    forward_nodes = [node for node in nodes if not is_backward(node)]
    backward_nodes = [node for node in nodes if is_backward(node)]
    # A node's rank is its position in its column.
    ranks = {node: i for column in (forward_nodes, backward_nodes) for i, node in enumerate(column)}
    every_link = tree.links if view.reshapes else [*tree.links, *tree.bridges]
    links = _drawn(merged(every_link, stack.visible_node), ranks)
    left_lanes = _assign_lanes([link for link in links if not is_backward(link.source)], ranks)
    right_lanes = _assign_lanes([link for link in links if is_backward(link.source)], ranks)

    border = sizes.margin + sizes.inset * (max(stack.frame_levels.values(), default=-1) + 1)
    forward_x = border + _width_of_lanes(left_lanes, sizes)
    backward_x = forward_x + sizes.width + sizes.middle
    last_x = backward_x if two_sided else forward_x
    total_width = last_x + sizes.width + _width_of_lanes(right_lanes, sizes) + border

    boxes = {}
    for node in nodes:
        number, x = row_number_of(node), backward_x if is_backward(node) else forward_x
        boxes[node] = RowBox(tree.rows[number], x, stack.tops[number], sizes.width, sizes.height)
    frames = []
    for number, level in stack.frame_levels.items():
        x = sizes.margin + level * sizes.inset
        top, bottom = stack.frame_tops[number], stack.frame_bottoms[number]
        frames.append(RowBox(tree.rows[number], x, top, total_width - 2 * x, bottom - top))
    lanes = left_lanes | right_lanes
    heaviest: dict[int, int] = {}
    for link in links:
        heaviest[link.kind] = max(link.nbytes, heaviest.get(link.kind, 1))
    paths = [
        LinkPath(link, _path(link, boxes, ranks, lanes, sizes), _thickness(link, heaviest))
        for link in links
    ]
    return PictureLayout(sizes, boxes, frames, paths, forward_x, total_width, stack.bottom)


def _drawn(links: Sequence[MergedLink], ranks: Mapping[NodeId, int]) -> list[MergedLink]:
    """Of the links between two visible nodes, only that of the lowest kind is drawn."""
    drawn: dict[tuple[NodeId, NodeId], MergedLink] = {}
    for link in sorted(links):
        if link.source != link.target and link.source in ranks and link.target in ranks:
            drawn.setdefault((link.source, link.target), link)
    return list(drawn.values())


def _thickness(link: MergedLink, heaviest: Mapping[int, int]) -> float:
    """By the root of its bytes, beside the heaviest of its kind. An input costs nothing to keep."""
    if link.kind == GIVEN:
        return _THINNEST
    thickest = _THICKEST_FLOW if link.kind == FLOW else _THICKEST_SAVED
    return _THINNEST + (thickest - _THINNEST) * (link.nbytes / heaviest[link.kind]) ** 0.5


def _assign_lanes(links: Sequence[MergedLink], ranks: Mapping[NodeId, int]) -> dict[NodeId, int]:
    """Links that skip rows run in lanes outside their column. Those from one source share a lane.

    The shortest are placed first, each in the innermost lane that is free along its length.
    """
    ends: dict[NodeId, list[int]] = {}
    for source, target, *_ in links:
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


def _width_of_lanes(lanes: Mapping[NodeId, int], sizes: Sizes) -> int:
    count = max(lanes.values(), default=-1) + 1
    return (count + 1) * sizes.lane


def _path(
    link: MergedLink,
    boxes: Mapping[NodeId, RowBox],
    ranks: Mapping[NodeId, int],
    lanes: Mapping[NodeId, int],
    sizes: Sizes,
) -> list[Point]:
    source, target = boxes[link.source], boxes[link.target]
    width, height, half = source.width, source.height, source.height / 2
    goes_down = source.y < target.y
    if is_backward(link.source) != is_backward(link.target):  # across the middle
        if source.x < target.x:
            return [(source.x + width, source.y + half), (target.x, target.y + half)]
        return [(source.x, source.y + half), (target.x + width, target.y + half)]
    if abs(ranks[link.source] - ranks[link.target]) == 1:  # straight to a neighbour
        x = source.x + sizes.indent / 2
        if goes_down:
            return [(x, source.y + height), (x, target.y)]
        return [(x, source.y), (x, target.y + height)]
    distance = (lanes[link.source] + 1.6) * sizes.lane
    if is_backward(link.source):
        edge, lane_x = source.x + width, source.x + width + distance
    else:
        edge, lane_x = source.x, source.x - distance
    # Links that leave a node and links that enter it are kept a little apart.
    shift = half / 3 if goes_down else -half / 3
    start, stop = source.y + half + shift, target.y + half - shift
    return [(edge, start), (lane_x, start), (lane_x, stop), (edge, stop)]
