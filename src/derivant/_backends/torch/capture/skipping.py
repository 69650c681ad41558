"""Recording a backward pass without its arithmetic.

PyTorch's own formulas do not look at the value of a cotangent, so its layout is enough for them.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_in, tensors_within
from derivant._backends.torch.core.tensors import MemoryLayout, address, is_floating, is_plain
from derivant._backends.torch.ops.operation import Operator
from derivant._util.cache import BoundedCache

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default}
"""The layout of their results is known without running them."""

_ResultLayout = tuple[MemoryLayout, torch.device] | None
_LAYOUTS: BoundedCache[Hashable, _ResultLayout | list[_ResultLayout]] = BoundedCache(4096)
"""What each linear operator gave, by its arguments. A list stands for a tuple of results."""


class Skipper:
    """Stands in for the linear operators that one backward pass applies to cotangents."""

    def __init__(self) -> None:
        self.skipped = False
        """Whether the gradients that the pass gave are meaningless."""
        self._is_watched = internals.in_dispatch_mode() or torch.is_anomaly_enabled()
        """Whether something else looks at each result, which must then hold numbers."""
        self._uninitialised: dict[int, ref[torch.UntypedStorage]] = {}

    def call(self, func: Any, args: Any, kwargs: Any, op: Operator, arrays: Sequence[Any]) -> Any:
        """`op` and `arrays` describe the same call."""
        tensors = [x for x in arrays if isinstance(x, Tensor)]
        if not all(map(is_plain, tensors)):
            return self.run(func, args, kwargs)
        if func in _PRODUCTS:
            self.skipped, shape = True, (*args[0].shape[:-1], args[1].shape[-1])
            if self._is_watched:
                return args[0].new_zeros(shape)
            return self._noted(args[0].new_empty(shape))
        if self._is_watched:
            return func(*args, **kwargs)
        # The types tell `1` from `1 + 0j`, which are equal.
        key = op, *map(type, args), *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
        known = _LAYOUTS.get(key)
        if known is None:
            result = self.run(func, args, kwargs)
            if _can_be_skipped(op, tensors, result):
                is_one = isinstance(result, Tensor)
                _LAYOUTS.put(key, _layout(result) if is_one else list(map(_layout, result)))
            return result
        self.skipped = True
        return tuple(map(self._empty, known)) if isinstance(known, list) else self._empty(known)

    def write(self, func: Any, args: Any, kwargs: Any, op: Operator) -> Any:
        """An operator in place. What was never computed need not be updated."""
        is_first = internals.schema(func).written == ("self",) and isinstance(args[0], Tensor)
        if is_first and op.facts.linear_in:
            reference = self._uninitialised.get(address(args[0]))
            if reference is not None and reference() is not None:
                return args[0]
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Really run an operator."""
        if self._uninitialised:
            self._zero(map(address, tensors_in(args, kwargs)))
        return func(*args, **kwargs)

    def initialise(self) -> None:
        """Zero all that is left, before anything can read it unseen."""
        if self._uninitialised:
            with internals.no_modes():
                self._zero(list(self._uninitialised))

    def _zero(self, addresses: Iterable[int]) -> None:
        for key in addresses:
            reference = self._uninitialised.pop(key, None)
            if reference is not None and (storage := reference()) is not None:
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device)
                whole.set_(storage, 0, (storage.nbytes(),), (1,)).zero_()

    def _empty(self, known: _ResultLayout) -> Tensor | None:
        if known is None:
            return None
        layout, device = known
        return self._noted(
            torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
        )

    def _noted(self, tensor: Tensor) -> Tensor:
        self._uninitialised[internals.storage_address(tensor)] = ref(tensor.untyped_storage())
        return tensor


def _layout(tensor: Tensor | None) -> _ResultLayout:
    return None if tensor is None else (MemoryLayout.of(tensor), tensor.device)


def _can_be_skipped(op: Operator, operands: Sequence[Tensor], result: Any) -> bool:
    """Whether it is linear, and gave fresh memory in layouts that no value has decided."""
    if not op.facts.linear_in or internals.schema(op.func).reads_values:
        return False
    parts = result if isinstance(result, tuple) else [result]
    if not all(y is None or isinstance(y, Tensor) for y in parts):
        return False
    results = tensors_within(result)
    fresh = set(map(address, results)) - set(map(address, operands))
    return len(fresh) == len(results) and all(
        is_plain(y) and is_floating(y) and not (y.storage_offset() or y.is_conj() or y.is_neg())
        for y in results
    )
