"""Differential operators with constant coefficients: polynomials in `dv.D(i)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import isfinite
from numbers import Integral, Real
from typing import Any, TypeAlias

from derivant._util.arguments import whole_number
from derivant._util.errors import BadTypeError, BadValueError

MultiIndex: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a column and how often to differentiate along it, by column."""
MOST_ORDER = 100
_MOST_PRODUCTS = 100_000
"""Of terms, in one product of operators or in all those of one power."""
_CALL = "dv.D"


def order_of(index: MultiIndex) -> int:
    return sum(power for _, power in index)


def combined(first: MultiIndex, second: MultiIndex, sign: int = 1) -> MultiIndex:
    """The sum of two indices, or with a `sign` of -1 their difference."""
    powers = Counter(dict(first))
    for column, power in second:
        powers[column] += sign * power
    return tuple(sorted((column, power) for column, power in powers.items() if power))


def require_order(call: str, order: int) -> None:
    if order > MOST_ORDER:
        problem = f"the order is {order:,}, and the limit is {MOST_ORDER}"
        raise BadValueError._at(call, problem, "ask for a lower derivative.")


def _require_few_products(what: str, count: int) -> None:
    if count > _MOST_PRODUCTS:
        problem = f"{what} {count:,} terms, and the limit is {_MOST_PRODUCTS:,}"
        raise BadValueError._at(_CALL, problem, "use fewer columns, or a lower order.")


class Differential:
    """What `dv.D` gives. It combines by `+`, `-`, `*`, whole powers and real numbers."""

    __slots__ = ("terms",)
    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic to this class

    def __init__(self, terms: Iterable[tuple[MultiIndex, float]]) -> None:
        totals: dict[MultiIndex, float] = {}
        for index, coefficient in terms:
            totals[index] = totals.get(index, 0.0) + coefficient
        if not all(map(isfinite, totals.values())):
            raise BadValueError._at(_CALL, "a coefficient is not finite", "give finite numbers.")
        self.terms = tuple(sorted((pair for pair in totals.items() if pair[1]), key=_rank))

    @staticmethod
    def of(value: Any, call: str = _CALL) -> Differential:
        """A number stands for that multiple of the identity."""
        if isinstance(value, Differential):
            return value
        if isinstance(value, Real) and not isinstance(value, bool):
            return Differential([((), float(value))])
        problem = f"a {type(value).__name__} is neither an operator nor a real number"
        fix = "write operators with dv.D(i) and numbers, and multiply the results by anything else."
        raise BadTypeError._at(call, problem, fix)

    @property
    def order(self) -> int:
        return max((order_of(index) for index, _ in self.terms), default=0)

    @property
    def columns(self) -> set[int]:
        return {column for index, _ in self.terms for column, _ in index}

    def __add__(self, other: Any) -> Differential:
        return Differential([*self.terms, *Differential.of(other).terms])

    def __mul__(self, other: Any) -> Differential:
        factor = Differential.of(other)
        require_order(_CALL, self.order + factor.order)
        _require_few_products("a product has", len(self.terms) * len(factor.terms))
        return Differential(
            (combined(left, right), a * b) for left, a in self.terms for right, b in factor.terms
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Differential:
        return self * -1

    def __pos__(self) -> Differential:
        return self

    def __sub__(self, other: Any) -> Differential:
        return self + -Differential.of(other)

    def __rsub__(self, other: Any) -> Differential:
        return -self + other

    def __truediv__(self, other: Any) -> Differential:
        divisor = Differential.of(other)
        if divisor.order or not divisor.terms:
            problem = f"an operator is divided by {divisor!r}"
            raise BadValueError._at(_CALL, problem, "divide only by a number other than 0.")
        return Differential((index, c / divisor.terms[0][1]) for index, c in self.terms)

    def __pow__(self, power: Any) -> Differential:
        if isinstance(power, Real) and not isinstance(power, Integral):
            if not float(power).is_integer():
                raise BadValueError._at(
                    _CALL, f"the power is {power!r}", "give an integer of at least 0."
                )
            power = int(float(power))
        power = whole_number(_CALL, "the power", power, least=0)
        require_order(_CALL, max(1, self.order) * power)
        result, products = IDENTITY, 0
        for _ in range(power):
            products += len(result.terms) * len(self.terms)
            _require_few_products("a power multiplies out at least", products)
            result *= self
        return result

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Real):
            return self.terms == ((((), other),) if other else ())
        return isinstance(other, Differential) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms if self.order else sum(c for _, c in self.terms))

    def __repr__(self) -> str:
        text = ""
        for index, coefficient in self.terms:
            factors = [f"D({i})" if power == 1 else f"D({i})**{power}" for i, power in index]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, repr(abs(coefficient)).removesuffix(".0"))
            if text:
                text += " - " if coefficient < 0 else " + "
            elif coefficient < 0:
                text = "-"
            text += "*".join(factors)
        return text or "0"

    def _state(self) -> dict[str, Any]:
        """What a trace that uses it depends on."""
        return {".terms": self.terms}


def _rank(term: tuple[MultiIndex, float]) -> Any:
    return order_of(term[0]), [(column, -power) for column, power in term[0]]


IDENTITY = Differential([((), 1.0)])


def D(i: int) -> Differential:
    """The derivative along column `i` of the Jacobian: entry `i` of one flattened sample.

    Operators combine by `+`, `-`, `*`, whole powers and real numbers, as in
    `D(0) - 0.1 * (D(1)**2 + D(2)**2)`. The number 1 is the identity. `partials` applies them.
    """
    return Differential([(((whole_number(_CALL, "the column", i, least=0), 1),), 1.0)])
