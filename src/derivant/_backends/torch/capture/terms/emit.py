"""Terms as one flat Python function of PyTorch calls."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from derivant._backends.staging import Flat
from derivant._backends.torch.capture.terms.aliases import scatter_in_place
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.terms import LEAVES, Expression, Term

_MOVES: dict[str, Any] = {
    "reshape": Tensor.reshape,
    "broadcast": Tensor.expand,
    "transpose": Tensor.permute,
}
_OPERATORS = {facts.common: name for name, facts in FACTS.where(lambda f: f.common).items()}
"""The operator behind each common name. One whose facts vary has that very name."""
_SHARING = (*_MOVES, "stop", "label", "pick")


def _function(term: Term) -> tuple[Callable[..., Any], list[Any]]:
    """What computes a term from its arguments, and what it is given after them."""
    op = term.op
    if op in _MOVES:
        return _MOVES[op], [term.attr if op == "transpose" else term.spec.shape]
    if op == "saturate":
        limits = torch.finfo(getattr(torch, term.spec.dtype))
        return torch.clamp, [limits.min, limits.max]
    if op == "power":
        return torch.pow, [term.attr]
    if op in ("call", "stop"):
        return term.attr.run if op == "call" else Tensor.detach, []
    name = _OPERATORS.get(op, op)
    return getattr(torch, name, None) or getattr(torch.ops.aten, name).default, []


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


def emit(expression: Expression, device: torch.device, *, separate: bool) -> Flat:
    """If `separate`, no result shares memory with an input, a constant or another result."""
    terms, names, scope = expression.terms, dict[Term, str](), dict[str, Any]()
    uses = Counter(arg for term in terms for arg in term.args) + Counter(expression.outputs)
    writes = any(call.attr.effect and call.args for call in expression.effects)

    def constant(value: Any) -> str:
        scope[name := f"k{len(scope)}"] = value
        return name

    names.update((term, f"x{i}") for i, term in enumerate(expression.inputs))
    lines, left = [f"def simplified({', '.join(names.values())}):"], uses.copy()
    for term in terms:
        args, name = [names[arg] for arg in term.args], f"v{len(lines)}"
        if term.op == "number":
            with torch.inference_mode(False):
                dtype = getattr(torch, term.spec.dtype)
                names[term] = constant(torch.tensor(term.attr, dtype=dtype, device=device))
        elif term.op == "constant":
            names[term] = constant(term.attr)
            if writes and not isinstance(term.attr, torch.nn.Parameter):
                lines.append(f" {name} = {names[term]}.clone()")  # before anything overwrites it
                names[term] = name
        if term.op in LEAVES:
            continue
        if term.op in ("pick", "label"):
            source = args[0] + (f"[{term.attr}]" if term.op == "pick" else "")
        elif term.op == "power" and term.attr == 2:
            source = f"{constant(torch.mul)}({args[0]}, {args[0]})"
        else:
            function, extras = _function(term)
            if term.op == "pow" and term.args[1].op == "number":
                args[1] = constant(term.args[1].attr)
            base = term.args[0] if _is_scatter(term) else None
            if base and base.op == "pick" and _is_scatter(base.args[0]) and uses[base] == 1:
                function = scatter_in_place
            source = f"{constant(function)}({', '.join([*args, *map(constant, extras)])})"
        lines.append(f" {name} = {source}")
        names[term] = name
        left.subtract(term.args)
        dead = {names[x] for x in term.args if not left[x] and x.op not in LEAVES}
        if dead:
            lines.append(f" del {', '.join(sorted(dead))}")

    results, seen = [], set[Term]()
    for term in expression.outputs:
        memory, overlaps = _memory(term)
        shared = separate and (memory.op in LEAVES or overlaps or memory in seen)
        results.append(f"{names[term]}.clone()" if shared else names[term])
        seen.add(memory)
    lines.append(f" return [{', '.join(results)}]")
    exec(compile("\n".join(lines), "<frozen derivant>", "exec"), scope)
    return scope["simplified"]
