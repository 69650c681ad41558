"""Making terms so that equal ones are one, and local rules have been applied."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from derivant._ir.functions import COMPARISONS, FUNCTIONS
from derivant._ir.specs import Spec, is_inexact
from derivant._ir.terms import FREE, Expression, Term, in_order, number_in


class RewriteRule(NamedTuple):
    name: str
    exact: bool
    """Whether finite inputs give the same bits, but for the sign of a zero and for overflow."""


Rewrite: TypeAlias = Callable[["TermBuilder", Term], Term | None]
Rewrites: TypeAlias = Mapping[str, Sequence[tuple[RewriteRule, Rewrite]]]
"""By operation, in the order in which they are tried."""
SHARE = RewriteRule("common subexpressions", True)


class TermBuilder:
    def __init__(self, rules: Rewrites, *, exact: bool, labels: bool = False) -> None:
        self.exact, self.labels, self._rules = exact, labels, rules
        self.used: Counter[RewriteRule] = Counter()
        self._known: dict[Hashable, Term] = {}
        self._total: dict[Term, bool] = {}

    def make(self, op: str, args: Sequence[Term], spec: Spec, attr: Any = None) -> Term:
        if op in ("add", "mul"):
            args = sorted(args, key=lambda x: (x.op != "number", x.id))
        identity = attr
        if op == "call":
            identity = object() if attr.effect else (attr.key, tuple(attr.specs))
        elif op in ("constant", "number"):
            identity = id(attr) if op == "constant" else repr(attr)
        key = op, tuple(args), spec, identity
        if (known := self._known.get(key)) is not None:
            return known
        term = Term(op, args, spec, attr)
        for rule, rewrite in self._rules.get(op, ()):
            if (rule.exact or not self.exact) and (simpler := rewrite(self, term)) is not None:
                if op not in FREE or op == "pick":
                    self.used[rule] += 1
                term = self.fit(simpler, spec)
                break
        self._known[key] = term
        return term

    def fit(self, term: Term, spec: Spec) -> Term:
        if term.spec == spec:
            return term
        if term.op == "broadcast":
            term = term.args[0]
        key = "broadcast", (term,), spec, None
        return self._known.setdefault(key, Term("broadcast", [term], spec))

    def number(self, value: Any, dtype: str) -> Term:
        if dtype == "float32":
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        elif is_inexact(dtype) and not isinstance(value, complex):
            value = float(value)
        return self.make("number", (), Spec((), dtype), value)

    def apply(self, op: str, *args: Term, attr: Any = None) -> Term:
        """An elementwise operation."""
        shapes = {x.spec.shape for x in args}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        dtype = "bool" if op in COMPARISONS else args[-1].spec.dtype
        return self.make(op, args, Spec(shape, dtype), attr)

    def times(self, factor: float, term: Term) -> Term:
        return self.apply("mul", self.number(factor, term.spec.dtype), term)

    def is_total(self, term: Term) -> bool:
        """Whether it is defined for all finite inputs. Only then may a zero swallow it."""
        for part in in_order([term], lambda part: part not in self._total):
            if part not in self._total:
                self._total[part] = _is_defined(part) and all(self._total[x] for x in part.args)
        return self._total[term]

    def copy(
        self,
        roots: Sequence[Term],
        made: dict[Term, Term],
        swaps: Mapping[Term, Term] | None = None,
    ) -> list[Term]:
        """`made` holds what is copied already. A key of `swaps` is replaced by its value."""
        swaps = swaps or {}
        for start in in_order(roots, lambda term: term not in made):
            stack = [start]
            while stack:
                term = stack[-1]
                sources = [swaps[term]] if term in swaps else term.args
                if term in made:
                    stack.pop()
                elif missing := [x for x in sources if x not in made]:
                    stack += missing
                else:
                    args = [made[x] for x in sources]
                    made[term] = args[0] if term in swaps else self._again(term, args)
        return [made[root] for root in roots]

    def _again(self, term: Term, args: list[Term]) -> Term:
        if term.op == "number":
            return self.number(term.attr, term.spec.dtype)
        before = len(self._known)
        copy = self.make(term.op, args, term.spec, term.attr)
        if len(self._known) == before and term.op not in FREE:
            self.used[SHARE] += 1
        copy.line = copy.line or term.line
        return copy

    def rebuild(
        self, expression: Expression, swaps: Mapping[Term, Term] | None = None
    ) -> Expression:
        roots = [*expression.inputs, *expression.effects, *expression.outputs]
        copies = self.copy(roots, {}, swaps)
        start, end = len(expression.inputs), len(roots) - len(expression.outputs)
        return replace(
            expression, inputs=copies[:start], effects=copies[start:end], outputs=copies[end:]
        )


def _is_defined(term: Term) -> bool:
    if term.op == "number":
        return isfinite(abs(term.attr))
    if term.op == "call":
        return bool(term.attr.linear)
    if term.op == "div":
        return bool(number_in(term.args[1]))
    if term.op == "power":
        return term.attr >= 0
    return term.op not in FUNCTIONS or FUNCTIONS[term.op].total
