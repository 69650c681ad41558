"""The jet pass: from terms to the terms of their derivatives, one stream at a time.

Linear operations map each stream, and products follow Leibniz's rule. Anything else needs only its
first derivative as terms, since a stream of g(z) follows from lower streams of g′(z). A stream is
made once, and only if something asks for it.
"""

from collections import Counter
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol, TypeAlias, TypeVar

from derivant._ir.differential import D, Differential
from derivant._ir.operations import LinearSystem
from derivant._ir.terms import (
    RESHAPES,
    Expression,
    Scan,
    Term,
    in_order,
    next_id,
    number_in,
    operation_of,
)
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.regions import ElementwiseRegion, Regions, is_elementwise, is_flat
from derivant._symbolic.scans import StreamOf, through_scan
from derivant._symbolic.singularities import has_bounded_slope
from derivant._symbolic.slopes import DIVISORS, FACTORS
from derivant._symbolic.streams import VALUE, StreamPair, Streams
from derivant._symbolic.sums import (
    ONE,
    Multiple,
    combination,
    multiplied_out,
    total,
    total_of_products,
)

T = TypeVar("T")
Stream: TypeAlias = Multiple | None
"""`None` is zero by structure."""
Demand: TypeAlias = tuple[Term, int]
Steps: TypeAlias = Generator[Demand, Stream, T]
Seeds: TypeAlias = Mapping[Term, Mapping[int, Term]]
"""For each variable, the streams that are not zero."""

_KERNELS = {"tanh_slope": "tanh", "logistic_slope": "logistic"}
"""A backward kernel multiplies its first operand by the slope of this, at its second."""
_SUMS_OPENED = 32
_MOST_DIVIDED = 3
"""More streams share one reciprocal. XLA fuses no division whose result is read twice."""


class FrameworkRules(Protocol):
    """What the pass asks of a framework. The results are terms of the pass's own builder."""

    def push(self, operation: Term, tangents: Sequence[Term | None]) -> Sequence[Term | None]:
        """The tangents of an operation's results."""

    def applied(self, function: Callable[..., Any], *args: Term) -> Term:
        """A function of arrays that gives one array."""

    def scanned(
        self, scan: Scan, body: Expression, fixed: int, carried: int, args: Sequence[Term]
    ) -> Sequence[Term]:
        """The same loop, round another body."""


class Jets:
    def __init__(
        self,
        builder: TermBuilder,
        streams: Streams,
        seeds: Seeds,
        rules: FrameworkRules,
        reached: Callable[[Term, int], Term | None] | None = None,
    ) -> None:
        """`builder` has made the terms that it is asked about. See `ColumnSeeds` for `reached`."""
        self._builder, self._streams, self._seeds, self._rules = builder, streams, seeds, rules
        self._first_id = next_id()
        self._done: dict[Demand, Stream] = {}
        self._region, self._reached = Regions(seeds), reached
        self._along_source: dict[Term, Jets] = {}
        self._powers: dict[tuple[Term, int, int], Stream] = {}
        self._scans: dict[tuple[Term, int], dict[tuple[int, int], Term]] = {}
        self._released: dict[Term, Term] = {}

    def derivative(self, term: Term, operator: Differential) -> Term:
        coordinates = self._streams.coordinates(operator)
        parts = (_scaled(self._stream(term, stream), factor) for stream, factor in coordinates)
        return self._release(self._array(total(self._builder, parts), term))

    def _stream(self, term: Term, stream: int) -> Stream:
        """The steps are generators, so that a long chain of terms needs no deep stack."""
        stack: list[tuple[Demand, Steps[Stream]]] = []
        demand: Demand | None = term, stream
        answer: Stream = None
        while True:
            if demand in self._done:
                answer = self._done[demand]
            elif demand is not None:
                stack.append((demand, self._steps(*demand)))
                answer = None
            if not stack:
                return answer
            current, steps = stack[-1]
            try:
                demand = steps.send(answer)
            except StopIteration as stop:
                answer = self._done[current] = self._tidied(stop.value, current[0])
                demand = None
                stack.pop()

    def _tidied(self, stream: Stream, like: Term) -> Stream:
        if stream is None or number_in(stream.term) == 0:
            return None
        term, factor = stream
        if term.op == "neg":
            term, factor = term.args[0], -factor
        return Multiple(self._builder.fit(term, like.spec), factor)

    def _array(self, stream: Stream, like: Term) -> Term:
        builder = self._builder
        term = multiplied_out(builder, stream) if stream else builder.number(0, like.spec.dtype)
        return builder.fit(term, like.spec)

    def _steps(self, term: Term, stream: int) -> Steps[Stream]:
        if stream == VALUE:
            return Multiple(term)
        if term in self._seeds:
            seed = self._seeds[term].get(stream)
            return None if seed is None else Multiple(seed)
        if (region := self._region(term)) is None:
            return None
        if (yield from self._is_worth_composing(region)):
            found = yield from self._composed(term, region.source, stream)
            is_bounded = region.is_bounded
        else:
            found = yield from self._by_operation(term, stream)
            is_bounded = has_bounded_slope(operation_of(term))
        if found is None or is_bounded or self._reached is None:
            return found
        if (mask := self._reached(term, stream)) is None:
            return found
        zero = self._builder.number(0, term.spec.dtype)
        return found._replace(term=self._builder.apply("where", mask, found.term, zero))

    def _by_operation(self, term: Term, stream: int) -> Steps[Stream]:
        builder, op, args = self._builder, term.op, term.args
        if op in ("label", "alias"):
            return (yield args[0], stream)
        if op in RESHAPES:
            moved = yield args[0], stream
            return moved and moved._replace(
                term=builder.make(op, [moved.term], term.spec, term.attr)
            )
        if op in ("add", "sub", "neg"):
            parts = []
            for part, weight in _addends(term, self._seeds).items():
                parts.append(_scaled((yield part, stream), weight))
            return total(builder, parts)
        if op == "where":
            branches, factor = self._with_one_factor(
                [(yield args[1], stream), (yield args[2], stream)]
            )
            zero = builder.number(0, term.spec.dtype)
            return Multiple(builder.apply(op, args[0], *(x or zero for x in branches)), factor)
        if op == "mul" or (op == "power" and term.attr == 2):
            return (yield from self._products(args[0], args[-1], self._streams.leibniz(stream)))
        if op == "div":
            return (
                yield from self._quotient(
                    term, args[0], args[1], stream, self._streams.leibniz(stream)
                )
            )
        if op in _KERNELS:
            slope = FACTORS[_KERNELS[op]](builder, args[1], args[1])
            return (yield builder.apply("mul", args[0], slope), stream)
        if op in FACTORS:
            slope = FACTORS[op](builder, args[0], term)
            return (yield from self._products(args[0], slope, self._streams.chain(stream)))
        if op in DIVISORS:
            divisor = DIVISORS[op](builder, args[0], term)
            return (
                yield from self._quotient(
                    term, args[0], divisor, stream, self._streams.chain(stream)
                )
            )
        if op == "pick" and (steps := self._by_facts(term, stream)) is not None:
            return (yield from steps)
        if is_elementwise(term) and not is_flat(term):
            return (yield from self._by_slopes(term, stream))
        return (yield from self._by_tangents(term, stream))

    def _by_facts(self, term: Term, stream: int) -> Steps[Stream] | None:
        native = term.args[0].attr
        if not native.forward or native.effect:
            return None
        if native.linear:
            return self._multilinear(term, stream)
        if native.written_out is not None:
            return _same_as(self._rules.applied(native.written_out, *term.args[0].args), stream)
        if native.scan is not None:
            return self._through_scan(term, stream)
        if term.attr == 0 and (system := native.system) is not None:
            return self._solution(term, system, stream)
        return None

    def _with_one_factor(self, streams: Sequence[Stream]) -> tuple[list[Term | None], Fraction]:
        """For the operands of one linear operation, through which a common factor passes."""
        factors = {stream.factor for stream in streams if stream}
        factor = factors.pop() if len(factors) == 1 else ONE
        return [x and multiplied_out(self._builder, x.times(1 / factor)) for x in streams], factor

    def _products(
        self,
        x: Term,
        y: Term,
        pairs: Iterable[StreamPair],
        product: Callable[[Term, Term], Term] | None = None,
    ) -> Steps[Stream]:
        factors = []
        for a, b, weight in pairs:
            left = (yield x, a) if b == VALUE or self._region(y) else None
            if left and (right := (yield y, b)):
                factors.append((left.times(weight), right))
        return total_of_products(self._builder, factors, product)

    def _quotient(
        self, term: Term, numerator: Term, divisor: Term, stream: int, pairs: Sequence[StreamPair]
    ) -> Steps[Stream]:
        """Solves for the highest stream of `term`, in a sum over `pairs` that gives `numerator`."""
        lower = [pair for pair in pairs if pair.right != VALUE] if self._region(divisor) else []
        known = yield from self._products(term, divisor, lower)
        rest = total(self._builder, [(yield numerator, stream), _scaled(known, -1)])
        if rest is None:
            return None
        builder = self._builder
        if len(self._streams) <= _MOST_DIVIDED:
            return rest._replace(term=builder.apply("div", rest.term, divisor))
        reciprocal = builder.apply("power", divisor, attr=-1)
        return rest._replace(term=builder.apply("mul", rest.term, reciprocal))

    def _multilinear(self, term: Term, stream: int) -> Steps[Stream]:
        call, builder = term.args[0], self._builder

        def again(*args: Term) -> Term:
            fitted = [builder.fit(x, old.spec) for x, old in zip(args, call.args, strict=True)]
            other = builder.make("call", fitted, call.spec, call.attr)
            return builder.make("pick", [other], term.spec, term.attr)

        if len(call.attr.linear) == 2:
            x, y = call.args
            return (yield from self._products(x, y, self._streams.leibniz(stream), again))
        (positions,), streams = call.attr.linear, []
        for position in positions:
            streams.append((yield call.args[position], stream))
        if not any(streams):
            return None
        args, (tangents, factor) = list(call.args), self._with_one_factor(streams)
        for position, tangent in zip(positions, tangents, strict=True):
            args[position] = tangent or self._array(None, args[position])
        return Multiple(again(*args), factor)

    def _solution(self, term: Term, system: LinearSystem, stream: int) -> Steps[Stream]:
        """From matrix × term = side, as for a quotient."""
        args, rules = term.args[0].args, self._rules
        lower = [pair for pair in self._streams.leibniz(stream) if pair.left != VALUE]
        matrix = args[system.matrix]

        def product(a: Term, x: Term) -> Term:
            return rules.applied(system.multiply, a, x)

        known = yield from self._products(matrix, term, lower, product)
        side = None if system.side is None else (yield args[system.side], stream)
        rest = total(self._builder, [side, _scaled(known, -1)])
        if rest is None:
            return None
        residual = self._builder.fit(rest.term, known.term.spec) if known else rest.term
        return rest._replace(term=rules.applied(system.divide, residual, term, *args))

    def _by_slopes(self, term: Term, stream: int) -> Steps[Stream]:
        """A real elementwise operation, whose tangents for ones are its slopes."""
        operation, builder, parts = operation_of(term), self._builder, []
        for position, x in enumerate(operation.args):
            if self._region(x):
                ones: list[Term | None] = [None] * len(operation.args)
                ones[position] = builder.fit(builder.number(1, x.spec.dtype), x.spec)
                if slope := self._rules.push(operation, ones)[0]:
                    parts.append((yield from self._products(x, slope, self._streams.chain(stream))))
        return total(builder, parts)

    def _by_tangents(self, term: Term, stream: int) -> Steps[Stream]:
        """The chain rule for any operation, by its tangent for a stream that is held fixed."""
        operation, parts = operation_of(term), []
        for a, b, weight in self._streams.chain(stream):
            if b != VALUE and is_flat(term):
                continue
            streams = []
            for x in operation.args:
                streams.append((yield x, a))
            if any(streams):
                tangents, factor = self._with_one_factor(streams)
                results = self._rules.push(operation, [x and self._held(x) for x in tangents])
                if tangent := results[term.attr if term.op == "pick" else 0]:
                    parts.append(_scaled((yield tangent, b), weight * factor))
        return total(self._builder, parts)

    def _held(self, term: Term) -> Term:
        """With no derivatives in this pass. Unlike a stopped gradient, it has them afterwards."""
        if self._region(term) is None:
            return term
        inner = term.args[0] if term.op == "broadcast" else term
        return self._builder.fit(self._builder.make("held", [inner], inner.spec), term.spec)

    def _release(self, root: Term) -> Term:
        released = self._released
        for term in in_order([root], lambda x: x not in released and x.id > self._first_id):
            if term not in released:
                args = tuple(released.get(x, x) for x in term.args)
                if term.op == "held":
                    released[term] = args[0]
                elif args == term.args:
                    released[term] = term
                else:
                    released[term] = self._builder.make(term.op, args, term.spec, term.attr)
        return released[root]

    def _is_worth_composing(self, region: ElementwiseRegion) -> Steps[bool]:
        """Whether to take a region as one function g, and not operation by operation.

        That pays if there are many more streams than orders, or several nonlinearities. It also
        does in a first layer, whose streams are the same at all points, and so cost nothing.
        """
        streams = self._streams
        if not region.nonlinearities or streams.has_one_direction or streams.orders[-1] < 2:
            return False
        is_costly = len(region.nonlinearities) > 1 or any(
            x.op == "pick" for x in region.nonlinearities
        )
        if is_costly or len(streams) > 2 * streams.orders[-1]:
            return True
        for stream in range(1, len(streams)):
            if streams.orders[stream] == 1:
                first = yield region.source, stream
                if first and first.term.op != "broadcast":
                    return False
        return True

    def _composed(self, term: Term, source: Term, stream: int) -> Steps[Stream]:
        """Faà di Bruno's formula. The derivatives of g come from a pass in one direction."""
        builder, streams = self._builder, self._streams
        if source not in self._along_source:
            # A rewrite may look through a move, so what has been moved changes alike.
            moved = in_order([source], lambda x: x.op in RESHAPES)
            one = builder.number(1, source.spec.dtype)
            seeds = {x: {1: builder.fit(one, x.spec)} for x in moved}
            line = Streams([D(0) ** streams.orders[-1]])
            self._along_source[source] = Jets(builder, line, seeds, self._rules)
        along, factors = self._along_source[source], []
        for k in range(1, streams.orders[stream] + 1):
            power = yield from self._power(source, k, stream)
            if power and (derivative := along._stream(term, k)):
                factors.append((derivative._replace(term=along._release(derivative.term)), power))
        return combination(builder, factors)

    def _power(self, source: Term, k: int, stream: int) -> Steps[Stream]:
        """A stream of (z - z₀)ᵏ / k!, whose slope is the power before it."""
        if k == 1:
            return (yield source, stream)
        if (source, k, stream) not in self._powers:
            factors = []
            for a, b, weight in self._streams.chain(stream):
                left = (yield source, a) if self._streams.orders[b] >= k - 1 else None
                if left and (right := (yield from self._power(source, k - 1, b))):
                    factors.append((left.times(weight), right))
            self._powers[source, k, stream] = total_of_products(self._builder, factors)
        return self._powers[source, k, stream]

    def _through_scan(self, term: Term, stream: int) -> Steps[Stream]:
        call, orders = term.args[0], self._streams.orders
        # A loop that a rule has made may ask for no higher order, or the rules would never end.
        order = orders[-1] if call.id < self._first_id else orders[stream]
        if (call, order) not in self._scans:
            wanted, given = [s for s in range(1, len(orders)) if orders[s] <= order], {}
            for position, x in enumerate(call.args):
                for s in wanted:
                    if found := (yield x, s):
                        given[position, s] = self._array(found, x)
            self._scans[call, order] = through_scan(
                self._builder, call, wanted, given, self._inner_pass, self._rules.scanned
            )
        result = self._scans[call, order].get((term.attr, stream))
        return None if result is None else Multiple(result)

    def _inner_pass(self, seeds: Seeds) -> StreamOf:
        inner = Jets(self._builder, self._streams, seeds, self._rules)

        def stream_of(term: Term, stream: int) -> Term | None:
            found = inner._stream(term, stream)
            return None if found is None else inner._release(inner._array(found, term))

        return stream_of


def _same_as(term: Term, stream: int) -> Steps[Stream]:
    return (yield term, stream)


def _scaled(stream: Stream, factor: Fraction | int) -> Stream:
    return stream and stream.times(factor)


def _addends(sum_: Term, variables: Container[Term]) -> Counter[Term]:
    """The parts of a sum, with their weights. It is opened further if some cancel: (a + b) - a.

    Reverse mode cancels them exactly. Adding in the sum's own order would lose b's digits.
    """
    deep, queue, cancels = Counter[Term](), [(sum_, 1)], False
    for position, (term, sign) in enumerate(queue):
        if term.op in ("add", "sub", "neg") and position < _SUMS_OPENED and term not in variables:
            *firsts, last = term.args
            queue += [*((x, sign) for x in firsts), (last, sign if term.op == "add" else -sign)]
        elif term.op != "number":
            cancels |= deep[term] * sign < 0
            deep[term] += sign
    if cancels:
        return deep
    shallow = Counter[Term]()
    for term, sign in queue[1 : 1 + len(sum_.args)]:
        shallow[term] += sign
    return shallow
