"""Which value of the graph each tensor holds, through views and in-place writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_in
from derivant._backends.torch.core.tensors import MemoryLayout, address, is_plain, spec_of
from derivant._backends.torch.ops.views import Box, ViewRead, ViewWrite, box_of
from derivant._ir.graph import Node
from derivant._ir.operations import Operation
from derivant._ir.specs import Spec


@dataclass(slots=True)
class _Storage:
    claim: object
    """Keeps the address from being given to another storage."""
    views: dict[MemoryLayout | None, int]
    """The value that each layout shows. A write forgets the others."""
    base: MemoryLayout | None
    """The layout in which it was first seen."""
    varying: bool = False
    zero: bool = False


class Values:
    """Tensors are told apart by storage and layout, so no activation is kept alive."""

    def __init__(self, nodes: list[Node]) -> None:
        self.specs: list[Spec] = []
        self.zeros: set[int] = set()
        self.varying: set[int] = set()
        """The values that depend on the cotangents."""
        self.untracked: set[int] = set()
        """Values that depend on the cotangents through a write that could not be followed."""
        self._storages: dict[int, _Storage] = {}
        self._nodes = nodes
        """The recorder's nodes, to which those that link views are added."""

    def new(self, spec: Spec, *, zero: bool = False, varying: bool = False) -> int:
        value = len(self.specs)
        self.specs.append(spec)
        if zero or varying:
            (self.varying if varying else self.zeros).add(value)
        return value

    def read(self, tensor: Tensor) -> int:
        storage, layout = self._locate(tensor)
        value = storage.views.get(layout)
        if value is None:
            value = storage.views[layout] = self._view(storage, layout, spec_of(tensor))
        return value

    def may_vary(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether any of an operator's arguments lies in a storage that holds a cotangent."""
        for tensor in tensors_in(args, kwargs):
            storage = self._storages.get(address(tensor))
            if storage is not None and storage.varying:
                return True
        return False

    def is_known(self, tensor: Tensor) -> bool:
        storage, layout = self._locate(tensor)
        return layout in storage.views

    def define(self, tensor: Tensor, *, varying: bool, zero: bool) -> int:
        """Number a new tensor, or a new view."""
        storage, layout = self._locate(tensor)
        storage.varying |= varying
        storage.zero |= zero
        value = storage.views[layout] = self.new(
            spec_of(tensor), zero=storage.zero, varying=varying
        )
        return value

    def overwrite(self, tensor: Tensor, value: int) -> None:
        """Note that `value` has been written to `tensor`, and so to part of its storage."""
        storage, layout = self._locate(tensor)
        base, old = storage.base, storage.views.get(storage.base)
        storage.views, storage.zero = {layout: value}, False
        storage.varying |= value in self.varying
        box = base and layout and box_of(layout, base)
        if not storage.varying or layout == base or base is None or not box:
            return
        spec = Spec(tuple(base.shape), self.specs[value].dtype)
        if prod(box.sizes) == spec.size:
            storage.views[base] = self._derive(
                ViewRead(Box.whole(box.sizes), spec.shape), [value], spec
            )
        elif old is not None and {old, value} <= self.varying | self.zeros:
            storage.views[base] = self._derive(ViewWrite(box), [old, value], spec)

    def _view(self, storage: _Storage, layout: MemoryLayout | None, spec: Spec) -> int:
        if not storage.varying:
            return self.new(spec, zero=storage.zero)
        box = storage.base and layout and box_of(layout, storage.base)
        if box and storage.base in storage.views:
            return self._derive(ViewRead(box, spec.shape), [storage.views[storage.base]], spec)
        value = self.new(spec)
        self.untracked.add(value)
        return value

    def _derive(self, op: Operation, inputs: Sequence[int], spec: Spec) -> int:
        varying = not self.varying.isdisjoint(inputs)
        value = self.new(spec, zero=self.zeros.issuperset(inputs), varying=varying)
        if varying:
            self._nodes.append(
                self._nodes[-1]._replace(op=op, inputs=tuple(inputs), outputs=(value,))
            )
        elif value not in self.zeros:
            self.untracked.add(value)
        return value

    def _locate(self, tensor: Tensor) -> tuple[_Storage, MemoryLayout | None]:
        layout = MemoryLayout.of(tensor) if is_plain(tensor) else None
        key = id(tensor) if layout is None else internals.storage_address(tensor)
        storage = self._storages.get(key)
        if storage is None:
            claim = tensor if layout is None else internals.claim_address(tensor)
            storage = self._storages[key] = _Storage(claim, {}, layout)
        return storage, layout
