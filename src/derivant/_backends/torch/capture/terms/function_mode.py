"""What a trace has to hear above the dispatcher, which sees only operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from derivant._backends.torch.capture.terms import spellings
from derivant._backends.torch.capture.terms.sizes.observer import SizeObserver
from derivant._backends.torch.capture.terms.tracer import NO_HOOKS, Tracer
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import BACKWARD_PASSES, ESCAPES, name_of, tensors_within
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.ops.fused import Respelling, is_silently_wrong
from derivant._ir.terms import next_id
from derivant._util.state.reads import CannotKeep
from derivant._util.state.watch import is_reached

_AS_NUMBERS = ("__float__", "__complex__", "__index__", "__int__")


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
        if func in BACKWARD_PASSES:
            return self._backward_pass(name, func, types, args, kwargs)
        if func is Tensor.__getitem__:
            return tracer.subscript(*args)
        if name in spellings.CONSTRUCTORS and (
            data := spellings.listed_tensors(name, args, kwargs)
        ):
            with tracer.paused(), torch.no_grad():
                like = func(*args, **kwargs)
            return spellings.stacked(data, like)
        if name == "one_hot" and (result := spellings.one_hot(*args, **kwargs)) is not None:
            return result
        if name in _AS_NUMBERS and not tracer.is_fixed(args[:1]):
            tracer.refuse("Python reads a value")  # `Tensor([x])` would, where no operator is heard
        elif name in ESCAPES and not tracer.is_fixed(args[:1]):
            tracer.refuse(f"`{name}` takes a value out of PyTorch")
        elif name == "register_hook":
            tracer.refuse("a hook may change the backward pass", NO_HOOKS)
        elif name == "data":
            tracer.meet(args[0])  # so that what it gives is known for a view of this tensor
        elif name in ("grad", "__set__", "requires_grad_", "detach_"):
            self._refuse_outside_change(name, func, args, kwargs)
            if name == "detach_":
                tracer.detached(args[0])
        return func(*args, **kwargs)

    def _refuse_outside_change(self, name: str, func: Any, args: Any, kwargs: Any) -> None:
        """No operator does these things, so no program would."""
        tensor = args[0]
        attribute = func.__self__.__name__ if name == "__set__" else name
        if attribute == "grad" and (is_reached(tensor) or self._tracer.is_argument(tensor)):
            raise CannotKeep("f uses the `.grad` of a tensor from outside", "do that outside it")
        if not is_reached(tensor):
            return
        if attribute in ("data", "detach_"):
            raise CannotKeep(
                f"f uses `.{attribute}` on a tensor from outside", "do that outside it"
            )
        wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        if attribute.startswith("requires_grad") and wanted != tensor.requires_grad:
            why = "f sets `requires_grad` of a tensor from outside"
            raise CannotKeep(why, "do that outside it", may_pass=True)

    def _backward_pass(self, name: str, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tracer = self._tracer
        if name == "backward" and any(x.requires_grad for x in tracer.aliases.constants.values()):
            tracer.refuse(
                "`backward` writes to the parameters' `.grad`", "use torch.autograd.grad."
            )
        if any(map(internals.has_hooks, tensors_within((args, kwargs.get("inputs"))))):
            tracer.refuse("a hook may change the backward pass", NO_HOOKS)
        since = next_id()
        if func is torch.autograd.grad:
            with internals.no_function_modes():
                tracer.note_gradient(tensors_within(args[0]), tensors_within(args[1]))
        nodes = autograd.walk(tensors_within(args[0]), 0) if kwargs.get("create_graph") else ()
        # A mode is off while it handles a call, and so in any custom backward.
        with Respelling(blind=True, same_bits=True).of(nodes, only=is_silently_wrong), self:
            results = redispatch_function(func, types, args, kwargs)
        if func is torch.autograd.grad and tracer.notes is not None:
            with internals.no_modes(), torch.enable_grad():
                tracer.notes.gradient(args, kwargs, results, since)
        return results
