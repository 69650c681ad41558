"""Finding the differential operators behind a function's gradients, and sharing one jet pass.

Over independent points, the gradient of Σ u y in x is Σ u D(i) y in column i. So a chain of such
gradients asks for operators on the first y. The trace has the plain way too. The cheaper stays.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from derivant._backends.arrays import Arrays
from derivant._backends.core import Backend
from derivant._backends.staging import StagingBackend
from derivant._ir.differential import Differential
from derivant._ir.requests import DerivativeRequest
from derivant._ir.specs import Array, Spec, is_real, with_size
from derivant._ir.terms import (
    Expression,
    NativeOp,
    Term,
    called,
    depending_on,
    described_term,
    in_order,
    running_time,
)
from derivant._staging.columns import MOST_COLUMNS, Columns
from derivant._staging.plan import operators_text
from derivant._staging.rules import TracedRules, Unsuited
from derivant._staging.variables import with_distinct_variables
from derivant._symbolic.builder import Rewrites, TermBuilder
from derivant._symbolic.points import leading_stride, where_points_may_mix
from derivant._symbolic.singularities import why_modes_may_differ
from derivant._symbolic.streams import Streams, TooManyStreams
from derivant._symbolic.uniform import FOR_JETS
from derivant._util.errors import BadValueError
from derivant._util.text import counted

_GAIN = 0.97
"""A rewrite has to bring the estimated time below this share of what it was."""
_HOPELESS = 2
"""Jets are not built if a pass for each stream would alone take this many times as long."""
_MOST_ENTRIES = 128
"""Of the Jacobian of one point. Each becomes a term."""
_CHEAPER = "that is cheaper"


@dataclass
class _RequestGroup:
    """Requests about one batch of points."""

    count: int
    variables: list[Term] = field(default_factory=list)
    requests: list[DerivativeRequest] = field(default_factory=list)


class Recogniser:
    def __init__(
        self,
        backend: Backend,
        staging: StagingBackend,
        xp: Arrays,
        like: Sequence[Array],
        call: str,
    ) -> None:
        self._backend, self._staging, self._like = backend, staging, like
        self._builder = TermBuilder(FOR_JETS, exact=False)
        self._rules = TracedRules(staging, xp, like, self._builder, call)
        self._matrix_of = cache(self._matrices)
        self.notes: list[str] = []
        """For the plan."""

    def __call__(self, traced: Expression) -> Expression:
        """It has no alias left."""
        if not traced.requests:
            return without_aliases(traced)
        expression = with_distinct_variables(traced, self._builder)
        swaps: dict[Term, Term] = {}
        for group in self._groups(expression.requests):
            try:
                swaps = self._rewritten(expression, group, swaps)
            except (Unsuited, TooManyStreams, BadValueError) as reason:
                self._keep(group.requests, str(reason) or "jets would need too many streams")
        return without_aliases(expression, swaps) if swaps else without_aliases(traced)

    def _keep(self, requests: Sequence[DerivativeRequest], reason: str) -> None:
        lines = list(dict.fromkeys(x.line for x in requests if not x.operators))
        if lines:
            others = f" and {counted(len(lines) - 1, 'more line')}" if lines[1:] else ""
            note = f"autograd.grad at {lines[0]}{others} stays in reverse mode, because {reason}"
            self.notes += [note] if note not in self.notes else []

    def _groups(self, requests: Sequence[DerivativeRequest]) -> list[_RequestGroup]:
        groups: list[_RequestGroup] = []
        for request in requests:
            if not request.variables:
                continue
            if reason := _why_not_points(request):
                self._keep([request], reason)
                continue
            count, behind = request.variables[0].spec.shape[0], set(in_order(request.outputs))
            for group in groups:
                variables = list(dict.fromkeys([*group.variables, *request.variables]))
                is_related = group.count == count and not behind.isdisjoint(group.variables)
                if is_related and _are_independent(variables):
                    break
            else:
                groups.append(group := _RequestGroup(count))
            group.variables = sorted({*group.variables, *request.variables}, key=lambda x: x.id)
            group.requests.append(request)
        return groups

    def _rewritten(
        self, expression: Expression, group: _RequestGroup, swaps: dict[Term, Term]
    ) -> dict[Term, Term]:
        """`swaps`, and if it pays, those that compute the group's derivatives by jets."""
        roots = [term for request in group.requests for term in request.terms]
        terms = in_order([*expression.effects, *expression.outputs, *roots])
        moving = depending_on(group.variables, terms)
        columns = Columns(self._rules, group.count, moving, self._matrix_of)
        waiting = {result: request for request in group.requests for result in request.results}
        understood = []
        for term in terms:
            if (request := waiting.get(term)) is None:
                columns.follow(term)
            elif term is request.results[0]:
                try:
                    self._answer(request, group, columns)
                except Unsuited as reason:
                    self._keep([request], str(reason))
                else:
                    understood.append(request)
        joined = {term: self._rules.joined(parts, term.spec) for term, parts in columns.of.items()}
        wider = joined | swaps
        partials = [x for x in _live(expression, wider) if x.op == "partial"]
        if not partials:
            return swaps
        operators: list[Differential] = sorted({x.attr for x in partials}, key=_by_order)
        streams, before = Streams(operators), running_time(_live(expression, swaps))
        network = moving.intersection(in_order(x.args[0] for x in partials))
        if (len(streams) - 1) * running_time(network) > _HOPELESS * before:
            raise Unsuited(_CHEAPER)
        jets = self._rules.jets(group.variables, streams, batched=True)
        wider |= {x: jets.derivative(x.args[0], x.attr) for x in partials}
        if running_time(_live(expression, wider)) > _GAIN * before:
            raise Unsuited(_CHEAPER)
        route = f"jets in {counted(len(streams), 'stream')}"
        calls = f"{len(understood)} calls, the first" if understood[1:] else "the call"
        source = f"in place of {calls} at {understood[0].line}"
        self.notes.append(f"{operators_text(operators, route)}, {source}")
        return wider

    def _answer(self, request: DerivativeRequest, group: _RequestGroup, columns: Columns) -> None:
        """Writes its results in columns."""
        widths = list(map(leading_stride, group.variables))
        spans = dict(zip(group.variables, pairwise(accumulate(widths, initial=0)), strict=True))
        own = [column for x in request.variables for column in range(*spans[x])]
        if request.operators:
            self._require_jets(request.outputs, request, columns)
            for y, result, operator in zip(
                request.outputs, request.results, request.operators, strict=True
            ):
                renamed = _renumbered(operator, own)
                columns.of[result] = [columns.applied(x, renamed) for x in columns.columns(y)]
            return
        pairs = zip(request.outputs, request.cotangents, strict=True)
        outputs, cotangents = zip(
            *(self._by_point(y, u, group.count) for y, u in pairs), strict=True
        )
        self._require_jets(outputs, request, columns)
        rows = [
            pair
            for y, u in zip(outputs, cotangents, strict=True)
            for pair in zip(columns.columns(y), columns.columns(u), strict=True)
        ]
        for x, result in zip(request.variables, request.results, strict=True):
            made = []
            for i in range(*spans[x]):
                parts = [self._builder.apply("mul", u, columns.derivative(y, i)) for y, u in rows]
                column = columns.combination([(part, 1) for part in parts], x)
                made.append(
                    self._builder.make("stop", [column], column.spec)
                    if request.is_stopped
                    else column
                )
            columns.of[result] = made

    def _require_jets(
        self, outputs: Sequence[Term], request: DerivativeRequest, columns: Columns
    ) -> None:
        variables = request.variables
        count, dtype = variables[0].spec.shape[0], variables[0].spec.dtype
        if any(y.spec.shape[:1] != (count,) for y in outputs):
            raise Unsuited("its output does not have the points on its first axis")
        rows, width = (sum(map(leading_stride, terms)) for terms in (outputs, variables))
        if not all(map(columns.has_points, outputs)) or rows * width > _MOST_ENTRIES:
            raise Unsuited(_too_wide(f"{width:,} inputs and {rows:,} outputs"))
        if any(y.spec.dtype != dtype for y in (*outputs, *variables)):
            raise Unsuited("its inputs and outputs differ in dtype")
        vectors = [column for y in outputs for column in columns.columns(y)]
        if mixing := where_points_may_mix(vectors, variables, count):
            raise Unsuited(f"{described_term(mixing)} may mix the points")
        if reason := why_modes_may_differ(vectors, variables):
            raise Unsuited(reason)

    def _by_point(self, y: Term, cotangent: Term, count: int) -> tuple[Term, Term]:
        """Looks through a sum over the points, as in grad(u.sum(), x)."""
        builder = self._builder
        while y.spec.shape[:1] != (count,):
            x = y.args[0] if y.args else y
            if y.op == "reshape":
                cotangent = self._rules.reshaped(cotangent, *x.spec.shape)
            elif y.op == "neg":
                cotangent = builder.apply("neg", cotangent)
            elif y.op == "mul" and x.op == "number":
                x, cotangent = y.args[1], builder.apply("mul", x, cotangent)
            elif y.op == "pick" and x.attr.facts.sums and y.spec.size == 1:
                is_mean, (x,) = x.attr.name == "mean", x.args
                cotangent = self._rules.reshaped(cotangent)
                cotangent = builder.times(1 / x.spec.size, cotangent) if is_mean else cotangent
                cotangent = builder.fit(cotangent, Spec(x.spec.shape, cotangent.spec.dtype))
            elif y.op != "alias":
                break
            y = x
        return y, cotangent

    def _matrices(self, native: NativeOp) -> list[np.ndarray] | None:
        """It is run on unit vectors, in the place of the points."""
        assert native.call is not None
        shapes = [x.shape for x in native.call.inputs]
        ends = list(accumulate((Spec(shape[1:], "").size for shape in shapes), initial=0))
        units, dtype = np.eye(ends[-1]), native.specs[0].dtype
        specs = [Spec(with_size(shape, 0, len(units)), dtype) for shape in shapes]
        results = [Spec(with_size(y.shape, 0, len(units)), dtype) for y in native.specs]
        if (resized := native.resized(specs, results)) is None:
            return None
        args = [
            Term(
                "constant",
                (),
                spec,
                self._staging.scalar(units[:, a:b].reshape(spec.shape), spec, self._like),
            )
            for spec, (a, b) in zip(specs, pairwise(ends), strict=True)
        ]
        arrays = self._staging.evaluate(Expression((), called(resized, args)[1]), self._like)
        return [self._backend.to_numpy(y).reshape(len(units), -1) for y in arrays]


_NO_RULES: Rewrites = {}


def without_aliases(expression: Expression, swaps: dict[Term, Term] | None = None) -> Expression:
    swaps, expression = swaps or {}, replace(expression, requests=())
    aliases = {x: x.args[0] for x in _live(expression, swaps) if x.op == "alias"}
    if not aliases and not swaps:
        return expression
    return TermBuilder(_NO_RULES, exact=True).rebuild(expression, aliases | swaps)


def _live(expression: Expression, swaps: dict[Term, Term]) -> set[Term]:
    pending, seen, live = [*expression.effects, *expression.outputs], set(), set()
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            if term in swaps:
                pending.append(swaps[term])
            else:
                live.add(term)
                pending += term.args
    return live


def _why_not_points(request: DerivativeRequest) -> str | None:
    variables = request.variables
    counts = {x.spec.shape[:1] for x in variables}
    if len(counts) > 1 or counts.pop() < (2,) or not all(is_real(x.spec.dtype) for x in variables):
        return "its inputs are not a batch of points"
    if not 0 < (width := sum(map(leading_stride, variables))) <= MOST_COLUMNS:
        return _too_wide(f"{width:,} inputs")
    if not _are_independent(variables):
        return "one of its inputs is computed from another"
    return None


def _too_wide(sizes: str) -> str:
    return f"only axis 0 counts as points, and each then has {sizes}"


def _are_independent(variables: Sequence[Term]) -> bool:
    moving = depending_on(variables, in_order(variables))
    is_computed = any(x.op != "stop" and not moving.isdisjoint(x.args) for x in variables)
    return not is_computed and len(set(variables)) == len(variables)


def _renumbered(operator: Differential, columns: Sequence[int]) -> Differential:
    return Differential(
        (tuple(sorted((columns[i], power) for i, power in index)), c) for index, c in operator.terms
    )


def _by_order(operator: Differential) -> tuple[int, str]:
    return operator.order, repr(operator)
