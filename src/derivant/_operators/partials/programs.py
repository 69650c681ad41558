"""Operators from the terms of `f`. It is traced at each call, and the work on its terms is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from derivant._backends.staging import AssumptionFailedError
from derivant._ir.differential import IDENTITY, Differential
from derivant._ir.requests import shows_its_derivatives
from derivant._ir.specs import Array, epsilon, is_inexact
from derivant._ir.terms import STORE, Expression, depending_on, described_term
from derivant._operators.partials.budget import Budgeted, ChunkedRun, within_budget
from derivant._operators.partials.traced import NoProgram, TracedSubject
from derivant._operators.subject import Subject
from derivant._staging.outlines import Outlines
from derivant._staging.partials import Derived, Differentiator, ReverseModeFails, Wanted
from derivant._staging.plan import note_route
from derivant._staging.rules import Unsuited
from derivant._symbolic.chunks import bytes_of
from derivant._symbolic.points import where_points_may_mix
from derivant._util.errors import MemoryBudgetError


@dataclass(frozen=True)
class _Program:
    budgeted: Budgeted
    route: str
    is_proved: bool
    """Whether the terms show that the points are independent."""
    is_plain: bool
    """Whether an enclosing trace would see all that its derivatives depend on."""


_programs = Outlines[_Program | str](32)
"""Each a program, or why there is none."""


def by_trace(
    subject: Subject, operators: Sequence[Differential], *, has_rival: bool = False
) -> tuple[list[list[Array]], list[Any]]:
    """For each operator, the real parts of its result; and the leaves of f(x).

    If the caller `has_rival`, a fast route of its own, then only the best cases are taken.
    """
    traced = TracedSubject(subject)
    program, state = _Builder(traced, operators, has_rival).find()
    if isinstance(program, str):
        raise traced.declined(program)
    if not program.is_proved:
        traced.require_independence()
    (run, peak, _), xp = program.budgeted, subject.shared_xp
    xp.within_budget(peak, subject.budget, subject.batch)
    try:
        outputs = iter(
            (partial(run, xp) if isinstance(run, ChunkedRun) else run)(*subject.point, *state)
        )
    except AssumptionFailedError:
        raise NoProgram("a numerical test inside f has failed", subject) from None
    note_route(operators, program.route)
    own = list(islice(outputs, len(traced.expression.outputs)))
    values = own[: traced.parts]
    parts = [values if x == IDENTITY else list(islice(outputs, traced.parts)) for x in operators]
    if traced.is_enclosed and subject.batch and program.is_plain:
        asked = [
            (*pair, x)
            for x, some in zip(operators, parts, strict=True)
            if x != IDENTITY
            for pair in zip(values, some, strict=True)
        ]
        if asked:
            ys, results, applied = zip(*asked, strict=True)
            traced.staging.note_operators(ys, state, subject.point, results, applied)
    return parts, traced.leaves(own)


class _Builder:
    def __init__(
        self, traced: TracedSubject, operators: Sequence[Differential], has_rival: bool
    ) -> None:
        self._traced, self._subject, self._has_rival = traced, traced.subject, has_rival
        self._operators = tuple(operator for operator in operators if operator != IDENTITY)

    def find(self) -> tuple[_Program | str, Sequence[Array]]:
        """With the arrays that it takes after the point."""
        traced, subject, xp = self._traced, self._subject, self._subject.shared_xp
        expression, state = traced.expression, traced.state
        if traced.is_enclosed:  # which would take a number that has become an input for a constant
            return self._program(expression, state, compiles=True), state
        calls = (term.attr for term in expression.terms if term.op == "call")
        may_hold_tracers = any(call.custom and not call.facts.elementwise for call in calls)
        if may_hold_tracers and not xp.is_concrete([*subject.point, *state]):
            return self._program(expression, state, compiles=False), state
        settings = (
            (self._operators, self._has_rival, traced.parts),
            (subject.batch, subject.budget, xp.device),
            traced.staging.signature(subject.point, 0, state),
        )

        def make(lifted: Expression, arrays: Sequence[Array]) -> tuple[_Program | str, bool]:
            return self._program(lifted, arrays, compiles=True), True

        return _programs.find(traced.staging, expression, state, subject.point, settings, make)

    def _program(
        self, expression: Expression, state: Sequence[Array], *, compiles: bool
    ) -> _Program | str:
        """It gives the outputs of `f`, and then the parts of each operator's result."""
        subject, terms = self._subject, expression.terms
        parts = expression.outputs[: self._traced.parts]
        mixing = where_points_may_mix(parts, expression.inputs, subject.batch or 1)
        try:
            self._require_suitable(expression, is_proved=mixing is None)
            derived, route = self._derived(expression, state)
            like = [*subject.point, *state]
            budgeted = within_budget(
                subject, self._traced.staging, derived, bytes_of(terms), like, compiles=compiles
            )
        except Unsuited as reason:
            return str(reason)
        except ReverseModeFails as error:
            return f"its terms cannot be differentiated: {error}"
        except MemoryBudgetError:
            if not self._has_rival:
                raise
            return "one point exceeds the budget"
        if budgeted.chunk is not None:
            route += f", for {budgeted.chunk:,} points at a time"
        is_plain = budgeted.chunk is None and shows_its_derivatives(expression)
        return _Program(budgeted, route, mixing is None, is_plain)

    def _require_suitable(self, expression: Expression, *, is_proved: bool) -> None:
        terms = expression.terms
        moving = depending_on(expression.inputs, terms)
        for term in filter(moving.__contains__, terms):
            if term.op == "call" and term.attr.custom and not term.attr.forward:
                raise Unsuited(f"{described_term(term)} has a custom backward pass")
            dtype = term.spec.dtype
            if self._has_rival and is_inexact(dtype) and epsilon(dtype) > epsilon("float32"):
                raise Unsuited("jets would be in half precision")
        has_effects = any(x.attr.specs or x.attr.name == STORE for x in expression.effects)
        if not is_proved and (has_effects or self._has_rival):
            raise Unsuited("only a test can tell whether the points are independent")

    def _derived(self, expression: Expression, state: Sequence[Array]) -> Derived:
        traced, subject, count = self._traced, self._subject, len(self._subject.point)
        wanted = [Wanted(y, IDENTITY) for y in range(len(expression.outputs))]
        wanted += [Wanted(y, operator) for operator in self._operators for y in range(traced.parts)]
        # A trace may write only to what it closes over, so those arrays become inputs last.
        targets = {id(x.args[0].attr) for x in expression.effects if x.attr.name == STORE}
        written = [x for x in state if id(traced.options.held_for(x)) in targets]
        read = [x for x in state if id(traced.options.held_for(x)) not in targets]
        like = [*subject.point, *read]
        differentiator = Differentiator(
            traced.staging, subject.xp, like, count, subject.batch, subject.call
        )
        derived, route = differentiator(
            traced.with_state(expression, read), wanted, may_nest=not self._has_rival
        )
        derived = traced.with_state(derived, written)
        inputs = dict(zip(map(id, [*read, *written]), derived.inputs[count:], strict=True))
        ordered = [*derived.inputs[:count], *(inputs[id(x)] for x in state)]
        return Derived(replace(derived, inputs=ordered), route)
