"""PyTorch, for Jacobians, Hessians and Laplacians."""

from derivant._backends.operators import OperatorBackend
from derivant._backends.torch.capture.linearize import linearize
from derivant._backends.torch.capture.second_order import trace
from derivant._backends.torch.core.distributed import ProcessGroup, sharding_adapter


class _TorchOperators:
    linearize = staticmethod(linearize)
    trace = staticmethod(trace)
    device_group = ProcessGroup.of
    sharding_adapter = staticmethod(sharding_adapter)


BACKEND: OperatorBackend = _TorchOperators()
