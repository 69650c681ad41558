"""A program in which a factor of zero drops an infinity, as a mask does in reverse mode."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

from derivant._ir.specs import Array, Shape
from derivant._linear.program import Program
from derivant._linear.steps import Einsum, Native, Step


def with_masks(program: Program) -> Program:
    """For a program of the whole batch, where the framework's own pass cannot be the fallback."""
    dtypes = (program.dtype,)

    def masking(step: Step) -> Step:
        if not isinstance(step, Einsum) or not _scales(step):
            return step
        return Native(step.inputs, step.outputs, step.origin, _times, step.uses, dtypes, dtypes)

    return replace(program, steps=list(map(masking, program.steps)))


def _scales(step: Einsum) -> bool:
    """Whether it multiplies by a constant that broadcasts to the value's shape."""
    axes = tuple(range(len(step.labels)))
    is_aligned = all(label in (axis, ~axis) for axis, label in enumerate(step.labels))
    return step.weight is not None and step.before == step.after == axes and is_aligned


def _times(
    xp: Any, inputs: Sequence[Array], constants: Sequence[Array], shapes: Sequence[Shape]
) -> list[Array]:
    (x,), (factor,) = inputs, constants
    # Finite entries stay, for the derivative in a factor that happens to be zero.
    return [xp.where((factor != 0) | (abs(x) < inf), x, 0) * factor]
