"""Recognising the usual mistakes in a rule that is known to be wrong."""

from collections.abc import Callable, Iterator

import numpy as np

from derivant._check.differences import CLEARLY, Vector
from derivant._check.evidence import number
from derivant._check.findings import Mode
from derivant._check.gauge import Gauge, weighted
from derivant._check.options import Options
from derivant._check.problem import Direction, Problem, signed, widest
from derivant._ir.specs import is_complex

_Rewrite = Callable[[Vector, Vector], tuple[Vector, Direction]]
"""Gives the cotangent and direction at which the rule would have the right answer."""

_TRIALS = 4


def slip(problem: Problem, mode: Mode, leaf: int, which: str) -> str | None:
    """In words. `which` names the input."""
    rng, gauge = np.random.default_rng(0), Gauge(problem, widest(problem.subject), Options())
    trials, estimates = [], []
    for _ in range(_TRIALS):
        u = problem.random_cotangent(rng)
        v = problem.typical[leaf] * signed(rng, len(problem.x[leaf]), problem.user_epsilon)
        v = problem.projected({leaf: v})[leaf]
        estimate = weighted(u, gauge.along({leaf: v}).trend)
        if not estimate.error < gauge.sharp * abs(estimate.value):
            estimate = weighted(u, gauge.along({leaf: v}, thorough=True).trend)
        trials.append((u, v))
        estimates.append(estimate)
    numeric, error = np.array(estimates).T
    size = np.abs(numeric).max()
    tolerance = CLEARLY * error + 16 * problem.user_epsilon * size + 1e-12 * size

    def rule(rewrite: _Rewrite) -> Vector:
        return np.array([problem.pair(mode, *rewrite(u, v)) for u, v in trials])

    def fits(values: Vector) -> bool:
        return bool((np.abs(values - numeric) <= tolerance).all())

    noun = "gradient" if mode is Mode.REVERSE else "tangent"
    subject, analytic = f"The {noun} of {which}", rule(lambda u, v: (u, {leaf: v}))
    if not numeric.any() and analytic.any():
        return f"It is flat in {which} here, so its {noun} is a surrogate."
    if not (tolerance < size / 4).all() or fits(analytic):
        return None
    for text, rewrite in _rewrites(problem, leaf, subject):
        if fits(rule(rewrite)):
            return text
    if not analytic.any():
        return f"{subject} is missing: it is zero or None."
    if fits(-analytic):
        return f"{subject} has the wrong sign."
    scaled, weights = analytic / size, numeric / size
    factor = scaled @ weights / (weights @ weights)
    # A factor near 1 has to explain most of the gap, and not merely fit within the error bars.
    tolerance *= min(1, abs(factor - 1) * size / tolerance.max() / 8)
    if tolerance.all() and fits(analytic / factor):
        return f"{subject} is off by a constant factor: {number(factor, 1)} times the true one."
    return None


def _rewrites(problem: Problem, leaf: int, subject: str) -> Iterator[tuple[str, _Rewrite]]:
    inputs, outputs = problem.inputs, problem.outputs
    shape, dtype = inputs.specs[leaf]

    def conjugate(u: Vector) -> Vector:
        parts = range(len(outputs.specs))
        return np.concatenate([outputs.conjugate(i, u[outputs.window(i)]) for i in parts])

    text = f"{subject} lacks a conjugate, or has one too many."
    convention = "∂/∂x − i ∂/∂y" if problem.calculus.conjugates else "∂/∂x + i ∂/∂y"
    text += f" Here the gradient of a real function of x + iy is {convention}."
    if is_complex(dtype):
        yield text, lambda u, v: (u, {leaf: inputs.conjugate(leaf, v)})
    if any(is_complex(spec.dtype) for spec in outputs.specs):
        yield text, lambda u, v: (conjugate(u), {leaf: inputs.conjugate(leaf, v)})
        yield text, lambda u, v: (conjugate(u), {leaf: v})

    def transposed(v: Vector) -> Vector:
        return np.ascontiguousarray(inputs.values(leaf, v).swapaxes(-1, -2)).reshape(-1).view(float)

    if len(shape) >= 2 and min(shape[-2:]) > 1:
        yield f"{subject} is transposed.", lambda u, v: (u, {leaf: transposed(v)})
    if outputs.size == inputs.sizes[leaf] > 1:
        text = f"{subject} applies the transpose of the right Jacobian: a matrix lacks a transpose."
        yield text, lambda u, v: (v, {leaf: u})
    for other in problem.leaves:
        if other != leaf and inputs.sizes[other] == inputs.sizes[leaf]:
            text = f"{subject} is swapped with that of {inputs.names[other]}."
            yield text, lambda u, v, other=other: (u, {other: v})  # type: ignore[misc]
