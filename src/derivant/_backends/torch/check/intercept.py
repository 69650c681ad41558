"""Handing each operation of a PyTorch function to a handler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.check import FlatFunction, Handler, InterceptedCall, Role
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.calls import (
    COPYING_STOPS,
    ESCAPES,
    SCALAR_ESCAPES,
    STOPS,
    mapped,
    name_of,
    tensors_within,
    works_in_place,
)
from derivant._backends.torch.core.internals import functions
from derivant._backends.torch.core.tensors import is_floating
from derivant._util.source import Line, calling_line, definition, in_package

_CUTS = STOPS | COPYING_STOPS
_ESCAPES = ESCAPES | SCALAR_ESCAPES
"""Not the pointers: the address of a replaced tensor would be of no use to the caller."""
MAY_CUT = _CUTS | _ESCAPES
_NO_ARITHMETIC = {
    *("requires_grad_", "retain_grad", "backward", "grad", "__set__", "__repr__", "__format__"),
    *("t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "resize_as_", "as_strided_", "set_"),
    *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "stride", "grad_fn"),
    *("requires_grad", "is_leaf", "is_contiguous", "is_complex", "is_floating_point", "__len__"),
    *("_make_dual", "_unpack_dual", "__deepcopy__", "__hash__"),
}


def intercept(function: FlatFunction, handler: Handler, only_cuts: bool) -> FlatFunction:
    def intercepted(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        mode = _Interceptor(handler, only_cuts)
        with mode, functions.listening(mode.apply):
            return function(inputs)

    return intercepted


def _is_floating(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    with internals.no_function_modes():  # for speed: no stand-in differs in this
        return value.layout is torch.strided and is_floating(value)


def _floating(tree: Any) -> list[Tensor]:
    return list(filter(_is_floating, tensors_within(tree)))


def _filled(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """`tree`, with `tensors` in the places of its floating tensors."""
    given = iter(tensors)
    return mapped(lambda leaf: next(given) if _is_floating(leaf) else leaf, tree)


class _Interceptor(TorchFunctionMode):
    def __init__(self, handler: Handler, only_cuts: bool) -> None:
        super().__init__()
        self._handler, self._only_cuts = handler, only_cuts
        self._in_handler = False
        """What the handler runs is not intercepted again."""

    def _handle(
        self,
        name: str,
        role: Role,
        func: Callable[..., Any],
        args: Any,
        kwargs: Any,
        defined: Line | None = None,
    ) -> Any:
        results: list[Any] = []  # that of the first run, whose structure the caller gets

        def run(arrays: Sequence[Tensor]) -> Sequence[Tensor]:
            positional, named = _filled((args, kwargs), arrays)
            result = func(*positional, **named)
            if not results:
                results.append(result)
            return _floating(result)

        self._in_handler = True
        try:
            inputs = _floating((args, kwargs))
            active = [x.requires_grad for x in inputs]
            # Whether an input is tracked must not matter: a handler's constants change that, and
            # the calls have to be counted alike in every run.
            if inputs and role is not Role.CUT and not torch.is_grad_enabled():
                name, role = "no_grad", Role.CUT
            outputs = self._handler(
                InterceptedCall(name, role, calling_line(), inputs, active, run, defined)
            )
            return _filled(results[0], outputs)
        finally:
            self._in_handler = False

    def apply(self, proceed: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_handler:
            return proceed(cls, *args, **kwargs)
        if cls is torch.utils.checkpoint.CheckpointFunction:
            function, _preserve_rng_state, *arguments = args
            return function(*arguments)
        defined = definition(cls.backward)
        role = Role.BUILT_IN if defined and in_package(defined.file, "torch") else Role.CUSTOM
        return self._handle(
            cls.__name__, role, partial(functions.apply, cls), args, kwargs, defined
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if self._only_cuts and name not in MAY_CUT and torch.is_grad_enabled():
            return func(*args, **kwargs)
        if self._in_handler or name in _NO_ARITHMETIC or "out" in kwargs:
            return func(*args, **kwargs)
        label = name.strip("_")
        role = Role.CUT if name in _CUTS else Role.BUILT_IN
        if internals.operator_namespace(func) not in (None, "aten", "prims"):
            label, role = str(func).removesuffix(".default"), Role.CUSTOM
        if not args or not _is_floating(args[0]):
            return self._handle(label, role, func, args, kwargs)
        target = args[0]
        if name in _ESCAPES:
            detached = self._handle(label, Role.CUT, Tensor.detach, (target,), {})
            return func(detached, *args[1:], **kwargs)
        if name == "register_hook":
            hooked = partial(_hooked, hook=args[1])
            self._handle(name, Role.HOOK, hooked, (target,), {}, definition(args[1]))
            return func(*args, **kwargs)
        if name == "detach_":
            detached = self._handle(label, role, Tensor.detach, (target,), {})
            return target.detach_().copy_(detached.clone())
        if works_in_place(name, kwargs):
            target.copy_(self._handle(label, role, partial(_on_a_copy, func), args, kwargs))
            return None if name == "__setitem__" else target
        return self._handle(label, role, func, args, kwargs)


def _hooked(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Tensor:
    tensor = tensor.clone()
    if tensor.requires_grad:
        tensor.register_hook(hook)
    return tensor


def _on_a_copy(func: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = layouts.copy(target)
    func(target, *args, **kwargs)
    return target
