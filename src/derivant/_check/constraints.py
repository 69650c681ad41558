"""The constraints that an input visibly satisfies, and that a rule may rightly take for granted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from derivant._check.differences import Vector
from derivant._check.problem import CheckedFunction, Problem
from derivant._ir.specs import Array


class Constraint(NamedTuple):
    directions: str
    """Those that keep it, in words."""
    project: Callable[[Array], Array]
    hint: str


def constraint_of(problem: Problem, leaf: int) -> Constraint | None:
    x, backend = problem.inputs.values(leaf, problem.x[leaf]), problem.backend
    tolerance = 16 * problem.user_epsilon
    if _is_symmetric(x, tolerance):
        return Constraint(
            "symmetric directions",
            lambda v: (v + v.swapaxes(-1, -2).conj()) / 2,
            "If f is meant for symmetric matrices, pass project=lambda v: (v + v.mT.conj()) / 2.",
        )
    if np.iscomplexobj(x) or not x.ndim or x.shape[-1] < 2:
        return None

    def across(normals: Vector) -> Callable[[Array], Array]:
        """Removes the part of each row that lies along its normal."""
        units = normals / np.linalg.norm(normals, axis=-1, keepdims=True)

        def project(v: Array) -> Array:
            n = backend.from_host(units, backend.core.spec(v).dtype, problem.function.inputs[leaf])
            return v - n * (n * v).sum(-1)[..., None]

        return project

    if _sums_to_one(np.exp(x), tolerance):
        hint = "If f is meant for log-probabilities, check it from the logits, through log_softmax."
        return Constraint("normalised directions", across(np.exp(x)), hint)
    if (x >= 0).all() and _sums_to_one(x, tolerance):
        hint = "If f is meant for probabilities, check it from the logits, through softmax."
        return Constraint("normalised directions", across(np.ones_like(x)), hint)
    return None


def constrained(
    function: CheckedFunction, constraints: Mapping[int, Constraint]
) -> CheckedFunction:
    """`function`, with directions that keep the constraints on the inputs at these positions."""

    def project(directions: Sequence[Array]) -> Sequence[Array]:
        return [
            constraints[leaf].project(v) if leaf in constraints else v
            for leaf, v in enumerate(directions)
        ]

    reference = function.reference and replace(function.reference, project=project)
    return replace(function, project=project, reference=reference)


def _is_symmetric(x: Vector, tolerance: float) -> bool:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or x.shape[-1] < 2:
        return False
    return bool(np.abs(x - x.swapaxes(-1, -2).conj()).max() <= tolerance * np.abs(x).max())


def _sums_to_one(x: Vector, tolerance: float) -> bool:
    return bool((np.abs(x.sum(-1) - 1) <= tolerance).all())
