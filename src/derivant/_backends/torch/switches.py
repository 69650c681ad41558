"""PyTorch's settings that hold for the whole process, changed safely from several threads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from derivant._backends.torch.internals import thawed_flags
from derivant._settings import process_wide


def _assign(library: Any, flag: str, value: bool) -> None:
    with thawed_flags():
        setattr(library, flag, value)


@process_wide
@contextmanager
def unfused() -> Iterator[None]:
    """Attention and recurrent layers run as elementary operations."""
    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            _assign(library, "enabled", False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, enabled in zip(libraries, before, strict=True):
            _assign(library, "enabled", enabled)


@process_wide
@contextmanager
def quiet() -> Iterator[None]:
    """Without the warnings that are about our own use of `vmap` and hooks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there")
        yield


@process_wide
@contextmanager
def true_float32() -> Iterator[None]:
    """No TF32 or bfloat16 inside float32 products. PyTorch has an old and a new set of flags."""
    backends: Any = torch.backends
    parts = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    parts += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before, products, convolutions = [part.fp32_precision for part in parts], "highest", True
    with suppress(RuntimeError):  # the old flags cannot be read once the new contradict them
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    try:
        torch.set_float32_matmul_precision("highest")
        _assign(backends.cudnn, "allow_tf32", False)
        for part in parts:
            part.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        _assign(backends.cudnn, "allow_tf32", convolutions)
        for part, precision in zip(parts, before, strict=True):
            part.fp32_precision = precision
