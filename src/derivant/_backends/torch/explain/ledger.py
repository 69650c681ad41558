"""Which value and buffer each tensor is, and when PyTorch frees each buffer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import MemoryLayout, spec_of
from derivant._ir.execution import Buffer, Execution, Op, Value
from derivant._ir.specs import Spec


@dataclass(slots=True)
class _Memory:
    watch: Any
    latest: Value
    """What was last written here."""
    views: dict[Hashable, Value] = field(default_factory=dict)
    tensors: dict[int, tuple[ref[Tensor], Value]] = field(default_factory=dict)


def _holder(tensor: Tensor) -> Any:
    """The object that lives exactly as long as the tensor's memory."""
    return tensor if tensor.is_mkldnn else internals.sparse_parts(tensor)[-1].untyped_storage()


def _layout(tensor: Tensor) -> MemoryLayout | None:
    return (
        MemoryLayout.of(tensor) if tensor.layout is torch.strided and not tensor.is_nested else None
    )


def _spec(tensor: Tensor) -> Spec:
    return spec_of(tensor.values() if tensor.is_nested else tensor)


def _nbytes(tensor: Tensor) -> int:
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor.untyped_storage().nbytes()
    return sum(part.numel() * part.element_size() for part in internals.sparse_parts(tensor))


class Ledger:
    """It keeps no computed tensor alive."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._memories: dict[int, _Memory] = {}
        self.given: dict[Value, Tensor] = {}
        self.freed: set[Buffer] = set()

    def close(self) -> None:
        self._memories.clear()

    def _open(self, tensor: Tensor, holder: Any, maker: Op | None) -> _Memory:
        key, execution = id(holder), self._execution
        value = execution.value(_spec(tensor), _nbytes(tensor), maker, given=maker is None)
        if maker is None:
            self.given[value] = tensor

        def free(_: Any) -> None:
            value.buffer.died = len(execution.ops)
            self.freed.add(value.buffer)
            self._memories.pop(key, None)

        self._memories[key] = memory = _Memory(ref(holder, free), value, {_layout(tensor): value})
        return memory

    def knows(self, tensor: Tensor) -> bool:
        return id(_holder(tensor)) in self._memories

    def read(self, tensor: Tensor) -> Value:
        holder = _holder(tensor)
        memory = self._memories.get(id(holder)) or self._open(tensor, holder, None)
        if (entry := memory.tensors.get(id(tensor))) and entry[0]() is tensor:
            return entry[1]
        if (layout := _layout(tensor)) not in memory.views:
            latest = memory.latest
            value = Value(_spec(tensor), latest.buffer, latest.maker, latest)
            if latest.maker is None and tensor.is_leaf and isinstance(tensor, torch.nn.Parameter):
                value.stands_for = None  # one of several parameters in one flat buffer
                self._execution.inputs.append(value)
                self.given[value] = tensor
            memory.views[layout] = value
        return memory.views[layout]

    def define(self, tensor: Tensor, maker: Op, *, written: bool = False) -> Value:
        holder = _holder(tensor)
        if (memory := self._memories.get(id(holder))) is None:
            return self._open(tensor, holder, maker).latest
        value = Value(_spec(tensor), memory.latest.buffer, maker)
        if written:
            value.buffer.nbytes = max(value.buffer.nbytes, _nbytes(tensor))
            memory.latest, memory.views, memory.tensors = value, {}, {}
        memory.views.setdefault(_layout(tensor), value)
        memory.tensors[id(tensor)] = ref(tensor), value
        return value
