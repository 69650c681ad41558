"""Hearing each application of a custom `autograd.Function`, which no mode sees.

The autograd graph shows afterwards that there was one, which is all that Jacobians need. Tracing
and checking also need its arguments, and to replace them, so they listen here.

In PyTorch 2.13, `apply` is Python, and calls a base class that can be patched. From 2.14 on it is
C++, and an alias that was made earlier, `op = Cube.apply`, leads straight there. The only Python
that it runs before it uses the arguments binds their defaults. So that is where the listeners apply
the function. PyTorch is then shown `_HandOver` in its place, which gives back their result.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from derivant._util.settings import process_wide

ApplyListener = Callable[..., Any]
"""Called as `listener(proceed, cls, *args, **kwargs)`."""

_READ_BY_APPLY = (
    "forward",
    "setup_context",
    "_backward_cls",
    "boxed_grads_call",
    "clear_saved_tensors_on_access",
)
_ABSENT = object()


class _Listening(threading.local):
    listeners: tuple[ApplyListener, ...] = ()
    applying: type | None = None
    """The function that PyTorch is really applying, which the listeners have heard of."""
    entering: type | None = None
    """The function whose `apply` is about to bind its arguments."""
    handing_over: type | None = None
    """The function that `apply` is to take for `_HandOver`."""


_thread = _Listening()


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


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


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


def _is_heard(cls: type) -> bool:
    """A transform is passed over. It ends in another `apply`, once it has unwrapped arguments."""
    return (
        bool(_thread.listeners)
        and cls is not _thread.applying
        and issubclass(cls, Function)
        and not torch._C._are_functorch_transforms_active()
    )


class _PlainMetaclass(type):
    pass


class _Attribute:
    """On the metaclass, where it comes before each function's own attribute of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, cls: type | None, metaclass: type) -> Any:
        if cls is None:
            return self
        owner = _HandOver if _thread.handing_over is cls else cls
        homes = (vars(base) for base in owner.__mro__ if self._name in vars(base))
        if (home := next(homes, None)) is None:
            raise AttributeError(self._name)
        value = home[self._name]
        value = value.__get__(None, owner) if hasattr(value, "__get__") else value
        if self._name == "setup_context" and owner is cls:
            # `apply` reads this first, and binds arguments only if it is not the default.
            _thread.entering = cls if _is_heard(cls) else None
            return partial(value) if _thread.entering else value
        return value

    def __set__(self, cls: type, value: Any) -> None:
        """Only under another metaclass does an assignment reach the function itself."""
        metaclass, cls.__class__ = type(cls), _PlainMetaclass
        try:
            setattr(cls, self._name, value)
        finally:
            cls.__class__ = metaclass


def _binding(real: Callable[..., Any], forward: Any, args: Any, kwargs: Any) -> Any:
    cls, _thread.entering = _thread.entering, None
    if cls is None:
        return real(forward, args, kwargs)
    handed = _handed_over(apply(cls, *args, **kwargs or {}))
    _thread.handing_over = cls
    return handed, {}


def _applying(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if _is_heard(cls):
        return apply(cls, *args, **kwargs)
    return super(torch.autograd.function._SingleLevelFunction, cls).apply(*args, **kwargs)  # type: ignore[misc]


@process_wide
@contextmanager
def _patched() -> Iterator[None]:
    module: Any = torch.autograd.function
    with ExitStack() as stack:
        if isinstance(vars(Function)["apply"], classmethod):
            stack.enter_context(
                _replaced(module._SingleLevelFunction, "apply", classmethod(_applying))
            )
        else:
            binding = partial(_binding, module._bind_default_args)
            stack.enter_context(_replaced(module, "_bind_default_args", binding))
            for name in _READ_BY_APPLY:
                stack.enter_context(_replaced(type(Function), name, _Attribute(name)))
        yield


@contextmanager
def _heard_by(listeners: tuple[ApplyListener, ...]) -> Iterator[None]:
    before = _thread.listeners, _thread.applying
    try:
        _thread.listeners, _thread.applying = listeners, None
        yield
    finally:
        _thread.listeners, _thread.applying = before
        _thread.entering = _thread.handing_over = None


@contextmanager
def listening(listener: ApplyListener) -> Iterator[None]:
    with _patched(), _heard_by((*_thread.listeners, listener)):
        yield


@contextmanager
def deaf() -> Iterator[None]:
    """This thread's present listeners hear nothing meanwhile."""
    with _heard_by(()):
        yield
