"""Gathers and scatters whose indices may lie out of bounds.

Where an index is only promised to be in bounds, as in `x[i]`, a gather clamps it and a scatter
drops it. JAX takes each for the other's transpose, so its forward and reverse modes then differ.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import TRACED, evaluate, open_up
from derivant._ir.specs import Array, Shape, is_inexact

_MODES = lax.GatherScatterMode


def is_indexing(name: str) -> bool:
    return name == "gather" or name.startswith("scatter")


def with_exact_transposes(jaxpr: Any) -> Any:
    """The same function, with each promise replaced by the mode that does what XLA does."""

    def changes(eqn: Any) -> dict[str, Any]:
        name = eqn.primitive.name
        if not is_indexing(name) or eqn.params["mode"] is not _MODES.PROMISE_IN_BOUNDS:
            return {}
        return {"mode": _MODES.CLIP if name == "gather" else _MODES.FILL_OR_DROP}

    return internals.with_params(jaxpr, changes)


def needs_bounds(name: str, params: dict[str, Any], dtype: Any) -> bool:
    """Whether forward and reverse mode agree only while the indices are in bounds."""
    if not is_indexing(name) or not is_inexact(str(dtype)):
        return False
    # JAX's derivative of an overwrite loses the updates that were clipped.
    loses_updates = name == "scatter" and not params["unique_indices"]
    mode = params["mode"]
    return mode is _MODES.PROMISE_IN_BOUNDS or (loses_updates and mode is _MODES.CLIP)


def fills_with_nan(name: str, params: dict[str, Any]) -> bool:
    """Whether an index out of bounds reads a value that is not finite, as in `jnp.take`."""
    if name != "gather" or params["mode"] is not _MODES.FILL_OR_DROP:
        return False
    return params["fill_value"] is None or not np.isfinite(params["fill_value"])


def in_bounds(name: str, params: dict[str, Any], shapes: Sequence[Shape], indices: Any) -> Any:
    """For the operands' shapes. NumPy indices give a NumPy result."""
    numbers, operand = params["dimension_numbers"], shapes[0]
    if name == "gather":
        axes, sizes = numbers.start_index_map, dict(enumerate(params["slice_sizes"]))
    else:
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        spanned = [axis for axis in range(len(operand)) if axis not in single]
        widths = [shapes[2][axis] for axis in numbers.update_window_dims]
        axes, sizes = numbers.scatter_dims_to_operand_dims, dict(zip(spanned, widths, strict=True))
    last = np.array([operand[axis] - sizes.get(axis, 1) for axis in axes], int)
    return ((indices >= 0) & (indices <= last)).all()


def bind_strictly(
    primitive: Any, params: dict[str, Any], inputs: Sequence[Array]
) -> Sequence[Array]:
    """Give NaN wherever an operation that `needs_bounds` leaves them, inside loops too."""

    def step(eqn: Any, operands: Sequence[Array]) -> Sequence[Array]:
        return bind_strictly(eqn.primitive, eqn.params, operands)

    def run(jaxpr: Any, operands: Sequence[Array]) -> Sequence[Array]:
        return evaluate(*internals.opened(jaxpr), operands, step)

    name = primitive.name
    if (results := open_up(name, params, inputs, run, TRACED)) is not None:
        return results
    if not is_indexing(name) or not needs_bounds(name, params, inputs[0].dtype):
        return internals.bind(primitive, params, inputs)
    if name == "gather":
        filling = {"mode": _MODES.FILL_OR_DROP, "fill_value": np.nan}
        return internals.bind(primitive, params | filling, inputs)
    inside = in_bounds(name, params, [x.shape for x in inputs], inputs[1])
    return [jnp.where(inside, y, np.nan) for y in internals.bind(primitive, params, inputs)]
