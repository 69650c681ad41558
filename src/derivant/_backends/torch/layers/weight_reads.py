"""Finding the layers that a module uses in other ways than by calling them.

An adapter wraps a layer, and adds its term to the output. Code such as
`F.linear(x, self.out_proj.weight)` never sees that term, and would silently run with the base's
weight. The wrapper also lacks the layer's settings, such as `stride`.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache

from torch import nn

Chain = tuple[str, ...]
_NOT_IN_A_WRAPPER = {"weight", "stride", "kernel_size", "padding", "dilation", "groups"}
_NOT_IN_A_WRAPPER |= {
    "in_channels",
    "out_channels",
    "num_embeddings",
    "embedding_dim",
    "padding_idx",
}
_NOT_VALUES = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad"}
_NOT_VALUES |= {"is_cuda", "is_meta", "new_zeros", "new_ones", "new_empty", "new_full"}
_HARMLESS_CALLS = {"isinstance", "hasattr", "type", "len", "enumerate", "zip", "reversed"}
_HARMLESS_CALLS |= {"checkpoint", "_gradient_checkpointing_func"}


@cache
def children_looked_into(kind: type) -> frozenset[Chain]:
    """Chains of attributes, without indices: `self.blocks[0].out.weight` gives ("blocks", "out").

    A child that is passed to a function counts too, since that may do anything with it.
    """
    chains = set()
    for method in _methods_of_forward(kind):
        harmless, aliases = {id(node) for node in _not_read_for_values(method)}, _aliases(method)
        for node in ast.walk(method):
            if isinstance(node, ast.Attribute) and node.attr in _NOT_IN_A_WRAPPER:
                used = [] if id(node) in harmless else [node.value]
            elif isinstance(node, ast.Call):
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                used = [each for each in arguments if id(each) not in harmless]
                if isinstance(node.func, ast.Attribute) and node.func.attr not in ("forward", "to"):
                    used.append(node.func.value)  # one of its other methods is called
            else:
                continue
            chains |= {chain for each in used for chain in _chains(each, aliases)}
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
        elif isinstance(node, ast.Call) and _callee(node) in _HARMLESS_CALLS:
            yield from node.args


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _aliases(method: ast.AST) -> dict[str, set[Chain]]:
    """The children that each local variable may stand for, as in `for layer in self.layers`."""
    receiver = next((node.arg for node in ast.walk(method) if isinstance(node, ast.arg)), "self")
    aliases: dict[str, set[Chain]] = {receiver: {()}}
    for node in ast.walk(method):
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
        elif isinstance(node, ast.For | ast.comprehension):
            target, value = node.target, node.iter
        else:
            continue
        variables = ast.walk(target) if isinstance(target, ast.Tuple) else [target]
        for variable in variables:
            if isinstance(variable, ast.Name):
                aliases[variable.id] = aliases.get(variable.id, set()) | _chains(value, aliases)
    return aliases


def _chains(node: ast.AST, aliases: Mapping[str, set[Chain]]) -> set[Chain]:
    """The children that an expression may stand for."""
    if isinstance(node, ast.Name):
        return aliases.get(node.id, set())
    if isinstance(node, ast.Attribute):
        return {(*chain, node.attr) for chain in _chains(node.value, aliases)}
    if isinstance(node, ast.Subscript):
        return _chains(node.value, aliases)
    parts: list[ast.expr] = []
    if isinstance(node, ast.Tuple | ast.List):
        parts = node.elts
    elif isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.Call) and _callee(node) in ("enumerate", "zip", "reversed"):
        parts = node.args
    elif isinstance(node, ast.Call) and _callee(node) in ("values", "items", "children"):
        parts = [getattr(node.func, "value", node.func)]
    return {chain for part in parts for chain in _chains(part, aliases)}
