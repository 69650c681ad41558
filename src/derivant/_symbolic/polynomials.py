"""Sums and products of terms as polynomials, whose variables are called atoms."""

from collections.abc import Callable
from typing import TypeAlias

from derivant._ir.functions import PLAIN_FLOATS
from derivant._ir.terms import Term, in_order

Atom: TypeAlias = tuple[int, bool]
"""A term's id, and whether it is that term's reciprocal. The two never cancel."""
Monomial: TypeAlias = tuple[tuple[Atom, int], ...]
Polynomial: TypeAlias = dict[Monomial, float]

_RING = ("add", "sub", "mul", "div", "neg", "power", "tanh_slope", "logistic_slope")
_MOST_MONOMIALS = 600


class OutOfWork(Exception):
    """The work limit has been reached."""


class WorkLimit:
    def __init__(self, limit: int) -> None:
        self.left = limit

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise OutOfWork


def is_ring(term: Term) -> bool:
    return term.op in _RING and term.spec.dtype in PLAIN_FLOATS


def degree(monomial: Monomial) -> int:
    return sum(power for _, power in monomial)


def _merged(a: Monomial, b: Monomial) -> Monomial:
    if not a or not b:
        return a or b
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    return tuple(sorted(powers.items()))


class PolynomialReader:
    """Reads terms as polynomials. Unless it `distributes`, no product of sums is multiplied out.

    Two kinds of sum always stay whole, since how they round may be their purpose. One is a linear
    sum that is multiplied, as in (x - 1)(x + 1). The other takes back what it added, as in
    (x + y) - x.
    """

    def __init__(
        self, is_total: Callable[[Term], bool], work: WorkLimit, *, distributes: bool
    ) -> None:
        self._is_total, self._work, self._distributes = is_total, work, distributes
        self._read: dict[Term, Polynomial] = {}
        self.atoms: dict[int, Term] = {}

    def __call__(self, root: Term) -> Polynomial:
        for term in in_order([root], lambda term: is_ring(term) and term not in self._read):
            if term not in self._read:
                polynomial = self._polynomial(term)
                if polynomial is None or len(polynomial) > _MOST_MONOMIALS:
                    polynomial = self._atom(term)
                self._read[term] = polynomial
        return self._read[root]

    def _atom(self, term: Term, *, inverse: bool = False, power: int = 1) -> Polynomial:
        self.atoms[term.id] = term
        return {(((term.id, inverse), power),): 1.0}

    def _factor(self, term: Term) -> Polynomial:
        polynomial = self._read[term]
        linear = all(degree(monomial) <= 1 for monomial in polynomial)
        stays_whole = len(polynomial) > 1 and (linear or not self._distributes)
        return self._atom(term) if stays_whole else polynomial

    def _product(self, p: Polynomial, q: Polynomial) -> Polynomial:
        self._work.spend(len(p) * len(q))
        result: Polynomial = {}
        for a, c in p.items():
            for b, d in q.items():
                monomial = _merged(a, b)
                result[monomial] = result.get(monomial, 0.0) + c * d
        return self._pruned(result)

    def _pruned(self, p: Polynomial) -> Polynomial:
        """What cancels is dropped only if it is defined everywhere."""
        return {
            monomial: c
            for monomial, c in p.items()
            if c
            or any(inverse or not self._is_total(self.atoms[i]) for (i, inverse), _ in monomial)
        }

    def _sum(self, p: Polynomial, q: Polynomial, sign: int) -> Polynomial | None:
        self._work.spend(len(q) + len(p) // 8)
        result = dict(p)
        for monomial, c in q.items():
            result[monomial] = total = result.get(monomial, 0.0) + sign * c
            if not total and degree(monomial) <= 1 and max(len(p), len(q)) > 1:
                return None
        return self._pruned(result)

    def _polynomial(self, term: Term) -> Polynomial | None:
        if term.op == "number":
            return {(): term.attr} if term.attr else {}
        if not is_ring(term):
            return None
        x, y = term.args[0], term.args[-1]
        match term.op:
            case "add" | "sub":
                return self._sum(self._read[x], self._read[y], 1 if term.op == "add" else -1)
            case "neg":
                return {monomial: -c for monomial, c in self._read[x].items()}
            case "mul":
                p, q = self._factor(x), self._factor(y)
                return self._product(p, q) if p and q else None
            case "div" if y.op == "number":
                return self._product(self._factor(x), {(): 1 / y.attr}) if y.attr else None
            case "div":
                return self._product(self._factor(x) or {(): 0.0}, self._atom(y, inverse=True))
            case "power" if term.attr < 0 or len(self._read[x]) != 1:
                return self._atom(x, inverse=term.attr < 0, power=abs(term.attr))
            case "power":
                ((monomial, c),) = self._read[x].items()
                if abs(c) > 1e4:
                    return None
                return {tuple((atom, n * term.attr) for atom, n in monomial): c**term.attr}
        if not self._distributes:
            return None
        value = self._atom(y)
        square = self._product(value, value)
        slope = self._sum({(): 1.0} if term.op == "tanh_slope" else value, square, -1)
        return self._product(self._factor(x), slope or {})
