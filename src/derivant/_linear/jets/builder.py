"""The vocabulary in which a back end spells its operations to second order."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, complex_dtype, is_complex, is_inexact
from derivant._linear import constants
from derivant._linear.builder import Linear, Operand, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.steps import Axes, Native, Pair, SecondDerivative, Use


class Jet(NamedTuple):
    """A value that depends on x. Its two derivatives go through the same linear steps."""

    value: Constant
    tangent: Linear
    """The derivative along any one direction."""
    laplacian: Linear | None = None
    """The second derivatives, summed over the directions. `None` is zero."""

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return self.value.dtype


JetOperand: TypeAlias = Jet | Constant
ClosedForm: TypeAlias = Callable[[Array, Array], Array]
"""A derivative of y = f(x), from x and y."""

_CLOSED_FORMS: dict[str, tuple[ClosedForm, ClosedForm]] = {
    "tanh": (lambda x, y: (1 - y) * (1 + y), lambda x, y: (y - 1) * (1 + y) * (2 * y)),
    "logistic": (lambda x, y: y * (1 - y), lambda x, y: y * (1 - y) * (1 - 2 * y)),
    "exp": (lambda x, y: y, lambda x, y: y),
    "sqrt": (lambda x, y: 0.5 / y, lambda x, y: -0.25 / y / x),
}
"""The first and second derivatives. These save running the function again.

Every other function is differentiated by the framework.
"""


def value_of(term: JetOperand) -> Constant:
    return term.value if isinstance(term, Jet) else term


class JetBuilder(ProgramBuilder):
    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.drops = self.unbounded = False
        """Whether the current node may drop entries, and whether its slope may be infinite."""
        self._pairs: dict[tuple[int, int], Linear] = {}

    def dtype_for(self, *operands: Operand) -> str:
        """Jets only run forwards, so unlike a Jacobian's program they may have complex weights."""
        scales = [x.scale for x in operands if isinstance(x, Linear) and x.scale is not None]
        if any(is_complex(x.dtype) for x in (*operands, *scales)):
            return complex_dtype(self.dtype)
        return self.dtype

    def pointwise(self, function: Callable[..., Array], *args: Constant) -> Constant:
        dtype = self.dtype_for(*args)
        cast = [self.working(x, dtype) if is_inexact(x.dtype) else x for x in args]
        return constants.pointwise(function, dtype, *cast)

    def as_complex(self, x: Linear) -> Linear:
        """Only its scale is complex, so that its pairs are still taken in real numbers."""
        if is_complex(x.dtype):
            return x
        return self.elementwise(lambda a: a, [replace(x, dtype=complex_dtype(self.dtype))], x.shape)

    def total(self, *terms: Linear | None) -> Linear | None:
        present = [term for term in terms if term is not None]
        return self.add(*present) if present else None

    def pair(self, a: Linear, left: Labels, b: Linear, right: Labels, after: Labels) -> Linear:
        """An einsum of two tangents, summed over the directions."""
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        return self._emit(Pair, [a, b], tuple(sizes[label] for label in after), left, right, after)

    def square(self, a: Linear, b: Linear) -> Linear:
        """The elementwise `pair` of tangents of one shape. Any chain of activations shares one."""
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

        def applied_to(parts: Sequence[Linear | None]) -> Sequence[Linear | None]:
            if not any(parts):
                return [None] * len(results)
            operands: list[Operand] = []
            for position, (term, part) in enumerate(zip(terms, parts, strict=True)):
                value = value_of(term)
                absent = constants.filled(value.spec, 0) if position in group else value
                operands.append(part or absent)
            return apply(operands)

        tangents = applied_to([x.tangent if isinstance(x, Jet) else None for x in terms])
        laplacians = applied_to([x.laplacian if isinstance(x, Jet) else None for x in terms])
        return [
            Jet(y, tangent, laplacian) if tangent else None
            for y, tangent, laplacian in zip(results, tangents, laplacians, strict=True)
        ]

    def mapped(self, x: Jet, step: Callable[[Linear], Linear], result: Constant) -> Jet:
        return Jet(result, step(x.tangent), x.laplacian and step(x.laplacian))

    def plus(self, terms: Sequence[tuple[JetOperand, Constant | float]], result: Constant) -> Jet:
        """A sum of terms with factors, broadcast to the shape of `result`."""

        def part(x: Linear | None, factor: Constant | float) -> Linear | None:
            zero = factor.zero if isinstance(factor, Constant) else factor == 0
            return (
                None if x is None or zero else self.times(self.broadcast(x, result.shape), factor)
            )

        jets = [(x, factor) for x, factor in terms if isinstance(x, Jet)]
        tangent = self.total(*(part(x.tangent, factor) for x, factor in jets))
        laplacian = self.total(*(part(x.laplacian, factor) for x, factor in jets))
        return Jet(result, tangent or self.zero(result.spec), laplacian)

    def with_curvature(self, y: Jet, a: Jet, b: Jet, factor: Constant | float) -> Jet:
        """`y`, with an elementwise product of two tangents added to its second derivative."""
        tangents = (self.broadcast(x.tangent, y.shape if a is not b else a.shape) for x in (a, b))
        curvature = self.times(self.broadcast(self.square(*tangents), y.shape), factor)
        return y._replace(laplacian=self.total(y.laplacian, curvature))

    def multiply(self, a: Jet, b: Jet, result: Constant) -> Jet:
        return self.with_curvature(self.plus([(a, b.value), (b, a.value)], result), a, b, 2)

    def unary(self, x: Jet, first: Constant, second: Constant, result: Constant) -> Jet:
        return self.with_curvature(self.plus([(x, first)], result), x, x, second)

    def function(
        self,
        name: str,
        function: Callable[..., Array],
        terms: Sequence[JetOperand],
        result: Constant,
        *,
        flat: bool = False,
    ) -> Jet:
        """Any real or holomorphic elementwise function, `flat` if linear piece by piece."""
        dtype = self.dtype_for(result)
        values = [
            self.working(x, dtype) if is_inexact(x.dtype) else x for x in map(value_of, terms)
        ]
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
                return _partial_derivative(
                    xp, function, positions, *(xp.broadcast(x, shape) for x in args)
                )

            return self.pointwise(compute, *values)

        y = self.plus([(x, derivative(i)) for i, x in jets.items()], result)
        for i, j in () if flat else combinations_with_replacement(jets, 2):
            second = derivative(i, j)
            second = second if i == j else self.pointwise(lambda xp, s: 2 * s, second)
            y = self.with_curvature(y, jets[i], jets[j], second)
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
        tangents, laplacians = [], []
        for x, before, weight, labels in sides:
            if isinstance(x, Jet) and not weight.zero:
                tangents.append(self.einsum(x.tangent, before, weight, labels, after))
                laplacians.append(
                    x.laplacian and self.einsum(x.laplacian, before, weight, labels, after)
                )
        if isinstance(a, Jet) and isinstance(b, Jet):
            laplacians.append(self.times(self.pair(a.tangent, left, b.tangent, right, after), 2))
        return Jet(result, self.total(*tangents) or self.zero(result.spec), self.total(*laplacians))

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
            sources = list(map(self.source, outputs))
            labelled = None
            if axes is not None:
                labelled = Axes(
                    tuple(axes[i] for i, _ in moved),
                    tuple(axes[: len(terms)]),
                    tuple(axes[len(terms) + i] for i in kept),
                )
            self.steps.append(
                kind(
                    tuple(inputs),
                    tuple(y.root for y in sources),
                    self.origin,
                    call,
                    tuple(Use(value_of(x)) for x in terms),
                    tuple(jets[i].value.dtype for i, _ in moved),
                    tuple(spec.dtype for spec in outputs),
                    labelled,
                    work=20.0 * len(orders),
                    scratch=4.0 * len(orders),
                )
            )
            return sources

        tangents = {i: x.tangent for i, x in jets.items()}
        laplacians = {i: x.laplacian for i, x in jets.items() if x.laplacian}
        parts = [step(Native, laplacians)] if laplacians else []
        parts += [] if flat else [step(SecondDerivative, tangents, tangents)]
        expanded = {
            i: Jet(results[i], tangent, self.total(*laplacian))
            for i, tangent, *laplacian in zip(kept, step(Native, tangents), *parts, strict=True)
        }
        return [expanded.get(i) for i in range(len(results))]


def _partial_derivative(
    xp: Any, function: Callable[..., Array], positions: Sequence[int], *args: Array
) -> Array:
    if not positions:
        return function(*args)
    return xp.slope(
        lambda *xs: _partial_derivative(xp, function, positions[:-1], *xs), args, positions[-1]
    )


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
