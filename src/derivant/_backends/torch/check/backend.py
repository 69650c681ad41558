"""PyTorch's own derivatives, for the checker."""

from collections.abc import Callable, Mapping, Sequence
from traceback import walk_tb
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from derivant._backends.check import FINITE_SUBSTITUTE, CheckBackend, FlatFunction
from derivant._backends.core import Core
from derivant._backends.torch.check.harness import TorchHarness
from derivant._backends.torch.check.intercept import intercept
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.backend import CORE
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.isolation import private_draws
from derivant._backends.torch.core.quiet import quiet
from derivant._util.source import is_plumbing

_UNSUPPORTED = ("not implemented", "not supported", "does not support", "differentiate twice")


class _TorchCheck:
    core: Core = CORE
    conjugates = differentiates_scalars = False
    has_transforms = has_strides = True
    failure = internals.gradcheck_error()
    checking = staticmethod(private_draws)
    split = staticmethod(layouts.split)
    noncontiguous = staticmethod(layouts.noncontiguous)
    copy = staticmethod(layouts.copy_with_zero_gaps)
    without_cotangent = staticmethod(autograd.undefine)
    intercept = staticmethod(intercept)

    def device(self, array: Tensor) -> str:
        return str(array.device)

    def from_host(self, values: Any, dtype: str | None = None, like: Any = None) -> Tensor:
        with torch.inference_mode(False):
            values = np.asarray(values)
            aligned = not values.ctypes.data % 16  # or complex kernels crash
            shared = dtype is not None and values.flags.writeable and aligned
            tensor = torch.from_numpy(values if shared else values.copy())
            wanted = tensor.dtype if dtype is None else getattr(torch, dtype)
            if like is None:
                return tensor.to(torch.get_default_device(), wanted)
            if (
                like.shape != tensor.shape
                or like.layout is not torch.strided
                or like.is_contiguous()
            ):
                return tensor.to(like.device, wanted)
            return layouts.shaped_like(like, wanted).copy_(tensor)

    def copier(self, leaf: Any) -> Callable[[], Any]:
        if not isinstance(leaf, Tensor):
            return lambda: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf
        with torch.inference_mode(False), torch.no_grad():
            kept, tracked = layouts.copy(leaf.detach()), leaf.requires_grad

        def fresh() -> Tensor:
            if tracked and not internals.in_functorch():
                return layouts.copy(kept.detach().requires_grad_())
            return layouts.copy(kept)

        return fresh

    def is_dense(self, array: Tensor) -> bool:
        return array.layout is torch.strided

    def is_contiguous(self, array: Tensor) -> bool:
        return array.is_contiguous()

    def dense(self, array: Tensor) -> Tensor:
        return array if array.layout is torch.strided else array.to_dense()

    def cast_like(self, values: Tensor, array: Tensor) -> Tensor:
        return values.to(array.dtype, copy=True)

    def zeros_like(self, array: Tensor) -> Tensor:
        return torch.zeros_like(array)

    def harness(self, call: str, reachable: Mapping[str, Any]) -> TorchHarness:
        return TorchHarness(call, reachable)

    def vjp(
        self, function: FlatFunction, inputs: Sequence[Tensor], *, nested: bool
    ) -> tuple[Sequence[Tensor], FlatFunction]:
        if internals.in_functorch():
            results, pull = torch.func.vjp(lambda xs: list(function(xs)), list(inputs))[:2]
            return results, lambda cotangents: pull(list(cotangents))[0]
        outputs = function(inputs)

        def pullback(cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
            # Copies, because a backward may overwrite its cotangent.
            seeds = [layouts.copy(u if nested else u.detach()) for u in cotangents]
            gradients = autograd.differentiate(outputs, seeds, inputs, nested)
            return [
                torch.zeros_like(x) if gradient is None else self.dense(gradient)
                for x, gradient in zip(inputs, gradients, strict=True)
            ]

        return outputs, pullback

    @quiet()  # on first use, PyTorch scripts some of its rules, and warns of that
    @internals.own_forward_mode()
    def jvp(
        self,
        function: FlatFunction,
        inputs: Sequence[Tensor],
        tangents: Sequence[Tensor],
        *,
        over_forward: bool,
    ) -> Sequence[Tensor]:
        # Dual tensors serve more code than torch.func does, but they do not nest.
        if over_forward or internals.in_functorch():
            return torch.func.jvp(
                lambda xs: list(function(xs)), (list(inputs),), (list(tangents),)
            )[1]
        with forward_ad.dual_level():
            pairs = zip(inputs, tangents, strict=True)
            outputs = function([forward_ad.make_dual(x, v.clone()) for x, v in pairs])
            return [
                torch.zeros_like(primal) if tangent is None else tangent.clone()
                for primal, tangent in map(forward_ad.unpack_dual, outputs)
            ]

    def vmap(self, function: FlatFunction) -> FlatFunction:
        def mapped(arrays: Sequence[Tensor]) -> Sequence[Tensor]:
            with quiet():
                return torch.func.vmap(function)(arrays)

        return mapped

    def with_finite_values(self, array: Tensor) -> Tensor:
        return torch.where(array.isfinite(), array, FINITE_SUBSTITUTE)

    def with_finite_gradient(self, array: Tensor) -> Tensor:
        if array.requires_grad:
            array = array.view_as(array)
            array.register_hook(lambda g: None if g is None else torch.where(g.isfinite(), g, 0))
        return array

    def is_unsupported(self, error: Exception, *, forward: bool) -> bool:
        if isinstance(error, NotImplementedError):
            return True
        if not forward:
            return isinstance(error, RuntimeError) and any(w in str(error) for w in _UNSUPPORTED)
        # Forward mode fails in many ways. Only an error in the user's own `jvp` is a fault.
        codes = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
        return all(is_plumbing(code.co_filename) for code in codes if code.co_name == "jvp")

    def is_escape(self, error: Exception) -> bool:
        return False  # PyTorch raises in the forward pass already, so the survey reports it


BACKEND: CheckBackend = _TorchCheck()
