"""The derivatives that a jet has to carry for a set of operators, and Leibniz's rule among them.

Read each operator as polynomials in the `D(i)`, one for each order, and close that set under
differentiation of the polynomials. A *stream* is one element of a basis of the closure. Leibniz's
rule writes a stream of a product in streams of the factors, so nothing else is ever needed.

A column may count several times towards the order. With time counted twice, the heat operator is
one polynomial, and needs no stream for the time derivative alone.

Each basis polynomial has a *pivot*: a monomial that it has with coefficient 1, and that no other
has. So coordinates in the basis can be read off at the pivots.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import product
from math import comb, prod
from typing import NamedTuple, TypeAlias

from derivant._ir.differential import Differential, MultiIndex, combined, order_of

MOST_STREAMS = 1000
_MOST_TO_REWEIGH = 64
"""With more streams, to try other weights of the columns would take long, and save little."""
VALUE = 0
"""The stream of the identity."""
_Form: TypeAlias = dict[MultiIndex, Fraction]
"""A polynomial whose terms all have one order."""


class TooManyStreams(Exception):
    """The closure has more than `MOST_STREAMS` dimensions."""


class StreamPair(NamedTuple):
    left: int
    right: int
    weight: Fraction


class Streams:
    """They are numbered by order."""

    def __init__(self, operators: Iterable[Differential]) -> None:
        self._weights, basis = _smallest_closure(list(operators))
        self._pivots = sorted(basis, key=lambda index: (_order(index, self._weights), index))
        self._numbers = {pivot: number for number, pivot in enumerate(self._pivots)}
        self.forms = [basis[pivot] for pivot in self._pivots]
        self.orders = [_order(pivot, self._weights) for pivot in self._pivots]
        self.leibniz, self.chain = cache(self._leibniz), cache(self._chain)

    def __len__(self) -> int:
        return len(self.orders)

    @property
    def has_one_direction(self) -> bool:
        return len(self) == self.orders[-1] + 1

    def coordinates(self, operator: Differential) -> list[tuple[int, Fraction]]:
        """Of one of the operators that it was made for."""
        numbers = self._numbers
        return [(numbers[index], Fraction(c)) for index, c in operator.terms if index in numbers]

    def _leibniz(self, stream: int) -> list[StreamPair]:
        """That stream of u v is the sum of weight × (left of u) × (right of v)."""
        pairs = []
        for index, coefficient in self.forms[stream].items():
            for left, ways in _divisors(index):
                right = combined(index, left, -1)
                if left in self._numbers and right in self._numbers:
                    weight = coefficient * ways
                    pairs.append(StreamPair(self._numbers[left], self._numbers[right], weight))
        return sorted(pairs)

    def _chain(self, stream: int) -> list[StreamPair]:
        """That stream of g(z) is the sum of weight × (left of z) × (right of g′(z)).

        Euler's operator E = Σ wᵢ xᵢ Dᵢ multiplies a stream by its order, and E g(z) = g′(z) E z.
        So `right` is always of a lower order. For a single monomial one column's term of E does
        as well, and leaves fewer pairs.
        """
        pivot = self._pivots[stream]
        counted = {column for index in self.forms[stream] for column, _ in index}
        if len(self.forms[stream]) == 1:
            counted = {min(pivot, key=lambda pair: pair[1])[0]}

        def order(index: MultiIndex) -> int:
            return _order(tuple(pair for pair in index if pair[0] in counted), self._weights)

        return [
            StreamPair(left, right, weight * order(self._pivots[left]) / order(pivot))
            for left, right, weight in self.leibniz(stream)
            if order(self._pivots[left])
        ]


def _order(index: MultiIndex, weights: Mapping[int, int]) -> int:
    return sum(weights.get(column, 1) * power for column, power in index)


def _smallest_closure(
    operators: Sequence[Differential],
) -> tuple[dict[int, int], dict[MultiIndex, _Form]]:
    """The weights of the columns, found one at a time, and the basis that they give."""

    def closure(weights: Mapping[int, int]) -> dict[MultiIndex, _Form]:
        return _closure([form for operator in operators for form in _forms(operator, weights)])

    weights: dict[int, int] = {}
    best = closure(weights)
    if len(best) > _MOST_TO_REWEIGH:
        return weights, best
    # A weight helps only if it raises a term of an operator to the order of another.
    trials = {
        (column, 1 + (order - order_of(index)) // power)
        for operator in operators
        for order in {order_of(index) for index, _ in operator.terms}
        for index, _ in operator.terms
        for column, power in index
        if order > order_of(index) and (order - order_of(index)) % power == 0
    }
    for column, weight in sorted(trials):
        with suppress(TooManyStreams):
            if len(basis := closure(weights | {column: weight})) < len(best):
                best, weights[column] = basis, weight
    return weights, best


def _forms(operator: Differential, weights: Mapping[int, int]) -> Iterable[_Form]:
    forms: dict[int, _Form] = {}
    for index, coefficient in operator.terms:
        forms.setdefault(_order(index, weights), {})[index] = Fraction(coefficient)
    return forms.values()


def _divisors(index: MultiIndex) -> Iterator[tuple[MultiIndex, int]]:
    """Each with its product of binomial coefficients."""
    for powers in product(*(range(power + 1) for _, power in index)):
        pairs = list(zip(index, powers, strict=True))
        divisor = tuple((column, k) for (column, _), k in pairs if k)
        yield divisor, prod(comb(power, k) for (_, power), k in pairs)


def _closure(forms: list[_Form]) -> dict[MultiIndex, _Form]:
    """A basis in reduced echelon form, by pivot. The arithmetic is exact."""
    basis: dict[MultiIndex, _Form] = {(): {(): Fraction(1)}}
    for form in forms:  # which grows
        rest = dict(form)
        for pivot in form.keys() & basis.keys():
            _subtract(rest, form[pivot], basis[pivot])
        if not rest:
            continue
        if len(basis) == MOST_STREAMS:
            raise TooManyStreams
        pivot = max(rest, key=lambda index: (abs(rest[index]), index))
        rest = {index: c / rest[pivot] for index, c in rest.items()}
        for other in basis.values():
            if pivot in other:
                _subtract(other, other[pivot], rest)
        basis[pivot] = rest
        forms += _derivatives(form)
    return basis


def _subtract(form: _Form, factor: Fraction, other: _Form) -> None:
    for index, coefficient in other.items():
        form[index] = form.get(index, 0) - factor * coefficient
        if not form[index]:
            del form[index]


def _derivatives(form: _Form) -> Iterable[_Form]:
    by_column: dict[int, _Form] = {}
    for index, coefficient in form.items():
        for column, power in index:
            lower = combined(index, ((column, 1),), -1)
            by_column.setdefault(column, {})[lower] = power * coefficient
    return by_column.values()
