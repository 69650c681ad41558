"""Deciding whether one candidate is faster than another."""

from collections.abc import Sequence
from math import comb
from statistics import median
from typing import NamedTuple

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
        slower = self.value > 1
        value, low, high = self if slower else (1 / self.value, 1 / self.high, 1 / self.low)
        word = "slower" if slower else "faster"
        return f"{_figure(value)}× {word} ({_figure(low)} to {_figure(high)})"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}" if value >= 9.95 else f"{value:.2f}"


def paired_ratio(times: Sequence[float], others: Sequence[float]) -> Ratio:
    """The median ratio within a round, which cancels drift, and the sign test's interval for it.

    The interval assumes nothing about the shape of the noise. Under six rounds it is unbounded.
    """
    ratios = sorted(a / b for a, b in zip(times, others, strict=True))
    count, dropped, tail = len(ratios), -1, 0
    while 2 * (tail := tail + comb(count, dropped + 1)) <= _RISK * 2**count:
        dropped += 1
    if dropped < 0:
        return Ratio(median(ratios), 0.0, float("inf"))
    return Ratio(median(ratios), ratios[dropped], ratios[-1 - dropped])
