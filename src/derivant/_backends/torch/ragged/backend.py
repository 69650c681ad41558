"""PyTorch, for `dv.ragged`."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from derivant._backends.devices import Device
from derivant._backends.ragged import RaggedBackend, Unsuited
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.backend import CORE
from derivant._backends.torch.core.precision import autocast_devices
from derivant._backends.torch.ragged.batching import Batching
from derivant._ir.specs import Shape


def _exact(x: Any) -> Any:
    return repr(x) if isinstance(x, float) else x  # which tells 0.0 from -0.0


def _leaf(x: Any) -> Any:
    return (
        (x.shape, x.dtype, x.device, x.requires_grad)
        if isinstance(x, Tensor)
        else (type(x), _exact(x))
    )


class _TorchRagged:
    def signature(self, item: Any) -> Hashable:
        if type(item) is Tensor:
            return item.shape, item.dtype, item.device, item.requires_grad
        leaves, tree = internals.flatten(item)
        return tree, tuple(map(_leaf, leaves))

    def shapes(self, signature: Any) -> list[Shape]:
        leaves = signature[1] if len(signature) == 2 else [signature]
        return [tuple(leaf[0]) for leaf in leaves if len(leaf) > 2]

    def subject(self, f: Callable[[Any], Any], device: Device) -> Batching:
        return Batching(f)

    def mode(self) -> Hashable:
        if transform := internals.active_transform():
            raise Unsuited(f"{transform} cannot follow work into it")
        casts = tuple((kind, torch.get_autocast_dtype(kind)) for kind in autocast_devices())
        return torch.is_grad_enabled(), casts, torch.get_default_device()

    @contextmanager
    def in_mode(self, mode: Any) -> Iterator[None]:
        tracked, casts, device = mode
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(tracked))
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype))
            if device != torch.get_default_device():
                stack.enter_context(device)
            yield

    def is_followed(self, array: Tensor) -> bool:
        return bool(
            (array.requires_grad and torch.is_grad_enabled()) or internals.active_transform()
        )

    def on_host(self, array: Tensor) -> bool:
        return array.device.type == "cpu"

    def to_numpy(self, array: Tensor) -> Any:
        narrow = array.is_floating_point() and array.itemsize < 4
        return CORE.to_numpy(array.float() if narrow else array)

    def placer(self, like: Tensor) -> Callable[[Any], Tensor]:
        device = like.device
        return lambda x: torch.as_tensor(x, device=device)

    def svd(
        self, matrix: Tensor, dtype: str, rank: int | None, full: bool, signs: Any, device: Any
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        matrix = matrix if device is None else matrix.detach().to(device)
        matrix = matrix.to(getattr(torch, dtype))
        if not internals.in_functorch() and not matrix.isfinite().all():
            return None
        u, s, vh = torch.linalg.svd(matrix, full_matrices=full)
        u, s, vh = u[:, :rank], s[:rank].clone(), vh[:rank]
        u, vh = signs(u, vh, len(s), torch.cat)
        return u, s, vh

    def use_cache(self, folder: Path, limit: int, *, writable: bool) -> None:
        """`torch.compile` builds in its cache, and sets no limit. Its files name each other."""
        if writable:
            builds = folder / "inductor"
            if _nbytes(builds) > limit:
                shutil.rmtree(builds, ignore_errors=True)
            builds.mkdir(exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(builds)


def _nbytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


BACKEND: RaggedBackend = _TorchRagged()
