"""What is known about a `custom_linear_solve`, whose derivative trusts its solver."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from jax import lax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array
from derivant._util.source import in_package


def is_lu(params: dict[str, Any]) -> bool:
    """Whether it is JAX's general solver, the only one through which forward mode is safe.

    Reverse mode takes a symmetric solver's matrix for its own transpose, whatever it holds, and an
    iterative solver is linear only as far as it has converged.
    """
    file = internals.file_of(params["jaxprs"].solve) or ""
    path = PurePath(file)
    return in_package(file, "jax") and path.name == "linalg.py" and "scipy" not in path.parts[-3:]


def with_fixed_solvers(params: dict[str, Any], operands: Sequence[Array]) -> list[Array]:
    """Stop the gradients of what only the solvers read, such as a first guess.

    JAX's derivative ignores their tangents, but fails if it is given no other.
    """
    lengths = params["const_lengths"]
    fixed = range(lengths.matvec + lengths.vecmat, sum(lengths))
    return [lax.stop_gradient(x) if i in fixed else x for i, x in enumerate(operands)]
