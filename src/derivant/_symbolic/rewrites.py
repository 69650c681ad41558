"""Local rewrites. Each is given a term whose arguments are simple already."""

from __future__ import annotations

from collections.abc import Callable
from math import isfinite
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from derivant._ir.functions import FUNCTIONS, PLAIN_FLOATS
from derivant._ir.specs import Spec, is_inexact
from derivant._ir.terms import TRANSPARENT, Term, number_in

if TYPE_CHECKING:
    from derivant._symbolic.builder import TermBuilder

Rewrite = Callable[["TermBuilder", Term], Term | None]


class RewriteRule(NamedTuple):
    name: str
    exact: bool
    """Whether finite inputs give the same bits, but for the sign of a zero and for overflow."""


SHARE = RewriteRule("common subexpressions", True)
DROP = RewriteRule("dead code", True)
PRECOMPUTE = RewriteRule("constant arrays", True)
COLLECT = RewriteRule("collect and factor", False)
EXPAND = RewriteRule("expand, collect and factor", False)
LOCAL: dict[str, list[tuple[RewriteRule, Rewrite]]] = {}
"""By operation, in the order in which they are tried."""
_ARITHMETIC = ("add", "sub", "mul", "div", "neg")


def _rule(name: str, *ops: str, exact: bool = True) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops:
            LOCAL.setdefault(op, []).append((RewriteRule(name, exact), rewrite))
        return rewrite

    return register


@_rule("broadcast last", *FUNCTIONS)
def _broadcast_last(b: TermBuilder, term: Term) -> Term | None:
    if all(x.op != "broadcast" for x in term.args):
        return None
    args = [x.args[0] if x.op == "broadcast" else x for x in term.args]
    return b.apply(term.op, *args, attr=term.attr)


def _folded(b: TermBuilder, term: Term) -> Term | None:
    if any(x.op != "number" for x in term.args) or term.args[-1].spec.dtype not in PLAIN_FLOATS:
        return None
    operands = [np.asarray(x.attr, x.spec.dtype) for x in term.args]
    if term.op == "power":
        operands.append(term.attr)
    with np.errstate(all="ignore"):
        return b.number(FUNCTIONS[term.op].evaluate(*operands).item(), term.spec.dtype)


_rule("constant arithmetic", *_ARITHMETIC)(_folded)
_rule("constant functions", *FUNCTIONS.keys() - _ARITHMETIC, exact=False)(_folded)


@_rule("zeros", "add", "sub", "mul")
def _zeros(b: TermBuilder, term: Term) -> Term | None:
    x, y = term.args
    if term.op == "mul":
        vanishes = (number_in(x) == 0 and b.is_total(y)) or (number_in(y) == 0 and b.is_total(x))
        return b.number(0, term.spec.dtype) if vanishes else None
    if number_in(y) == 0:
        return x
    if number_in(x) == 0:
        return y if term.op == "add" else b.apply("neg", y)
    return b.number(0, x.spec.dtype) if term.op == "sub" and x is y and b.is_total(x) else None


@_rule("zeros", "pick")
def _linear_in_zeros(b: TermBuilder, term: Term) -> Term | None:
    call = term.args[0]
    if call.attr.effect or not is_inexact(term.spec.dtype) or not b.is_total(call):
        return None
    zero = any(all(number_in(call.args[i]) == 0 for i in group) for group in call.attr.linear)
    return b.number(0, term.spec.dtype) if zero and all(x.spec.size for x in call.args) else None


@_rule("ones", "mul", "div", "power")
def _ones(b: TermBuilder, term: Term) -> Term | None:
    if term.op == "power":
        return {0: b.number(1, term.spec.dtype), 1: term.args[0]}.get(term.attr)
    for x, y in [term.args, term.args[::-1]] if term.op == "mul" else [term.args]:
        if number_in(y) in (1, -1):
            return x if number_in(y) == 1 else b.apply("neg", x)
    return None


@_rule("signs", "neg", "add", "sub", "mul", "div", "power")
def _signs(b: TermBuilder, term: Term) -> Term | None:
    x, y = term.args[0], term.args[-1]
    if term.op == "neg":
        return x.args[0] if x.op == "neg" else None
    if term.op == "power":
        even = x.op == "neg" and term.attr % 2 == 0
        return b.apply("power", x.args[0], attr=term.attr) if even else None
    if term.op in ("add", "sub"):
        if y.op == "neg":
            return b.apply("sub" if term.op == "add" else "add", x, y.args[0])
        return b.apply("sub", y, x.args[0]) if x.op == "neg" and term.op == "add" else None
    if "neg" in (x.op, y.op) and {x.op, y.op} <= {"neg", "number"}:
        flipped = (z.args[0] if z.op == "neg" else b.number(-z.attr, z.spec.dtype) for z in (x, y))
        return b.apply(term.op, *flipped)
    return None


@_rule("squares", "mul")
def _squares(b: TermBuilder, term: Term) -> Term | None:
    return b.apply("power", term.args[0], attr=2) if term.args[0] is term.args[1] else None


@_rule("merge coefficients", "mul", exact=False)
def _coefficients(b: TermBuilder, term: Term) -> Term | None:
    outer, inner = term.args  # a number comes first
    if outer.op != "number" or inner.op != "mul" or inner.args[0].op != "number":
        return None
    if (dtype := term.spec.dtype) not in PLAIN_FLOATS:
        return None
    product, limits = outer.attr * inner.args[0].attr, np.finfo(dtype)
    if not isfinite(product) or not float(limits.tiny) < abs(product) < float(limits.max):
        return None
    return b.apply("mul", b.number(product, dtype), inner.args[1])


@_rule("fixed choices", "where")
def _choices(b: TermBuilder, term: Term) -> Term | None:
    which, yes, no = term.args
    return yes if yes is no or number_in(which) else no if which.op == "number" else None


@_rule("cancel reshapes", "reshape")
def _reshapes(b: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    if x.spec == term.spec:
        return x
    if x.op == "broadcast" and x.args[0].spec.size == 1 < x.spec.size:
        return b.make("reshape", x.args, Spec((), x.spec.dtype))
    if x.op == "reshape" or (x.op == "broadcast" and x.args[0].spec.size == x.spec.size):
        return b.make("reshape", x.args, term.spec)
    return x if x.op == "number" else None


@_rule("cancel transposes", "transpose")
def _transposes(b: TermBuilder, term: Term) -> Term | None:
    (x,), axes = term.args, term.attr
    if x.op == "transpose":
        return b.make("transpose", x.args, term.spec, tuple(x.attr[axis] for axis in axes))
    moved = [axis for axis in axes if x.spec.shape[axis] != 1]
    uniform = x.op == "broadcast" and x.args[0].spec.size == 1
    return b.make("reshape", [x], term.spec) if uniform or moved == sorted(moved) else None


@_rule("cancel broadcasts", "broadcast")
def _broadcasts(b: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    return x if x.spec == term.spec else x.args[0] if x.op == "broadcast" else None


@_rule("needless stops", *TRANSPARENT)
def _stops(b: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    if term.op == "label":
        return None if b.labels else x
    return x if x.op == "stop" or number_in(x) is not None else None


RULES = tuple(
    dict.fromkeys(
        [
            SHARE,
            DROP,
            PRECOMPUTE,
            *(rule for rules in LOCAL.values() for rule, _ in rules),
            COLLECT,
            EXPAND,
        ]
    )
)
