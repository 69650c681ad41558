"""Collecting and factoring each elementwise region, where that is cheaper and measures as well."""

from collections import Counter
from collections.abc import Sequence
from math import isfinite

from derivant._ir.terms import FREE, Expression, Term, work
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.factoring import HornerWriter
from derivant._symbolic.polynomials import OutOfWork, PolynomialReader, WorkLimit, is_ring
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
            is_new_or_dead = self.counts[term] == (1 if step > 0 else 0)
            if is_new_or_dead:
                if term in self.swaps:
                    stack.append(self.swaps[term])
                else:
                    total += work(term)
                    if term.op not in FREE:
                        count += 1
                    stack += term.args
        return total, count

    def saving(self, old: Term, new: Term, budget: WorkLimit) -> tuple[int, int]:
        """In work, and in operations."""
        before = self.counts[old]
        added_work, added_count = self._change([new], 1)
        if self.counts[old] > before:
            self._change([new], -1)
            return 0, 0  # the new term is made from the old
        freed_work, freed_count = self._change(old.args, -1)
        self._change(old.args, 1)
        self._change([new], -1)
        budget.spend(freed_count + added_count)
        return work(old) + freed_work - added_work, 1 + freed_count - added_count

    def swap(self, old: Term, new: Term) -> None:
        self._change([new], 1)
        self._change(old.args, -1)
        self.swaps[old] = new


def rewrites(
    expression: Expression,
    builder: TermBuilder,
    budget: WorkLimit,
    *,
    distributes: bool,
    guards: bool,
) -> dict[Term, Term]:
    """Replacements for the terms of an expression that `builder` made, while work is left."""
    terms, uses = expression.terms, _Uses(expression)
    read = PolynomialReader(builder.is_total, budget, distributes=distributes)
    roots = {x for term in terms if not is_ring(term) for x in term.args} | {*expression.outputs}
    try:
        for root in filter(is_ring, reversed(terms)):
            if root not in roots or not uses.counts[root]:
                continue
            polynomial = read(root)
            atoms = {read.atoms[number] for monomial in polynomial for (number, _), _ in monomial}
            roots |= atoms
            new = None
            if root not in atoms and all(map(isfinite, polynomial.values())):
                forms = HornerWriter(builder, read.atoms, root.spec.dtype, budget).forms(polynomial)
                for form in forms if guards else [next(forms)]:
                    form = builder.fit(form, root.spec)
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
