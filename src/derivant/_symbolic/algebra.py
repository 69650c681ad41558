"""Collecting and factoring each elementwise region, where that is cheaper and measures as well."""

from collections import Counter
from collections.abc import Sequence
from math import isfinite

from derivant._ir.terms import FREE, Expression, Term, work
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.factoring import Writer
from derivant._symbolic.polynomials import OutOfWork, Reader, Work, is_ring
from derivant._symbolic.probing import is_as_good


class _Uses:
    """Reference counts, which tell what a replacement would really free and add."""

    def __init__(self, expression: Expression) -> None:
        self.counts: Counter[Term] = Counter()
        self.swaps: dict[Term, Term] = {}
        self._change([*expression.effects, *expression.outputs], 1)

    def _change(self, terms: Sequence[Term], step: int) -> tuple[int, int]:
        """The work and the operations that come to life or die."""
        stack, total, count = list(terms), 0, 0
        while stack:
            term = stack.pop()
            self.counts[term] += step
            if self.counts[term] == (step > 0):
                if term in self.swaps:
                    stack.append(self.swaps[term])
                else:
                    total, count = total + work(term), count + (term.op not in FREE)
                    stack += term.args
        return total, count

    def saving(self, old: Term, new: Term, budget: Work) -> tuple[int, int]:
        """In work, and in operations."""
        before = self.counts[old]
        added = self._change([new], 1)
        if self.counts[old] > before:
            self._change([new], -1)
            return 0, 0  # the new term is made from the old
        freed = self._change(old.args, -1)
        self._change(old.args, 1)
        self._change([new], -1)
        budget.spend(freed[1] + added[1])
        return work(old) + freed[0] - added[0], 1 + freed[1] - added[1]

    def swap(self, old: Term, new: Term) -> None:
        self._change([new], 1)
        self._change(old.args, -1)
        self.swaps[old] = new


def rewrites(
    expression: Expression, b: TermBuilder, budget: Work, *, distributes: bool, guards: bool
) -> dict[Term, Term]:
    """Replacements for the terms of an expression that `b` made. Out of work, it stops early."""
    terms, uses = expression.terms, _Uses(expression)
    read = Reader(b.is_total, budget, distributes=distributes)
    roots = {x for term in terms if not is_ring(term) for x in term.args} | {*expression.outputs}
    try:
        for root in filter(is_ring, reversed(terms)):
            if root not in roots or not uses.counts[root]:
                continue
            p = read(root)
            atoms = {read.atoms[number] for monomial in p for (number, _), _ in monomial}
            roots |= atoms
            new = None
            if root not in atoms and all(map(isfinite, p.values())):
                forms = Writer(b, read.atoms, root.spec.dtype, budget).forms(p)
                for form in forms if guards else [next(forms)]:
                    form = b.fit(form, root.spec)
                    saved, fewer = uses.saving(root, form, budget)
                    if saved <= 0 or fewer < 0:
                        break
                    if is_as_good(root, form, atoms, budget):
                        new = form
                        break
            if new is not None:
                uses.swap(root, new)
            elif not distributes:
                roots.update(root.args)
    except OutOfWork:
        pass
    return uses.swaps
