"""Noticing that a tensor has changed since an operator was made.

`Tensor._lazy_clone` would save the copies. But a later write then moves the user's tensor to other
memory, and leaves dangling whatever holds its address, such as a CUDA graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from derivant._backends.torch.core import internals, reads, tracing
from derivant._backends.torch.core.tensors import is_plain, spec_of
from derivant._util.errors import BadStateError
from derivant._util.state.reads import CannotKeep

_WORD = torch.int64


def _stamp(tensor: Tensor) -> tuple[int, int]:
    tensor = internals.unwrapped(tensor)
    return internals.version(tensor), internals.storage_address(tensor) if is_plain(tensor) else 0


def _is_freed(x: Tensor) -> bool:
    is_parameter = type(x) is torch.nn.Parameter and is_plain(x)
    return is_parameter and x.numel() > 0 and not x.untyped_storage().nbytes()


def _bits(tensor: Tensor) -> Tensor:
    """A view of the memory that it spans, as integers, so that NaN equals NaN."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    start = tensor.storage_offset() * tensor.itemsize
    size = (1 + sum((n - 1) * stride for n, stride in steps)) * tensor.itemsize
    is_aligned = not (start % _WORD.itemsize or size % _WORD.itemsize)
    dtype = _WORD if is_aligned else torch.uint8
    empty = torch.empty(0, dtype=dtype, device=tensor.device)
    return empty.set_(
        tensor.untyped_storage(), start // dtype.itemsize, (size // dtype.itemsize,), (1,)
    )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) if first.is_cpu else reads.holds((first == second).all())


class StalenessCheck:
    """Versions catch most writes. Fused optimisers, `.data`, NumPy and BatchNorm pass them by."""

    def __init__(self, tensors: Sequence[Tensor], exposed: Sequence[Tensor], call: str) -> None:
        """`exposed` are copied: the derivative reads them, and others can write to them."""
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        self._stamps = [(tensor, _stamp(tensor)) for tensor in distinct]
        if any(map(_is_freed, distinct)):
            raise BadStateError._at(
                call,
                "a parameter was freed after f used it, as FSDP does",
                "keep the parameters whole, as DistributedDataParallel does.",
            )
        self._trace = tracing.enclosing()
        self._copies: list[tuple[Tensor, Tensor, Tensor]] = []
        with internals.no_modes():
            for tensor in {id(tensor): tensor for tensor in exposed}.values():
                parts = (x for x in internals.sparse_parts(tensor) if is_plain(x) and x.numel())
                views = [_bits(x) for x in parts if not x.is_meta]
                self._copies += [(tensor, view, view.clone()) for view in views]
        self._made_in = reads.attempt()

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, _, copy in self._copies)

    def check(self, call: str) -> None:
        if (trace := tracing.enclosing()) is not None and trace is not self._trace:
            raise CannotKeep("f uses an operator that was made outside it", "make it inside")
        changed = next((x for x, was in self._stamps if _stamp(x) != was), None)
        is_new = self._made_in is not None and self._made_in is reads.attempt()
        if changed is None and self._copies and not is_new:
            with internals.no_modes():
                changed = next(
                    (x for x, now, was in self._copies if not _are_equal(now, was)), None
                )
        if changed is not None:
            raise BadStateError._at(
                call,
                f"a {spec_of(changed)} tensor that this operator uses has been changed in place "
                "since the operator was made, for example by an optimiser step",
                "call dv.jacobian again, or dv.hessian, after the change.",
            )
