"""Taylor mode: all derivatives of each term in one scalar input, each made once.

Linear operations pass derivatives through, and products follow Leibniz's rule. Anything else needs
only its first derivative as terms, since the k-th derivative is the (k - 1)-th of that.
"""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from functools import reduce
from math import comb, pi, sqrt

from derivant._ir.specs import is_inexact
from derivant._ir.terms import LEAVES, Term, next_id, number_in
from derivant._symbolic.builder import TermBuilder

TermOrZero = Term | None
"""`None` is zero by structure."""
Demand = tuple[Term, int, bool]
"""A term, an order, and whether to go by the term's own operation even if it is a derivative."""
Coroutine = Generator[Demand, TermOrZero, TermOrZero]
Push = Callable[[Term, Sequence[TermOrZero]], Sequence[TermOrZero]]
"""The framework's first derivative of an operation's results, given those of its arguments."""

_LINEAR = ("neg", "reshape", "transpose", "broadcast")
_SUMS_OPENED = 32


def _one_minus(builder: TermBuilder, x: Term) -> Term:
    return builder.apply("sub", builder.number(1, x.spec.dtype), x)


def _one_plus(builder: TermBuilder, x: Term) -> Term:
    return builder.apply("add", builder.number(1, x.spec.dtype), x)


def _gaussian(builder: TermBuilder, x: Term, sign: int) -> Term:
    return builder.times(
        sign * 2 / sqrt(pi), builder.apply("exp", builder.apply("neg", builder.apply("mul", x, x)))
    )


_FACTORS: dict[str, Callable[[TermBuilder, Term, Term], Term]] = {
    "exp": lambda builder, x, y: y,
    "expm1": lambda builder, x, y: builder.apply("exp", x),
    "sin": lambda builder, x, y: builder.apply("cos", x),
    "cos": lambda builder, x, y: builder.apply("neg", builder.apply("sin", x)),
    "tan": lambda builder, x, y: _one_plus(builder, builder.apply("mul", y, y)),
    "sinh": lambda builder, x, y: builder.apply("cosh", x),
    "cosh": lambda builder, x, y: builder.apply("sinh", x),
    "tanh": lambda builder, x, y: _one_minus(builder, builder.apply("mul", y, y)),
    "logistic": lambda builder, x, y: builder.apply("mul", y, _one_minus(builder, y)),
    "erf": lambda builder, x, y: _gaussian(builder, x, 1),
    "erfc": lambda builder, x, y: _gaussian(builder, x, -1),
}
"""The slope of y = op(x)."""
_DIVISORS: dict[str, Callable[[TermBuilder, Term, Term], Term]] = {
    "log": lambda builder, x, y: x,
    "log1p": lambda builder, x, y: _one_plus(builder, x),
    "sqrt": lambda builder, x, y: builder.times(2, y),
    "atan": lambda builder, x, y: _one_plus(builder, builder.apply("mul", x, x)),
}
"""One over that slope."""


def _cancelling(total: Term) -> Counter[Term] | None:
    """The weights of a sum's parts, if some cancel, as in (a + b) - a.

    Reverse mode cancels them exactly. Adding in the sum's own order would lose b's digits.
    """
    weights, queue, cancels = Counter[Term](), [(total, 1)], False
    for position, (term, sign) in enumerate(queue):
        if term.op in ("add", "sub", "neg") and position < _SUMS_OPENED:
            *firsts, last = term.args
            queue += [*((x, sign) for x in firsts), (last, sign if term.op == "add" else -sign)]
        elif term.op != "number":
            cancels |= weights[term] * sign < 0
            weights[term] += sign
    return weights if cancels else None


class Taylor:
    def __init__(self, builder: TermBuilder, variable: Term, push: Push) -> None:
        self._builder, self._variable, self._push = builder, variable, push
        self._done: dict[Demand, TermOrZero] = {}
        self._sources: dict[Term, Term] = {}
        """The term of which each is the first derivative."""
        self._running: set[Demand] = set()

    def __call__(self, term: Term, order: int) -> Term:
        """The steps are generators, so that a long chain of terms needs no deep stack."""
        stack: list[tuple[Demand, Coroutine, int]] = []
        demand: Demand | None = (term, order, False)
        answer: TermOrZero = None
        while demand or stack:
            if demand in self._done:
                answer = self._done[demand]
            elif demand is not None:
                stack.append((demand, self._steps(*demand), next_id()))
                self._running.add(demand)
                answer = None
            if not stack:
                break
            current, steps, start = stack[-1]
            try:
                demand = steps.send(answer)
            except StopIteration as stop:
                answer, demand = self._finish(current, stop.value, start), None
                stack.pop()
        return answer or self._zeros(term)

    def _finish(self, demand: Demand, derivative: TermOrZero, start: int) -> TermOrZero:
        term, order, _ = demand
        derivative = (
            None
            if derivative is None or number_in(derivative) == 0
            else self._builder.fit(derivative, term.spec)
        )
        if (
            order == 1
            and derivative is not None
            and derivative.id > start
            and number_in(derivative) is None
        ):
            self._sources.setdefault(derivative, term)
        self._running.discard(demand)
        self._done[demand] = derivative
        return derivative

    def _zeros(self, term: Term) -> Term:
        return self._builder.fit(self._builder.number(0, term.spec.dtype), term.spec)

    def _sum(self, parts: Sequence[TermOrZero]) -> TermOrZero:
        present = [part for part in parts if part is not None]
        return reduce(lambda x, y: self._builder.apply("add", x, y), present) if present else None

    def _steps(self, term: Term, k: int, own: bool) -> Coroutine:
        builder, op, args = self._builder, term.op, term.args
        if k == 0:
            return term
        if op in LEAVES or op == "stop" or not is_inexact(term.spec.dtype):
            return builder.number(1, term.spec.dtype) if term is self._variable and k == 1 else None
        if not own:
            source = self._sources.get(term)
            if source and self._running.isdisjoint([(source, k + 1, False), (source, k + 1, True)]):
                return (yield source, k + 1, False)
            return (yield term, k, True)
        if op == "label":
            return (yield args[0], k, False)
        if op in _LINEAR:
            tangent = yield args[0], k, False
            return tangent and builder.make(op, [tangent], term.spec, term.attr)
        if op in ("add", "sub") and (weights := _cancelling(term)):
            parts = []
            for part, weight in weights.items():
                tangent = yield part, k, False
                parts.append(tangent and builder.times(weight, tangent))
            return self._sum(parts)
        if op in ("add", "sub", "where"):
            first, second = (yield args[-2], k, False), (yield args[-1], k, False)
            if op != "where":
                return self._sum(
                    [first, second and (second if op == "add" else builder.apply("neg", second))]
                )
            zero = builder.number(0, term.spec.dtype)
            return (first or second) and builder.apply(
                "where", args[0], first or zero, second or zero
            )
        if op == "mul" or (op == "power" and term.attr == 2):
            return (yield from self._leibniz(args[0], args[-1], k, self._product))
        if op == "div":
            return (yield from self._quotient(term, k))
        if op == "pick" and args[0].attr.linear and args[0].attr.forward:
            return (yield from self._multilinear(term, k))
        if k > 1:
            tangent = yield term, 1, True
            return tangent and (yield tangent, k - 1, True)
        return (yield from self._first(term))

    def _product(self, x: Term, y: Term) -> Term:
        return self._builder.apply("mul", x, y)

    def _leibniz(
        self,
        x: Term,
        y: Term,
        k: int,
        product: Callable[[Term, Term], Term],
        stop: int | None = None,
    ) -> Coroutine:
        """The sum of C(k, j) x⁽ʲ⁾ y⁽ᵏ⁻ʲ⁾, for j below `stop`."""
        builder, square, parts = (
            self._builder,
            x is y and product == self._product and stop is None,
            [],
        )
        for j in range(stop or (k // 2 + 1 if square else k + 1)):
            right = yield y, k - j, False
            left = right and (yield x, j, False)
            if left and right:
                copies = 2 if square and 2 * j != k else 1
                parts.append(builder.times(copies * comb(k, j), product(left, right)))
        return self._sum(parts)

    def _quotient(self, term: Term, k: int) -> Coroutine:
        """From numerator = term × denominator."""
        numerator, denominator = term.args
        top = yield numerator, k, False
        rest = yield from self._leibniz(term, denominator, k, self._product, k)
        total = self._sum([top, rest and self._builder.apply("neg", rest)])
        return total and self._builder.apply("div", total, denominator)

    def _multilinear(self, term: Term, k: int) -> Coroutine:
        call = term.args[0]

        def again(changed: dict[int, Term]) -> Term:
            args = [changed.get(i, x) for i, x in enumerate(call.args)]
            return self._builder.make(
                "pick",
                [self._builder.make("call", args, call.spec, call.attr)],
                term.spec,
                term.attr,
            )

        if len(call.attr.linear) == 2:
            x, y = call.args
            return (yield from self._leibniz(x, y, k, lambda x, y: again({0: x, 1: y})))
        tangents = {}
        for i in call.attr.linear[0]:
            tangents[i] = yield call.args[i], k, False
        if not any(tangents.values()):
            return None
        return again({i: tangent or self._zeros(call.args[i]) for i, tangent in tangents.items()})

    def _first(self, term: Term) -> Coroutine:
        builder, operation, tangents = (
            self._builder,
            term.args[0] if term.op == "pick" else term,
            [],
        )
        for arg in operation.args:
            tangents.append((yield arg, 1, False))
        if not any(tangents):
            return None
        x, tangent = operation.args[0], tangents[0]
        if tangent and term.op == "power":
            return self._product(
                builder.times(term.attr, builder.apply("power", x, attr=term.attr - 1)), tangent
            )
        if tangent and term.op in _FACTORS:
            return self._product(_FACTORS[term.op](builder, x, term), tangent)
        if tangent and term.op in _DIVISORS:
            return builder.apply("div", tangent, _DIVISORS[term.op](builder, x, term))
        return self._push(operation, tangents)[term.attr if term.op == "pick" else 0]
