"""Where a sparse tensor stores entries."""

from typing import Any

import numpy as np
import torch

from derivant._backends.torch.core import tracing
from derivant._util.state.reads import CannotKeep


def stored_positions(matrix: Any) -> tuple[Any, Any] | None:
    if not isinstance(matrix, torch.Tensor) or matrix.layout is torch.strided:
        return None
    if tracing.enclosing() is not None:
        why = "the indices of a sparse tensor, which may change, are given as pattern="
        raise CannotKeep(why, "give the pattern as a SciPy matrix")
    listed = matrix.detach().to_sparse_coo().coalesce().indices().numpy(force=True)
    # Dense axes come after the sparse ones, and may be a matrix's axes.
    entries, *dense = np.indices((listed.shape[1], *matrix.shape[len(listed) :]), sparse=True)
    *_, rows, columns = np.broadcast_arrays(*listed[:, entries], *dense)
    return rows.ravel(), columns.ravel()
