"""What a tensor is, in the terms of the rest of the library."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._ir.specs import Shape, Spec


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(tensor: Tensor) -> Spec:
    return tuple.__new__(Spec, (tuple(tensor.shape), _dtype_name(tensor.dtype)))


def device_of(leaves: Sequence[Any]) -> torch.device:
    """That of the first tensor, or else the default."""
    devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor))
    return next(devices, None) or torch.get_default_device()


def main_device(tensors: Sequence[Tensor]) -> torch.device:
    """That of the first tensor on an accelerator, since scalars may stay on the CPU beside it."""
    devices = [x.device for x in tensors] or [torch.empty(0).device]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_plain(tensor: Tensor) -> bool:
    is_base = type(tensor) in internals.PLAIN_TYPES
    return is_base and tensor.layout is torch.strided and not tensor.is_nested


def address(tensor: Tensor) -> int:
    return internals.storage_address(tensor) if is_plain(tensor) else id(tensor)


def is_alias(x: Tensor, y: Tensor) -> bool:
    """Whether both show the same memory in the same way."""
    return address(x) == address(y) and (x is y or MemoryLayout.of(x) == MemoryLayout.of(y))


class MemoryLayout(NamedTuple):
    """One way of looking at a storage."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    flags: tuple[bool, bool]

    @staticmethod
    def of(tensor: Tensor) -> "MemoryLayout":
        flags = tensor.is_conj(), tensor.is_neg()
        fields = tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, flags
        return tuple.__new__(MemoryLayout, fields)  # half the time of the class's own constructor

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The size and stride of each axis that is longer than 1."""
        return [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n != 1]

    @property
    def is_contiguous(self) -> bool:
        sizes = [n for n, _ in self.steps]
        return all(stride == prod(sizes[i + 1 :]) for i, (_, stride) in enumerate(self.steps))
