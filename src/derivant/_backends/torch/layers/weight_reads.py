"""Finding the layers whose weight a module reads without calling them.

An adapter adds its term to a layer's output. Code such as `F.linear(x, self.out_proj.weight)`
never sees that term, and would silently run with the base's weight.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache

from torch import nn

_NOT_VALUES = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad"}
_NOT_VALUES |= {"is_cuda", "is_meta", "new_zeros", "new_ones", "new_empty", "new_full"}
_TYPE_TESTS = {"isinstance", "hasattr", "type"}


@cache
def children_whose_weight_is_read(kind: type) -> frozenset[tuple[str, ...]]:
    """Chains of attributes: `self.attention.out.weight` gives ("attention", "out").

    A chain that starts at a local variable is given without that variable.
    """
    chains = set()
    for method in _methods_of_forward(kind):
        harmless = {id(node) for node in _not_read_for_values(method)}
        for node in ast.walk(method):
            if (
                isinstance(node, ast.Attribute)
                and node.attr == "weight"
                and id(node) not in harmless
            ):
                chains.add(_chain(node.value))
    return frozenset(chains - {()})


def _methods_of_forward(kind: type) -> Iterator[ast.AST]:
    """`forward`, and the methods that it refers to, in every base class."""
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        name = waiting.pop()
        for base in kind.__mro__:
            if base is nn.Module or (tree := _source_tree(vars(base).get(name))) is None:
                continue
            yield tree
            used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            waiting += used - seen
            seen |= used


def _source_tree(member: object) -> ast.AST | None:
    function = member.fget if isinstance(member, property) else member
    if not inspect.isfunction(function):
        return None
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # it has no file, or is a part of a longer line
        return None


def _not_read_for_values(tree: ast.AST) -> Iterator[ast.AST]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in _NOT_VALUES:
            yield node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in _TYPE_TESTS:
            yield from node.args


def _chain(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*_chain(node.value), node.attr)
    return _chain(node.value) if isinstance(node, ast.Subscript) else ()
