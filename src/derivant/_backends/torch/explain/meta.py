"""The entries of those meta tensors that follow from real inputs, so that Python can read them.

A model reads its attention mask and its positions to choose a kernel, and Adam reads its count of
steps. None of those depends on the weights.
"""

from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped, overwritten, tensors_within
from derivant._backends.torch.core.tensors import is_plain

_MOST_BYTES = 2**24
"""A larger tensor is left unknown. To avoid such work is the purpose of meta tensors."""
_CPU = torch.device("cpu")


class _Twin(NamedTuple):
    finalizer: Any
    """A weak reference to a meta storage, whose callback drops this entry."""
    storage: torch.UntypedStorage


def _is_small(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.untyped_storage().nbytes() <= _MOST_BYTES


class KnownEntries:
    """Each known meta storage has a twin on the CPU, which all its views share."""

    def __init__(self) -> None:
        self._twins: dict[int, _Twin] = {}
        self.were_read = False

    def assign(self, meta: Tensor, real: Tensor) -> None:
        """`meta` has a storage of its own, which it fills."""
        if not meta.is_meta or real.is_meta or not _is_small(meta):
            return
        storage = meta.untyped_storage()
        key, twins = id(storage), self._twins
        finalizer = ref(storage, lambda _: twins.pop(key, None))
        with internals.no_modes():
            twins[key] = _Twin(finalizer, torch.UntypedStorage(storage.nbytes(), device=_CPU))
            self._real(meta).copy_(real.detach())

    def _knows(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and (
            not tensor.is_meta or id(tensor.untyped_storage()) in self._twins
        )

    def _real(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "meta":
            return _CPU
        if not isinstance(value, Tensor) or not value.is_meta:
            return value
        storage = self._twins[id(value.untyped_storage())].storage
        empty = torch.empty(0, dtype=value.dtype, device=_CPU)
        return empty.set_(storage, int(value.storage_offset()), value.shape, value.stride())

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator, and runs it on the twins too if all its operands are known."""
        schema, operands = internals.schema(func), tensors_within((args, kwargs))
        written = overwritten(func, args, kwargs)
        if not all(map(self._knows, operands)):
            for tensor in filter(is_plain, written):
                self._twins.pop(id(tensor.untyped_storage()), None)
            return func(*args, **kwargs)

        def on_twins() -> Any:
            real_args, real_kwargs = mapped(self._real, (args, kwargs))
            return func(*real_args, **real_kwargs)

        if any(x.is_meta for x in operands):
            leaves_meta = kwargs.get("device") == _CPU
            if leaves_meta or schema.reads_values:
                self.were_read = True
                return on_twins() if leaves_meta else mapped(self._on_meta, on_twins())
        result = func(*args, **kwargs)
        outputs = tensors_within(result)
        if written:
            if all(x.is_meta for x in written):
                on_twins()
        elif outputs and not schema.views and all(y.is_meta and _is_small(y) for y in outputs):
            for meta, real in zip(outputs, tensors_within(on_twins()), strict=True):
                if meta.shape == real.shape:
                    self.assign(meta, real)
        return result

    def _on_meta(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        meta = torch.empty_like(value, device="meta")
        self.assign(meta, value)
        return meta
