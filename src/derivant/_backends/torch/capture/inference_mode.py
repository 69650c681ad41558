"""Differentiating code that reads tensors made under `inference_mode`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.torch.core import internals

_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
"""These write to their arguments without counting a version."""


class AdoptInferenceTensors(TorchFunctionMode):
    """Autograd refuses to save such tensors, so each call gets copies. Writes are copied back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, copies = getattr(func, "__name__", ""), []

        def adopt(tensor: Tensor) -> Tensor:
            if not tensor.is_inference() or name in ("__get__", "__set__"):
                return tensor
            copies.append((tensor, tensor.clone()))
            return copies[-1][1]

        args, kwargs = internals.map_tensors(adopt, (args, kwargs or {}))
        versions = [internals.version(copy) for _, copy in copies]
        result = func(*args, **kwargs)
        for (tensor, copy), version in zip(copies, versions, strict=True):
            if internals.version(copy) != version or name in _UPDATE_STATISTICS:
                if copy.requires_grad and not tensor.requires_grad:
                    raise RuntimeError(
                        f"`{name}` writes a value that depends on x into a tensor that was made "
                        "under inference_mode, which cannot carry a derivative. Clone it inside f."
                    )
                with torch.inference_mode():
                    tensor.copy_(copy)
        return result
