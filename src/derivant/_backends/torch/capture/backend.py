"""PyTorch, for Jacobians, Hessians and Laplacians."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from derivant._backends.operators import Linearization, OperatorBackend, Traced
from derivant._backends.torch.capture.deferral import cheapest_linearization
from derivant._backends.torch.capture.linearize import Run
from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.capture.second_order import trace
from derivant._backends.torch.core.distributed import ProcessGroup, sharding_adapter


def linearize(function: Traced, inputs: Sequence[Tensor], call: str) -> Callable[[], Linearization]:
    run = Run.start(function, inputs, call, lambda copies: Recorder())
    return partial(cheapest_linearization, run)


class _TorchOperators:
    linearize = staticmethod(linearize)
    trace = staticmethod(trace)
    device_group = ProcessGroup.of
    sharding_adapter = staticmethod(sharding_adapter)


BACKEND: OperatorBackend = _TorchOperators()
