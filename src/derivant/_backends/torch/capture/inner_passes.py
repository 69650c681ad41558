"""The backward passes that `f` runs itself, as a force field does."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, redispatch_function

from derivant._backends.torch.capture.cutoff import Cutoffs, Gradients, may_cut
from derivant._backends.torch.capture.refusal import Refusal, refusing
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import BACKWARD_PASSES, STOPS, tensors_in, tensors_within
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import is_floating
from derivant._backends.torch.ops.fused import Respelling
from derivant._backends.torch.ops.table import FACTS
from derivant._util.errors import BadStateError
from derivant._util.source import Line, calling_line, in_package, is_users

_ON_THE_WAY_TO_A_MODE = {
    function.__code__ for function in (*BACKWARD_PASSES, handle_torch_function)
}
_READ_ONLY_THEIR_FIRST = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


class _Graphless(NamedTuple):
    """A pass without `create_graph`."""

    line: Line | None
    depends_on_x: bool
    """False if what it differentiated is not known to depend on x."""


class InnerPasses:
    """Makes their gradients right to differentiate, and follows those that have no graph."""

    def __init__(self, call: str, anchors: Sequence[Tensor], first: int, cutoffs: Cutoffs) -> None:
        """`first` is the number of the run's first autograd node."""
        self._call, self._anchors, self._first, self._cutoffs = call, anchors, first, cutoffs
        self._graphless: dict[int, tuple[ref[Tensor], _Graphless]] = {}
        """The gradients that have no graph, and what has been computed from them."""
        self._accumulated: _Graphless | None = None
        """The last such pass that wrote to `.grad`."""
        self.ran = False
        """Whether there was any."""

    def call(self, func: Any, types: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call of the forward pass."""
        if name in ("grad", "backward") and func in BACKWARD_PASSES:
            return self._run(func, types, args, kwargs)
        result = self._cutoffs.call(func, name, args, kwargs)
        if self._graphless or self._accumulated:
            self._follow(name, args, kwargs, result)
        return result

    def _run(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        caller, self.ran = _caller(), True
        if in_package(caller.f_code.co_filename, "derivant") or internals.in_custom_forward():
            return func(*args, **kwargs)
        with internals.no_function_modes():
            nodes = list(autograd.walk(tensors_within(args[0]), self._first))
            depends_on_x = autograd.reaches(nodes, self._anchors)
        if kwargs.get("create_graph"):
            with Respelling().of(nodes):
                if not any(map(may_cut, nodes)):
                    return func(*args, **kwargs)
                with self._cutoffs.checking(nodes, self._refuse), self._cutoffs.following():
                    return redispatch_function(func, types, args, kwargs)  # keeps the modes on
        result = func(*args, **kwargs)
        if not torch.is_grad_enabled():
            return result
        # `torch.autograd.functional` detaches its inputs, so nothing leads back from there.
        is_indirect = not is_users(caller.f_code.co_filename)
        graphless = _Graphless(calling_line(), depends_on_x or is_indirect)
        if func is not torch.autograd.grad:
            self._accumulated = graphless
        self._mark(tensors_within(result), graphless)
        return result

    def _refuse(self, refusal: Refusal, gradients: Gradients) -> Gradients:
        return tuple(g if g is None else refusing(self._call, [refusal], g) for g in gradients)

    def _follow(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if name == "grad" and self._accumulated is not None:
            self._mark(tensors_within(result), self._accumulated)
            return
        is_real = not any(x.is_complex() for x in tensors_in(args, kwargs))
        if FACTS.fixed(name).shape_only or (is_real and FACTS.fixed(name.rstrip("_")).constant):
            return
        operands = args[:1] if name in _READ_ONLY_THEIR_FIRST else tensors_in(args, kwargs)
        origin = next(filter(None, map(self._origin, operands)), None)
        if origin is None or not (torch.is_grad_enabled() or internals.in_custom_forward()):
            return
        if name not in STOPS or not is_users(_caller().f_code.co_filename):
            self._mark([args[0]] if name == "__setitem__" else tensors_within(result), origin)

    def refuse_graphless(self, outputs: Sequence[Tensor]) -> None:
        for output in outputs if self._graphless else ():
            origin = self._origin(output)
            if origin is not None and (origin.depends_on_x or not output.requires_grad):
                raise BadStateError._at(
                    self._call,
                    f"f(x) cannot be differentiated, because it uses the gradient taken at "
                    f"{origin.line} without create_graph=True",
                    "pass create_graph=True there, and do not detach what it is taken at; or, to "
                    "hold the gradient constant, call .detach() on it.",
                )

    def _mark(self, tensors: Sequence[Tensor], origin: _Graphless) -> None:
        with internals.no_function_modes():
            for tensor in filter(is_floating, tensors):
                base = internals.base_of(tensor)  # which a write through a view changes too
                self._graphless[id(base)] = ref(base), origin

    def _origin(self, tensor: Tensor) -> _Graphless | None:
        with internals.no_function_modes():
            base = internals.base_of(tensor)
        known = self._graphless.get(id(base))
        return known[1] if known and known[0]() is base else None


def _caller() -> FrameType:
    """The frame that made the call which a function mode is now handling."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_code.co_name == "__torch_function__" or frame.f_code in _ON_THE_WAY_TO_A_MODE:
        frame = frame.f_back
    return frame
