"""Checking a long function that cuts gradients, as a solver does when it chooses its steps.

The usual way finds a wrong entry, lays it to a cut, and checks again with the cuts held constant,
which takes thousands of runs. Here they are held from the start, and a few more runs measure what
they lose.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from derivant._check import tape
from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.culprits import CUT_HINT, Culprit, with_culprit
from derivant._check.differences import Measurement, Vector, norm
from derivant._check.evidence import format_share
from derivant._check.findings import Fault, Finding, Mode, Outcome, RunError
from derivant._check.numerics import against_differences
from derivant._check.problem import Problem
from derivant._check.tape import OpSite, RecordedCall
from derivant._ir.specs import epsilon

_STEPS = (2.0**-20, -(2.0**-20), 2.0**-23, -(2.0**-23))
"""Too short to change a solver's decisions, and long enough to leave eight digits in float64."""
_LONG_STEP = 2.0**-6
_HARMLESS = 1e-4
"""A smaller share of a derivative is what a solver's choice of steps has in it."""
_LEAST_REPEATS = 8
"""A cut that runs less often is not a solver's, and is left to the usual way."""


class _UnclearLossError(Exception):
    """A few differences do not show what the cuts lose: for noise, a kink or a custom rule."""


def against_differences_by_cuts(
    comparator: Comparator, modes: Sequence[Mode], rng: np.random.Generator
) -> Outcome | None:
    """`None` if the function is short, repeats no cut, or does not show clearly what they lose."""
    free = comparator.values
    if not free.function.is_long or free.precision.epsilon > epsilon():
        return None
    try:
        every_cut = tape.record(free, only_cuts=True)
        repeats = Counter(cut.id.site for cut in every_cut)
        cuts = [cut for cut in every_cut if repeats[cut.id.site] >= _LEAST_REPEATS]
        if not cuts:
            return None
        held = holding(free, cuts)
        outcome = Outcome(cuts_are_judged=len(cuts) == len(every_cut))
        for leaf in free.leaves:
            outcome.absorb(_Loss(comparator, modes[0], leaf, rng).judge(held, cuts))
    except (RunError, _UnclearLossError):
        return None
    outcome.absorb(against_differences(replace(comparator, values=held), modes, rng))
    return outcome


def rule_ignores(
    rules: Problem, mode: Mode, direction: Direction, kept: Vector, lost: Vector
) -> bool:
    """Whether the rule gives the slope that the cuts keep, without the one that they lose.

    A custom rule may make up for a cut, as that of a fixed point does for its solver.
    """
    cotangent = lost / np.abs(lost).max()
    gap = rules.bilinear(mode, cotangent, direction) - cotangent @ kept
    return bool(abs(gap) < cotangent @ lost / 8)


def holding(problem: Problem, cuts: Sequence[RecordedCall]) -> Problem:
    return Problem(tape.with_constant_results(problem.function, cuts), problem.widening)


class _Loss:
    """The part of the derivative along a random direction of one input that goes through cuts."""

    def __init__(
        self, comparator: Comparator, mode: Mode, leaf: int, rng: np.random.Generator
    ) -> None:
        self._rules, self._mode, self._leaf = comparator.rules, mode, leaf
        self._free = free = comparator.values
        self._direction: Direction = free.random_direction(rng, leaf)
        self._slopes = self._slopes_of(free)

    def _slopes_of(self, problem: Problem) -> Vector:
        """A row for each step. They are one-sided, so that a kink makes them disagree."""
        return np.array([(problem.value(self._direction, h) - problem.y) / h for h in _STEPS])

    def _is_unaffected(self, held: Problem, rows: slice) -> bool:
        """For an output that short steps do not move: whether the cuts change it at a long one."""
        sides = self._free, held
        return np.array_equal(*(side.value(self._direction, _LONG_STEP)[rows] for side in sides))

    def _share_lost_by(self, cuts: Sequence[RecordedCall]) -> float:
        held = holding(self._free, cuts)
        return self._share(held, self._slopes_of(held)).value

    def _share(self, held: Problem, kept: Vector) -> Measurement:
        """Of the derivative of the output that loses most, with the largest error bar of any."""
        outputs = self._free.outputs
        lost, shares, errors = self._slopes - kept, [0.0], [0.0]
        for rows in map(outputs.window, range(len(outputs.specs))):
            size = max(norm(self._slopes[0, rows]), norm(kept[0, rows]))
            if not size and self._is_unaffected(held, rows):
                continue
            rounding = epsilon() * norm(held.y[rows]) / _STEPS[0]
            error = norm(np.ptp(lost[:, rows], axis=0)) + rounding
            if not error < _HARMLESS * size:
                raise _UnclearLossError
            shares.append(norm(lost[:2, rows].mean(axis=0)) / size)
            errors.append(error / size)
        return Measurement(max(shares), max(errors))

    def judge(self, held: Problem, cuts: Sequence[RecordedCall]) -> Outcome:
        held_slopes, inputs = self._slopes_of(held), self._free.inputs
        share, error = self._share(held, held_slopes)
        if share > _HARMLESS:
            whole, kept = self._slopes[:2].mean(axis=0), held_slopes[:2].mean(axis=0)
            if not rule_ignores(self._rules, self._mode, self._direction, kept, whole - kept):
                raise _UnclearLossError
            name = inputs.names[self._leaf]
            message = f"gradient cuts lose {format_share(share)} of the derivative in {name}"
            fault = Fault(Finding("cut", message, input=name), leaf=self._leaf)
            worst = worst_cut(cuts, self._share_lost_by)
            return Outcome([with_culprit(fault, Culprit.of(worst.call, CUT_HINT))])
        # All of it may lie in one entry of the Jacobian.
        outcome = Outcome(sensitivity=2 * (share + error) * inputs.sizes[self._leaf] ** 0.5)
        if share > error:
            outcome.notes.append(
                f"gradient cuts lose less than {_HARMLESS:g} of the derivative, as those in a "
                "solver's choice of steps do"
            )
        return outcome


def worst_cut(
    cuts: Sequence[RecordedCall], share_of: Callable[[Sequence[RecordedCall]], float]
) -> RecordedCall:
    """A call at the site that loses most, found by halving the sites."""
    by_site: dict[OpSite, list[RecordedCall]] = {}
    for cut in cuts:
        by_site.setdefault(cut.id.site, []).append(cut)
    sites = list(by_site.values())
    while len(sites) > 1:
        middle = len(sites) // 2
        halves = sites[:middle], sites[middle:]
        sites = max(halves, key=lambda half: share_of(list(chain.from_iterable(half))))
    return sites[0][0]
