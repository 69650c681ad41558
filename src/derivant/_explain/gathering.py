"""Gathering rows into groups that no region gives: library calls and source lines.

Rows that only rearrange an array are marked too, since the first view leaves them out.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from derivant._explain.rows import Row, depth_first
from derivant._ir.execution import NAMED
from derivant._util.source import LibraryFrame, in_package, is_plumbing
from derivant._util.text import printable

_RESHAPES = frozenset(
    {
        *("reshape", "view", "_unsafe_view", "_reshape_alias", "flatten", "alias", "bitcast"),
        *("transpose", "t", "permute", "squeeze", "unsqueeze"),
        *("broadcast_in_dim", "broadcast", "expand"),
        *("slice", "select", "split", "split_with_sizes", "unbind", "unstack"),
    }
)
"""Operations that compute nothing, in either framework and in XLA."""
_LAYER_METHODS = ("forward", "__call__")
_DISPATCHERS = (
    "Function.apply",
    "CustomOpDef.__call__",
    "OpOverloadPacket.__call__",
    "OpOverload.__call__",
)
"""PyTorch runs each operator of a kind through one of these, so two calls of it look like one."""
_JAX_MACHINERY = re.compile(r"\b(interpreters\b|(core|(linear|api|traceback)_util)\.py$)")
_MOST_ROWS_WITHOUT_LINES = 12
"""A list of more rows than this is gathered by source line."""
_MOST_STEPS_OF_OPEN_CALL = 12
_MOST_NAMES = 4


def mark_reshapes(root: Row, needed: Iterable[Row]) -> None:
    """A row that keeps something or has a label is never marked, nor is one of `needed`."""
    shown = set(needed)
    for group in depth_first(root):
        if group.kind in ("op", "fusion"):
            continue  # whoever opens one of these wants to see all that it runs
        for row in group.children:
            if row.kind == "op" and _only_rearranges(row):
                row.is_reshape = not any(
                    inner in shown or inner.saved_bytes or (inner.result and inner.result.label)
                    for inner in depth_first(row)
                )


def _only_rearranges(row: Row) -> bool:
    if row.region is None and row.backward is not None:
        return False  # its other side is an unrelated step of a custom rule
    ops = [inner.forward for inner in depth_first(row) if inner.forward]
    # PyTorch copies where a reshape cannot be a view. XLA's `select` has three operands.
    names = _RESHAPES | {"clone"} if row.name != "clone" else _RESHAPES
    return bool(ops) and all(op.name in names and len(op.inputs) <= 1 for op in ops)


def gather_library_calls(root: Row) -> None:
    """The rows that one call of a library's function makes become one row, of the kind "call"."""
    for row in list(depth_first(root)):
        if row.kind in ("op", "fusion") or not row.children:
            continue
        own = [child for child in row.children if child.kind not in NAMED]
        stacks = list(filter(None, map(_frames, own)))
        # The root is a layer too, if f is one.
        skipped = _layer_depth(stacks) if row.kind in (*NAMED, "root") else 0
        if skipped and len(own) == len(row.children):
            row.is_library = True
        if row.kind in ("jit", "custom") and _all_on_its_line(row):
            row.is_library = True
            continue
        row.children = list(_with_calls_gathered(row.children, skipped))


def _first_step(row: Row) -> Row:
    """A scope has no frames of its own, so it goes by what it runs first."""
    while row.kind in NAMED and row.children:
        row = row.children[0]
    return row


def _frames(row: Row) -> tuple[LibraryFrame, ...]:
    region = _first_step(row).region
    return region.frames if region else ()


def _shared(stacks: Sequence[Sequence[LibraryFrame]]) -> Iterator[LibraryFrame]:
    for frames in zip(*stacks, strict=False):
        if len(set(frames)) > 1:
            return
        yield frames[0]


def _layer_depth(stacks: Sequence[Sequence[LibraryFrame]]) -> int:
    """If a scope is a library's layer, how many frames lead to the layer's own code."""
    depths = [
        depth
        for depth, frame in enumerate(_shared(stacks), 1)
        if frame.function.rpartition(".")[2] in _LAYER_METHODS and not in_package(frame.file, "jax")
    ]
    return max(depths, default=0)


def _all_on_its_line(row: Row) -> bool:
    """Otherwise some of the user's code runs inside it."""
    return all(inner.line in (None, row.line) for inner in depth_first(row))


def _with_calls_gathered(rows: list[Row], skipped: int) -> Iterator[Row]:
    def call_of(row: Row) -> object:
        frames = _frames(row)[skipped:]
        if not frames or _is_dispatcher(frames[0]):
            return None
        return _first_step(row).line, frames[0]

    for call, run in groupby(rows, call_of):
        if call is None:
            yield from run
            continue
        for members in _separate_calls(list(run)):
            # A call that does nothing but run a layer is shown as that layer.
            scopes = [member for member in members if member.kind in NAMED]
            has_own_work = any(m.kind not in NAMED and not m.is_reshape for m in members)
            if len(members) == 1 or (scopes and not has_own_work):
                yield from members
                continue
            name = _function_name([_frames(member)[skipped:] for member in members])
            group = _group("call", name, members)
            is_plain = _all_on_its_line(group) and not any(map(_is_model, scopes))
            # A solver that calls the user's function back would open mostly into its own steps.
            group.is_library = is_plain or group.shown_count > _MOST_STEPS_OF_OPEN_CALL
            yield group


def _is_dispatcher(frame: LibraryFrame) -> bool:
    return frame.function in _DISPATCHERS and in_package(frame.file, "torch")


def _is_model(scope: Row) -> bool:
    """Whether it is more than a name for a few operations, such as `jnp.einsum` gives itself."""
    return scope.kind == "module" or any(child.kind in NAMED for child in scope.children)


def _separate_calls(rows: list[Row]) -> list[list[Row]]:
    """A loop round one call gives the same steps again and again, with nothing between."""
    steps = [(row.name, _frames(row)) for row in rows]
    period = next(
        period
        for period in range(1, len(rows) + 1)
        if len(rows) % period == 0 and steps[period:] == steps[:-period]
    )
    return [rows[start : start + period] for start in range(0, len(rows), period)]


def _function_name(stacks: Sequence[Sequence[LibraryFrame]]) -> str:
    """That of the outermost function, passing over decorators and a framework's transforms."""
    frame = min(
        _shared(stacks),
        key=lambda each: (_passes_on(each), "<locals>" in each.function, is_plumbing(each.file)),
    )
    owner, _, name = frame.function.rpartition("<locals>.")[2].rpartition(".")
    return printable(owner if owner and name in _LAYER_METHODS else name.strip("_"))


def _passes_on(frame: LibraryFrame) -> bool:
    """Whether it is a part of a transform, such as `vmap`, or has no name to give."""
    if in_package(frame.file, "jax"):
        return bool(_JAX_MACHINERY.search(frame.file))
    is_wrapper = frame.function.startswith("_") and "Wrapper." in frame.function
    return frame.function == "<lambda>" or (is_wrapper and in_package(frame.file, "equinox"))


def _group(kind: str, name: str, members: list[Row]) -> Row:
    group = Row(kind, name, members, line=_first_step(members[0]).line, result=members[-1].result)
    group.is_reshape = all(member.is_reshape for member in members)
    return group


def gather_lines(root: Row) -> None:
    """In a long list, neighbours from one source line become one row, of the kind "line"."""
    for row in list(depth_first(root)):
        if row.kind in ("op", "fusion", "more") or row.shown_count <= _MOST_ROWS_WITHOUT_LINES:
            continue
        children: list[Row] = []
        for line, run in groupby(row.children, lambda child: _may_join(child) and child.line):
            members = list(run)
            shown = [member for member in members if not member.is_reshape]
            if line and len(shown) > 1 and len(members) < len(row.children):
                children.append(_group("line", listed_names(shown), members))
            else:
                children += members
        row.children = children


def _may_join(row: Row) -> bool:
    has_label = row.result is not None and bool(row.result.label)
    return row.kind in ("op", "call") and row.result is not None and not has_label


def listed_names(rows: Iterable[Row]) -> str:
    """Each name once. Of many, those that keep most, in their order."""
    saved: dict[str, int] = {}
    for row in rows:
        saved[row.name] = saved.get(row.name, 0) + sum(r.saved_bytes for r in depth_first(row))
    chosen = sorted(saved, key=lambda name: -saved[name])[:_MOST_NAMES]
    text = ", ".join(name for name in saved if name in chosen)
    return f"{text}, …" if len(saved) > _MOST_NAMES else text
