"""The PyTorch back end."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from derivant._backends.protocol import Backend, Tree
from derivant._backends.torch import internals
from derivant._backends.torch.arrays import arrays_for
from derivant._backends.torch.isolation import private_draws
from derivant._backends.torch.linearize import linearize
from derivant._backends.torch.sharded import border
from derivant._backends.torch.team import Ranks
from derivant._backends.torch.trace import trace
from derivant._graph.specs import Array


class _Torch:
    name = "torch"
    arrays = staticmethod(arrays_for)
    linearize = staticmethod(linearize)
    trace = staticmethod(trace)
    checking = staticmethod(private_draws)
    team = Ranks.of
    border = staticmethod(border)

    def owns(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor)

    def flatten(self, tree: Any) -> tuple[list[Any], Tree]:
        return internals.flatten(tree)

    def paths(self, tree: Any) -> list[str]:
        return internals.paths(tree)

    def wait(self, leaves: Sequence[Array]) -> None:
        for device in {leaf.device for leaf in leaves}:
            if device.type not in ("cpu", "meta"):
                torch.accelerator.synchronize(device)

    def to_numpy(self, array: Array) -> Any:
        array = array.detach().to_dense()
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def compile_counter(self) -> AbstractContextManager[Callable[[], int]]:
        return nullcontext(internals.compile_count)

    def environment(self) -> dict[str, Any]:
        return {"versions": {"torch": str(torch.__version__)}, "threads": torch.get_num_threads()}


BACKEND: Backend = _Torch()
