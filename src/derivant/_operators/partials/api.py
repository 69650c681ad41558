"""`dv.partials`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from derivant._backends.compiler import outside_compiler
from derivant._backends.operators import Trace
from derivant._ir.differential import IDENTITY, Differential
from derivant._ir.specs import Array
from derivant._operators.partials.nested import by_nested_jacobians
from derivant._operators.partials.programs import by_terms
from derivant._operators.subject import Subject, with_subject
from derivant._staging.plan import note_route
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.text import counted

_CALL = "dv.partials"


class _Partials(NamedTuple):
    results: tuple[Any, ...]

    @property
    def value(self) -> Any:
        """What processes compare, to see that they agree."""
        return self.results[0]


@outside_compiler
def partials(
    f: Callable[[Any], Any],
    x: Any,
    operators: Sequence[Differential | float],
    *,
    batched: bool = False,
    memory: int | str | None = None,
    devices: Any = None,
) -> tuple[Any, ...]:
    """Each of the `operators` applied to `f` at `x`, all in one pass. Each is shaped like f(x).

    `f`, `x`, `batched`, `memory` and `devices` are as for `jacobian`. Data that differs by point,
    such as a tabulated coefficient, comes by closure.

    Args:
        operators: A list of operators made from `D`, in which 1 is the identity.
    """
    use = partial(_partials, operators=_checked(operators))
    return with_subject(use, _CALL, f, x, batched, memory, False, devices).results


def _checked(operators: Any) -> list[Differential]:
    if isinstance(operators, Mapping | set | str) or not isinstance(operators, Iterable):
        problem = f"operators is a {type(operators).__name__}, not a list"
        fix = "give a list, as in (u_x,) = dv.partials(f, x, [dv.D(0)])."
        raise BadTypeError._at(_CALL, problem, fix)
    checked = [Differential.of(operator, _CALL) for operator in operators]
    if not checked:
        fix = "list what you need, as in [1, dv.D(0), dv.D(1)**2]."
        raise BadValueError._at(_CALL, "operators is empty", fix)
    return checked


def _partials(subject: Subject, operators: Sequence[Differential]) -> _Partials:
    _require_columns(subject, operators)
    trace = subject.operators.trace(subject, subject.point, _CALL)
    results = subject.xp.with_one_read(lambda: _applied(subject, trace, operators))
    outputs, others = subject.outputs, None
    if IDENTITY in operators and len(outputs.positions) < outputs.count:
        _, (others, _) = trace.again(subject.point, trace.closure)
    pairs = zip(operators, results, strict=True)
    return _Partials(tuple(outputs.build(y, others if x == IDENTITY else None) for x, y in pairs))


def _applied(
    subject: Subject, trace: Trace, operators: Sequence[Differential]
) -> list[list[Array]]:
    """For each operator, the floating leaves of its result."""
    found = by_terms(subject, trace, operators)
    if isinstance(found, str):
        note_route(operators, f"nested Jacobians, because {found}")
        return by_nested_jacobians(subject, trace, operators, found)
    return list(map(subject.floating_leaves, found))


def _require_columns(subject: Subject, operators: Sequence[Differential]) -> None:
    is_batched = subject.batch is not None
    size = subject.layout(subject.inputs).inputs.size
    last = max((column for operator in operators for column in operator.columns), default=-1)
    if last >= size:
        owner = "each sample of x" if is_batched else "x"
        problem = f"D({last}) is asked for, but {owner} has {counted(size, 'column')}"
        raise BadValueError._at(_CALL, problem, "count the columns from 0.")
