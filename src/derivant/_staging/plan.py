"""What simplification did to one trace."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from textwrap import shorten

from derivant._ir.differential import Differential
from derivant._ir.terms import Expression
from derivant._staging.pipeline import Simplifier
from derivant._symbolic.rewrites import DROP, RULES
from derivant._util.text import Printed, aligned, counted, printable

_MOST_LISTED = 8
_routes: ContextVar[list[str] | None] = ContextVar("routes", default=None)


@contextmanager
def routes_noted() -> Iterator[list[str]]:
    """Collects how the calls of `dv.partials` in a function are computed."""
    routes: list[str] = []
    token = _routes.set(routes)
    try:
        yield routes
    finally:
        _routes.reset(token)


def note_route(operators: Iterable[Differential], route: str) -> None:
    if (routes := _routes.get()) is not None:
        routes.append(operators_text(operators, route))


def operators_text(operators: Iterable[Differential], route: str) -> str:
    rounded = (Differential((index, float(f"{c:.6g}")) for index, c in x.terms) for x in operators)
    names = [shorten(repr(x), 60, placeholder=" …") for x in dict.fromkeys(rounded)]
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED - 1 :] = [f"and {len(names) - _MOST_LISTED + 1:,} more"]
    return f"[{', '.join(names)}] by {route}"


@dataclass(frozen=True, repr=False)
class StagingPlan(Printed):
    """
    Attributes:
        before: The operations of `f`, as traced.
        after: Those of what is run. For a derivative, at one point.
        route: How a derivative was made, and why. Otherwise empty.
        rules: How often each rule was applied, by name.
        exact: Whether none of them can change rounding.
        finished: False if the work limit was reached.
        resizes: Whether it serves other batch sizes too.
        operators: The differential operators that `f` asks for, and how each set is computed.
        plain: Why calls run `f` the plain way, and not this trace. Otherwise empty.
    """

    before: int
    after: int
    route: str
    rules: Mapping[str, int]
    exact: bool
    finished: bool
    _title: str
    _rounding: frozenset[str]
    operators: Sequence[str] = ()
    resizes: bool = False
    plain: str = ""

    def __repr__(self) -> str:
        if self.route:
            counts = (
                f"{counted(self.after, 'operation')}, from {self.before:,} in f, by {self.route}"
            )
        else:
            counts = f"{counted(self.before, 'operation')} before, {self.after:,} after"
        lines = [f"{self._title}: {counts}"]
        lines += [f"  {line}" for line in self.operators]
        rows = [
            (name, f"{count:,} ×", "changes rounding" if name in self._rounding else "exact")
            for name, count in self.rules.items()
        ]
        lines += [f"  {line}" for line in aligned(rows, " r")]
        if not self.finished:
            lines.append("  stopped at the work limit")
        if self.resizes:
            lines.append("  it serves other sizes too")
        if self.plain:
            lines.append(f"  but f is run the plain way, because {self.plain}")
        return "\n".join(map(printable, lines))


def plan_of(
    name: str,
    traced: Expression,
    simple: Expression,
    by: Simplifier,
    route: str,
    operators: Sequence[str],
) -> StagingPlan:
    used = by.used.copy()
    if not route:
        used[DROP] += traced.dead
    rules = [rule for rule in RULES if used[rule] > 0]
    rounding = frozenset(rule.name for rule in rules if not rule.exact)
    specs = [str(x.spec) for x in traced.inputs]
    title = f"{name}({', '.join([*specs[:4], '…'] if len(specs) > 4 else specs)})"
    counts = {rule.name: used[rule] for rule in rules}
    exact, finished = not rounding and not route, by.work.left >= 0
    return StagingPlan(
        traced.written,
        simple.operations,
        route,
        counts,
        exact,
        finished,
        title,
        rounding,
        tuple(operators),
    )
