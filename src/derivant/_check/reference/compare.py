"""A rule against the rule of a reference, which runs in float64 and at the precision of f."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.differences import Vector, norm, rms
from derivant._check.evidence import format_share
from derivant._check.findings import Fault, Mode, Outcome, RelativeError, RunError
from derivant._check.numerics import against_differences, natural_size
from derivant._check.problem import NEARBY_POINTS, Problem
from derivant._check.reference.allowance import FourWays, Judgement, Rounding, judge
from derivant._check.reference.evidence import JudgedProduct, wrong_derivative, wrong_value
from derivant._check.reference.sides import Sides
from derivant._check.request import Options
from derivant._ir.specs import epsilon

_LEAST_VALUE_ERROR = 3e-5
"""A kernel may approximate the function a little. Its derivative has to be closer."""
_COARSE_REFERENCE = (
    "the reference loses much at this precision too. For a stricter check, let it compute in "
    "float32"
)


def against_reference(
    problem: Problem, modes: Sequence[Mode], options: Options, rng: np.random.Generator
) -> Outcome:
    """Against the reference's own rule, or its differences in a mode that it lacks."""
    sides, outcome = Sides(problem, rng), Outcome()
    if not np.isfinite(sides.exact.y).all():
        return Outcome(doubts=["the value of the reference is not finite"])
    if not problem.function.nesting and (fault := _compare_values(sides)):
        return Outcome([fault], doubts=["f and the reference are different functions"])
    for mode in modes:
        if sides.has_rule(mode):
            outcome.absorb(_compare(sides, mode, rng))
        else:
            outcome.absorb(_compare_with_differences(sides, mode, options, rng))
    return outcome


def _compare_with_differences(
    sides: Sides, mode: Mode, options: Options, rng: np.random.Generator
) -> Outcome:
    """Differences in float64 give a whole tangent, which can stand for that of a rule."""
    comparator = Comparator(sides.checked, sides.exact, options)
    if mode is Mode.REVERSE or not sides.is_wide or sides.rounding.epsilon == epsilon():
        return against_differences(comparator, [mode], rng)
    outcome = _compare(sides, mode, rng)
    if not outcome.faults:
        return outcome
    careful = against_differences(comparator, [mode], rng)
    return careful if careful.has("kink", "jump") else outcome


def _compare(sides: Sides, mode: Mode, rng: np.random.Generator) -> Outcome:
    problem, outcome = sides.checked, Outcome()
    judged = _judged_gradients if mode is Mode.REVERSE else _judged_tangents
    for product in judged(sides, rng):
        name, judgement = problem.inputs.names[product.leaf], product.judgement
        error, own = judgement.error, judgement.reference_error
        outcome.errors.append(
            RelativeError(name, problem.function.title(mode), error, own, judgement.allowed)
        )
        if judgement.excess:
            outcome.faults.append(wrong_derivative(sides, product))
            continue
        outcome.sensitivity = max(outcome.sensitivity, judgement.sensitivity)
        if not judgement.is_resolved:
            outcome.unresolved = True
            outcome.doubts.append(
                f"the derivative in {name} is off by {format_share(error)}, but at this point "
                "that cannot be told from rounding. Check at another"
            )
        elif own is not None and min(error, own) > sides.rounding.least and sides.rounding.is_half:
            outcome.notes.append(_COARSE_REFERENCE)
    return outcome


def _judged(
    results_at: Callable[[int], FourWays], part: slice, rounding: Rounding, typical: float
) -> tuple[FourWays, Judgement]:
    def part_at(point: int) -> FourWays:
        return FourWays(*(vector[part] for vector in results_at(point)))

    def nearby() -> list[FourWays]:
        points = []
        for point in NEARBY_POINTS:
            try:
                results = part_at(point)
            except RunError:  # outside the domain
                continue
            if np.isfinite(results.exact).all():
                points.append(results)
        return points

    return part_at(0), judge(part_at(0), nearby, rounding, typical)


def _typical(sizes: Sequence[float], otherwise: float) -> float:
    """The largest of `sizes`, unless all are what float64 leaves of zero."""
    return max(sizes) if max(sizes) > 1e-14 * otherwise else otherwise


def _compare_values(sides: Sides) -> Fault | None:
    problem, outputs = sides.checked, sides.checked.outputs
    values = cache(partial(sides.results, lambda side, shift, _: side.value(shift), np.zeros(0)))
    rounding = sides.rounding._replace(least=max(sides.rounding.least, _LEAST_VALUE_ERROR))
    typical = _typical([rms(sides.exact.y)], max(problem.typical_sizes))
    for leaf, size in enumerate(outputs.sizes):
        if not size:
            continue
        results, judgement = _judged(values, outputs.window(leaf), rounding, typical)
        if judgement.excess:
            return wrong_value(problem, leaf, results, judgement)
    return None


def _judged_gradients(sides: Sides, rng: np.random.Generator) -> Iterator[JudgedProduct]:
    problem, inputs = sides.checked, sides.checked.inputs
    cotangent, scales = problem.random_cotangent(rng), problem.typical_sizes

    def gradient(side: Problem, shift: Direction, cotangent: Vector) -> Vector:
        """Only its part along the constraint means anything."""
        parts = sides.exact.projected(dict(enumerate(side.vjp(cotangent, shift))))
        return np.concatenate(list(parts.values()))

    gradients = cache(partial(sides.results, gradient, cotangent))
    exact = gradients(0).exact
    parts = [exact[inputs.window(leaf)] * scales[leaf] for leaf in problem.leaves]
    for leaf in problem.leaves:
        # The gradient of a smaller input sums over the entries of a larger one, and their errors.
        effects = [norm(part) / min(len(part), inputs.sizes[leaf]) ** 0.5 for part in parts]
        typical = _typical(effects, natural_size(problem, leaf) * scales[leaf]) / scales[leaf]
        judged = _judged(gradients, inputs.window(leaf), sides.rounding, typical)
        yield JudgedProduct(Mode.REVERSE, leaf, cotangent, *judged)


def _judged_tangents(sides: Sides, rng: np.random.Generator) -> Iterator[JudgedProduct]:
    problem = sides.checked
    rounding = (
        sides.rounding if sides.has_rule(Mode.FORWARD) else sides.rounding._replace(is_shared=False)
    )

    def tangent(leaf: int, side: Problem, shift: Direction, vector: Vector) -> Vector:
        return sides.tangent(side, sides.exact.projected({leaf: vector}), shift)

    vectors = {
        leaf: problem.representable(leaf, problem.random_direction(rng, leaf)[leaf])
        for leaf in problem.leaves
    }
    effects = [rms(tangent(leaf, sides.exact, {}, vector)) for leaf, vector in vectors.items()]
    for leaf, vector in vectors.items():
        tangents = cache(partial(sides.results, partial(tangent, leaf), vector))
        typical = _typical(effects, natural_size(problem, leaf) * problem.typical_sizes[leaf])
        judged = _judged(tangents, slice(None), rounding, typical)
        yield JudgedProduct(Mode.FORWARD, leaf, vector, *judged)
