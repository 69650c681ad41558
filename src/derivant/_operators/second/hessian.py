"""`dv.hessian`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from derivant._backends.compiler import outside_compiler
from derivant._backends.operators import Trace
from derivant._ir.specs import Array
from derivant._operators.matrix import MemberCall
from derivant._operators.operator import Jacobian, Per, member
from derivant._operators.plan import Plan, explain
from derivant._operators.planner import Choice
from derivant._operators.routes.traits import LAPLACIAN
from derivant._operators.second.forward import ForwardLaplacian
from derivant._operators.second.nested import Nesting
from derivant._operators.subject import Subject, with_subject
from derivant._operators.tasks import Kind, Task
from derivant._util.errors import BadValueError, MemoryBudgetError

_WORTH_COMPARING = 0.05
"""Seconds. A forward Laplacian that takes longer is weighed against the other routes."""


@outside_compiler
def hessian(
    f: Callable[[Any], Any],
    x: Any,
    *,
    batched: bool = False,
    memory: int | str | None = None,
    has_aux: bool = False,
    devices: Any = None,
) -> "Hessian":
    """The Jacobian of the gradient of `f` at `x`, as an operator whose `value` is f(x).

    `f` gives one number, or with `batched=True` one for each sample. The arguments and the members
    are those of `jacobian`.
    """
    return with_subject(_hessian, "dv.hessian", f, x, batched, memory, has_aux, devices)


def _hessian(subject: Subject) -> "Hessian":
    trace = subject.operators.trace(subject, subject.point, subject.call)
    return subject.xp.with_one_read(lambda: _from_trace(subject, trace))


def _from_trace(subject: Subject, trace: Trace) -> "Hessian":
    def require_scalar() -> None:
        outputs = subject.outputs
        if subject.layout(outputs).outputs.size != 1 or len(outputs.specs) != 1:
            shapes = ", ".join(str(spec.shape) for spec in outputs.specs)
            each, fix = " for each sample", "reduce it over all axes but the first"
            if subject.batch is None:
                each, fix = (
                    "",
                    "reduce it to a scalar; or, for a number per sample, pass batched=True",
                )
            raise BadValueError._at(
                subject.call,
                f"f has to give one number{each}, but f(x) has shape {shapes}",
                f"{fix}. dv.laplacian takes any output.",
            )

    nesting = Nesting(subject, trace, subject.point)
    matrix, outputs = nesting.hessian(0, require_scalar), subject.outputs
    results, aux = matrix.linearization.aux
    forward: ForwardLaplacian | str = trace.obstacle or "the Hessian is empty"
    if trace.forward is not None and not matrix.structure.layout.is_empty:
        forward = ForwardLaplacian.of(subject, trace)
    value = outputs.tree.unflatten(results)
    return Hessian(matrix, nesting.gradient_leaves(0), subject.inputs, value, aux, _forward=forward)


@dataclass(frozen=True, eq=False, repr=False)
class Hessian(Jacobian):
    _forward: ForwardLaplacian | str = ""
    """The forward Laplacian, or why there is none."""

    @member
    def trace(self, *, route: str | None = None, progress: bool | None = None) -> Array:
        """The Laplacian."""
        request = MemberCall("H.trace", route, progress)
        forward, matrix = self._forward, self._matrix
        if isinstance(self._by_laplacian(request), str) or isinstance(forward, str):
            return super().trace(route=route, progress=progress)

        def safe(slots: Sequence[Array]) -> Array:
            moved = replace(matrix, linearization=replace(matrix.linearization, slots=slots))
            return moved.compute(Task(Kind.TRACE), replace(request, route=None))[:, None, None]

        with matrix.linearization.session(request.call) as finish:
            task, slots = forward.task(gradient=False), matrix.linearization.slots
            result = forward.compute(task, request, [], safe, slots)[:, 0, 0]
            return finish(self._unbatched(self._conj(result)))

    @member
    def plan(
        self,
        quantity: str = "squared_norm",
        *,
        per: Per = None,
        center: bool = False,
        pattern: Any = None,
        route: str | None = None,
    ) -> Plan:
        """How the member named `quantity` would be computed, and why. Print it."""
        if quantity != "trace" or per or center or pattern is not None:
            return super().plan(quantity, per=per, center=center, pattern=pattern, route=route)
        choice = self._by_laplacian(MemberCall("H.plan", route))
        if isinstance(choice, str):
            plan = super().plan(quantity, route=route)
            return replace(plan, rejected=[*plan.rejected, (LAPLACIAN.name, choice)])
        assert isinstance(self._forward, ForwardLaplacian)
        plan = explain(choice, self._shape, self._forward.matrix.linearization.graph)
        if claims := self._forward.claims:
            plan = replace(plan, tested=claims, fallback="the other routes")
        return replace(plan, quantity="trace")

    def _by_laplacian(self, request: MemberCall) -> Choice | str:
        """The plan of the forward Laplacian, or why the trace takes another route."""
        forward, forced = self._forward, request.forced
        if forced and not forced.uses_jets:
            return "another route was asked for"
        if isinstance(forward, str):
            if not forced:
                return forward
            problem = f"route={forced.name!r} does not apply: {forward}"
            raise BadValueError._at(request.call, problem, "leave out route=.")
        try:
            choice = forward.choose(forward.task(gradient=False), request)
        except MemoryBudgetError:
            if forced:
                raise
            return "it does not fit the budget"
        assert choice.recipe is not None
        if forced or choice.recipe.cost.seconds < _WORTH_COMPARING:
            return choice
        try:
            other = self._matrix.choose(Task(Kind.TRACE), request).recipe
        except MemoryBudgetError:
            return choice
        assert other is not None
        ratio = choice.recipe.cost.seconds / max(other.cost.seconds, 1e-9)
        return choice if ratio <= 1 else f"about {ratio:.1f}× the time"
