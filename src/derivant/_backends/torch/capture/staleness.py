"""Noticing that a tensor has changed since an operator was made."""

from collections.abc import Sequence

import torch
from torch import Tensor

from derivant._backends.torch.core import internals, reads
from derivant._backends.torch.core.tensors import is_plain, spec_of
from derivant._util.errors import BadStateError

_SAMPLED = 61


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return internals.version(tensor), internals.storage_address(tensor) if is_plain(tensor) else 0


def _samples(parameter: Tensor) -> Tensor:
    """A view of a few entries, spread over a parameter."""
    size = parameter.numel() if parameter.is_contiguous() else 1
    count = min(size, _SAMPLED)
    return parameter.detach().as_strided((count,), (size // count,))


class StalenessCheck:
    """Versions catch in-place operations, but fused optimisers and `.data` pass them by.

    So some entries of each parameter are compared too.
    """

    def __init__(self, tensors: Sequence[Tensor], call: str) -> None:
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        self._stamps = [(tensor, _stamp(tensor)) for tensor in distinct]
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for x in distinct:
            if type(x) is torch.nn.Parameter and is_plain(x) and x.numel():
                if not x.untyped_storage().nbytes():
                    raise BadStateError._at(
                        call,
                        "a parameter was freed after f used it, as FSDP does",
                        "keep the parameters whole, as DistributedDataParallel does.",
                    )
                groups.setdefault((x.device, x.dtype), []).append(_samples(x))
        self._entries = [(views, _as_bytes(views)) for views in groups.values()]
        self._made_in = reads.attempt()

    def check(self, call: str) -> None:
        changed = next(
            (f"a {spec_of(x)} tensor" for x, was in self._stamps if _stamp(x) != was), None
        )
        is_new = self._made_in is not None and self._made_in is reads.attempt()
        if not (changed or is_new) and not all(
            reads.holds((_as_bytes(views) == was).all()) for views, was in self._entries
        ):
            changed = "a parameter"
        if changed:
            raise BadStateError._at(
                call,
                f"{changed} that this operator uses has been changed in place since the "
                "operator was made, for example by an optimiser step",
                "call dv.jacobian again, or dv.hessian, after the change.",
            )


def _as_bytes(views: list[Tensor]) -> Tensor:
    return torch.cat(views).view(torch.uint8)  # so that NaN equals NaN
