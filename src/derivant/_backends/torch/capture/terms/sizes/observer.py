"""What one trace shows about sizes: those that the user's code read, and those of results."""

import builtins
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from derivant._backends.torch.capture.terms.sizes.followed import (
    FollowedShape,
    FollowedSize,
    SizeUses,
    site_of,
)
from derivant._backends.torch.capture.terms.sizes.meta import ShapedCall
from derivant._backends.torch.core import internals, tracing
from derivant._backends.torch.core.calls import tensors_within
from derivant._ir.specs import Shape
from derivant._util.size_laws import Dims, SizeSamples, consensus
from derivant._util.source import in_package, is_plumbing

_READS = {"shape", "size", "numel", "nelement", "__len__", "nbytes", "stride", "is_same_size"}
_ON_THE_WAY = {Tensor.__len__.__code__, handle_torch_function.__code__}
_GUESSING = ("cross", "linalg_solve", "linalg_solve_ex")
"""What these do depends on whether two sizes happen to be equal."""
_REGULAR = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "sum", "mean", "cat", "stack", "select"),
    *("view", "_unsafe_view", "expand", "t", "transpose", "permute", "squeeze", "unsqueeze"),
    *("detach", "alias", "clone", "copy", "_to_copy", "lift_fresh", "fill", "zero", "arange"),
    *("zeros", "ones", "full", "empty", "rand", "randn", "eye", "scalar_tensor", "all", "any"),
    *("_softmax", "_log_softmax", "bernoulli", "constant_pad_nd", "linalg_vector_norm"),
    *("linspace", "mse_loss", "nll_loss_forward", "native_layer_norm", "embedding"),
}
"""The sizes of their results are sums and products of those given, which a slice's are not."""


class SizeObserver:
    def __init__(self, dims: Dims, earlier: Sequence["SizeObserver"]) -> None:
        """If there are enough `earlier` traces to tell which sizes vary, it follows those."""
        self.dims, self._earlier = dims, earlier
        self.samples = SizeSamples([*(other.dims for other in earlier), dims])
        self.follows = self.samples.suffice
        self.clear()

    def clear(self) -> None:
        self.uses = SizeUses()
        self.reads: list[Shape] = []
        """The shapes that the user's code has asked about, in order."""
        self.calls: list[ShapedCall] = []
        """Those whose sizes have to be tested."""
        self.budgets: list[tuple[float, float, int | None]] = []
        self.avoided: set[int] = set()
        self.is_lost = False
        """Whether a size that varies has gone where it cannot be followed."""

    @contextmanager
    def installed(self, scopes: Sequence[dict[str, Any]]) -> Iterator[None]:
        """`len` would make a plain number of a size, so these globals get another for a while."""
        replacement = partial(_length, self, threading.get_ident())
        shadowed = [
            s for s in scopes if self.follows and s.setdefault("len", replacement) is replacement
        ]
        try:
            yield
        finally:
            for scope in shadowed:
                scope.pop("len", None)

    def operator(self, func: Any, args: Any, kwargs: Any) -> None:
        name = internals.schema(func).name
        is_regular = name in _REGULAR or name.startswith("new_") or name.endswith("_like")
        if not is_regular and torch.Tag.pointwise not in func.tags:
            self.calls.append(ShapedCall.of(func, args, kwargs))

    def function(
        self, name: str, func: Any, args: Any, kwargs: Any, proceed: Callable[..., Any]
    ) -> Any:
        """A call that a function mode has heard. `proceed` makes it."""
        if self.follows:
            args, kwargs = self.uses.unwrapped((args, kwargs), site_of(_calling_frame()[0]))
        if name in _GUESSING:
            self.avoided.update(n for x in tensors_within((args, kwargs)) for n in x.shape)
        before = len(self.calls)
        result = proceed(args, kwargs)
        if len(self.calls) > before and name not in ("grad", "backward"):
            # It may have computed its operators' arguments from sizes, as `chunk` does.
            self.calls[before:] = [ShapedCall.of(func, args, kwargs)]
        if name not in _READS or not args or not isinstance(args[0], Tensor):
            return result
        frame, heard = _calling_frame()
        if heard != func or is_plumbing(frame.f_code.co_filename):
            return result
        shape = self.shape_of(args[0])
        if type(shape) is not FollowedShape:
            return result
        if name in ("shape", "size"):
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            return shape if axis is None else shape[axis]
        if name in ("numel", "nelement"):
            return prod(shape)
        self.is_lost |= name != "__len__" or type(shape[0]) is FollowedSize
        return result

    def shape_of(self, tensor: Tensor) -> Any:
        with internals.no_function_modes():
            shape, position = tensor.shape, len(self.reads)
        self.reads.append(tuple(shape))
        if not self.follows:
            return shape
        before = [other.reads[position] for other in self._earlier if position < len(other.reads)]
        if len(before) < len(self._earlier) or any(len(other) != len(shape) for other in before):
            self.is_lost = True
            return shape
        sizes = [self._followed(values) for values in zip(*before, shape, strict=True)]
        return FollowedShape(sizes) if FollowedSize in map(type, sizes) else shape

    def lose(self, shapes: Sequence[Shape]) -> None:
        """Code that is not followed has these shapes."""
        for shape in shapes:
            self.is_lost |= type(self.shape_of(torch.empty(shape, device="meta"))) is FollowedShape

    def _followed(self, values: Sequence[int]) -> Any:
        if len(set(values)) == 1:
            return values[-1]
        if not (laws := self.samples.laws(values)):
            self.is_lost = True
            return values[-1]
        return FollowedSize(values[-1], partial(consensus, laws), self.uses)


def _length(observer: SizeObserver, thread: int, value: Any) -> Any:
    is_traced = threading.get_ident() == thread and tracing.enclosing() is not None
    if is_traced and isinstance(value, Tensor) and value.ndim:
        return observer.shape_of(value)[0]
    return builtins.len(value)


def _calling_frame() -> tuple[FrameType, Any]:
    """The nearest frame that is not Derivant's, and what it called, if a mode heard that."""
    frame: Any = sys._getframe(1)
    heard = None
    while in_package(frame.f_code.co_filename, "derivant") or frame.f_code in _ON_THE_WAY:
        if frame.f_code not in _ON_THE_WAY:
            is_mode = frame.f_code.co_name == "__torch_function__"
            heard = frame.f_locals["func"] if is_mode else None
        frame = frame.f_back
    return frame, heard
