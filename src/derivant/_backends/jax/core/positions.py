"""Where a sparse array of JAX stores entries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from derivant._backends.arrays import UnknownPositionsError
from derivant._ir.specs import Array


def stored_positions(matrix: Any, known: Callable[[Array], Any]) -> tuple[Any, Any] | None:
    from jax.experimental.sparse import BCOO, BCSR  # slow to import

    def values_of(indices: Array) -> Any:
        if (values := known(indices)) is None:
            raise UnknownPositionsError
        return values

    if isinstance(matrix, BCSR):
        columns, starts = values_of(matrix.indices), values_of(matrix.indptr)
        numbers = np.arange(columns.shape[-1])
        rows = np.apply_along_axis(np.searchsorted, -1, starts, numbers, side="right") - 1
        indices = np.stack(np.broadcast_arrays(rows, columns), -1)
    elif isinstance(matrix, BCOO):
        indices = values_of(matrix.indices)
    else:
        return None
    # Batch axes come before the sparse ones and dense axes after. Either may be a matrix's axis.
    lead, count, shape = matrix.n_batch, indices.shape[-1], matrix.shape
    indices = np.broadcast_to(indices, (*shape[:lead], *indices.shape[-2:]))
    grid = np.indices((*indices.shape[:-1], *shape[lead + count :]), sparse=True)
    listed = [indices[..., axis][tuple(grid[: lead + 1])] for axis in range(count)]
    *_, rows, columns = np.broadcast_arrays(*grid[:lead], *listed, *grid[lead + 1 :])
    inside = (rows < shape[-2]) & (columns < shape[-1])  # the rest is padding
    return rows[inside] % max(1, shape[-2]), columns[inside] % max(1, shape[-1])
