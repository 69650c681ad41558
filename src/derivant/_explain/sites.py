"""The places that a checkpoint could be put round: scopes, bodies of scans, and source lines."""

import ast
import sys
from collections import deque
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby, pairwise
from math import prod
from typing import Literal

from derivant._backends.explain import Wrapped
from derivant._ir.execution import BACKWARD, NAMED, Execution, Op, Region
from derivant._util.source import Line, current_text
from derivant._util.text import format_place

SiteKind = Literal["scope", "line", "chunks"]
CLOSED = ("checkpoint", "custom", "op", "while")
"""What is inside these cannot be checkpointed to any purpose."""
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class SiteCall:
    """One entry into a site, with all the operations inside it."""

    wrapped: Wrapped
    forward: list[Op] = field(default_factory=list)
    backward: list[Op] = field(default_factory=list)

    def _scans(self) -> list[Region]:
        """Those that run it again and again."""
        lineage = list(self.wrapped.regions[0].lineage())
        return [r for r in lineage[0 if self.wrapped.is_body else 1 :] if r.kind == "scan"]

    @property
    def runs(self) -> int:
        return prod(scan.times for scan in self._scans())

    @property
    def is_scanned(self) -> bool:
        """Whether a scan stacks what it saves."""
        return any(scan.is_differentiated for scan in self._scans())


@dataclass(eq=False)
class CheckpointSite:
    """What one edit of the user's would wrap."""

    name: str
    kind: SiteKind
    line: Line | None
    calls: list[SiteCall] = field(default_factory=list)
    in_library: bool = False
    """Whether it is a cross-entropy that a library's model computes itself."""

    @property
    def call_count(self) -> int:
        """Counts each step of a scan, and only calls that have a backward pass."""
        return sum(call.runs for call in self.calls if call.backward)


def find_sites(execution: Execution) -> list[CheckpointSite]:
    """Scopes come first. A site that holds a checkpoint already is left out."""
    scopes = _scope_sites(execution)
    lines = _line_sites(execution.forward)
    _fill([*scopes, *lines], execution)
    # A line that only calls a module, or a line that only leads to another, adds nothing.
    known = {_extent(call) for site in scopes for call in site.calls}
    sites = list(scopes)
    for site in lines:
        extents = set(map(_extent, site.calls))
        if not extents <= known:
            sites.append(site)
            known |= extents
    barred = _barred_ops(execution)
    return [
        site
        for site in sites
        if all(barred.isdisjoint(call.forward) and _keeps_inputs(call) for call in site.calls)
    ]


def _extent(call: SiteCall) -> tuple[int, int, bool]:
    first, last = call.forward[0], call.forward[-1]
    regions, is_body = call.wrapped
    holds_whole_scan = not is_body and any(region.kind == "scan" for region in regions)
    return first.index, last.index, holds_whole_scan


def _barred_ops(execution: Execution) -> set[Op]:
    """Those inside a checkpoint, and the seed of a backward pass that a step runs itself."""
    return {
        op
        for op in execution.forward
        if (op.region.kind, op.region.name) == ("op", "backward")
        or any(region.kind == "checkpoint" for region in op.region.lineage())
    }


def _keeps_inputs(call: SiteCall) -> bool:
    """One that overwrites an input, as an in-place ReLU does, cannot be run a second time."""
    start = call.forward[0].index
    return not any(
        y.buffer.born < start and not y.buffer.given
        for op in call.forward
        if op.flops
        for y in op.outputs
    )


def _fill(sites: Sequence[CheckpointSite], execution: Execution) -> None:
    """Gives each call its operations."""
    starting: dict[Region, list[SiteCall]] = {}
    for call in (call for site in sites for call in site.calls):
        for region in call.wrapped.regions:
            starting.setdefault(region, []).append(call)
    around: dict[Region, list[SiteCall]] = {}
    for op in execution.ops:
        if op.region not in around:
            around[op.region] = [c for r in op.region.lineage() for c in starting.get(r, ())]
        for call in around[op.region]:
            if op.phase == "forward":
                call.forward.append(op)
            elif op.phase in BACKWARD:
                call.backward.append(op)


def _scope_sites(execution: Execution) -> list[CheckpointSite]:
    sites: dict[str, CheckpointSite] = {}
    is_closed: dict[Region | None, bool] = {None: False}
    for op in execution.forward:
        if op.region in is_closed:
            continue
        for region in reversed(list(op.region.lineage())):
            if region in is_closed:
                continue
            is_closed[region] = is_closed[region.parent] or region.kind in CLOSED
            is_scan = region.kind == "scan" and region.is_differentiated
            if not is_closed[region] and (region.kind in NAMED or is_scan):
                name = _path(region)
                site = sites.setdefault(name, CheckpointSite(name, "scope", region.line))
                site.calls.append(SiteCall(Wrapped((region,), is_body=is_scan)))
    return list(sites.values())


def _path(region: Region) -> str:
    if region.kind in NAMED:
        return region.scope
    place = "" if region.line is None else f" at {format_place(*region.line)}"
    return f"{region.scope}/scan{place}".lstrip("/")


def _line_sites(forward: Sequence[Op]) -> list[CheckpointSite]:
    """A line holds all that runs until it ends, in the functions that it calls too.

    The innermost lines come first.
    """
    sites: dict[Line, CheckpointSite] = {}
    loops = cache(_lines_in_loops)
    regions = [region for region, _ in groupby(op.region for op in forward)]
    pending = deque[tuple[list[Region], tuple[Line, ...]]]([(regions, ())])
    while pending:
        regions, outer = pending.popleft()
        depth = len(outer)
        for line, group in groupby(regions, partial(_line_at, depth=depth)):
            if line is None:
                continue
            stretch = list(group)
            # A library may call a function of one line in a loop of its own.
            is_whole_function = depth > 0 and len(stretch) == len(regions)
            may_repeat = is_whole_function or line.number in loops(line.file)
            for run in _iterations(stretch, depth) if may_repeat else [stretch]:
                pending.append((run, (*outer, line)))
                if line not in outer:  # as it is in a recursion
                    units = tuple(dict.fromkeys(_unit(region, depth) for region in run))
                    site = sites.setdefault(line, CheckpointSite(format_place(*line), "line", line))
                    site.calls.append(SiteCall(Wrapped(units)))
    return list(reversed(sites.values()))


def _lines_in_loops(file: str) -> Container[int]:
    """Without the source, any line may be in one."""
    try:
        tree = ast.parse("".join(current_text(file)))
    except (SyntaxError, ValueError):
        tree = None
    if tree is None or not tree.body:
        return range(sys.maxsize)
    numbers: set[int] = set()
    pending: list[tuple[ast.AST, bool]] = [(tree, False)]
    while pending:
        node, is_inside = pending.pop()
        if isinstance(node, _LOOPS):
            is_inside = True
        elif isinstance(node, ast.FunctionDef):
            is_inside = False
        if is_inside and isinstance(node, ast.expr):
            numbers.add(node.lineno)
        pending += [(child, is_inside) for child in ast.iter_child_nodes(node)]
    return numbers


def _line_at(region: Region, depth: int) -> Line | None:
    """That of the user's frame at this depth. `None` inside what is closed."""
    for outer in region.lineage():
        if outer.kind in CLOSED and len(outer.lines) <= depth:
            return None
    holder = next((outer for outer in region.lineage() if outer.lines), region)
    return holder.lines[depth] if depth < len(holder.lines) else None


def _unit(region: Region, depth: int) -> Region:
    """The outermost call of the framework, such as a scan, that the line at this depth makes."""
    inside = (r for r in region.lineage() if r.kind not in NAMED and len(r.lines) > depth)
    return [region, *inside][-1]


def _iterations(regions: list[Region], depth: int) -> Iterator[list[Region]]:
    """A loop of one line leaves no mark between its passes.

    So a pass is taken to end wherever the line's last operation is followed by its first.
    """
    first, last = (_signature(region, depth) for region in (regions[0], regions[-1]))
    start = 0
    for stop, (before, after) in enumerate(pairwise(regions), 1):
        is_seam = _signature(before, depth) == last and _signature(after, depth) == first
        if is_seam and _unit(before, depth) is not _unit(after, depth):
            yield regions[start:stop]
            start = stop
    yield regions[start:]


def _signature(region: Region, depth: int) -> Hashable:
    return region.name, region.lines[depth:], region.frames
