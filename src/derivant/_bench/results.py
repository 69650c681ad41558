"""The results of `dv.bench`: times, their ratios, a table and a file."""

import json
import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from derivant._util.arguments import require_flags
from derivant._util.errors import BadValueError
from derivant._util.files import Output, starts_like
from derivant._util.text import Printed, aligned, counted, format_seconds, printable

FORMAT, VERSION = "derivant.bench", 1
_IS_OURS = starts_like(rb'\{\s*"format": "%b"' % FORMAT.encode())
_RISK = 0.05
_NEGLIGIBLE = 1.02
"""Code layout and allocation alone move timings by this much, however many rounds are taken."""


class Ratio(NamedTuple):
    """One candidate's time over another's, with a 95% interval."""

    value: float
    low: float
    high: float

    @property
    def clear(self) -> bool:
        """Whether the interval shows a difference."""
        return self.low > _NEGLIGIBLE or self.high < 1 / _NEGLIGIBLE

    def __str__(self) -> str:
        if not self.clear:
            return "no clear difference"
        if self.value > 1:
            word, value, low, high = "slower", self.value, self.low, self.high
        else:
            word, value, low, high = "faster", 1 / self.value, 1 / self.high, 1 / self.low
        return f"{_figure(value)}× {word} ({_figure(low)} to {_figure(high)})"


def _figure(value: float) -> str:
    """About three significant digits."""
    if value >= 99.5:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 9.95 else f"{value:.2f}"


def paired_ratio(times: Sequence[float], others: Sequence[float]) -> Ratio:
    """The median ratio within a round, which cancels drift, and the sign test's interval for it.

    The interval assumes nothing about the shape of the noise. Under six rounds it is unbounded.
    """
    # `scipy.stats` is slow to import, and fails to if a framework is blocked in `sys.modules`.
    from scipy.special import bdtr as binomial_cdf

    ratios = sorted(a / b for a, b in zip(times, others, strict=True))
    median, count = statistics.median(ratios), len(ratios)
    # The chance that the true median lies below each of the sorted ratios.
    below = binomial_cdf(range(count), count, 0.5)
    rank = int((below <= _RISK / 2).sum())
    if rank == 0:
        return Ratio(median, 0.0, math.inf)
    return Ratio(median, ratios[rank - 1], ratios[-rank])


@dataclass(frozen=True)
class Timing:
    """One candidate's times, in seconds."""

    first_call: float
    """Includes tracing and compiling."""
    times: tuple[float, ...]
    """The time of one call, in each round of the steady state."""
    calls_per_round: int
    recompiles: int
    """Compiles during the steady state. If there are any, `times` includes them."""

    @property
    def median(self) -> float:
        return statistics.median(self.times)


@dataclass(frozen=True, repr=False)
class Results(Printed, Mapping[str, Timing]):
    """A `Timing` for each name. Print it for a table."""

    _timings: Mapping[str, Timing]
    checked: bool
    """Whether the candidates' results were compared, and so found to agree."""
    environment: Mapping[str, Any]
    """Versions, devices and thread counts."""

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def ratio(self, name: str, other: str) -> Ratio:
        """The time of `name` over that of `other`: `.value`, `.low`, `.high` and `.clear`."""
        for key in name, other:
            if key not in self:
                fix = f"use one of {', '.join(map(repr, self))}."
                raise BadValueError._at("r.ratio", f"no candidate is called {key!r}", fix)
        return paired_ratio(self[name].times, self[other].times)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the results as JSON. If that fails, a file already at `path` is left as it was.

        Args:
            force: Whether to replace a file that does not hold earlier results.
        """
        require_flags("r.save", force=force)
        output = Output("r.save", Path(path), _IS_OURS, force)
        record = {
            "format": FORMAT,
            "version": VERSION,
            "environment": self.environment,
            "checked": self.checked,
            "candidates": {name: {"median": t.median, **asdict(t)} for name, t in self.items()},
        }
        output.write((json.dumps(record, indent=1) + "\n").encode())

    def __repr__(self) -> str:
        fastest = min(self, key=lambda name: self[name].median)
        rows, notes = [("", "first call", "median", "against the fastest")], []
        for name, timing in self.items():
            verdict = "fastest" if name == fastest else str(self.ratio(name, fastest))
            first, median = map(format_seconds, (timing.first_call, timing.median))
            rows.append((printable(name), first, median, verdict if len(self) > 1 else ""))
            if timing.recompiles:
                notes.append(
                    f"{printable(name)} compiled again ({counted(timing.recompiles, 'time')}) "
                    "after warming up, so its median includes compiling."
                )
        rounds = counted(len(self[fastest].times), "round")
        devices, threads = self.environment["devices"], self.environment["threads"]
        summary = f"{rounds} on {', '.join(devices)}, {counted(threads, 'thread')}"
        if self.checked:
            summary += "; results agree"
        elif len(self) > 1:
            summary += "; results NOT compared"
        return "\n".join([*aligned(rows, " rr"), summary, *notes])
