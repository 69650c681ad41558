"""What a trace has to hear above the dispatcher, which sees only operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from derivant._backends.torch.capture.terms.sizes.observer import SizeObserver
from derivant._backends.torch.capture.terms.tracer import NO_HOOKS, Tracer
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import ESCAPES, name_of, tensors_within
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.ops.fused import Respelling, is_silently_wrong
from derivant._util.state.reads import CannotKeep
from derivant._util.state.watch import is_reached

_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class TracedFunctions(TorchFunctionMode):
    def __init__(self, tracer: Tracer, sizes: SizeObserver | None) -> None:
        super().__init__()
        self._tracer, self._sizes = tracer, sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not self._tracer.is_hearing():
            return func(*args, **kwargs)
        if self._sizes is None:
            return self._call(name, func, types, args, kwargs)
        return self._sizes.function(
            name, func, args, kwargs, partial(self._call, name, func, types)
        )

    def _call(self, name: str, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tracer = self._tracer
        if func in _PASSES:
            return self._backward_pass(name, func, types, args, kwargs)
        if func is Tensor.__getitem__:
            return tracer.subscript(*args)
        if name in ESCAPES and not tracer.is_fixed(args[:1]):
            tracer.refuse(f"`{name}` takes a value out of PyTorch")
        elif name == "register_hook":
            tracer.refuse("a hook may change the backward pass", NO_HOOKS)
        elif name == "detach_":
            tracer.detached(args[0])
        elif name == "data":
            tracer.meet(args[0])  # so that what it gives is known for a view of this tensor
        elif name in ("grad", "__set__") and is_reached(args[0]):
            attribute = getattr(func.__self__, "__name__", name)
            if attribute in ("grad", "data"):
                why = f"f uses the `.{attribute}` of a tensor from outside"
                raise CannotKeep(why, "do that outside it")
        return func(*args, **kwargs)

    def _backward_pass(self, name: str, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tracer = self._tracer
        if name == "backward" and any(x.requires_grad for x in tracer.aliases.constants.values()):
            tracer.refuse(
                "`backward` writes to the parameters' `.grad`", "use torch.autograd.grad."
            )
        if any(map(internals.has_hooks, tensors_within((args, kwargs.get("inputs"))))):
            tracer.refuse("a hook may change the backward pass", NO_HOOKS)
        nodes = autograd.walk(tensors_within(args[0]), 0) if kwargs.get("create_graph") else ()
        # A mode is off while it handles a call, and so in any custom backward.
        with Respelling(blind=True, same_bits=True).of(nodes, only=is_silently_wrong), self:
            return redispatch_function(func, types, args, kwargs)
