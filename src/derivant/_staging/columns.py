"""The derivatives that a function asks for, and its arithmetic on them, one column at a time.

A column is a vector over the points. Here a derivative is a term `partial`, whose argument is
differentiated and whose `attr` is the operator. Columns that nothing reads are dead code, and a
sum of derivatives of one term becomes one derivative.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from derivant._ir.differential import IDENTITY, D, Differential
from derivant._ir.functions import FUNCTIONS
from derivant._ir.specs import Spec
from derivant._ir.terms import NativeOp, Term, in_order, number_in, operation_of
from derivant._staging.rules import TracedRules, Unsuited
from derivant._symbolic.jets import Jets
from derivant._symbolic.points import leading_stride, strides_behind
from derivant._symbolic.streams import Streams
from derivant._symbolic.sums import Multiple, multiplied_out, total

MOST_COLUMNS = 128
_MOST_ADDENDS, _MOST_DERIVATIVES = 256, 20_000
MatrixOf = Callable[[NativeOp], Sequence[np.ndarray] | None]
"""Of a linear operation on points × entries: for each result, operands' entries × its entries."""


class Columns:
    def __init__(
        self, rules: TracedRules, count: int, moving: set[Term], matrix_of: MatrixOf
    ) -> None:
        """`moving` has the function's terms that depend on the variables."""
        self._rules, self._builder, self._count = rules, rules.builder, count
        self._moving, self._matrix_of = set(moving), matrix_of
        self._derivatives = 0
        self.of: dict[Term, list[Term]] = {}
        """The function's terms that have been taken apart."""

    def has_points(self, term: Term) -> bool:
        return term.spec.shape[:1] == (self._count,) and 0 < leading_stride(term) <= MOST_COLUMNS

    def columns(self, term: Term) -> list[Term]:
        if term in self.of:
            return self.of[term]
        if (number := number_in(term)) is not None:
            return [self._vector(self._builder.number(number, term.spec.dtype))] * leading_stride(
                term
            )
        columns = self._rules.columns(term, self._count)
        if term in self._moving:
            self._moving.update(columns)
        return columns

    def _vector(self, term: Term) -> Term:
        return self._builder.fit(term, Spec((self._count,), term.spec.dtype))

    def follow(self, term: Term) -> None:
        """Takes it apart too, if it is simple arithmetic on what has been."""
        operands = operation_of(term).args
        if not any(x in self.of for x in operands) or not self.has_points(term):
            return
        if term.op in ("reshape", "alias"):
            self.of[term] = self.of[term.args[0]]
        elif term.op == "pick":
            self._follow_linear(term)
        elif term.op in FUNCTIONS or term.op in ("stop", "broadcast"):
            self._follow_elementwise(term)

    def _follow_elementwise(self, term: Term) -> None:
        builder, shape, parts = self._builder, term.spec.shape, []
        known = [x for x in term.args if x in self.of]
        if any(len(x.spec.shape) != len(shape) for x in known):
            return
        if leading_stride(term) > max(map(leading_stride, known)):
            return  # a derivative spread over a wide array is better left whole
        for x in term.args:
            if x.spec.size == 1:
                parts.append([self._rules.reshaped(x)] * leading_stride(term))
                if x in self._moving:
                    return
            elif len(x.spec.shape) == len(shape) and self.has_points(x):
                places = np.arange(leading_stride(x)).reshape(x.spec.shape[1:])
                columns = self.columns(x)
                parts.append([columns[i] for i in np.broadcast_to(places, shape[1:]).flat])
            elif x in self._moving:
                return
            else:
                parts.append(self.columns(builder.fit(x, Spec(shape, x.spec.dtype))))
        spec = Spec((self._count,), term.spec.dtype)
        made = (builder.make(term.op, args, spec, term.attr) for args in zip(*parts, strict=True))
        self.of[term] = list(map(self.merged, made))

    def _follow_linear(self, term: Term) -> None:
        """Slices, stacks and sums of columns. What one does is read off its matrix."""
        call = term.args[0]
        native, facts = call.attr, call.attr.facts
        if not (facts.moves or facts.sums) or native.linear != (tuple(range(len(call.args))),):
            return
        arrays = [*(x.spec for x in call.args), *native.specs]
        strides = [spec.size // self._count for spec in arrays]
        is_plain = all(map(self.has_points, call.args)) and len({x.dtype for x in arrays}) == 1
        if not is_plain or strides_behind(term, leading_stride(term), self._count) != strides:
            return
        if (matrices := self._matrix_of(native)) is not None:
            columns = [column for x in call.args for column in self.columns(x)]
            self.of[term] = [
                self.combination([(columns[i], row[i]) for i in np.flatnonzero(row)], term)
                for row in matrices[term.attr].T
            ]

    def combination(self, parts: Sequence[tuple[Term, float]], like: Term) -> Term:
        return self.merged(self._sum(parts, like))

    def _sum(self, parts: Sequence[tuple[Term, float]], like: Term) -> Term:
        builder = self._builder
        result = total(builder, (Multiple(term, Fraction(float(c))) for term, c in parts))
        zero = builder.number(0, like.spec.dtype)
        return self._vector(multiplied_out(builder, result) if result else zero)

    def partial(self, term: Term, operator: Differential) -> Term:
        if term.op == "partial":
            term, operator = term.args[0], term.attr * operator
        if operator == IDENTITY:
            return term
        return self._builder.make("partial", [term], term.spec, operator)

    def derivative(self, column: Term, along: int) -> Term:
        """By the chain rule, down to the derivatives and the function's own terms."""

        def is_leaf(term: Term) -> bool:
            return term.op == "partial" or term in self._moving

        self._derivatives += 1
        if self._derivatives > _MOST_DERIVATIVES:
            raise Unsuited(f"it takes more than {_MOST_DERIVATIVES:,} derivatives of columns")
        if is_leaf(column):
            return self.partial(column, D(along))
        leaves = filter(is_leaf, in_order([column], lambda term: not is_leaf(term)))
        seeds = {leaf: {1: self.partial(leaf, D(along))} for leaf in leaves}
        jets = Jets(self._builder, _FIRST_ORDER, seeds, self._rules)
        return self.merged(jets.derivative(column, D(0)))

    def applied(self, column: Term, operator: Differential) -> Term:
        parts = []
        for index, coefficient in operator.terms:
            term = column
            for along, power in index:
                for _ in range(power):
                    term = self.derivative(term, along)
            parts.append((term, coefficient))
        return self.combination(parts, column)

    def merged(self, column: Term) -> Term:
        """With the derivatives of one term, times one factor, added up in their operators."""
        if column.op not in ("add", "sub"):
            return column
        groups: dict[tuple[Term | None, Term], list[Differential]] = {}
        parts = []
        for term, coefficient in _linear_parts(column):
            factor, derivative = _factored(term)
            if derivative is None:
                parts.append((term, coefficient))
            else:
                key = factor, derivative.args[0]
                groups.setdefault(key, []).append(coefficient * derivative.attr)
        if all(len(operators) == 1 for operators in groups.values()):
            return column
        for (factor, base), operators in groups.items():
            term = self.partial(
                base, Differential(x for operator in operators for x in operator.terms)
            )
            parts.append((term if factor is None else self._builder.apply("mul", factor, term), 1))
        return self._sum(parts, column)


_FIRST_ORDER = Streams([D(0)])


def _linear_parts(column: Term) -> list[tuple[Term, float]]:
    addends, pending = [], [(column, 1.0)]
    for position, (term, c) in enumerate(pending):
        x, y = (term.args[0], term.args[-1]) if term.args else (term, term)
        if position > _MOST_ADDENDS:
            addends.append((term, c))
        elif term.op in ("add", "sub"):
            pending += [(x, c), (y, c if term.op == "add" else -c)]
        elif term.op == "neg":
            pending.append((x, -c))
        elif term.op == "mul" and _is_moderate(x):
            pending.append((y, c * x.attr))
        elif term.op == "div" and _is_moderate(y):
            pending.append((x, c / y.attr))
        else:
            addends.append((term, c))
    return addends


def _is_moderate(term: Term) -> bool:
    """A coefficient of an operator is applied inside the network, where it must not overflow."""
    return term.op == "number" and isinstance(term.attr, float) and 1e-8 <= abs(term.attr) <= 1e8


def _factored(term: Term) -> tuple[Term | None, Term | None]:
    """As a factor, if it has one, and a derivative, if it has one."""
    if term.op == "partial":
        return None, term
    if term.op == "mul":
        x, y = term.args
        if (x.op == "partial") != (y.op == "partial"):
            return (y, x) if x.op == "partial" else (x, y)
    return None, None
