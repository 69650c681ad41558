"""Fast, checked derivatives for the JAX and PyTorch code that you already have."""

from derivant import ragged
from derivant._bench.run import bench
from derivant._check.api import check
from derivant._explain.api import grad_graph, graph, memory, memory_ratio
from derivant._explain.names import label, scope
from derivant._ir.differential import D
from derivant._operators.jacobian import jacobian
from derivant._operators.partials.api import partials
from derivant._operators.second.hessian import hessian
from derivant._operators.second.laplacian import laplacian
from derivant._ragged.cache import enable_compile_cache
from derivant._staging.api import derivative, formula, simplify
from derivant._util.errors import CoupledBatchError, DerivantError, MemoryBudgetError
from derivant._util.version import __version__ as __version__

__all__ = [
    "CoupledBatchError",
    "D",
    "DerivantError",
    "MemoryBudgetError",
    "bench",
    "check",
    "derivative",
    "enable_compile_cache",
    "formula",
    "grad_graph",
    "graph",
    "hessian",
    "jacobian",
    "label",
    "laplacian",
    "memory",
    "memory_ratio",
    "partials",
    "ragged",
    "scope",
    "simplify",
]
