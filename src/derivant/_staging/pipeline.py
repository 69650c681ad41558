"""The passes of simplification, in order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from derivant._backends.staging import StagingBackend
from derivant._ir.specs import Array
from derivant._ir.terms import FREE, Expression, Term, number_in
from derivant._symbolic.algebra import rewrites
from derivant._symbolic.builder import RewriteRule, TermBuilder
from derivant._symbolic.polynomials import WorkLimit
from derivant._symbolic.rewrites import COLLECT, EXPAND, LOCAL, PRECOMPUTE

WORK = 2_000_000
"""In products of two monomials, or the like: a few seconds."""
_MOST_PRECOMPUTED = 2**16
"""Entries. Larger constants cost more to keep than to make."""


@dataclass
class Simplifier:
    staging: StagingBackend
    like: Sequence[Array]
    exact: bool = False
    labels: bool = False
    used: Counter[RewriteRule] = field(default_factory=Counter)
    work: WorkLimit = field(default_factory=lambda: WorkLimit(WORK))

    def builder(self) -> TermBuilder:
        return TermBuilder(LOCAL, exact=self.exact, labels=self.labels)

    def __call__(self, expression: Expression, *, guards: bool = True) -> Expression:
        """No pass is kept that leaves more operations, or more work, than it found."""
        builder = TermBuilder({}, exact=True, labels=self.labels)
        best = builder.rebuild(expression)
        self.used += builder.used
        best = self._better(best, {}, None)
        for rule in () if self.exact else (EXPAND, COLLECT):
            builder = self.builder()
            current = builder.rebuild(best)
            swaps = rewrites(current, builder, self.work, distributes=rule is EXPAND, guards=guards)
            best = self._better(best, swaps, rule, current) if swaps else best
        return best

    def _better(
        self,
        best: Expression,
        swaps: dict[Term, Term],
        rule: RewriteRule | None,
        source: Expression | None = None,
    ) -> Expression:
        builder = self.builder()
        candidate = builder.rebuild(source or best, swaps)
        if candidate.cost > best.cost or candidate.operations > best.operations:
            return best
        self.used += builder.used + Counter({rule: len(swaps)} if rule else {})
        return candidate

    def precomputed(self, expression: Expression) -> Expression:
        """With what depends on nothing, such as an identity matrix, computed now."""
        terms, fixed = expression.terms, set[Term]()
        for term in terms:
            plain = term.op != "call" or not (term.attr.effect or term.attr.custom)
            small = term.spec.size <= _MOST_PRECOMPUTED and term.spec.dtype != "float0"
            varies = term.op in ("input", "constant") or not fixed.issuperset(term.args)
            if plain and small and not varies:
                fixed.add(term)
        read = {x for term in terms if term not in fixed for x in term.args} | {*expression.outputs}
        wanted = [t for t in terms if t in fixed and t in read and t.op != "call"]
        wanted = [t for t in wanted if number_in(t) is None and (t.op not in FREE or t.args)]
        if not wanted:
            return expression
        arrays = self.staging.evaluate(Expression((), wanted), self.like)
        swaps = {t: Term("constant", (), t.spec, x) for t, x in zip(wanted, arrays, strict=True)}
        return self._better(expression, swaps, PRECOMPUTE)
