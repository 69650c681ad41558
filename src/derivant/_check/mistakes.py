"""Recognising the usual mistakes in a rule that is known to be wrong."""

from collections.abc import Callable, Iterator

import numpy as np

from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.differences import SIGNIFICANCE, Vector, weighted_sum
from derivant._check.evidence import format_number
from derivant._check.findings import Mode
from derivant._check.problem import Problem, signed_weights, widest
from derivant._check.request import Options
from derivant._ir.specs import is_complex

_Rewrite = Callable[[Vector, Vector], tuple[Vector, Direction]]
"""From a cotangent u and a tangent v, those at which a rule with some mistake gives ⟨u, J v⟩."""

_TRIALS = 4


def likely_mistake(problem: Problem, mode: Mode, leaf: int, input_name: str) -> str | None:
    """The mistake, in words, that explains the rule's results in a few random projections."""
    rng = np.random.default_rng(0)
    comparator = Comparator(problem, widest(problem.function), Options())
    trials, estimates = [], []
    for _ in range(_TRIALS):
        u = problem.random_cotangent(rng)
        signs = signed_weights(rng, len(problem.x[leaf]), problem.user_epsilon)
        v = problem.projected({leaf: problem.typical_sizes[leaf] * signs})[leaf]
        estimate = weighted_sum(u, comparator.difference_along({leaf: v}).trend)
        if not estimate.error < comparator.target_sensitivity * abs(estimate.value):
            estimate = weighted_sum(u, comparator.difference_along({leaf: v}, thorough=True).trend)
        trials.append((u, v))
        estimates.append(estimate)
    numeric, error = np.array(estimates).T
    size = np.abs(numeric).max()
    tolerance = SIGNIFICANCE * error + 16 * problem.user_epsilon * size + 1e-12 * size

    def by_rule(rewrite: _Rewrite) -> Vector:
        return np.array([problem.bilinear(mode, *rewrite(u, v)) for u, v in trials])

    def fits(values: Vector) -> bool:
        return bool((np.abs(values - numeric) <= tolerance).all())

    noun = "gradient" if mode is Mode.REVERSE else "tangent"
    derivative = f"The {noun} of {input_name}"
    analytic = by_rule(lambda u, v: (u, {leaf: v}))
    if not numeric.any() and analytic.any():
        return f"It is flat in {input_name} here, so its {noun} is a surrogate."
    if not (tolerance < size / 4).all() or fits(analytic):
        return None
    for text, rewrite in _rewrites(problem, leaf, derivative):
        if fits(by_rule(rewrite)):
            return text
    if not analytic.any():
        return f"{derivative} is missing: it is zero or None."
    if fits(-analytic):
        return f"{derivative} has the wrong sign."
    scaled, weights = analytic / size, numeric / size
    factor = scaled @ weights / (weights @ weights)  # by least squares
    # A factor near 1 has to explain most of the gap, and not merely fit within the error bars.
    tolerance *= min(1, abs(factor - 1) * size / tolerance.max() / 8)
    if tolerance.all() and fits(analytic / factor):
        times = format_number(factor, 1)
        return f"{derivative} is off by a constant factor: {times} times the true one."
    return None


def _rewrites(problem: Problem, leaf: int, derivative: str) -> Iterator[tuple[str, _Rewrite]]:
    """Each mistake that is possible for this input, in words, and the rewrite that undoes it."""
    inputs, outputs = problem.inputs, problem.outputs
    shape, dtype = inputs.specs[leaf]

    def conjugate(u: Vector) -> Vector:
        parts = range(len(outputs.specs))
        return np.concatenate([outputs.conjugate(i, u[outputs.window(i)]) for i in parts])

    text = f"{derivative} lacks a conjugate, or has one too many."
    convention = "∂/∂x − i ∂/∂y" if problem.backend.conjugates else "∂/∂x + i ∂/∂y"
    text += f" Here the gradient of a real function of x + iy is {convention}."
    if is_complex(dtype):
        yield text, lambda u, v: (u, {leaf: inputs.conjugate(leaf, v)})
    if any(is_complex(spec.dtype) for spec in outputs.specs):
        yield text, lambda u, v: (conjugate(u), {leaf: inputs.conjugate(leaf, v)})
        yield text, lambda u, v: (conjugate(u), {leaf: v})

    def transposed(v: Vector) -> Vector:
        return np.ascontiguousarray(inputs.values(leaf, v).swapaxes(-1, -2)).reshape(-1).view(float)

    if len(shape) >= 2 and min(shape[-2:]) > 1:
        yield f"{derivative} is transposed.", lambda u, v: (u, {leaf: transposed(v)})
    if outputs.size == inputs.sizes[leaf] > 1:
        text = (
            f"{derivative} applies the transpose of the right Jacobian: a matrix lacks a transpose."
        )
        yield text, lambda u, v: (v, {leaf: u})
    for other in problem.leaves:
        if other != leaf and inputs.sizes[other] == inputs.sizes[leaf]:
            text = f"{derivative} is swapped with that of {inputs.names[other]}."
            yield text, lambda u, v, other=other: (u, {other: v})  # type: ignore[misc]
