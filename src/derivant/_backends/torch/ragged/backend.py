"""PyTorch, for `dv.ragged`."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derivant._backends.devices import Device
from derivant._backends.ragged import CannotGroupError, RaggedBackend
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.precision import autocast_devices
from derivant._backends.torch.ragged.batching import TorchEagerFunction
from derivant._ir.specs import Shape


def _leaf_key(x: Any) -> tuple[Any, ...]:
    """A plain tuple, because one is made for every item. A tensor's starts with its shape."""
    if isinstance(x, Tensor):
        return x.shape, x.dtype, x.device, x.requires_grad
    return type(x), repr(x) if isinstance(x, float) else x  # `repr` tells 0.0 from -0.0


def _is_tensors_key(key: tuple[Any, ...]) -> bool:
    return isinstance(key[0], torch.Size)


class _TorchThreadSettings(NamedTuple):
    grad_enabled: bool
    autocasts: tuple[tuple[str, torch.dtype], ...]
    default_device: torch.device


class _TorchRagged:
    def signature(self, item: Any) -> Hashable:
        if type(item) is Tensor:  # the commonest item, which is worth not flattening
            return item.shape, item.dtype, item.device, item.requires_grad
        leaves, tree = internals.flatten(item)
        return tree, tuple(map(_leaf_key, leaves))

    def shapes(self, signature: Any) -> list[Shape]:
        if _is_tensors_key(signature):
            keys = [signature]
        else:
            _, keys = signature
        return [tuple(key[0]) for key in keys if _is_tensors_key(key)]

    def wrap(self, f: Callable[[Any], Any], device: Device) -> TorchEagerFunction:
        return TorchEagerFunction(f)

    def thread_settings(self) -> Hashable:
        if transform := internals.active_transform():
            raise CannotGroupError(f"{transform} cannot follow work into it")
        autocasts = tuple((kind, torch.get_autocast_dtype(kind)) for kind in autocast_devices())
        return _TorchThreadSettings(torch.is_grad_enabled(), autocasts, torch.get_default_device())

    @contextmanager
    def using_settings(self, settings: _TorchThreadSettings) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(settings.grad_enabled))
            for kind, dtype in settings.autocasts:
                stack.enter_context(torch.autocast(kind, dtype))
            if settings.default_device != torch.get_default_device():
                stack.enter_context(settings.default_device)
            yield

    def is_tracked(self, array: Tensor) -> bool:
        needs_gradient = array.requires_grad and torch.is_grad_enabled()
        return needs_gradient or bool(internals.active_transform())

    def is_on_host(self, array: Tensor) -> bool:
        return array.device.type == "cpu"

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
        """`torch.compile` sets no limit. Its files refer to each other, so all go or none does."""
        if writable:
            builds = folder / "inductor"
            if _folder_bytes(builds) > limit:
                shutil.rmtree(builds, ignore_errors=True)
            builds.mkdir(exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(builds)


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


BACKEND: RaggedBackend = _TorchRagged()
