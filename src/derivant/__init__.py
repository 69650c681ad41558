"""Fast, checked derivatives for the JAX and PyTorch code that you already have."""

from derivant._bench.run import bench
from derivant._check.api import check
from derivant._errors import CoupledBatchError, DerivantError, MemoryBudgetError
from derivant._operators.jacobian import jacobian

__all__ = ["CoupledBatchError", "DerivantError", "MemoryBudgetError", "bench", "check", "jacobian"]
__version__ = "0.1.0"
