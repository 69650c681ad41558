"""Hearing each application of a custom `autograd.Function`, which no mode sees.

The autograd graph shows afterwards that there was one, which is all that Jacobians need. Tracing
and checking also need its arguments, and to replace them, so they listen here.

`Cube.apply` is caught as it is looked up on the class. An alias that was made earlier,
`op = Cube.apply`, leads straight into C++. The only Python that runs there before the arguments
are used binds them to the signature of `forward`. So that is where the listeners apply the
function, after which PyTorch is shown `_HandOver` in its place, which gives back their result.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from derivant._settings import process_wide

Listener = Callable[..., Any]
"""Called as `listener(proceed, cls, *args, **kwargs)`."""

_READ_BY_APPLY = frozenset(
    {
        "forward",
        "setup_context",
        "_backward_cls",
        "boxed_grads_call",
        "clear_saved_tensors_on_access",
    }
)


class _Thread(threading.local):
    listeners: tuple[Listener, ...] = ()
    applying: type | None = None
    """The function that PyTorch is really applying, which it has to see as it is."""
    handing_over: type | None = None


_thread = _Thread()


def real_apply(cls: type) -> Callable[..., Any]:
    """PyTorch's own, without what a subclass wraps round it."""
    return vars(Function)["apply"].__get__(None, cls)


def _unheard(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    before, _thread.applying = _thread.applying, cls
    try:
        return real_apply(cls)(*args, **kwargs)
    finally:
        _thread.applying = before


def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Through this thread's listeners, the latest first."""
    proceed: Callable[..., Any] = _unheard
    for listener in _thread.listeners:
        proceed = partial(listener, proceed)
    return proceed(cls, *args, **kwargs)


class _HandOver(Function):
    """Gives `result`, whose gradients go on to `sources`, one for each tracked tensor in it."""

    @staticmethod
    def forward(result: Any, *sources: Tensor) -> Any:
        return result.value

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _thread.handing_over = None  # this is the last thing that `apply` looks up
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.positions = inputs[0].positions
        others = (y for i, y in enumerate(outputs) if i not in ctx.positions)
        ctx.mark_non_differentiable(*(y for y in others if isinstance(y, Tensor)))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, *(cotangents[position] for position in ctx.positions)


class _Sources(Function):
    """Other tensors with the same history, since `_HandOver` overwrites that of its results."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return cotangents


def _handed_over(result: Any) -> Sequence[Any]:
    """The arguments with which `_HandOver` gives `result`, as the very same tensors."""
    outputs = result if isinstance(result, tuple) else (result,)
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        forward_ad._set_fwd_grad_enabled(False),  # the results keep their own tangents
    ):
        tracked = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad}
        sources = _unheard(_Sources, *tracked.values()) if tracked else ()
        # A leaf must keep its history, and so is passed through as any argument would be.
        sources = [y if y.is_leaf else x for y, x in zip(tracked.values(), sources, strict=True)]
    return SimpleNamespace(value=result, positions=list(tracked)), *sources


class _Signature(inspect.Signature):
    """That of a `forward`. Binding arguments to it applies the function."""

    cls: type

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        handed = _handed_over(apply(self.cls, *args, **kwargs))
        _thread.handing_over = self.cls
        return SimpleNamespace(args=handed, kwargs={}, apply_defaults=lambda: None)


class _Forward:
    """Code that calls `Cube.forward` itself gets what it expects."""

    def __init__(self, cls: type, real: Callable[..., Any]) -> None:
        self.__wrapped__, self.__signature__ = real, _Signature()
        self.__signature__.cls = cls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def _look_up(cls: type, name: str) -> Any:
    found = type.__getattribute__(cls, name)
    if not _thread.listeners or not (name == "apply" or name in _READ_BY_APPLY):
        return found
    if _thread.handing_over is cls:
        return type.__getattribute__(_HandOver, name)
    if _thread.applying is cls or not issubclass(cls, Function):
        return found
    if name == "apply":
        return MethodType(apply, cls) if found == real_apply(cls) else found
    if torch._C._are_functorch_transforms_active():
        return found  # a transform ends in `cls.apply`, once it has unwrapped the arguments
    if name == "forward":
        return _Forward(cls, found)
    if name == "setup_context":  # arguments are bound only if the function has one of its own
        return partial(found)
    return found


@process_wide
@contextmanager
def _patched() -> Iterator[None]:
    metaclass: Any = type(Function)
    try:
        metaclass.__getattribute__ = _look_up
        yield
    finally:
        del metaclass.__getattribute__


@contextmanager
def _heard_by(listeners: tuple[Listener, ...]) -> Iterator[None]:
    before = _thread.listeners, _thread.applying
    try:
        _thread.listeners, _thread.applying = listeners, None
        yield
    finally:
        (_thread.listeners, _thread.applying), _thread.handing_over = before, None


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _patched(), _heard_by((*_thread.listeners, listener)):
        yield


@contextmanager
def deaf() -> Iterator[None]:
    """This thread's present listeners hear nothing meanwhile."""
    with _heard_by(()):
        yield
