"""Local rewrites. Each is given a term whose arguments are simple already."""

from collections.abc import Callable
from math import isfinite

import numpy as np

from derivant._ir.functions import FUNCTIONS, PLAIN_FLOATS
from derivant._ir.specs import Spec, is_inexact
from derivant._ir.terms import Term, number_in
from derivant._symbolic.builder import SHARE, Rewrite, RewriteRule, TermBuilder

DROP = RewriteRule("dead code", True)
PRECOMPUTE = RewriteRule("constant arrays", True)
COLLECT = RewriteRule("collect and factor", False)
EXPAND = RewriteRule("expand, collect and factor", False)
LOCAL: dict[str, list[tuple[RewriteRule, Rewrite]]] = {}
_ARITHMETIC = ("add", "sub", "mul", "div", "neg")


def _rule(name: str, *ops: str, exact: bool = True) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops:
            LOCAL.setdefault(op, []).append((RewriteRule(name, exact), rewrite))
        return rewrite

    return register


@_rule("broadcast last", *FUNCTIONS)
def _broadcast_last(builder: TermBuilder, term: Term) -> Term | None:
    if all(x.op != "broadcast" for x in term.args):
        return None
    args = [x.args[0] if x.op == "broadcast" else x for x in term.args]
    return builder.apply(term.op, *args, attr=term.attr)


def _folded(builder: TermBuilder, term: Term) -> Term | None:
    if any(x.op != "number" for x in term.args) or term.args[-1].spec.dtype not in PLAIN_FLOATS:
        return None
    operands = [np.asarray(x.attr, x.spec.dtype) for x in term.args]
    if term.op == "power":
        operands.append(term.attr)
    with np.errstate(all="ignore"):
        return builder.number(FUNCTIONS[term.op].evaluate(*operands).item(), term.spec.dtype)


_rule("constant arithmetic", *_ARITHMETIC)(_folded)
_rule("constant functions", *FUNCTIONS.keys() - _ARITHMETIC, exact=False)(_folded)


@_rule("zeros", "add", "sub", "mul")
def _zeros(builder: TermBuilder, term: Term) -> Term | None:
    x, y = term.args
    if term.op == "mul":
        vanishes = (number_in(x) == 0 and builder.is_total(y)) or (
            number_in(y) == 0 and builder.is_total(x)
        )
        return builder.number(0, term.spec.dtype) if vanishes else None
    if number_in(y) == 0:
        return x
    if number_in(x) == 0:
        return y if term.op == "add" else builder.apply("neg", y)
    return (
        builder.number(0, x.spec.dtype)
        if term.op == "sub" and x is y and builder.is_total(x)
        else None
    )


@_rule("zeros", "pick")
def _linear_in_zeros(builder: TermBuilder, term: Term) -> Term | None:
    call = term.args[0]
    if call.attr.effect or not is_inexact(term.spec.dtype) or not builder.is_total(call):
        return None
    zero = any(all(number_in(call.args[i]) == 0 for i in group) for group in call.attr.linear)
    return (
        builder.number(0, term.spec.dtype) if zero and all(x.spec.size for x in call.args) else None
    )


@_rule("ones", "mul", "div", "power")
def _ones(builder: TermBuilder, term: Term) -> Term | None:
    if term.op == "power":
        return {0: builder.number(1, term.spec.dtype), 1: term.args[0]}.get(term.attr)
    for x, y in [term.args, term.args[::-1]] if term.op == "mul" else [term.args]:
        if number_in(y) in (1, -1):
            return x if number_in(y) == 1 else builder.apply("neg", x)
    return None


@_rule("signs", "neg", "add", "sub", "mul", "div", "power")
def _signs(builder: TermBuilder, term: Term) -> Term | None:
    x, y = term.args[0], term.args[-1]
    if term.op == "neg":
        return x.args[0] if x.op == "neg" else None
    if term.op == "power":
        even = x.op == "neg" and term.attr % 2 == 0
        return builder.apply("power", x.args[0], attr=term.attr) if even else None
    if term.op in ("add", "sub"):
        if y.op == "neg":
            return builder.apply("sub" if term.op == "add" else "add", x, y.args[0])
        return builder.apply("sub", y, x.args[0]) if x.op == "neg" and term.op == "add" else None
    if "neg" in (x.op, y.op) and {x.op, y.op} <= {"neg", "number"}:
        flipped = (
            z.args[0] if z.op == "neg" else builder.number(-z.attr, z.spec.dtype) for z in (x, y)
        )
        return builder.apply(term.op, *flipped)
    return None


@_rule("squares", "mul")
def _squares(builder: TermBuilder, term: Term) -> Term | None:
    return builder.apply("power", term.args[0], attr=2) if term.args[0] is term.args[1] else None


@_rule("merge coefficients", "mul", exact=False)
def _coefficients(builder: TermBuilder, term: Term) -> Term | None:
    outer, inner = term.args  # a number comes first
    if outer.op != "number" or inner.op != "mul" or inner.args[0].op != "number":
        return None
    if (dtype := term.spec.dtype) not in PLAIN_FLOATS:
        return None
    product, limits = outer.attr * inner.args[0].attr, np.finfo(dtype)
    if not isfinite(product) or not float(limits.tiny) < abs(product) < float(limits.max):
        return None
    return builder.apply("mul", builder.number(product, dtype), inner.args[1])


@_rule("fixed choices", "where")
def _choices(builder: TermBuilder, term: Term) -> Term | None:
    which, yes, no = term.args
    if yes is no or number_in(which):
        return yes
    return no if which.op == "number" else None


@_rule("cancel reshapes", "reshape")
def _reshapes(builder: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    if x.spec == term.spec:
        return x
    if x.op == "broadcast" and x.args[0].spec.size == 1 < x.spec.size:
        return builder.make("reshape", x.args, Spec((), x.spec.dtype))
    if x.op == "reshape" or (x.op == "broadcast" and x.args[0].spec.size == x.spec.size):
        return builder.make("reshape", x.args, term.spec)
    return x if x.op == "number" else None


@_rule("cancel transposes", "transpose")
def _transposes(builder: TermBuilder, term: Term) -> Term | None:
    (x,), axes = term.args, term.attr
    if x.op == "transpose":
        return builder.make("transpose", x.args, term.spec, tuple(x.attr[axis] for axis in axes))
    moved = [axis for axis in axes if x.spec.shape[axis] != 1]
    uniform = x.op == "broadcast" and x.args[0].spec.size == 1
    return builder.make("reshape", [x], term.spec) if uniform or moved == sorted(moved) else None


@_rule("cancel broadcasts", "broadcast")
def _broadcasts(builder: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    if x.spec == term.spec:
        return x
    return x.args[0] if x.op == "broadcast" else None


@_rule("needless stops", "stop", "label")
def _stops(builder: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    if term.op == "label":
        return None if builder.labels else x
    return x if x.op == "stop" or number_in(x) is not None else None


_LOCAL_RULES = dict.fromkeys(rule for rules in LOCAL.values() for rule, _ in rules)
RULES = (SHARE, DROP, PRECOMPUTE, *_LOCAL_RULES, COLLECT, EXPAND)
"""In the order in which a plan lists them."""
