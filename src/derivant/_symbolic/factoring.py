"""Writing a polynomial with few operations, by Horner's scheme in several variables."""

from collections import Counter
from collections.abc import Iterator, Mapping

from derivant._ir.terms import Term
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.polynomials import Atom, Monomial, Polynomial, WorkLimit

Scaled = tuple[float, Term | None]
"""A coefficient that has not been multiplied in yet, and a term. `None` is 1."""


def _common(p: Polynomial) -> dict[Atom, int]:
    monomials = iter(p)
    common = dict(next(monomials))
    for monomial in monomials:
        powers = dict(monomial)
        common = {atom: min(n, powers[atom]) for atom, n in common.items() if atom in powers}
    return common


def _divided(monomial: Monomial, by: Mapping[Atom, int]) -> Monomial:
    return tuple((atom, n - by.get(atom, 0)) for atom, n in monomial if n != by.get(atom, 0))


class HornerWriter:
    def __init__(
        self, builder: TermBuilder, atoms: Mapping[int, Term], dtype: str, work: WorkLimit
    ) -> None:
        self._builder, self._atoms, self._dtype, self._work = builder, atoms, dtype, work

    def forms(self, p: Polynomial) -> Iterator[Term]:
        """The shortest form, then ones that stay finite where an exponential has underflowed."""
        builder = self._builder
        if not p:
            yield builder.number(0, self._dtype)
            return
        common = _common(p).items()
        decay: dict[Atom, int] = {
            (number, inverse): power
            for (number, inverse), power in common
            if not inverse and self._atoms[number].op == "exp"
        }
        rest = self._whole(self._write({_divided(m, decay): c for m, c in p.items()}))
        factor = self._times(None, decay)
        if factor is None:
            yield rest
            return
        yield (product := builder.apply("mul", rest, factor))
        if builder.is_total(rest):
            yield builder.apply("mul", builder.apply("saturate", rest), factor)
        zero = builder.number(0, self._dtype)
        yield builder.apply("where", builder.apply("eq", factor, zero), zero, product)

    def _whole(self, scaled: Scaled) -> Term:
        c, term = scaled
        return (
            self._builder.number(c, self._dtype) if term is None else self._builder.times(c, term)
        )

    def _times(self, term: Term | None, powers: Mapping[Atom, int]) -> Term | None:
        builder = self._builder
        for number, inverse in sorted(powers, key=lambda atom: atom[::-1]):  # divisions come last
            atom, n = self._atoms[number], powers[number, inverse]
            if inverse and n == 1:
                term = builder.apply("div", term or builder.number(1, self._dtype), atom)
            else:
                factor = builder.apply("power", atom, attr=-n if inverse else n)
                term = factor if term is None else builder.apply("mul", term, factor)
        return term

    def _write(self, p: Polynomial) -> Scaled:
        self._work.spend(4 * len(p))
        if common := _common(p):
            c, term = self._write({_divided(monomial, common): c for monomial, c in p.items()})
            return c, self._times(term, common)
        parts, left = list[Scaled](), dict(p)
        while left:
            counts = Counter(atom for monomial in left for atom, _ in monomial)
            if not counts:
                parts.append((left.pop(()), None))
                continue
            self._work.spend(len(left))
            # The latest term is tried first: it tends to be the costliest, and the outermost.
            best = max(counts, key=lambda atom: (counts[atom], atom))
            group = {m: c for m, c in left.items() if any(atom == best for atom, _ in m)}
            left = {m: c for m, c in left.items() if m not in group}
            parts.append(self._write(group))
        return self._total(parts)

    def _total(self, parts: list[Scaled]) -> Scaled:
        """A coefficient that all parts have in common stays outside."""
        if len(parts) == 1:
            return parts[0]
        parts = sorted(parts, key=lambda part: part[0] < 0)
        sizes = {abs(c) for c, _ in parts}
        scale = sizes.pop() if len(sizes) == 1 and parts[0][0] else 1.0
        scale = -scale if parts[0][0] < 0 else scale
        total = self._whole((parts[0][0] / scale, parts[0][1]))
        for c, term in parts[1:]:
            addend = self._whole((abs(c / scale), term))
            total = self._builder.apply("add" if c / scale >= 0 else "sub", total, addend)
        return scale, total
