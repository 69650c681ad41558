"""The links between the nodes of a picture, each with the bytes that it carries."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from derivant._explain.rows import NodeId, Row, is_backward, node_id, row_number_of
from derivant._ir.execution import Buffer, Execution, Op, Value

FLOW, SAVED, GIVEN = range(3)
"""Kinds of link: within one pass, and into the backward pass from a saved value or an input."""


class Link(NamedTuple):
    source: NodeId
    target: NodeId
    kind: int
    buffer: Buffer
    """Two links that carry one buffer count it once."""
    nbytes: int


class MergedLink(NamedTuple):
    source: NodeId
    target: NodeId
    kind: int
    nbytes: int


def find_links(
    execution: Execution, rows: Sequence[Row], row_of: Mapping[Op | Value, Row]
) -> list[Link]:
    """`row_of` has the row of each operation and of each input."""

    def link(value: Value, target: NodeId) -> Iterator[Link]:
        origin = value.origin
        if origin.maker is not None:
            source = node_of(origin.maker, row_of[origin.maker])
        elif origin in row_of:
            source = node_id(row_of[origin].number, backward=False)
        else:
            return
        buffer = value.buffer
        if is_backward(source) == is_backward(target):
            yield Link(source, target, FLOW, buffer, value.spec.nbytes)
        else:  # a saved view keeps its whole buffer
            yield Link(source, target, GIVEN if buffer.given else SAVED, buffer, buffer.nbytes)

    links: list[Link] = []
    for op in execution.ops:
        for x in op.inputs:
            links += link(x, node_of(op, row_of[op]))
    # A node that only shows an adjoint is linked to whatever computed that.
    for row in rows:
        if row.result and row.result.adjoint and not row.backward_count and not row.children:
            found = link(row.result.adjoint, node_id(row.number, backward=True))
            links += [each._replace(kind=FLOW) for each in found]
    return list(dict.fromkeys(links))


def from_keepers(links: Iterable[Link], row_of: Mapping[Op | Value, Row]) -> list[Link]:
    """Each saved link starts at the row that is said to keep it, not at a later view of it."""

    def moved(link: Link) -> Link:
        maker = link.buffer.original_value().maker if link.kind == SAVED else None
        if maker is None or maker.phase != "forward":
            return link
        return link._replace(source=node_of(maker, row_of[maker]))

    return list(dict.fromkeys(map(moved, links)))


def node_of(op: Op, row: Row) -> NodeId:
    return node_id(row.number, backward=op.phase != "forward")


def find_bridges(links: Sequence[Link], rows: Sequence[Row]) -> list[Link]:
    """The links that take the place of paths through reshapes, while those are hidden."""

    def is_hidden(node: NodeId) -> bool:
        return rows[row_number_of(node)].is_reshape

    entering: dict[NodeId, list[Link]] = {}
    for link in links:
        if is_hidden(link.target):
            entering.setdefault(link.target, []).append(link)
    bridges = []
    for link in links:
        if is_hidden(link.target) or not is_hidden(link.source):
            continue
        pending, seen = [link], {link.source}
        while pending:
            later = pending.pop()
            for earlier in entering.get(later.source, ()):
                # It carries what leaves its source, unless a later step crosses to the other pass.
                carried = earlier if later.kind == FLOW else later
                bridge = carried._replace(source=earlier.source, target=link.target)
                if not is_hidden(bridge.source):
                    bridges.append(bridge)
                elif bridge.source not in seen:
                    seen.add(bridge.source)
                    pending.append(bridge)
    return list(dict.fromkeys(bridges))


def merged(links: Iterable[Link], shown_as: Callable[[NodeId], NodeId | None]) -> list[MergedLink]:
    """Links of one kind between the same two nodes become one.

    Of several views of one buffer, it counts the largest.
    """
    carried: dict[tuple[NodeId, NodeId, int], dict[Buffer, int]] = {}
    for link in links:
        source, target = shown_as(link.source), shown_as(link.target)
        if source is not None and target is not None:
            buffers = carried.setdefault((source, target, link.kind), {})
            buffers[link.buffer] = max(link.nbytes, buffers.get(link.buffer, 0))
    return [MergedLink(*ends, sum(buffers.values())) for ends, buffers in carried.items()]
