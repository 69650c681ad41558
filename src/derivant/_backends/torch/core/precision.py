"""The precision in which PyTorch is set to compute. Flags that all threads share are only read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from derivant._ir.specs import epsilon

_FORMATS = {"tf32": "tfloat32", "bf16": "bfloat32"}


def _flags(device: torch.device, layers: bool) -> list[Any]:
    backends: Any = torch.backends
    cuda = [backends.cuda.matmul, *((backends.cudnn.conv, backends.cudnn.rnn) if layers else ())]
    mkldnn = [
        backends.mkldnn.matmul,
        *((backends.mkldnn.conv, backends.mkldnn.rnn) if layers else ()),
    ]
    known = {"cuda": cuda, "cpu": mkldnn, "xpu": mkldnn, "mps": [], "meta": []}
    return known.get(device.type, cuda + mkldnn)


def product_dtype(device: torch.device, dtype: str, *, layers: bool) -> str:
    """What the factors of a product may be rounded to.

    With `layers`, also those of convolutions and recurrent layers, where CUDA defaults to TF32.
    """
    if dtype not in ("float32", "complex64"):
        return dtype
    formats = (_FORMATS.get(flag.fp32_precision, dtype) for flag in _flags(device, layers))
    return max(formats, key=epsilon, default=dtype)


def autocast_devices() -> list[str]:
    """The kinds of device for which autocast is on."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [k for k in kinds if torch.amp.is_autocast_available(k) and torch.is_autocast_enabled(k)]


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch autocast off."""
    with ExitStack() as stack:
        for kind in autocast_devices():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
