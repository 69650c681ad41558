"""Sums of products, written with few passes over their arrays.

Leibniz's rule is full of small coefficients, and to multiply an array by one costs as much as any
other product. So a coefficient stays beside its term for as long as it can.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

from derivant._ir.terms import Term
from derivant._symbolic.builder import TermBuilder

ONE = Fraction(1)


class Multiple(NamedTuple):
    term: Term
    factor: Fraction = ONE

    def times(self, factor: Fraction | int) -> "Multiple":
        return Multiple(self.term, self.factor * factor)


def multiplied_out(builder: TermBuilder, multiple: Multiple) -> Term:
    term, factor = multiple
    return term if factor == 1 else builder.times(float(factor), term)


def _is_dyadic(number: Fraction) -> bool:
    """Whether it needs no rounding, as a third would."""
    return number.denominator.bit_count() == 1


def total(builder: TermBuilder, parts: Iterable[Multiple | None]) -> Multiple | None:
    """Terms with one coefficient are added first. `None` is zero by structure."""
    groups = _by_size(parts)
    if not groups:
        return None
    scale, sums = _scale(sorted(groups)), []
    for size, group in groups.items():
        term, sign = _signed_sum(builder, group)
        sums.append(Multiple(multiplied_out(builder, Multiple(term, size / scale)), sign))
    return _signed_sum(builder, sums).times(scale)


def _by_size(parts: Iterable[Multiple | None]) -> dict[Fraction, list[Multiple]]:
    factors: dict[Term, Fraction] = {}
    for term, factor in filter(None, parts):
        factors[term] = factors.get(term, 0) + factor
    groups: dict[Fraction, list[Multiple]] = {}
    for term, factor in factors.items():
        if factor:
            groups.setdefault(abs(factor), []).append(Multiple(term, factor))
    return groups


def _scale(sizes: Sequence[Fraction]) -> Fraction:
    """The first by which all the others can be divided without rounding."""
    return next((size for size in sizes if all(_is_dyadic(other / size) for other in sizes)), ONE)


def _signed_sum(builder: TermBuilder, parts: list[Multiple]) -> Multiple:
    """Only the signs of the factors count."""
    added = [term for term, factor in parts if factor > 0]
    taken = [term for term, factor in parts if factor < 0]
    if not added:
        return Multiple(reduce(partial(builder.apply, "add"), taken), -ONE)
    positive = reduce(partial(builder.apply, "add"), added)
    return Multiple(reduce(partial(builder.apply, "sub"), taken, positive))


def total_of_products(
    builder: TermBuilder,
    pairs: Iterable[tuple[Multiple, Multiple]],
    product: Callable[[Term, Term], Term] | None = None,
) -> Multiple | None:
    """`product` is bilinear, and elementwise by default. A shared operand is factored out."""
    factors: dict[tuple[Term, Term], Fraction] = {}
    for (left, a), (right, b) in pairs:
        key = (right, left) if product is None and (right, left) in factors else (left, right)
        factors[key] = factors.get(key, 0) + a * b
    multiply = product or partial(builder.apply, "mul")
    lefts, rights = (Counter(key[side] for key in factors) for side in range(2))
    groups: dict[tuple[bool, Term], list[Multiple]] = {}
    for (left, right), factor in factors.items():
        if lefts[left] >= rights[right]:
            groups.setdefault((True, left), []).append(Multiple(right, factor))
        else:
            groups.setdefault((False, right), []).append(Multiple(left, factor))
    parts = []
    for (is_left, shared), others in groups.items():
        if other := total(builder, others):
            term = multiply(shared, other.term) if is_left else multiply(other.term, shared)
            parts.append(Multiple(term, other.factor))
    return total(builder, parts)


def combination(
    builder: TermBuilder, pairs: Sequence[tuple[Multiple, Multiple]]
) -> Multiple | None:
    """A sum of elementwise products, whose left operands other sums have too.

    So the coefficients go to those, where they are multiplied in once for all the sums, and where
    they can take the signs. If a right operand is the same at all points, it is cheaper still.
    """
    if not pairs:
        return None
    factors = [left.factor * right.factor for left, right in pairs]
    scale = factors[0] if _scale(list(map(abs, factors))) == abs(factors[0]) else ONE
    products = []
    for ((left, _), (right, _)), factor in zip(pairs, factors, strict=True):
        if right.op == "broadcast":
            right = multiplied_out(builder, Multiple(right, factor / scale))
        else:
            left = multiplied_out(builder, Multiple(left, factor / scale))
        products.append(builder.apply("mul", left, right))
    return Multiple(reduce(partial(builder.apply, "add"), products), scale)
