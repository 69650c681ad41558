"""Operators from the terms of one run of `f`. The work on those terms is kept for later runs."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice

from derivant import _backends
from derivant._backends.operators import Replay, Trace
from derivant._backends.staging import TraceOptions, UntraceableError
from derivant._ir.differential import Differential
from derivant._ir.specs import Array, epsilon, is_inexact
from derivant._ir.terms import Expression, depending_on, described_term
from derivant._operators.partials.budget import Budgeted, ChunkedRun, within_budget
from derivant._operators.second.nested import Nesting
from derivant._operators.subject import Subject
from derivant._staging.differentiator import Differentiator, ReverseModeFails, Wanted
from derivant._staging.outlines import KeptWork, Outlines, state_of
from derivant._staging.plan import note_route
from derivant._staging.rules import Unsuited
from derivant._symbolic.chunks import bytes_of
from derivant._symbolic.points import where_points_may_mix
from derivant._util.errors import DerivantError, MemoryBudgetError, UnsupportedVersionError
from derivant._util.state.reads import CannotKeep
from derivant._util.text import described


@dataclass(frozen=True)
class _OperatorProgram:
    budgeted: Budgeted
    """It takes the point and the state, and gives the real parts of each operator's result."""
    route: str
    is_proved: bool
    """Whether the terms show that the points are independent."""


_Found = _OperatorProgram | str
"""Or why there is none."""
_MOST_KEPT = 32
_by_graph, _by_outline = KeptWork[_Found](_MOST_KEPT), Outlines[_Found](_MOST_KEPT)


def by_terms(
    subject: Subject, trace: Trace, operators: Sequence[Differential], *, has_rival: bool = False
) -> list[list[Array]] | str:
    """For each operator, the real parts of its result. Or else why the terms will not do.

    If the caller `has_rival`, a fast route of its own, then only the best cases are taken.
    """
    if (replay := trace.replay) is None:
        return trace.obstacle
    if subject.sharding_adapter.has_types:
        return "its arrays are sharded by type"
    if subject.layout(subject.inputs).is_empty:
        return "x is empty"
    finder = _ProgramFinder(subject, replay, tuple(operators), has_rival)
    try:
        program, state = finder.find()
    except (UntraceableError, CannotKeep) as obstacle:
        return obstacle.why
    except UnsupportedVersionError:
        return "this version of the framework cannot be traced"
    if isinstance(program, str):
        return program
    if not program.is_proved:
        Nesting(subject, trace, subject.point).first_order(subject.point)  # which tests that
    (run, peak, chunk), xp = program.budgeted, subject.shared_xp
    xp.within_budget(peak, subject.budget, subject.batch)
    with trace.forward.session(subject.call) if trace.forward else nullcontext():
        results = (partial(run, xp) if isinstance(run, ChunkedRun) else run)(*subject.point, *state)
    note_route(operators, program.route)
    count, given = len(results) // len(operators), iter(results)
    if subject.batch and chunk is None and trace.forward and replay.anchors:
        applied = [operator for operator in operators for _ in range(count)]
        outputs = [*trace.forward.outputs] * len(operators)
        finder.staging.note_operators(outputs, replay.anchors, results, applied)
    return [list(islice(given, count)) for _ in operators]


class _ProgramFinder:
    def __init__(
        self, subject: Subject, replay: Replay, operators: Sequence[Differential], has_rival: bool
    ) -> None:
        self._subject, self._replay = subject, replay
        self._operators, self._has_rival = operators, has_rival
        self.staging = _backends.for_staging(subject.backend.name)

    def find(self) -> tuple[_Found, Sequence[Array]]:
        """With the arrays that it takes after the point."""
        subject, replay, xp = self._subject, self._replay, self._subject.shared_xp
        like = [*subject.point, *replay.state]
        settings = (
            (self._operators, self._has_rival, subject.batch, subject.budget, xp.device),
            self.staging.signature(like, 0, ()),
        )
        # An enclosing trace is made once, and its plan is to name the lines of this very call.
        may_keep = not self.staging.is_tracing()
        if replay.key is not None:

            def from_graph(varying: Collection[int]) -> tuple[_Found, bool]:
                fixed = dict(
                    pair for i, pair in enumerate(replay.numbers.items()) if i not in varying
                )
                try:
                    traced = self._traced(fixed)
                except UntraceableError as obstacle:
                    return obstacle.why, True
                except DerivantError:
                    raise
                except RuntimeError as error:
                    # PyTorch refuses to track some settings, such as the weights of a loss.
                    return f"its graph cannot be traced: {described(error)}", True
                return self._program(traced, like, compiles=True), True

            numbers = list(replay.numbers.values())
            found = (
                _by_graph.find((replay.key, settings), numbers, from_graph)
                if may_keep
                else from_graph(())
            )
            return found[0], replay.state

        traced = self._traced({})

        def from_terms(
            lifted: Expression, constants: Sequence[Array], *, compiles: bool = True
        ) -> tuple[_Found, bool]:
            expression = lifted.with_arrays(constants, list(map(subject.backend.spec, constants)))
            return self._program(expression, [*like, *constants], compiles=compiles), True

        constants = state_of(traced, TraceOptions())
        calls = (term.attr for term in traced.terms if term.op == "call")
        # A custom rule may close over a tracer, and has a new key in every trace.
        if any(call.custom and not call.facts.elementwise for call in calls) and not xp.is_concrete(
            like
        ):
            return from_terms(traced, constants, compiles=False)[0], [*replay.state, *constants]
        program, constants = _by_outline.find(
            self.staging, traced, constants, like, settings, from_terms
        )
        return program, [*replay.state, *constants]

    def _traced(self, numbers: dict[int, float]) -> Expression:
        """With these numbers in the places of some of the state."""
        subject, replay, count = self._subject, self._replay, len(self._subject.point)

        def function(*arrays: Array) -> Sequence[Array]:
            return replay.function(*(numbers.get(i - count, x) for i, x in enumerate(arrays)))

        options = TraceOptions(smooth=True, line=replay.line)
        return self.staging.trace(function, [*subject.point, *replay.state], subject.call, options)

    def _program(self, expression: Expression, like: Sequence[Array], *, compiles: bool) -> _Found:
        subject, staging, count = self._subject, self.staging, len(self._subject.point)
        outputs = range(len(expression.outputs))
        wanted = [Wanted(y, operator) for operator in self._operators for y in outputs]
        mixing = where_points_may_mix(
            expression.outputs, expression.inputs[:count], subject.batch or 1
        )
        differentiator = Differentiator(
            staging, subject.xp, like, count, subject.batch, subject.call
        )
        try:
            self._require_suitable(expression, is_proved=mixing is None)
            derived, route = differentiator(expression, wanted, may_nest=not self._has_rival)
            free = bytes_of(expression.terms)
            budgeted = within_budget(subject, staging, derived, free, like, compiles=compiles)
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
        return _OperatorProgram(budgeted, route, mixing is None)

    def _require_suitable(self, expression: Expression, *, is_proved: bool) -> None:
        terms = expression.terms
        moving = depending_on(expression.inputs[: len(self._subject.point)], terms)
        for term in filter(moving.__contains__, terms):
            if term.op == "call" and term.attr.custom and not term.attr.forward:
                raise Unsuited(f"{described_term(term)} has a custom backward")
            dtype = term.spec.dtype
            if self._has_rival and is_inexact(dtype) and epsilon(dtype) > epsilon("float32"):
                raise Unsuited("jets would be in half precision")
        if self._has_rival and not is_proved:
            raise Unsuited("only a test can tell whether the points are independent")
