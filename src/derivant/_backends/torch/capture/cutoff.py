"""Noticing a custom backward whose gradients depend on values that autograd cannot follow.

A custom Function's forward runs without a graph. So `3 * x * x`, kept on `ctx`, has no history, and
the gradient that it scales has a derivative of zero. The same holds for what the backward computes
under `no_grad`, from a detached tensor, in NumPy or from `x.item()`. A mask is no such value, for
it has no slope.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from derivant._backends.torch.capture.read_numbers import ValueReads
from derivant._backends.torch.capture.refusal import Refusal
from derivant._backends.torch.capture.searches import Searches
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import (
    ESCAPES,
    STOPS,
    name_of,
    overwritten,
    tensors_in,
    tensors_within,
)
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import address, is_alias, is_floating, is_plain
from derivant._backends.torch.ops.table import FACTS
from derivant._util.source import Line, calling_line, in_package

_FIX = (
    "save the Function's inputs or outputs with ctx.save_for_backward, and compute that value from "
    "them in the backward, in differentiable PyTorch operations."
)
_FIX_FOR_A_NUMBER = (
    " If the number is a constant, compute it before the value is read, and keep it in an "
    "attribute of its own."
)

_READS = frozenset({"item", "_local_scalar_dense"})
"""The operators behind `item()`, `float(x)` and `if x`."""

Gradients = Sequence[Tensor | None]
OnLoss = Callable[[Refusal, Gradients], Gradients | None]
"""Is told of gradients that have lost a derivative, and may give others in their place."""


class _Cut(NamedTuple):
    """How a value depends on tensors that have a history, without autograd's knowledge."""

    sources: dict[int, Tensor]
    line: Line | None
    function: int
    """The sequence number of the Function that made it. To a later one it is a given constant."""
    lasting: bool = False
    """Whether it stays cut off with a history, as `g * ctx.slope` does. A Function's own result
    does not: it gets its whole history when the forward returns."""
    number_line: Line | None = None
    """Where it came back as a Python number, if it did."""


class Cutoffs:
    """Follows such values by their storage, through the custom Functions of one run."""

    def __init__(self) -> None:
        self._cuts: dict[int, tuple[object, _Cut | None]] = {}
        """By address, with a claim on it. `None` is a constant that NumPy has only borrowed."""
        self._escapes: dict[int, _Cut] = {}
        """What each Function has taken out of PyTorch."""
        self._reads: dict[int, tuple[ValueReads, _Cut]] = {}
        """Each Function's reads of such values, from which it may compute Python numbers."""
        self._cut_of_numbers: _Cut | None = None
        """Of the Python numbers that the running call was given."""
        self._searches: dict[int, Searches[_Cut]] = {}
        """Of each Function whose forward has compared such a value."""
        self._in_custom_operator = False
        """No function mode hears its `setup_context`, so a `detach` there may be a `numpy()`."""
        self._stray_views: dict[int, Tensor] = {}
        """Views of cut values. They have a history, but it ends at the cut."""
        self._in_callers_forward = internals.in_custom_forward()
        self._had_saved_tensor_hooks = autograd.has_saved_tensor_hooks()

    def call(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call of the forward pass. A custom operator's whole Function runs inside one."""
        is_custom = internals.operator_namespace(func) not in (None, "aten")
        if not self._in_forward() and not is_custom:
            return func(*args, **kwargs)
        with self._calling(name, args, kwargs):
            if not args or getattr(func, "__name__", "") in ("__get__", "__set__"):
                return func(*args, **kwargs)
            self._in_custom_operator = is_custom
            try:
                with internals.Operators(self._operator, _run):
                    return func(*args, **kwargs)
            finally:
                self._in_custom_operator = False

    @contextmanager
    def following(self) -> Iterator[None]:
        """For a backward pass."""
        with _CutoffMode(self._calling), internals.Operators(self._operator, _run):
            yield

    @contextmanager
    def checking(self, nodes: Iterable[Any], on_loss: OnLoss) -> Iterator[None]:
        """Looks at the gradients that each of the user's Functions among `nodes` gives."""
        with ExitStack() as stack:
            for node in filter(_is_followed, nodes):
                stack.enter_context(autograd.first_hook(node, partial(self._check, node, on_loss)))
            yield

    def _check(self, node: Any, on_loss: OnLoss, gradients: Gradients, _: Any) -> Gradients | None:
        number = autograd.sequence_number(node)
        with internals.no_function_modes():
            tensors = map(internals.unwrapped, tensors_within(gradients))
            cut = _joined([self._cut_of(gradient, number) for gradient in tensors])
        if cut is None:
            return None
        name = node.name().removesuffix("Backward")
        why = f"the backward of `{name}` reads a value that left autograd at {cut.line}"
        fix = _FIX
        if cut.number_line is not None:
            why += f", by way of a Python number at {cut.number_line}"
            fix += _FIX_FOR_A_NUMBER
        return on_loss(Refusal(why, fix, list(cut.sources.values())), gradients)

    def _in_forward(self) -> bool:
        if self._in_callers_forward or not internals.in_custom_forward():
            return False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not _is_recomputed(frame.f_code):
            frame = frame.f_back
        return frame is None

    def _running(self) -> int | None:
        """The sequence number of the Function whose forward or backward is running."""
        if self._in_forward():
            return autograd.next_sequence_number() - 1
        node = autograd.current_node()
        recomputing = autograd.has_saved_tensor_hooks() and not self._had_saved_tensor_hooks
        if node is None or recomputing or not _is_followed(node):
            return None
        return autograd.sequence_number(node)

    @contextmanager
    def _calling(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        self._method(name, args)
        self._cut_of_numbers = self._numbers_cut([args, kwargs]) if self._reads else None
        try:
            yield
        finally:
            self._cut_of_numbers = None

    def _method(self, name: str, args: Sequence[Any]) -> None:
        """Note a call that leaves autograd or PyTorch, and runs no operator that says so."""
        if (name not in STOPS and name not in ESCAPES) or not isinstance(args[0], Tensor):
            return
        if (function := self._running()) is None:
            return
        with internals.no_function_modes():
            tensor = internals.unwrapped(args[0])
            cut = self._cut_of(tensor, function) or _severed(tensor, function)
            if name in STOPS or cut is None:
                self._cuts.setdefault(address(tensor), (_claim(tensor), None))
                if cut is not None:
                    self._mark(tensor, cut)
            else:
                self._escapes[function] = _joined([self._escapes.get(function), cut]) or cut
                self._note_read(function, cut)

    def _note_read(self, function: int, cut: _Cut) -> None:
        reads, earlier = self._reads.get(function) or (ValueReads(), None)
        reads.note(self._in_forward())
        self._reads[function] = reads, _joined([earlier, cut]) or cut

    def _ctx(self) -> Any:
        """That of the running backward."""
        return None if self._in_forward() else autograd.current_node()

    def _numbers_cut(self, arguments: Sequence[Any]) -> _Cut | None:
        function = self._running()
        if function is None or function not in self._reads:
            return None
        reads, cut = self._reads[function]
        if not reads.may_have_given(arguments, self._ctx()):
            return None
        return cut._replace(number_line=calling_line())

    def _arrays_cut(self, function: int) -> _Cut | None:
        """Of an array or a list that comes back as a tensor."""
        if function in self._escapes or function not in self._reads:
            return self._escapes.get(function)
        reads, cut = self._reads[function]
        return cut if reads.may_reach_here(self._ctx()) else None

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if (function := self._running()) is None:
            return result
        schema, operands = internals.schema(func), list(tensors_in(args, kwargs))
        name, facts = schema.name, FACTS.fixed(schema.name)
        if name in _READS or (name == "detach" and self._in_custom_operator):
            self._operator_reads(args[0], function)
        is_constant = facts.constant and not any(x.is_complex() for x in operands)
        results = list(overwritten(func, args, kwargs) or tensors_within(result))
        cuts = []
        if not facts.shape_only and self._in_forward():
            cuts.append(self._search_cut(function, operands, results, is_constant))
        if facts.shape_only or is_constant:
            operands = []
        cuts += [self._cut_of(x, function) for x in operands]
        if not is_constant:
            cuts.append(self._cut_of_numbers)
        if not torch.is_grad_enabled():
            cuts += [_severed(x, function) for x in operands]
        if name == "lift_fresh" and result.ndim:  # `torch.tensor` of an array or a list
            cuts.append(self._arrays_cut(function))
        cut = _joined(cuts)
        if cut is not None and torch.is_grad_enabled() and any(x.requires_grad for x in operands):
            if schema.views:  # the storage may be that of a tensor whose history is whole
                self._stray_views.update({id(view): view for view in tensors_within(result)})
                return result
            cut = cut._replace(lasting=True)
        for tensor in results:
            if cut is not None and is_floating(tensor):
                self._mark(tensor, cut)
            elif is_constant and tensor.numel() == internals.base_of(tensor).numel():
                self._cuts.pop(address(tensor), None)  # as after `x.clone().sign_()`
        return result

    def _operator_reads(self, tensor: Tensor, function: int) -> None:
        cut = self._cut_of(tensor, function) or _severed(tensor, function)
        searches = self._searches.get(function)
        if cut is None and searches is not None and searches.branch(tensor):
            cut = searches.origin
        if cut is not None:
            self._note_read(function, cut)

    def _search_cut(
        self, function: int, operands: list[Tensor], results: list[Tensor], is_constant: bool
    ) -> _Cut | None:
        compared = None
        if is_constant:
            compared = _joined(self._cut_of(x, function) or _severed(x, function) for x in operands)
        if compared is not None and function not in self._searches:
            self._searches[function] = Searches(compared)
        searches = self._searches.get(function)
        if searches is None or not searches.follow(operands, results, compared is not None):
            return None
        return None if is_constant else searches.origin

    def _mark(self, tensor: Tensor, cut: _Cut) -> None:
        self._cuts[address(tensor)] = _claim(tensor), cut

    def _cut_of(self, tensor: Tensor, function: int) -> _Cut | None:
        if not is_floating(tensor):
            return None
        known = self._cuts.get(address(tensor))
        cut = known[1] if known else None
        if not known and function in self._reads and _is_from_numpy(tensor):
            reads, cut_of_reads = self._reads[function]
            cut = cut_of_reads if reads.may_be_in_a_tensor() else self._arrays_cut(function)
        if cut is None or cut.function < function:
            return None
        if cut.lasting or id(tensor) in self._stray_views or not _has_history(tensor):
            return cut
        # A checkpoint gives a saved view back as a leaf, as it does a saved parameter.
        leaves = (source for source in cut.sources.values() if source.is_leaf)
        return cut if tensor.is_leaf and not any(is_alias(tensor, x) for x in leaves) else None


class _CutoffMode(TorchFunctionMode):
    def __init__(self, calling: Callable[..., AbstractContextManager[None]]) -> None:
        super().__init__()
        self._calling = calling

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._calling(name_of(func), args, kwargs or {}):
            return func(*args, **kwargs or {})


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def may_cut(custom_node: Any) -> bool:
    """Whether a Function of the user's may run in this node's backward."""
    return _is_followed(custom_node) or autograd.is_reentrant_checkpoint(custom_node)


def _is_followed(node: Any) -> bool:
    """Whether it is the node of a Function of the user's."""
    function = autograd.function_of(node)
    if function is None:
        return autograd.is_custom(node)
    return function is not CheckpointFunction and not function.__module__.startswith("derivant.")


def _is_recomputed(code: CodeType) -> bool:
    """A reentrant checkpoint, and a chunk loop of ours, run their forward again with a graph."""
    return code.co_name == "forward" and (
        code is CheckpointFunction.forward.__code__ or in_package(code.co_filename, "derivant")
    )


def _claim(tensor: Tensor) -> object:
    return internals.claim_address(tensor) if is_plain(tensor) else tensor


def _is_from_numpy(tensor: Tensor) -> bool:
    """No mode hears `torch.from_numpy`, but memory that PyTorch does not own cannot be resized."""
    return is_plain(tensor) and not tensor.untyped_storage().resizable()


def _has_history(tensor: Tensor) -> bool:
    """A view that was made without a graph claims to require grad, but passes no gradient on."""
    base = internals.base_of(tensor)
    is_stray_view = tensor.is_leaf and base is not tensor and base.requires_grad
    return tensor.requires_grad and not is_stray_view


def _severed(tensor: Tensor, function: int) -> _Cut | None:
    """The cut that using `tensor` without a graph makes."""
    return _Cut({id(tensor): tensor}, calling_line(), function) if _has_history(tensor) else None


def _joined(cuts: Iterable[_Cut | None]) -> _Cut | None:
    present = [cut for cut in cuts if cut is not None]
    if len(present) < 2:
        return next(iter(present), None)
    return _Cut(
        {key: source for cut in present for key, source in cut.sources.items()},
        present[0].line,
        max(cut.function for cut in present),
        any(cut.lasting for cut in present),
        next((cut.number_line for cut in present if cut.number_line), None),
    )
