"""What JAX's arrays and abstract values are, in the terms of the rest of the library."""

from typing import Any

import jax
import numpy as np

from derivant._ir.specs import Spec, is_inexact

ARRAYS = (jax.Array, np.ndarray, np.generic, float, complex)
"""What is traced when it is an argument."""
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
"""What JAX raises when Python reads a traced value."""
_FLOAT0 = str(jax.dtypes.float0)
"""The dtype of an integer's tangent, which NumPy prints as a record."""


def spec_of(aval: Any) -> Spec:
    dtype = str(getattr(aval, "dtype", "token"))
    return Spec(tuple(getattr(aval, "shape", ())), "float0" if dtype == _FLOAT0 else dtype)


def is_floating(aval: Any) -> bool:
    return is_inexact(spec_of(aval).dtype)
