"""The vocabulary in which a back end spells its operations to second order."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, is_inexact, is_real
from derivant._linear import constants
from derivant._linear.builder import Linear, Operand, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.steps import Axes, Curve, Native, Pair, Use


class Jet(NamedTuple):
    """A value that depends on x. Its two derivatives go through the same linear steps."""

    value: Constant
    slope: Linear
    """The derivative along any one direction."""
    bend: Linear | None = None
    """The second derivatives, summed over the directions. `None` is zero."""

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return self.value.dtype


JetOperand: TypeAlias = Jet | Constant
Curvature: TypeAlias = Callable[[Array, Array], Array]
"""A derivative of y = f(x), from x and y."""

_CLOSED_FORMS: dict[str, tuple[Curvature, Curvature]] = {
    "tanh": (lambda x, y: (1 - y) * (1 + y), lambda x, y: (y - 1) * (1 + y) * (2 * y)),
    "logistic": (lambda x, y: y * (1 - y), lambda x, y: y * (1 - y) * (1 - 2 * y)),
    "exp": (lambda x, y: y, lambda x, y: y),
    "sqrt": (lambda x, y: 0.5 / y, lambda x, y: -0.25 / y / x),
}
"""These save running the function again. Every other is differentiated by the framework."""


def value_of(term: JetOperand) -> Constant:
    return term.value if isinstance(term, Jet) else term


class JetBuilder(ProgramBuilder):
    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.drops = self.unbounded = False
        """Whether the current node may drop entries, and whether its slope may be infinite."""
        self._pairs: dict[tuple[int, int], Linear] = {}

    def pointwise(self, function: Callable[..., Array], *args: Constant) -> Constant:
        cast = [self.working(x) if is_real(x.dtype) else x for x in args]
        return constants.pointwise(function, self.dtype, *cast)

    def total(self, *terms: Linear | None) -> Linear | None:
        present = [term for term in terms if term is not None]
        return self.add(*present) if present else None

    def pair(self, a: Linear, left: Labels, b: Linear, right: Labels, after: Labels) -> Linear:
        """An einsum of two slopes, summed over the directions."""
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        return self._emit(Pair, [a, b], tuple(sizes[label] for label in after), left, right, after)

    def square(self, a: Linear, b: Linear) -> Linear:
        """The elementwise `pair` of slopes of one shape. Any chain of activations shares one."""
        key, axes = (min(a.root, b.root), max(a.root, b.root)), tuple(range(len(a.shape)))
        if key not in self._pairs:
            plain = [replace(x, scale=None, singular=False) for x in (a, b)]
            self._pairs[key] = self.pair(plain[0], axes, plain[1], axes, axes)
        result = self._pairs[key]
        for scale in a.scale, b.scale:
            result = result if scale is None else self.times(result, scale)
        return result

    def linear(
        self,
        apply: Callable[[list[Operand]], Sequence[Linear | None]],
        terms: Sequence[JetOperand],
        group: Collection[int],
        results: Sequence[Constant],
    ) -> list[Jet | None]:
        """An operation that is linear in the terms at `group` together, the others fixed."""

        def of(part: Callable[[Jet], Linear | None]) -> Sequence[Linear | None]:
            parts = [part(x) if isinstance(x, Jet) else None for x in terms]
            if not any(parts):
                return [None] * len(results)
            return apply(
                [
                    found or (constants.filled(value_of(x).spec, 0) if i in group else value_of(x))
                    for i, (x, found) in enumerate(zip(terms, parts, strict=True))
                ]
            )

        found = zip(results, of(lambda x: x.slope), of(lambda x: x.bend), strict=True)
        return [Jet(y, slope, bend) if slope else None for y, slope, bend in found]

    def mapped(self, x: Jet, step: Callable[[Linear], Linear], result: Constant) -> Jet:
        return Jet(result, step(x.slope), x.bend and step(x.bend))

    def plus(self, terms: Sequence[tuple[JetOperand, Constant | float]], result: Constant) -> Jet:
        """A sum of terms with factors, broadcast to the shape of `result`."""

        def part(x: Linear | None, factor: Constant | float) -> Linear | None:
            zero = factor.zero if isinstance(factor, Constant) else factor == 0
            return (
                None if x is None or zero else self.times(self.broadcast(x, result.shape), factor)
            )

        jets = [(x, factor) for x, factor in terms if isinstance(x, Jet)]
        slope = self.total(*(part(x.slope, factor) for x, factor in jets))
        bend = self.total(*(part(x.bend, factor) for x, factor in jets))
        return Jet(result, slope or self.zero(result.spec), bend)

    def bent(self, y: Jet, a: Jet, b: Jet, factor: Constant | float) -> Jet:
        """`y`, with an elementwise product of two slopes added to its second derivative."""
        slopes = (self.broadcast(x.slope, y.shape if a is not b else a.shape) for x in (a, b))
        curvature = self.times(self.broadcast(self.square(*slopes), y.shape), factor)
        return y._replace(bend=self.total(y.bend, curvature))

    def multiply(self, a: Jet, b: Jet, result: Constant) -> Jet:
        return self.bent(self.plus([(a, b.value), (b, a.value)], result), a, b, 2)

    def unary(self, x: Jet, first: Constant, second: Constant, result: Constant) -> Jet:
        return self.bent(self.plus([(x, first)], result), x, x, second)

    def function(
        self,
        name: str,
        function: Callable[..., Array],
        terms: Sequence[JetOperand],
        result: Constant,
        *,
        flat: bool = False,
    ) -> Jet:
        """Any real elementwise function. It is `flat` if it is linear piece by piece."""
        values = list(map(value_of, terms))
        jets = {i: x for i, x in enumerate(terms) if isinstance(x, Jet)}
        if name in _CLOSED_FORMS:
            first, second = (
                self.pointwise(lambda xp, x, y, form=form: form(x, y), values[0], result)
                for form in _CLOSED_FORMS[name]
            )
            return self.unary(jets[0], first, second, result)

        def derivative(*positions: int) -> Constant:
            def compute(xp: Any, *args: Array) -> Array:
                shape = np.broadcast_shapes(*(tuple(x.shape) for x in args))
                return _slope(xp, function, positions, *(xp.broadcast(x, shape) for x in args))

            return self.pointwise(compute, *values)

        y = self.plus([(x, derivative(i)) for i, x in jets.items()], result)
        for i, j in () if flat else combinations_with_replacement(jets, 2):
            second = derivative(i, j)
            second = second if i == j else self.pointwise(lambda xp, s: 2 * s, second)
            y = self.bent(y, jets[i], jets[j], second)
        return y

    def contract(
        self,
        a: JetOperand,
        left: Labels,
        b: JetOperand,
        right: Labels,
        after: Labels,
        result: Constant,
    ) -> Jet:
        sides = [(a, left, value_of(b), right), (b, right, value_of(a), left)]
        slopes, bends = [], []
        for x, before, weight, labels in sides:
            if isinstance(x, Jet) and not weight.zero:
                slopes.append(self.einsum(x.slope, before, weight, labels, after))
                bends.append(x.bend and self.einsum(x.bend, before, weight, labels, after))
        if isinstance(a, Jet) and isinstance(b, Jet):
            bends.append(self.times(self.pair(a.slope, left, b.slope, right, after), 2))
        return Jet(result, self.total(*slopes) or self.zero(result.spec), self.total(*bends))

    def opaque(
        self,
        op: Callable[..., Sequence[Array]],
        terms: Sequence[JetOperand],
        results: Sequence[Constant],
        axes: Sequence[Labels] | None = None,
        *,
        flat: bool = False,
    ) -> list[Jet | None]:
        """Any operation, differentiated by the framework. `axes` is as for `native`."""
        jets = {i: x for i, x in enumerate(terms) if isinstance(x, Jet)}
        kept = [i for i, y in enumerate(results) if is_inexact(y.dtype)]

        def step(kind: type[Native], *orders: dict[int, Linear]) -> list[Linear]:
            def call(
                xp: Any, inputs: Sequence[Array], point: Sequence[Array], shapes: Sequence[Shape]
            ) -> Sequence[Array]:
                given = iter(inputs)
                tangents = [{i: next(given) for i in order} for order in orders]
                return _pushed(xp, lambda *xs: [op(*xs)[i] for i in kept], tangents, *point)

            moved = [(i, x) for order in orders for i, x in order.items()]
            inputs, outputs = [self.value(x) for _, x in moved], [results[i].spec for i in kept]
            found = list(map(self.source, outputs))
            labelled = (
                None
                if axes is None
                else Axes(
                    tuple(axes[i] for i, _ in moved),
                    tuple(axes[: len(terms)]),
                    tuple(axes[len(terms) + i] for i in kept),
                )
            )
            self.steps.append(
                kind(
                    *(tuple(inputs), tuple(y.root for y in found), self.origin, call),
                    tuple(Use(value_of(x)) for x in terms),
                    tuple(jets[i].value.dtype for i, _ in moved),
                    tuple(spec.dtype for spec in outputs),
                    labelled,
                    work=20.0 * len(orders),
                    scratch=4.0 * len(orders),
                )
            )
            return found

        slopes = {i: x.slope for i, x in jets.items()}
        bends = {i: x.bend for i, x in jets.items() if x.bend}
        parts = [step(Native, bends)] if bends else []
        parts += [] if flat else [step(Curve, slopes, slopes)]
        found = {
            i: Jet(results[i], slope, self.total(*bend))
            for i, slope, *bend in zip(kept, step(Native, slopes), *parts, strict=True)
        }
        return [found.get(i) for i in range(len(results))]


def _slope(
    xp: Any, function: Callable[..., Array], positions: Sequence[int], *args: Array
) -> Array:
    if not positions:
        return function(*args)
    return xp.slope(lambda *xs: _slope(xp, function, positions[:-1], *xs), args, positions[-1])


def _pushed(
    xp: Any,
    function: Callable[..., Sequence[Array]],
    tangents: Sequence[dict[int, Array]],
    *point: Array,
) -> Sequence[Array]:
    """The derivative along each of `tangents` in turn."""
    if not tangents:
        return function(*point)
    moved = tangents[-1]

    def inner(*values: Array) -> Sequence[Array]:
        given = dict(zip(moved, values, strict=True))
        return _pushed(xp, function, tangents[:-1], *(given.get(i, x) for i, x in enumerate(point)))

    return xp.push(inner, [point[i] for i in moved], list(moved.values()))
