"""PyTorch's trees and tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from derivant._backends.core import Backend, Tree
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.arrays import arrays_for
from derivant._backends.torch.core.parameters import adapt_models
from derivant._backends.torch.core.tensors import spec_of
from derivant._ir.specs import Array
from derivant._util.state.reads import Habits


class _TorchCore:
    name = "torch"
    habits = Habits(
        (torch.Tensor,),
        internals.is_tree,
        internals.global_hooks,
        internals.derived_attributes,
        internals.scripted_attributes,
        internals.is_machinery,
        arrays_have_attributes=True,
    )
    arrays = staticmethod(arrays_for)
    adapt_models = staticmethod(adapt_models)
    spec = staticmethod(spec_of)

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
        is_float8 = array.is_floating_point() and array.itemsize == 1
        if array.dtype == torch.bfloat16 or is_float8:  # NumPy lacks these
            array = array.float()
        return array.numpy(force=True)

    def compile_counter(self) -> AbstractContextManager[Callable[[], int]]:
        return nullcontext(internals.compile_count)

    def environment(self) -> dict[str, Any]:
        return {"versions": {"torch": str(torch.__version__)}, "threads": torch.get_num_threads()}


CORE: Backend = _TorchCore()
