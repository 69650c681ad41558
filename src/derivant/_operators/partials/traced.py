"""One run of an operator's `f`, as terms. They can stand in for `f` for the rest of that call."""

from collections.abc import Sequence
from typing import Any

from derivant import _backends
from derivant._backends.operators import Traced
from derivant._backends.staging import Caution, TraceOptions
from derivant._ir.specs import Array, is_complex
from derivant._ir.terms import Expression
from derivant._operators.jacobian import jacobian_of
from derivant._operators.subject import Subject, WrongFrameworkError
from derivant._staging.outlines import state_of
from derivant._util.errors import CoupledBatchError
from derivant._util.state.reads import CannotKeep
from derivant._util.text import described


class NoProgram(Exception):
    """Why the terms will not do, and a function to differentiate in their place."""

    def __init__(self, why: str, function: Traced, *, is_pure: bool = False) -> None:
        """If `is_pure`, that function may be run again."""
        super().__init__(why)
        self.why, self.function, self.is_pure = why, function, is_pure


class TracedSubject:
    parts: int
    """The first outputs are that many real parts of f(x). Its other arrays follow."""

    def __init__(self, subject: Subject) -> None:
        """Raises `NoProgram`, with the effects of `f` on tensors and modules undone."""
        self.subject = subject
        self.staging = _backends.for_staging(subject.backend.name)
        self.is_enclosed, in_transform = self.staging.is_tracing(), self.staging.in_transform()
        self.options = TraceOptions(
            smooth=True,
            caution=Caution.TESTING,
            keeps_effects=True,
            for_operator=True,
            runs_once=not in_transform and not self.is_enclosed,
            in_transform=in_transform,
        )
        if subject.layout(subject.inputs).is_empty:
            raise NoProgram("x is empty", subject)
        self._require_no_types()
        self.expression = self._trace()
        self._require_no_types()  # which f may have brought in by closure
        self.state = state_of(self.expression, self.options)

    def _require_no_types(self) -> None:
        if self.subject.sharding_adapter.has_types:
            raise NoProgram("its arrays are sharded by type", self.subject)

    def _flat(self, *point: Array) -> list[Array]:
        subject, owns = self.subject, self.subject.backend.owns
        parts, (leaves, _) = subject(point)
        floating, self.parts = set(subject.outputs.positions), len(parts)
        self._others = [i for i, y in enumerate(leaves) if i not in floating and owns(y)]
        self._leaves = [None if owns(y) else y for y in leaves]
        return [*parts, *(leaves[i] for i in self._others)]

    def _trace(self) -> Expression:
        subject = self.subject
        try:
            return self.staging.trace(self._flat, subject.point, subject.call, self.options)
        except (WrongFrameworkError, MemoryError):
            raise
        except (Exception, CannotKeep) as error:  # if it is f's own, an untraced run raises it too
            why = getattr(error, "why", None) or f"tracing f fails: {described(error)}"
            raise NoProgram(why, subject) from None

    def leaves(self, outputs: Sequence[Array]) -> list[Any]:
        """Those of f(x), from what the expression gives."""
        given = dict(zip(self._others, outputs[self.parts :], strict=True))
        floating = floating_leaves(self.subject, outputs[: self.parts])
        given.update(zip(self.subject.outputs.positions, floating, strict=True))
        return [given.get(i, y) for i, y in enumerate(self._leaves)]

    def with_state(self, expression: Expression, state: Sequence[Array]) -> Expression:
        held = list(map(self.options.held_for, state))
        return expression.with_arrays(held, list(map(self.subject.backend.spec, state)))

    def replayed(self, point: Sequence[Array]) -> tuple[Sequence[Array], Any]:
        """As the subject, but without running the Python of `f` a second time."""
        run = self.staging.runner(self.with_state(self.expression, self.state), point)
        outputs = run(*point, *self.state)
        return outputs[: self.parts], (self.leaves(outputs), None)

    def declined(self, why: str) -> NoProgram:
        return NoProgram(why, self.replayed, is_pure=not self.expression.effects)

    def require_independence(self) -> None:
        """By the test of `dv.jacobian`. Its error names a line only if it is given `f` itself."""
        subject = self.subject
        try:
            jacobian_of(subject.with_function(lambda x: (self.replayed(x)[0], None), subject.point))
        except CoupledBatchError as error:
            found = error
        else:
            return
        jacobian_of(subject)
        raise found


def floating_leaves(subject: Subject, parts: Sequence[Array]) -> list[Array]:
    """Like those of f(x), from real and imaginary parts."""
    given = iter(parts)
    return [
        next(given) + 1j * next(given) if is_complex(spec.dtype) else next(given)
        for spec in subject.outputs.specs
    ]
