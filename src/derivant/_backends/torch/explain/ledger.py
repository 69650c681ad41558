"""Which value and buffer each tensor is, and when PyTorch frees each buffer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import MemoryLayout, spec_of
from derivant._ir.execution import Buffer, Execution, Op, Role, Value
from derivant._ir.specs import Spec


class _TensorValue(NamedTuple):
    tensor: ref[Tensor]
    value: Value


@dataclass(slots=True)
class _Allocation:
    """One storage, and the values that have been read from it or written to it."""

    finalizer: Any
    """A weak reference, whose callback runs when the storage is freed."""
    latest: Value
    """What was last written here."""
    views: dict[Hashable, Value] = field(default_factory=dict)
    """By memory layout."""
    tensors: dict[int, _TensorValue] = field(default_factory=dict)
    """By identity, for tensors that have the same layout but are different values."""


def _holder(tensor: Tensor) -> Any:
    """The object that lives exactly as long as the tensor's memory."""
    return tensor if tensor.is_mkldnn else internals.sparse_parts(tensor)[-1].untyped_storage()


def _layout(tensor: Tensor) -> MemoryLayout | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return MemoryLayout.of(tensor)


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
        self._allocations: dict[int, _Allocation] = {}
        self.given: dict[Value, Tensor] = {}
        """The tensors that came from outside the run."""
        self.freed: set[Buffer] = set()

    def close(self) -> None:
        self._allocations.clear()

    def _open(self, tensor: Tensor, holder: Any, maker: Op | None, *, given: bool) -> _Allocation:
        key, execution = id(holder), self._execution
        value = execution.value(_spec(tensor), _nbytes(tensor), maker, given=given)
        if given:
            self.given[value] = tensor

        def free(_: Any) -> None:
            value.buffer.died = len(execution.ops)
            self.freed.add(value.buffer)
            self._allocations.pop(key, None)

        memory = _Allocation(ref(holder, free), value, {_layout(tensor): value})
        self._allocations[key] = memory
        return memory

    def knows(self, tensor: Tensor) -> bool:
        return id(_holder(tensor)) in self._allocations

    def assign_role(self, tensor: Tensor, role: Role) -> None:
        """One that is not known has existed from the start, and is counted."""
        holder = _holder(tensor)
        memory = self._allocations.get(id(holder))
        if memory is None:
            memory = self._open(tensor, holder, None, given=False)
            memory.latest.buffer.born = 0
        if not memory.latest.buffer.given:
            memory.latest.buffer.role = role

    def read(self, tensor: Tensor) -> Value:
        """The value that a tensor holds now. One that is not known becomes an input."""
        holder = _holder(tensor)
        memory = self._allocations.get(id(holder)) or self._open(tensor, holder, None, given=True)
        known = memory.tensors.get(id(tensor))
        if known and known.tensor() is tensor:
            return known.value
        layout = _layout(tensor)
        if layout not in memory.views:
            latest = memory.latest
            value = Value(_spec(tensor), latest.buffer, latest.maker, latest)
            if latest.maker is None and tensor.is_leaf and isinstance(tensor, torch.nn.Parameter):
                value.stands_for = None  # one of several parameters in one flat buffer
                self._execution.inputs.append(value)
                self.given[value] = tensor
            memory.views[layout] = value
        return memory.views[layout]

    def define(self, tensor: Tensor, maker: Op, *, written: bool = False) -> Value:
        """A new value for a result of `maker`, which is `written` if it was made in place."""
        holder = _holder(tensor)
        memory = self._allocations.get(id(holder))
        if memory is None:
            return self._open(tensor, holder, maker, given=False).latest
        value = Value(_spec(tensor), memory.latest.buffer, maker)
        if written:
            value.buffer.nbytes = max(value.buffer.nbytes, _nbytes(tensor))
            memory.latest, memory.views, memory.tensors = value, {}, {}
        memory.views.setdefault(_layout(tensor), value)
        memory.tensors[id(tensor)] = _TensorValue(ref(tensor), value)
        return value
