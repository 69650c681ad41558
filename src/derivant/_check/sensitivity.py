"""How small an error in one input's derivative would have been seen."""

from typing import NamedTuple

import numpy as np

from derivant._check.differences import Vector, rms


class Bounds(NamedTuple):
    """For each column of one input's Jacobian."""

    errors: Vector
    """The most by which any entry of it can be off."""
    norms: Vector

    @property
    def sensitivity(self) -> float:
        return relative(self.errors, yardsticks(self.norms))


def yardsticks(norms: Vector) -> Vector:
    """An error is measured against its column's norm, or the typical norm if that is more."""
    return np.fmax(norms, rms(norms))


def relative(errors: Vector, sizes: Vector) -> float:
    ratios = np.where(errors == 0, 0, errors / sizes)
    return float(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf).max(initial=0))
