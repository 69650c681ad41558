"""Whether a number that one statement computes can reach another, going by the names in them.

Order and branches are ignored, and an attribute is known by its name alone. Only the functions that
hold the two statements are read. Any other is taken to pass all that it is given on to its result,
its arguments and its object.
"""

import ast
import linecache
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

_COUNTING_CALLS = frozenset({"len", "int", "bool", "isinstance"})
_METADATA = frozenset({"shape", "size", "ndim", "numel", "dtype", "device"})

Name = str | tuple[CodeType, str]
"""An attribute or a shared variable, or else a local variable with its function."""
Position = tuple[int, int]
"""A line and a column."""
Span = tuple[Position, Position]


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
    span: Span
    flat: tuple[Span, ...]
    """Its parts that have no slope, such as `len(a)` or `a > 0`."""
    reads: frozenset[Name]
    writes: frozenset[Name]
    passes: frozenset[Name]
    """What it hands to a call, which may store something there."""


def name_of(variable: str, code: CodeType) -> Name:
    return (code, variable) if variable in code.co_varnames else variable


def has_source(points: Iterable[ProgramPoint]) -> bool:
    return all(_at(point) for point in points)


def assigned_near(points: Iterable[ProgramPoint]) -> set[Name]:
    """What the functions of these points assign."""
    return {name for point in points for each in _statements(point.code) for name in each.writes}


def reaches(
    sources: Collection[ProgramPoint],
    sinks: Collection[ProgramPoint],
    holders: Iterable[Name] = (),
    immutable: Collection[Name] = (),
) -> bool:
    """Whether a sink can read what a source computes, or what one of `holders` holds.

    No call stores a number in what the `immutable` names stand for.
    """
    statements = {each for point in (*sources, *sinks) for each in _statements(point.code)}
    reached = _reached(statements, sources, holders, immutable)
    return any(each in reached for point in sinks for each in _at(point))


def reaches_a_call(
    sources: Collection[ProgramPoint], function: str, immutable: Collection[Name]
) -> bool:
    """Whether what a source computes can reach a statement of its function that calls this one."""
    statements = {each for point in sources for each in _statements(point.code)}
    return any(function in each.reads for each in _reached(statements, sources, (), immutable))


def _reached(
    statements: set[_Statement],
    sources: Iterable[ProgramPoint],
    holders: Iterable[Name],
    immutable: Collection[Name],
) -> set[_Statement]:
    reached = {
        each
        for point in sources
        for each in _at(point)
        if not any(start <= point.position < end for start, end in each.flat)
    }
    names = set(holders)
    while True:
        names.update(*(each.writes | each.passes.difference(immutable) for each in reached))
        more = {each for each in statements - reached if not names.isdisjoint(each.reads)}
        if not more:
            return reached
        reached |= more


def _at(point: ProgramPoint) -> list[_Statement]:
    statements = _statements(point.code)
    return [each for each in statements if each.span[0] <= point.position < each.span[1]]


@lru_cache(maxsize=256)
def _statements(code: CodeType) -> list[_Statement]:
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has been edited since it ran
        return []
    lines = {line for _, _, line in code.co_lines()}
    own = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.stmt) and lines & {*range(node.lineno, _span(node)[1][0] + 1)}
    ]
    own = [node for node in own if not _defines(node, code)]
    loops = (node for node in own if isinstance(node, ast.For | ast.While))
    in_loops = {node for loop in loops for node in ast.walk(loop)}
    return [_statement(node, code, node in in_loops) for node in own]


def _defines(statement: ast.stmt, code: CodeType) -> bool:
    """Whether it is the function's own `def`, or a definition around that."""
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    first = min(node.lineno for node in (statement, *statement.decorator_list))
    return first <= code.co_firstlineno


def _statement(statement: ast.stmt, code: CodeType, in_loop: bool) -> _Statement:
    header = list(_header(statement))
    start = statement.lineno, statement.col_offset
    end = max([start, *(_span(node)[1] for node in header if isinstance(node, ast.expr))])
    # A local function stands for all that it does, wherever it is called.
    is_function = isinstance(statement, ast.FunctionDef)
    nodes = list(ast.walk(statement)) if is_function else header
    flat = [part for node in nodes if (part := _flat_part(node, in_loop))]
    ignored = {node for part in flat for node in ast.walk(part)}
    reads = _names((node for node in nodes if node not in ignored and _is_read(node)), code)
    # A test in a loop steers what is assigned under it: that is how bisection finds a root.
    targets = [node for node in (ast.walk(statement) if in_loop else nodes) if _is_written(node)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    passed = [part for call in calls for part in _passed(call)]
    # A call that is given an object can fetch any of its attributes.
    owners = (node.value for node in targets if isinstance(node, ast.Attribute))
    reads |= _attributes_of(passed)
    writes, passes = _names(targets, code) | _attributes_of(owners), _names(passed, code)
    if isinstance(statement, ast.FunctionDef):
        own_name = name_of(statement.name, code)
        reads, writes = reads | {own_name}, writes | {own_name}
    return _Statement(code, (start, end), tuple(map(_span, flat)), reads, writes, passes)


def _span(node: ast.expr | ast.stmt) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _header(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
            yield from _header(child)


def _flat_part(node: ast.AST, in_loop: bool) -> ast.expr | None:
    match node:
        case ast.Attribute(attr=name) if name in _METADATA:
            return node
        case ast.Call(func=ast.Name(id=name)) if name in _COUNTING_CALLS:
            return node
        case ast.Compare() if not in_loop and not _assigns(node):
            return node
    return None


def _assigns(node: ast.AST) -> bool:
    return any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))


def _is_read(node: ast.AST) -> bool:
    """A string counts, for `getattr` may be given it."""
    return isinstance(node, ast.Constant) or isinstance(getattr(node, "ctx", None), ast.Load)


def _is_written(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _attributes_of(nodes: Iterable[ast.AST]) -> frozenset[Name]:
    return frozenset(f"{node.id}.*" for node in nodes if isinstance(node, ast.Name))


def _passed(call: ast.Call) -> list[ast.expr]:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    return [node for node in receiver + arguments if not isinstance(node, ast.Constant)]


def _names(nodes: Iterable[ast.AST], code: CodeType) -> frozenset[Name]:
    names: set[Name] = set()
    for node in nodes:
        while isinstance(node, ast.Subscript):
            node = node.value
        match node:
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                names.add(name)
            case ast.Name(id=variable):
                names.add(name_of(variable, code))
    return frozenset(names)
