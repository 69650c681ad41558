"""Terms as one flat `torch.fx` graph."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from derivant._backends.staging import Flat
from derivant._backends.torch.capture.terms.aliases import scatter_in_place
from derivant._backends.torch.core import internals
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.terms import LEAVES, Expression, Term

_MOVES = {"reshape": "reshape", "broadcast": "expand", "transpose": "permute"}
_OPERATORS = {facts.common: name for name, facts in FACTS.where(lambda f: f.common).items()}
"""The operator behind each common name. One whose facts vary has that very name."""
_SHARING = (*_MOVES, "stop", "label", "pick")


def _call(graph: fx.Graph, term: Term, args: list[fx.Node]) -> fx.Node:
    """The node that computes a term from those of its arguments."""
    op, x = term.op, args[0] if args else None
    if op in _MOVES:
        return graph.call_method(
            _MOVES[op], (x, term.attr if op == "transpose" else term.spec.shape)
        )
    match op:
        case "label":
            return args[0]
        case "pick":
            return graph.call_function(getitem, (x, term.attr))
        case "stop":
            return graph.call_method("detach", (x,))
        case "saturate":
            limits = torch.finfo(getattr(torch, term.spec.dtype))
            return graph.call_function(torch.clamp, (x, limits.min, limits.max))
        case "power" if term.attr == 2:
            return graph.call_function(torch.mul, (x, x))
        case "power":
            return graph.call_function(torch.pow, (x, term.attr))
        case "pow" if term.args[1].op == "number":
            return graph.call_function(torch.pow, (x, term.args[1].attr))
        case "call":
            return graph.call_function(_named(term.attr.run), tuple(args))
    name = _OPERATORS.get(op, op)
    function = getattr(torch, name, None) or getattr(torch.ops.aten, name).default
    return graph.call_function(function, tuple(args))


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.fx` refers to a function by its name, which a closure or a partial may lack."""
    named: Any = partial(function)
    named.__name__, named.__module__ = "native", __name__
    return named


def _memory(term: Term) -> tuple[Term, bool]:
    """The term whose memory it may lie in, and whether its entries may overlap."""
    overlaps = False
    while term.op in _SHARING:
        source = term.args[0]
        if term.op == "pick":
            if not source.attr.views or not source.args:
                break
            source = source.args[0]
        overlaps, term = overlaps or term.op == "broadcast", source
    return term, overlaps


def _is_scatter(term: Term) -> bool:
    return term.op == "call" and term.attr.key == "scatter"


def _continues_scatter(term: Term, uses: Counter[Term]) -> bool:
    """Whether it scatters into the result of another scatter, which nothing else reads."""
    if not _is_scatter(term):
        return False
    base = term.args[0]
    return base.op == "pick" and _is_scatter(base.args[0]) and uses[base] == 1


def _tensor_of(leaf: Term, device: torch.device) -> Tensor:
    if leaf.op == "constant":
        return leaf.attr
    with torch.inference_mode(False):
        return torch.tensor(leaf.attr, dtype=getattr(torch, leaf.spec.dtype), device=device)


def emit(expression: Expression, device: torch.device, *, separate: bool) -> Flat:
    """If `separate`, no result shares memory with an input, a constant or another result."""
    terms, graph = expression.terms, fx.Graph()
    uses = Counter(arg for term in terms for arg in term.args) + Counter(expression.outputs)
    writes = any(call.attr.effect and call.args for call in expression.effects)

    # Constants are inputs of the graph too, so that parameters are read at each call.
    fixed = [term for term in terms if term.op in ("number", "constant")]
    nodes = {x: graph.placeholder(f"x{i}") for i, x in enumerate([*fixed, *expression.inputs])}
    for term in fixed:
        if writes and term.op == "constant" and not isinstance(term.attr, torch.nn.Parameter):
            nodes[term] = graph.call_method("clone", (nodes[term],))  # before it is overwritten
    for term in terms:
        args = [nodes[arg] for arg in term.args]
        if _continues_scatter(term, uses):
            nodes[term] = graph.call_function(scatter_in_place, tuple(args))
        elif term.op not in LEAVES:
            nodes[term] = _call(graph, term, args)

    results, seen = [], set[Term]()
    for term in expression.outputs:
        memory, overlaps = _memory(term)
        shared = separate and (memory.op in LEAVES or overlaps or memory in seen)
        results.append(graph.call_method("clone", (nodes[term],)) if shared else nodes[term])
        seen.add(memory)
    graph.output(results)
    module = fx.GraphModule(torch.nn.Module(), graph)
    internals.forget_source(module)
    return partial(module.forward, *(_tensor_of(term, device) for term in fixed))
