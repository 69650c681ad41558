"""What simplification did to one trace."""

from collections.abc import Mapping
from dataclasses import dataclass

from derivant._util.text import Printed, aligned, counted, printable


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
    """

    before: int
    after: int
    route: str
    rules: Mapping[str, int]
    exact: bool
    finished: bool
    _title: str
    _rounding: frozenset[str]

    def __repr__(self) -> str:
        if self.route:
            counts = (
                f"{counted(self.after, 'operation')}, from {self.before:,} in f, by {self.route}"
            )
        else:
            counts = f"{counted(self.before, 'operation')} before, {self.after:,} after"
        lines = [f"{self._title}: {counts}"]
        rows = [
            (name, f"{count:,} ×", "changes rounding" if name in self._rounding else "exact")
            for name, count in self.rules.items()
        ]
        lines += [f"  {line}" for line in aligned(rows, " r")]
        if not self.finished:
            lines.append("  stopped at the work limit")
        return "\n".join(map(printable, lines))
