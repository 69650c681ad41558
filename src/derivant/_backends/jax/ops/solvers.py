"""What is known about a `custom_linear_solve`, whose derivative trusts its solver."""

from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import Any

from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import equations
from derivant._ir.specs import Array
from derivant._util.source import in_package


def _is_jaxs_own(params: dict[str, Any]) -> bool:
    return in_package(internals.file_of(params["jaxprs"].solve) or "", "jax")


def _iterates(params: dict[str, Any]) -> bool:
    steps = internals.opened(params["jaxprs"].solve)[0].eqns
    return any(eqn.primitive.name == "while" for step in steps for eqn in equations(step))


def is_lu(params: dict[str, Any]) -> bool:
    """Whether it is JAX's general solver, the only one that is exact for every matrix."""
    file = PurePath(internals.file_of(params["jaxprs"].solve) or "")
    return _is_jaxs_own(params) and file.name == "linalg.py" and "scipy" not in file.parts[-3:]


def modes_agree(params: dict[str, Any], varying: Collection[int]) -> bool:
    """Whether forward mode gives what reverse mode does, if these operands vary.

    Reverse mode takes a symmetric solver's matrix for its own transpose, whatever it holds, and an
    iterative solver is linear only as far as it has converged.
    """
    matrix_is_fixed = min(varying) >= params["const_lengths"].matvec
    return is_lu(params) or (matrix_is_fixed and _is_jaxs_own(params) and not _iterates(params))


def with_fixed_solvers(params: dict[str, Any], operands: Sequence[Array]) -> list[Array]:
    """Stop the gradients of what only the solvers read, such as a first guess.

    JAX's derivative ignores their tangents, but fails if it is given no other.
    """
    lengths = params["const_lengths"]
    fixed = range(lengths.matvec + lengths.vecmat, sum(lengths))
    return [lax.stop_gradient(x) if i in fixed else x for i, x in enumerate(operands)]
