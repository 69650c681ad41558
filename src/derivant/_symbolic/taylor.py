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
Steps = Generator[Demand, TermOrZero, TermOrZero]
Push = Callable[[Term, Sequence[TermOrZero]], Sequence[TermOrZero]]
"""The framework's first derivative of an operation's results, given those of its arguments."""

_LINEAR = ("neg", "reshape", "transpose", "broadcast")
_SUMS_OPENED = 32


def _one_minus(b: TermBuilder, x: Term) -> Term:
    return b.apply("sub", b.number(1, x.spec.dtype), x)


def _one_plus(b: TermBuilder, x: Term) -> Term:
    return b.apply("add", b.number(1, x.spec.dtype), x)


def _bell(b: TermBuilder, x: Term, sign: int) -> Term:
    return b.times(sign * 2 / sqrt(pi), b.apply("exp", b.apply("neg", b.apply("mul", x, x))))


_FACTORS: dict[str, Callable[[TermBuilder, Term, Term], Term]] = {
    "exp": lambda b, x, y: y,
    "expm1": lambda b, x, y: b.apply("exp", x),
    "sin": lambda b, x, y: b.apply("cos", x),
    "cos": lambda b, x, y: b.apply("neg", b.apply("sin", x)),
    "tan": lambda b, x, y: _one_plus(b, b.apply("mul", y, y)),
    "sinh": lambda b, x, y: b.apply("cosh", x),
    "cosh": lambda b, x, y: b.apply("sinh", x),
    "tanh": lambda b, x, y: _one_minus(b, b.apply("mul", y, y)),
    "logistic": lambda b, x, y: b.apply("mul", y, _one_minus(b, y)),
    "erf": lambda b, x, y: _bell(b, x, 1),
    "erfc": lambda b, x, y: _bell(b, x, -1),
}
"""The slope of y = op(x)."""
_DIVISORS: dict[str, Callable[[TermBuilder, Term, Term], Term]] = {
    "log": lambda b, x, y: x,
    "log1p": lambda b, x, y: _one_plus(b, x),
    "sqrt": lambda b, x, y: b.times(2, y),
    "atan": lambda b, x, y: _one_plus(b, b.apply("mul", x, x)),
}
"""One over that slope."""


def _cancelling(total: Term) -> Counter[Term] | None:
    """The weights of a sum's parts, if some cancel, as in (a + b) - a.

    Reverse mode cancels them exactly. Adding slopes in the sum's own order would lose b's digits.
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
    def __init__(self, b: TermBuilder, variable: Term, push: Push) -> None:
        self._b, self._variable, self._push = b, variable, push
        self._done: dict[Demand, TermOrZero] = {}
        self._sources: dict[Term, Term] = {}
        """The term of which each is the first derivative."""
        self._running: set[Demand] = set()

    def __call__(self, term: Term, order: int) -> Term:
        """The steps are generators, so that a long chain of terms needs no deep stack."""
        stack: list[tuple[Demand, Steps, int]] = []
        request: Demand | None = (term, order, False)
        answer: TermOrZero = None
        while request or stack:
            if request in self._done:
                answer = self._done[request]
            elif request is not None:
                stack.append((request, self._steps(*request), next_id()))
                self._running.add(request)
                answer = None
            if not stack:
                break
            current, steps, start = stack[-1]
            try:
                request = steps.send(answer)
            except StopIteration as stop:
                answer, request = self._finish(current, stop.value, start), None
                stack.pop()
        return answer or self._zeros(term)

    def _finish(self, request: Demand, found: TermOrZero, start: int) -> TermOrZero:
        term, order, _ = request
        found = None if found is None or number_in(found) == 0 else self._b.fit(found, term.spec)
        if order == 1 and found is not None and found.id > start and number_in(found) is None:
            self._sources.setdefault(found, term)
        self._running.discard(request)
        self._done[request] = found
        return found

    def _zeros(self, term: Term) -> Term:
        return self._b.fit(self._b.number(0, term.spec.dtype), term.spec)

    def _sum(self, parts: Sequence[TermOrZero]) -> TermOrZero:
        present = [part for part in parts if part is not None]
        return reduce(lambda x, y: self._b.apply("add", x, y), present) if present else None

    def _steps(self, term: Term, k: int, own: bool) -> Steps:
        b, op, args = self._b, term.op, term.args
        if k == 0:
            return term
        if op in LEAVES or op == "stop" or not is_inexact(term.spec.dtype):
            return b.number(1, term.spec.dtype) if term is self._variable and k == 1 else None
        if not own:
            source = self._sources.get(term)
            if source and self._running.isdisjoint([(source, k + 1, False), (source, k + 1, True)]):
                return (yield source, k + 1, False)
            return (yield term, k, True)
        if op == "label":
            return (yield args[0], k, False)
        if op in _LINEAR:
            slope = yield args[0], k, False
            return slope and b.make(op, [slope], term.spec, term.attr)
        if op in ("add", "sub") and (weights := _cancelling(term)):
            parts = []
            for part, weight in weights.items():
                slope = yield part, k, False
                parts.append(slope and b.times(weight, slope))
            return self._sum(parts)
        if op in ("add", "sub", "where"):
            first, second = (yield args[-2], k, False), (yield args[-1], k, False)
            if op != "where":
                return self._sum(
                    [first, second and (second if op == "add" else b.apply("neg", second))]
                )
            zero = b.number(0, term.spec.dtype)
            return (first or second) and b.apply("where", args[0], first or zero, second or zero)
        if op == "mul" or (op == "power" and term.attr == 2):
            return (yield from self._leibniz(args[0], args[-1], k, self._product))
        if op == "div":
            return (yield from self._quotient(term, k))
        if op == "pick" and args[0].attr.linear and args[0].attr.forward:
            return (yield from self._multilinear(term, k))
        if k > 1:
            slope = yield term, 1, True
            return slope and (yield slope, k - 1, True)
        return (yield from self._first(term))

    def _product(self, x: Term, y: Term) -> Term:
        return self._b.apply("mul", x, y)

    def _leibniz(
        self,
        x: Term,
        y: Term,
        k: int,
        product: Callable[[Term, Term], Term],
        stop: int | None = None,
    ) -> Steps:
        """The sum of C(k, j) x⁽ʲ⁾ y⁽ᵏ⁻ʲ⁾, for j below `stop`."""
        b, square, parts = self._b, x is y and product == self._product and stop is None, []
        for j in range(stop or (k // 2 + 1 if square else k + 1)):
            right = yield y, k - j, False
            left = right and (yield x, j, False)
            if left and right:
                copies = 2 if square and 2 * j != k else 1
                parts.append(b.times(copies * comb(k, j), product(left, right)))
        return self._sum(parts)

    def _quotient(self, term: Term, k: int) -> Steps:
        """From numerator = term × denominator."""
        numerator, denominator = term.args
        top = yield numerator, k, False
        rest = yield from self._leibniz(term, denominator, k, self._product, k)
        total = self._sum([top, rest and self._b.apply("neg", rest)])
        return total and self._b.apply("div", total, denominator)

    def _multilinear(self, term: Term, k: int) -> Steps:
        call = term.args[0]

        def again(changed: dict[int, Term]) -> Term:
            args = [changed.get(i, x) for i, x in enumerate(call.args)]
            return self._b.make(
                "pick", [self._b.make("call", args, call.spec, call.attr)], term.spec, term.attr
            )

        if len(call.attr.linear) == 2:
            x, y = call.args
            return (yield from self._leibniz(x, y, k, lambda x, y: again({0: x, 1: y})))
        slopes = {}
        for i in call.attr.linear[0]:
            slopes[i] = yield call.args[i], k, False
        if not any(slopes.values()):
            return None
        return again({i: slope or self._zeros(call.args[i]) for i, slope in slopes.items()})

    def _first(self, term: Term) -> Steps:
        b, operation, slopes = self._b, term.args[0] if term.op == "pick" else term, []
        for arg in operation.args:
            slopes.append((yield arg, 1, False))
        if not any(slopes):
            return None
        x, slope = operation.args[0], slopes[0]
        if slope and term.op == "power":
            return self._product(b.times(term.attr, b.apply("power", x, attr=term.attr - 1)), slope)
        if slope and term.op in _FACTORS:
            return self._product(_FACTORS[term.op](b, x, term), slope)
        if slope and term.op in _DIVISORS:
            return b.apply("div", slope, _DIVISORS[term.op](b, x, term))
        return self._push(operation, slopes)[term.attr if term.op == "pick" else 0]
