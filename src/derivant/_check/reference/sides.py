"""Running f and the reference on the very same inputs, each in the precisions that it allows."""

from collections.abc import Callable

import numpy as np

from derivant._check.coordinates import Direction
from derivant._check.differences import Vector, differentiate
from derivant._check.findings import Mode, RunError
from derivant._check.problem import Problem, signed_weights, widened
from derivant._check.reference.allowance import FourWays, Rounding, least_error
from derivant._ir.specs import epsilon

Compute = Callable[[Problem, Direction, Vector], Vector]
"""A value, gradient or tangent of one side, at a shift, for a cotangent or a tangent."""


class Sides:
    """f, and the reference in float64 and as it is given."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        assert problem.function.reference is not None
        self.checked, self.rounded = problem, Problem(problem.function.reference)
        self.exact = self._widest(rng)
        self._rng = rng
        self._has_rule: dict[Mode, bool] = {}
        precision = problem.user_epsilon
        is_shared = self.rounded.user_epsilon == precision and self.exact is not self.rounded
        tiniest, exact_epsilon = problem.precision.tiniest, self.exact.precision.epsilon
        self.rounding = Rounding(
            precision, tiniest, least_error(precision), is_shared, exact_epsilon
        )

    def _widest(self, rng: np.random.Generator) -> Problem:
        """The reference in float64, unless it has a derivative only at its own precision."""
        for wide in widened(self.rounded.function):
            if _has_derivative(wide, Mode.REVERSE, rng) or not _has_derivative(
                self.rounded, Mode.REVERSE, rng
            ):
                return wide
        return self.rounded

    @property
    def is_wide(self) -> bool:
        """Whether `exact` computes in float64."""
        return self.exact.precision.epsilon == epsilon()

    def has_rule(self, mode: Mode) -> bool:
        """Whether the reference has a derivative of its own in this mode."""
        if mode not in self._has_rule:
            self._has_rule[mode] = _has_derivative(self.exact, mode, self._rng)
        return self._has_rule[mode]

    def tangent(self, side: Problem, direction: Direction, shift: Direction) -> Vector:
        """By differences for a reference without forward mode, such as fused attention."""
        if side is self.checked or self.has_rule(Mode.FORWARD):
            return side.jvp(direction, shift)
        if side is self.rounded and side is not self.exact:
            raise RunError(NotImplementedError("differences need float64"))
        base = side.value(shift)

        def value(step: float) -> Vector:
            moved = {leaf: step * v + shift.get(leaf, 0) for leaf, v in direction.items()}
            try:
                return side.value(shift | moved)
            except RunError:  # outside the domain
                return np.full_like(base, np.nan)

        return differentiate(value, base, side.precision).derivative.value

    def results(self, compute: Compute, seed: Vector, point: int) -> FourWays:
        """At the point of this number, rounded to the dtypes of f."""
        problem, x = self.checked, self.checked.x
        shift = {
            leaf: np.nan_to_num(problem.representable(leaf, x[leaf] + step) - x[leaf])
            for leaf, step in problem.shift_to(point).items()
        }
        exact = compute(self.exact, shift, seed)
        size, rng = self._size_of_rounding, np.random.default_rng(point)
        noise = self.exact.nearby(size, seed=point + 2)
        moved_shift = {leaf: step + shift.get(leaf, 0) for leaf, step in noise.items()}
        moved_seed = seed * (1 + size * signed_weights(rng, len(seed), 0.25))

        def unless_it_fails(side: Problem, shift: Direction, seed: Vector) -> Vector:
            try:
                return compute(side, shift, seed)
            except RunError:  # it has no kernel at this precision, or the point is out of bounds
                return exact

        return FourWays(
            compute(problem, shift, seed),
            exact,
            unless_it_fails(self.rounded, shift, seed),
            unless_it_fails(self.exact, moved_shift, moved_seed),
        )

    @property
    def _size_of_rounding(self) -> float:
        """One rounding in half precision. Above that, or where no less can be held, several."""
        is_fine = self.rounding.is_half and self.exact.precision.epsilon <= epsilon("float32")
        return self.rounding.epsilon * (1 / 8 if is_fine else 1)


def _has_derivative(problem: Problem, mode: Mode, rng: np.random.Generator) -> bool:
    try:
        cotangent, direction = problem.random_cotangent(rng), problem.random_direction(rng)
        return bool(np.isfinite(problem.bilinear(mode, cotangent, direction)))
    except RunError:
        return False
