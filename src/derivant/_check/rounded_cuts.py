"""Finding a gradient cut whose path is rounded to float32, as in `x.detach().numpy().astype("f4")`.

In float64 that path is a staircase. The shortest steps stay on one stair, where the rule that
ignores the path looks right. Longer steps cross many stairs, and show the slope that is lost.
"""

import numpy as np

from derivant._check import tape
from derivant._check.coordinates import Direction
from derivant._check.culprits import CUT_HINT, Culprit, with_culprit
from derivant._check.differences import Vector, norm
from derivant._check.evidence import format_share
from derivant._check.findings import Fault, Finding, RunError
from derivant._check.problem import Problem
from derivant._check.tape import RecordedCall
from derivant._ir.specs import epsilon

_STEPS = (2.0**-12, 3 * 2.0**-15, 2.0**-15)
"""Each crosses hundreds of the stairs of float32."""
_LEAST_SHARE = 0.02
"""Of a derivative. The stairs themselves disturb it by much less."""


def cuts_behind_rounding(free: Problem, rng: np.random.Generator) -> list[Fault]:
    """For a function whose rules agree with differences in float64."""
    if not free.function.harness.has_cuts or free.precision.epsilon > epsilon():
        return []
    try:
        cuts = [cut for cut in tape.record(free, only_cuts=True) if not _is_index(free, cut)]
        if not cuts:
            return []
        held = Problem(tape.with_constant_results(free.function, cuts), free.widening)
        direction = free.random_direction(rng)
        if not _lost_share(free, held, direction):
            return []
        for site in dict.fromkeys(cut.id.site for cut in cuts):
            calls = [cut for cut in cuts if cut.id.site == site]
            held = Problem(tape.with_constant_results(free.function, calls), free.widening)
            if share := _lost_share(free, held, direction):
                message = f"it loses {format_share(share)} of the derivative in a random direction"
                fault = Fault(Finding("cut", message))
                return [with_culprit(fault, Culprit.of(calls[0].call, CUT_HINT))]
    except RunError:  # a step leaves the domain
        pass
    return []


def _is_index(problem: Problem, cut: RecordedCall) -> bool:
    """Whole numbers, such as the cells of a fine grid, are stairs on purpose."""
    values = map(problem.backend.core.to_numpy, cut.outputs)
    return all(np.array_equal(array, np.round(array)) for array in values)


def _lost_share(free: Problem, held: Problem, direction: Direction) -> float:
    """Zero unless it is large, and the same at each step."""

    def slope(problem: Problem, step: float) -> Vector:
        return (problem.value(direction, step) - problem.value(direction, -step)) / (2 * step)

    whole, kept = slope(free, _STEPS[0]), slope(held, _STEPS[0])
    lost, size = whole - kept, max(norm(whole), norm(kept))
    if not np.isfinite(size) or not norm(lost) > _LEAST_SHARE * size:
        return 0.0
    others = (slope(free, step) - slope(held, step) for step in _STEPS[1:])
    return (
        norm(lost) / size if all(norm(other - lost) < norm(lost) / 32 for other in others) else 0.0
    )
