"""Operators from one trace of f. It is traced at each call, and the work on its terms is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from derivant import _backends
from derivant._backends.operators import Traced
from derivant._backends.staging import AssumptionFailedError, Caution, TraceOptions
from derivant._ir.differential import IDENTITY, Differential
from derivant._ir.requests import shows_its_derivatives
from derivant._ir.specs import Array
from derivant._ir.terms import STORE, Expression, depending_on, described_term
from derivant._operators.jacobian import jacobian_of
from derivant._operators.partials.budget import Budgeted, ChunkedRun, within_budget
from derivant._operators.subject import Subject, WrongFrameworkError
from derivant._staging.outlines import Outlines, state_of
from derivant._staging.partials import Differentiator, ReverseModeFails, Wanted
from derivant._staging.plan import note_route
from derivant._symbolic.chunks import bytes_of
from derivant._symbolic.points import where_points_may_mix
from derivant._util.errors import CoupledBatchError
from derivant._util.state.reads import CannotKeep
from derivant._util.text import described


class NoProgram(Exception):
    """Why the terms will not do, and a function to differentiate in their place."""

    def __init__(self, why: str, function: Traced, *, is_pure: bool = False) -> None:
        """If `is_pure`, that function may be run again."""
        super().__init__(why)
        self.why, self.function, self.is_pure = why, function, is_pure


@dataclass(frozen=True)
class _Program:
    budgeted: Budgeted
    route: str
    is_proved: bool
    """Whether the terms show that the points are independent."""
    is_plain: bool
    """Whether an enclosing trace would see all that its derivatives depend on."""


_programs = Outlines[_Program](32)


def by_trace(
    subject: Subject, operators: Sequence[Differential]
) -> tuple[list[list[Array]], list[Any]]:
    """For each operator, the real parts of its result; and the other leaves of f(x)."""
    if subject.layout(subject.inputs).is_empty:
        raise NoProgram("x is empty", subject)
    call = _TracedCall(subject, operators)
    try:
        return call.results()
    except AssumptionFailedError:
        raise NoProgram("a numerical test inside f has failed", subject) from None


class _TracedCall:
    def __init__(self, subject: Subject, operators: Sequence[Differential]) -> None:
        self._subject, self._operators = subject, operators
        self._staging = staging = _backends.for_staging(subject.backend.name)
        self._is_enclosed = staging.is_tracing()
        self._asked = [IDENTITY, *operators] if self._is_enclosed else operators
        """An enclosing trace needs f(x), to share a pass between this call and others."""
        in_transform = staging.in_transform()
        self._options = TraceOptions(
            smooth=True,
            caution=Caution.TESTING,
            keeps_effects=True,
            in_transform=in_transform,
            runs_once=not in_transform and not self._is_enclosed,
            for_operator=True,
        )
        self._require_no_types()
        self._traced = self._trace()
        self._require_no_types()  # which f may have brought in by closure

    def _require_no_types(self) -> None:
        if self._subject.sharding_adapter.has_types:
            raise NoProgram("its arrays are sharded by type", self._subject)

    def _flat(self, *point: Array) -> list[Array]:
        """The real parts of f(x), and then its arrays that are not floating."""
        subject = self._subject
        parts, (leaves, _) = subject(point)
        floating = set(subject.outputs.positions)
        self._others = [
            i for i, y in enumerate(leaves) if i not in floating and subject.backend.owns(y)
        ]
        self._leaves = [None if subject.backend.owns(y) else y for y in leaves]
        self._parts = len(parts)
        return [*parts, *(leaves[i] for i in self._others)]

    def _trace(self) -> Expression:
        subject = self._subject
        try:
            return self._staging.trace(self._flat, subject.point, subject.call, self._options)
        except (WrongFrameworkError, MemoryError):
            raise
        except CannotKeep as obstacle:
            raise NoProgram(obstacle.why, subject) from None
        except Exception as error:  # if it is f's own, it comes again when f runs untraced
            why = getattr(error, "why", None) or f"tracing f fails: {described(error)}"
            raise NoProgram(why, subject) from None

    def _all_leaves(self, arrays: Sequence[Array]) -> list[Any]:
        given = dict(zip(self._others, arrays, strict=True))
        return [given.get(i, y) for i, y in enumerate(self._leaves)]

    def _replayed(self, point: Sequence[Array]) -> tuple[Sequence[Array], Any]:
        """As the subject, but without running the Python of f a second time."""
        originals = state_of(self._traced, self._options)
        terms = self._with_state(self._traced, originals)
        results = self._staging.runner(terms, point)(*point, *originals)
        return results[: self._parts], (self._all_leaves(results[self._parts :]), None)

    def _with_state(self, expression: Expression, state: Sequence[Array]) -> Expression:
        held = list(map(self._options.held_for, state))
        return expression.with_arrays(held, list(map(self._subject.backend.spec, state)))

    def results(self) -> tuple[list[list[Array]], list[Any]]:
        subject, staging, traced = self._subject, self._staging, self._traced
        state, xp = state_of(traced, self._options), subject.shared_xp
        if self._is_enclosed or (xp.device.fuses and not xp.is_concrete([*subject.point, *state])):
            program = self._program(traced, state, compiles=self._is_enclosed)
        else:
            settings = (
                tuple(self._operators),
                staging.signature(subject.point, 0, state),
                (subject.batch, subject.budget, xp.device, self._parts),
            )
            program, state = _programs.find(
                staging, traced, state, subject.point, settings, self._kept_program
            )
        if not program.is_proved:
            self._require_independence()
        run, peak, _ = program.budgeted
        xp.within_budget(peak, subject.budget, subject.batch)
        note_route(self._operators, program.route)
        outputs = iter(
            (partial(run, xp) if isinstance(run, ChunkedRun) else run)(*subject.point, *state)
        )
        values, *parts = [list(islice(outputs, self._parts)) for _ in self._asked]
        if self._is_enclosed and subject.batch and program.is_plain:
            operators = [operator for operator in self._operators for _ in values]
            results = [y for own in parts for y in own]
            staging.note_operators(values * len(parts), state, subject.point, results, operators)
        return parts if self._is_enclosed else [values, *parts], self._all_leaves(list(outputs))

    def _kept_program(self, traced: Expression, state: Sequence[Array]) -> tuple[_Program, bool]:
        return self._program(traced, state, compiles=True), True

    def _program(self, traced: Expression, state: Sequence[Array], *, compiles: bool) -> _Program:
        subject, staging, point = self._subject, self._staging, self._subject.point
        terms = traced.terms
        moving = depending_on(traced.inputs, terms)
        for term in terms:
            if term in moving and term.op == "call" and term.attr.custom and not term.attr.forward:
                why = f"{described_term(term)} has a custom backward pass"
                raise NoProgram(why, self._replayed, is_pure=not traced.effects)
        parts = traced.outputs[: self._parts]
        mixing = where_points_may_mix(parts, traced.inputs, subject.batch or 1)
        if mixing is not None and any(x.attr.specs or x.attr.name == STORE for x in traced.effects):
            raise NoProgram("f draws or writes, and may mix the points", self._replayed)

        # A trace may write only to what it closes over, so those arrays become inputs last.
        written = {id(x.args[0].attr) for x in traced.effects if x.attr.name == STORE}
        order = sorted(
            range(len(state)), key=lambda i: id(self._options.held_for(state[i])) in written
        )
        arrays, read = [state[i] for i in order], len(state) - len(written)
        wanted = [Wanted(y, operator) for operator in self._asked for y in range(len(parts))]
        wanted += [Wanted(y, IDENTITY) for y in range(len(parts), len(traced.outputs))]
        like = [*point, *arrays[:read]]
        differentiate = Differentiator(
            staging, subject.xp, like, len(point), subject.batch, subject.call
        )
        try:
            expression, route = differentiate(self._with_state(traced, arrays[:read]), wanted)
        except ReverseModeFails as error:
            raise NoProgram(
                f"its terms cannot be differentiated: {error}", self._replayed
            ) from None
        expression = self._with_state(expression, arrays[read:])
        inputs = dict(zip(order, expression.inputs[len(point) :], strict=True))
        ordered = [*expression.inputs[: len(point)], *(inputs[i] for i in range(len(state)))]
        expression = replace(expression, inputs=ordered)
        budgeted = within_budget(
            subject, staging, expression, bytes_of(terms), [*point, *state], compiles=compiles
        )
        if budgeted.chunk is not None:
            route += f", for {budgeted.chunk:,} points at a time"
        is_plain = budgeted.chunk is None and shows_its_derivatives(traced)
        return _Program(budgeted, route, mixing is None, is_plain)

    def _require_independence(self) -> None:
        """By the test of `dv.jacobian`. Its error names a line only if it is given f itself."""
        subject = self._subject
        try:
            jacobian_of(
                subject.with_function(lambda x: (self._replayed(x)[0], None), subject.point)
            )
        except CoupledBatchError as error:
            found = error
        else:
            return
        jacobian_of(subject)
        raise found
