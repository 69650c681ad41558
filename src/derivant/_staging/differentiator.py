"""Differential operators applied to terms: by jets, by reverse mode, or by jets of a gradient."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from derivant._backends.arrays import Arrays
from derivant._backends.staging import StagingBackend, TraceOptions
from derivant._ir.differential import Differential, MultiIndex, combined
from derivant._ir.specs import Array
from derivant._ir.terms import Expression, Term, running_time
from derivant._staging.rules import TracedRules, Unsuited
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.singularities import why_modes_may_differ, with_guarded_powers
from derivant._symbolic.streams import MOST_STREAMS, Streams, TooManyStreams
from derivant._symbolic.sums import Multiple, multiplied_out, total
from derivant._symbolic.uniform import FOR_JETS
from derivant._util.errors import BadValueError, DerivantError
from derivant._util.text import counted, described

MOST_NESTED = 8
"""The highest order by nested reverse mode, whose cost is exponential."""
_CLEARLY_FEWER = 2
"""A route with this many times as many passes over the network as another is not built."""


class Wanted(NamedTuple):
    output: int
    operator: Differential


class Derived(NamedTuple):
    expression: Expression
    """With one output for each derivative that was wanted."""
    route: str


class ReverseModeFails(Exception):
    """The framework cannot take a gradient of the terms."""


def stream_count(operators: Iterable[Differential]) -> float:
    try:
        return len(Streams(operators))
    except TooManyStreams:
        return float("inf")


def require_few_streams(call: str, count: float) -> None:
    if count > MOST_STREAMS:
        problem = f"the operators need more than {MOST_STREAMS:,} streams of derivatives"
        fix = "ask for sums in place of their terms, or for fewer operators in one call."
        raise BadValueError._at(call, problem, fix)


def quotients(operators: Sequence[Differential]) -> list[dict[int, Differential]]:
    """Each operator, but for its multiple of the identity, as Σ Qᵢ D(i).

    The Qᵢ are cheapest if they share their columns, so each term gives up its rarest.
    """
    uses = Counter(i for operator in operators for index, _ in operator.terms for i, _ in index)
    split = []
    for operator in operators:
        terms: dict[int, list[tuple[MultiIndex, float]]] = {}
        for index, coefficient in operator.terms:
            if index:
                column = min((i for i, _ in index), key=uses.__getitem__)
                rest = combined(index, ((column, 1),), -1)
                terms.setdefault(column, []).append((rest, coefficient))
        split.append({column: Differential(some) for column, some in terms.items()})
    return split


def streams_after_gradient(operators: Sequence[Differential]) -> float:
    return stream_count(q for parts in quotients(operators) for q in parts.values())


@dataclass(frozen=True)
class Differentiator:
    staging: StagingBackend
    xp: Arrays
    like: Sequence[Array]
    """One for each input. The first `variables` are differentiated in."""
    variables: int
    count: int | None
    """Of the points, if the first axis of each variable and output holds a batch."""
    call: str

    def __call__(
        self, expression: Expression, wanted: Sequence[Wanted], *, may_nest: bool
    ) -> Derived:
        """By the cheapest route that gives what nested reverse mode does."""
        operators = list(dict.fromkeys(operator for _, operator in wanted))
        differentiated = {expression.outputs[y] for y, operator in wanted if operator.order}
        rows = sum(y.spec.size for y in differentiated) // (self.count or 1)
        passes = {
            self._by_jets: stream_count(operators),
            self._mixed: (1 + rows) * streams_after_gradient(operators),
        }
        if passes[self._mixed] >= passes[self._by_jets]:
            del passes[self._mixed]
            require_few_streams(self.call, passes[self._by_jets])
        found: list[Derived] = []
        reason: Exception | None = None
        for route in sorted(passes, key=passes.__getitem__):
            if found and passes[route] > _CLEARLY_FEWER * min(passes.values()):
                break
            try:
                found.append(route(expression, wanted))
            except (Unsuited, ReverseModeFails, TooManyStreams) as obstacle:
                reason = obstacle if reason is None or isinstance(obstacle, Unsuited) else reason
        if found:
            return min(found, key=lambda derived: running_time(derived.expression.terms))
        if not may_nest:
            raise Unsuited(str(reason))
        require_nestable(self.call, operators, str(reason))
        nested = self._nested(expression, wanted).expression
        return Derived(nested, f"nested reverse mode, because {reason}")

    def _rules(self) -> TracedRules:
        builder = TermBuilder(FOR_JETS, exact=False)
        return TracedRules(self.staging, self.xp, self.like, builder, self.call)

    def _by_jets(self, expression: Expression, wanted: Sequence[Wanted]) -> Derived:
        rules = self._rules()
        expression = rules.builder.rebuild(expression)
        outputs, variables = expression.outputs, expression.inputs[: self.variables]
        differentiated = [outputs[y] for y, operator in wanted if operator.order]
        if reason := why_modes_may_differ(differentiated, variables):
            raise Unsuited(reason)
        streams = Streams(dict.fromkeys(operator for _, operator in wanted))
        jets = rules.jets(variables, streams, batched=self.count is not None)
        results = [jets.derivative(outputs[y], operator) for y, operator in wanted]
        route = f"jets in {counted(len(streams), 'stream')}"
        return Derived(replace(expression, outputs=results), route)

    def _mixed(self, expression: Expression, wanted: Sequence[Wanted]) -> Derived:
        derived = self._after_gradient(self._by_jets, expression, wanted)
        is_first_order = all(operator.order < 2 for _, operator in wanted)
        route = "reverse mode" if is_first_order else f"reverse mode, and then {derived.route}"
        return derived._replace(route=route)

    def _nested(self, expression: Expression, wanted: Sequence[Wanted]) -> Derived:
        if any(operator.order for _, operator in wanted):
            return self._after_gradient(self._nested, expression, wanted)
        return self._by_jets(expression, wanted)

    def _after_gradient(
        self,
        then: Callable[[Expression, Sequence[Wanted]], Derived],
        expression: Expression,
        wanted: Sequence[Wanted],
    ) -> Derived:
        """Reverse mode takes one order off every operator, and `then` applies what is left."""
        count, outputs = self.count or 1, list(expression.outputs)
        differentiated = dict.fromkeys(y for y, operator in wanted if operator.order)
        expression, rows = self._gradients(expression, list(differentiated))
        lower: dict[Wanted, int] = {}

        def position(output: int, operator: Differential) -> int:
            return lower.setdefault(Wanted(output, operator), len(lower))

        plans = []
        for (y, operator), parts in zip(
            wanted, quotients([x.operator for x in wanted]), strict=True
        ):
            own = position(y, Differential(term for term in operator.terms if not term[0]))
            entries = [[position(row + i, q) for i, q in parts.items()] for row in rows.get(y, ())]
            plans.append((own, entries if parts else []))
        derived, rules = then(expression, list(lower)), self._rules()
        builder, inner = rules.builder, rules.builder.rebuild(derived.expression)

        def added(terms: Iterable[Term]) -> Term:
            result = total(builder, map(Multiple, terms))
            assert result is not None
            return multiplied_out(builder, result)

        results = []
        for (y, _), (own, entries) in zip(wanted, plans, strict=True):
            result = inner.outputs[own]
            if entries:
                columns = [added(inner.outputs[i] for i in entry) for entry in entries]
                assert all(column.spec.size == count for column in columns)
                result = builder.apply("add", result, rules.joined(columns, outputs[y].spec))
            results.append(result)
        return derived._replace(expression=replace(inner, outputs=results))

    def _gradients(
        self, expression: Expression, outputs: Sequence[int]
    ) -> tuple[Expression, dict[int, list[int]]]:
        """With more outputs: for each entry of these, the columns of its gradient.

        Beside it, for each of `outputs`, the positions at which its entries' gradients start.
        """
        staging, count, rules = self.staging, self.count or 1, self._rules()
        expression, kept = rules.builder.rebuild(expression), len(expression.outputs)
        entries = {y: rules.columns(expression.outputs[y], count) for y in outputs}
        scalars = [entry for some in entries.values() for entry in some]
        wider = replace(expression, outputs=[*expression.outputs, *scalars])
        run = staging.runner(with_guarded_powers(wider), self.like)
        function = partial(self._with_gradients, run, kept, [y.spec.dtype for y in scalars])
        try:
            traced = staging.trace(function, self.like, self.call, TraceOptions(smooth=True))
        except DerivantError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:  # how a framework lacks a rule
            raise ReverseModeFails(described(error)) from error
        traced = rules.builder.rebuild(traced)
        results, gradients = list(traced.outputs[:kept]), iter(traced.outputs[kept:])
        rows: dict[int, list[int]] = {y: [] for y in outputs}
        for y, some in entries.items():
            for _ in some:
                rows[y].append(len(results))
                results += rules.columns(next(gradients), count)
        return replace(traced, outputs=results), rows

    def _with_gradients(
        self, run: Callable[..., Sequence[Array]], kept: int, dtypes: Sequence[str], *arrays: Array
    ) -> list[Array]:
        """The first `kept` results, and for each other its gradient as points × columns."""
        results, gradients = self.staging.gradients(run, arrays, self.variables, kept)
        xp, count, matrices = self.xp, self.count or 1, list(results)
        for dtype, parts in zip(dtypes, gradients, strict=True):
            flat = [xp.cast(g, dtype).reshape(count, xp.spec(g).size // count) for g in parts]
            matrices.append(flat[0] if len(flat) == 1 else xp.concatenate(flat, 1))
        return matrices


def require_nestable(call: str, operators: Iterable[Differential], reason: str) -> None:
    if (order := max(operator.order for operator in operators)) > MOST_NESTED:
        problem = (
            f"f needs nested reverse mode, because {reason}; that goes up to order {MOST_NESTED}, "
            f"and the order is {order}"
        )
        raise BadValueError._at(call, problem, "write that operation with others.")
