"""Whether what one statement computes can reach another, going by the names in them.

Order is ignored, and an attribute is known by its name alone, so the answer leans to yes.
"""

import ast
import linecache
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

_MUTATORS = frozenset({"add", "append", "extend", "insert", "setdefault", "update"})

Name = str | tuple[CodeType, str]
"""An attribute or a shared variable, or else a local variable with its function."""
Position = tuple[int, int]
"""A line and a column."""


class ProgramPoint(NamedTuple):
    code: CodeType
    position: Position

    @classmethod
    def of(cls, frame: FrameType) -> "ProgramPoint":
        code, instruction = frame.f_code, frame.f_lasti // 2
        _, _, column, _ = next(islice(code.co_positions(), instruction, None))
        return cls(code, (frame.f_lineno, column or 0))


class _Statement(NamedTuple):
    """Of a compound statement, the header alone."""

    code: CodeType
    start: Position
    end: Position
    reads: frozenset[Name]
    writes: frozenset[Name]


def has_source(points: Iterable[ProgramPoint]) -> bool:
    return all(_at([point]) for point in points)


def assigned_near(points: Iterable[ProgramPoint]) -> set[Name]:
    """What the functions of these points assign."""
    return {name for point in points for each in _statements(point.code) for name in each.writes}


def reaches(
    sources: Collection[ProgramPoint], sinks: Collection[ProgramPoint], names: Iterable[str]
) -> bool:
    """Whether a sink can read what a source computes, or what one of `names` holds."""
    statements = {each for point in (*sources, *sinks) for each in _statements(point.code)}
    reached, holders = _at(sources), set[Name](names)
    while True:
        holders.update(*(each.writes for each in reached))
        more = {each for each in statements - reached if not holders.isdisjoint(each.reads)}
        if not more:
            return not reached.isdisjoint(_at(sinks))
        reached |= more


def _at(points: Iterable[ProgramPoint]) -> set[_Statement]:
    return {
        each
        for code, position in points
        for each in _statements(code)
        if each.start <= position < each.end
    }


@lru_cache(maxsize=256)
def _statements(code: CodeType) -> list[_Statement]:
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has been edited since it ran
        return []
    own_lines = {line for _, _, line in code.co_lines()}
    statements = (_statement(node, code) for node in ast.walk(module) if isinstance(node, ast.stmt))
    return [each for each in statements if own_lines & {*range(each.start[0], each.end[0] + 1)}]


def _statement(statement: ast.stmt, code: CodeType) -> _Statement:
    nodes = list(_header(statement))
    expressions = [node for node in nodes if isinstance(node, ast.expr)]
    start = statement.lineno, statement.col_offset
    ends = [(node.end_lineno or 0, node.end_col_offset or 0) for node in expressions]
    loaded = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    reads, writes = _names(loaded, code), _names(map(_written, nodes), code)
    return _Statement(code, start, max([start, *ends]), reads, writes)


def _header(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
            yield from _header(child)


def _written(node: ast.AST) -> ast.AST | None:
    """The variable or attribute that this node assigns or changes."""
    if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        node = node.value
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


def _names(nodes: Iterable[ast.AST | None], code: CodeType) -> frozenset[Name]:
    names: set[Name] = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name):
            names.add((code, node.id) if node.id in code.co_varnames else node.id)
    return frozenset(names)
