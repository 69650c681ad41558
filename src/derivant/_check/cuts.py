"""Checking a long function that cuts gradients, as a solver does when it chooses its steps.

The usual way finds a wrong entry, lays it to a cut, and checks again with the cuts held constant,
which takes thousands of runs. Here they are held from the start, and a few more runs measure what
they lose.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from derivant._check import tape
from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.culprits import CUT_HINT, Culprit, with_culprit
from derivant._check.differences import SIGNIFICANCE, Vector, norm
from derivant._check.evidence import format_share
from derivant._check.findings import Fault, Finding, Mode, Outcome, RunError
from derivant._check.numerics import against_differences
from derivant._check.problem import Problem
from derivant._check.tape import OpSite, RecordedCall
from derivant._ir.specs import epsilon

_STEPS = (2.0**-20, 2.0**-23)
"""Too short to change a solver's decisions, and long enough to leave eight digits in float64."""
_HARMLESS = 1e-4
"""A smaller share of a derivative is what a solver's choice of steps has in it."""


def against_differences_by_cuts(
    comparator: Comparator, modes: Sequence[Mode], rng: np.random.Generator
) -> Outcome | None:
    """`None` if the function is short, has no cuts, or does not run so in float64."""
    free = comparator.values
    if not free.function.is_long or free.precision.epsilon > epsilon():
        return None
    try:
        cuts = tape.record(free, only_cuts=True)
        if not cuts:
            return None
        held = _holding(free, cuts)
        outcome = Outcome(cuts_are_judged=True)
        for leaf in free.leaves:
            outcome.absorb(_Loss(free, leaf, rng).judge(held, cuts))
    except RunError:
        return None
    outcome.absorb(against_differences(replace(comparator, values=held), modes, rng))
    return outcome


def _holding(problem: Problem, cuts: Sequence[RecordedCall]) -> Problem:
    return Problem(tape.with_constant_results(problem.function, cuts), problem.widening)


class _Loss:
    """The part of the derivative along a random direction of one input that goes through cuts."""

    def __init__(self, free: Problem, leaf: int, rng: np.random.Generator) -> None:
        self._free, self._leaf = free, leaf
        self._direction: Direction = free.random_direction(rng, leaf)
        self._slopes = self._slopes_of(free)

    def _slopes_of(self, problem: Problem) -> list[Vector]:
        return [
            (problem.value(self._direction, step) - problem.value(self._direction, -step))
            / step
            / 2
            for step in _STEPS
        ]

    def share(self, held: Problem) -> float:
        """Of the whole derivative. It is zero unless it stands out from rounding."""
        kept = self._slopes_of(held)
        lost, again = (whole - part for whole, part in zip(self._slopes, kept, strict=True))
        error = norm(lost - again) + epsilon() * norm(held.y) / _STEPS[0]
        if not np.isfinite(error):
            raise RunError(FloatingPointError("a step leaves the domain"))
        if norm(lost) <= SIGNIFICANCE * error:
            return 0.0
        return norm(lost) / max(norm(self._slopes[0]), norm(kept[0]))

    def judge(self, held: Problem, cuts: Sequence[RecordedCall]) -> Outcome:
        share, name = self.share(held), self._free.inputs.names[self._leaf]
        if share > _HARMLESS:
            message = f"gradient cuts lose {format_share(share)} of the derivative in {name}"
            fault = Fault(Finding("cut", message, input=name), leaf=self._leaf)
            return Outcome([with_culprit(fault, Culprit.of(self._worst(cuts).call, CUT_HINT))])
        if not share:
            return Outcome()
        # All of it may lie in one entry of the Jacobian.
        sensitivity = 2 * share * self._free.inputs.sizes[self._leaf] ** 0.5
        note = (
            f"gradient cuts lose less than {_HARMLESS:g} of the derivative, as those in a solver's "
            "choice of steps do"
        )
        return Outcome(sensitivity=sensitivity, notes=[note])

    def _worst(self, cuts: Sequence[RecordedCall]) -> RecordedCall:
        """A call at the site that loses most, found by halving the sites."""
        by_site: dict[OpSite, list[RecordedCall]] = {}
        for cut in cuts:
            by_site.setdefault(cut.id.site, []).append(cut)

        def share_of(sites: tuple[OpSite, ...]) -> float:
            return self.share(_holding(self._free, [c for site in sites for c in by_site[site]]))

        sites = tuple(by_site)
        while len(sites) > 1:
            middle = len(sites) // 2
            sites = max(sites[:middle], sites[middle:], key=share_of)
        return by_site[sites[0]][0]
