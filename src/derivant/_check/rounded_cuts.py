"""Finding a gradient cut whose path is rounded to float32, as in `x.detach().numpy().astype("f4")`.

In float64 that path is a staircase. The shortest steps stay on one stair, where the rule that
ignores the path looks right. Longer steps cross many stairs, and show the slope that is lost.
"""

from collections.abc import Sequence

import numpy as np

from derivant._check import tape
from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.culprits import CUT_HINT, Culprit, with_culprit
from derivant._check.cuts import holding, rule_ignores, worst_cut
from derivant._check.differences import Vector, norm
from derivant._check.evidence import format_share
from derivant._check.findings import Fault, Finding, Mode, RunError
from derivant._check.problem import Problem
from derivant._check.tape import RecordedCall
from derivant._ir.specs import epsilon

_STEPS = (2.0**-12, 3 * 2.0**-15, 2.0**-15)
"""Each crosses hundreds of the stairs of float32."""
_LEAST_SHARE = 0.02
"""Of a derivative. The stairs themselves disturb it by much less."""


def cuts_behind_rounding(
    comparator: Comparator, mode: Mode, rng: np.random.Generator
) -> list[Fault]:
    """For a function whose rules agree with differences in float64."""
    free = comparator.values
    if not free.function.harness.has_cuts or free.precision.epsilon > epsilon():
        return []
    direction = free.random_direction(rng)

    def share_of(cuts: Sequence[RecordedCall]) -> float:
        return _lost_share(comparator, mode, holding(free, cuts), direction)

    try:
        cuts = [cut for cut in tape.record(free, only_cuts=True) if not _is_index(free, cut)]
        if not cuts or not (share := share_of(cuts)):
            return []
        worst = worst_cut(cuts, share_of)
    except RunError:  # a step leaves the domain
        return []
    message = f"it loses {format_share(share)} of the derivative in a random direction"
    return [with_culprit(Fault(Finding("cut", message)), Culprit.of(worst.call, CUT_HINT))]


def _is_index(problem: Problem, cut: RecordedCall) -> bool:
    """Whole numbers, such as the cells of a fine grid, are stairs on purpose."""
    values = map(problem.backend.core.to_numpy, cut.outputs)
    return all(np.array_equal(array, np.round(array)) for array in values)


def _lost_share(comparator: Comparator, mode: Mode, held: Problem, direction: Direction) -> float:
    """Zero unless it is large, the same at each step, and missing from the rule."""
    free = comparator.values

    def slope(problem: Problem, step: float) -> Vector:
        return (problem.value(direction, step) - problem.value(direction, -step)) / (2 * step)

    whole, kept = slope(free, _STEPS[0]), slope(held, _STEPS[0])
    lost, size = whole - kept, max(norm(whole), norm(kept))
    if not np.isfinite(size) or not norm(lost) > _LEAST_SHARE * size:
        return 0.0
    if not rule_ignores(comparator.rules, mode, direction, kept, lost):
        return 0.0
    others = (slope(free, step) - slope(held, step) for step in _STEPS[1:])
    return (
        norm(lost) / size if all(norm(other - lost) < norm(lost) / 32 for other in others) else 0.0
    )
