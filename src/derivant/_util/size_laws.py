"""How a number in a trace follows from the sizes of the inputs, found from three or more traces."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations, combinations_with_replacement
from math import isclose, isfinite
from typing import Any, NamedTuple

Dims = tuple[int, ...]
"""The size of every axis of every input, in one row."""
FEWEST_SAMPLES = 3
"""Two fix a line, and the third tests it."""
_ROUNDING = 4e-7
"""A number may have been rounded to float32, and then multiplied by another."""


class Measure(NamedTuple):
    """A size, or the sum or product of two, where the last may be less by one."""

    first: int
    second: int | None = None
    is_sum: bool = False
    less: int = 0

    def __call__(self, dims: Any) -> Any:
        if self.second is None:
            return dims[self.first] - self.less
        other = dims[self.second] - self.less
        return dims[self.first] + other if self.is_sum else dims[self.first] * other


class WholeLaw(NamedTuple):
    """(slope × measure + offset) / divisor, where that is a whole number."""

    measure: Measure
    slope: int
    offset: int
    divisor: int
    is_float: bool

    def __call__(self, dims: Any) -> Any:
        value = (self.slope * self.measure(dims) + self.offset) // self.divisor
        return value * 1.0 if self.is_float else value

    def applies(self, dims: Dims) -> bool:
        return not (self.slope * self.measure(dims) + self.offset) % self.divisor


class RealLaw(NamedTuple):
    """factor × measure, or factor / measure. With an offset, a curve could pass for a line."""

    measure: Measure
    factor: float
    divides: bool

    def __call__(self, dims: Any) -> Any:
        return (
            self.factor / self.measure(dims) if self.divides else self.factor * self.measure(dims)
        )

    def applies(self, dims: Dims) -> bool:
        return True


Law = WholeLaw | RealLaw


def agree(first: Any, second: Any, rounding: float = _ROUNDING) -> bool:
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return isclose(first, second, rel_tol=rounding)


class SizeSamples:
    """The sizes of some traces. Axes that were equal in all of them are taken for one."""

    def __init__(self, rows: Sequence[Dims]) -> None:
        self.rows = rows
        firsts: dict[Dims, int] = {}
        self._fixed: list[tuple[int, int]] = []
        self._tied: list[tuple[int, int]] = []
        for axis, column in enumerate(zip(*rows, strict=True)):
            if len(set(column)) == 1:
                self._fixed.append((axis, column[0]))
            elif firsts.setdefault(column, axis) != axis:
                self._tied.append((axis, firsts[column]))
        self.axes = list(firsts.values())
        """One for each size that varies."""
        self.suffice = bool(firsts) and all(len(set(c)) >= FEWEST_SAMPLES for c in firsts)

    def cover(self, dims: Dims) -> bool:
        """Sizes of 0 and 1 have rules of their own, as in broadcasting."""
        return (
            all(dims[axis] == size for axis, size in self._fixed)
            and all(dims[axis] == dims[other] for axis, other in self._tied)
            and all(dims[axis] > 1 for axis in self.axes)
        )

    def laws(self, values: Sequence[Any], rounding: float = _ROUNDING) -> list[Law]:
        """All that give these values. Sizes at which they differ need a trace of their own."""
        if not all(type(x) in (int, float) and isfinite(x) for x in values):
            return []
        laws: list[Law] = []
        for measure in self._measures():
            measured = [measure(row) for row in self.rows]
            if len(set(measured)) < FEWEST_SAMPLES or 0 in measured:
                continue
            if all(x == int(x) for x in values):
                laws += _whole_laws(measure, measured, values)
            else:
                laws += _real_laws(measure, measured, values, rounding)
        return laws

    def _measures(self) -> Iterator[Measure]:
        for less in 0, 1:
            yield from (Measure(axis, less=less) for axis in self.axes)
            for first, second in combinations_with_replacement(self.axes, 2):
                yield Measure(first, second, less=less)
        yield from (Measure(*pair, is_sum=True) for pair in combinations(self.axes, 2))


def _whole_laws(measure: Measure, measured: Sequence[int], values: Sequence[Any]) -> list[Law]:
    other = next(i for i, m in enumerate(measured) if m != measured[0])
    slope = Fraction(int(values[other]) - int(values[0]), measured[other] - measured[0])
    offset = int(values[0]) - slope * measured[0]
    if any(slope * m + offset != value for m, value in zip(measured, values, strict=True)):
        return []
    divisor, is_float = slope.denominator, isinstance(values[0], float)
    return [WholeLaw(measure, slope.numerator, int(offset * divisor), divisor, is_float)]


def _real_laws(
    measure: Measure, measured: Sequence[int], values: Sequence[Any], rounding: float
) -> list[Law]:
    laws: list[Law] = []
    for divides in False, True:
        factors = [x * m if divides else x / m for x, m in zip(values, measured, strict=True)]
        if all(agree(factor, factors[0], rounding) for factor in factors):
            laws.append(RealLaw(measure, factors[-1], divides))
    return laws


def consensus(laws: Sequence[Law], dims: Dims) -> Any | None:
    """The value that all the laws give, if they agree."""
    value = laws[0](dims)
    return value if all(law.applies(dims) and agree(law(dims), value) for law in laws) else None
