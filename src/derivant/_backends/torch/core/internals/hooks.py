"""Hooks on modules, checkpoints and `torch.compile`, which act in the calling thread alone."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import Module

from derivant._util.override import Override
from derivant._util.patch import Patch

# The patched names are looked up on first use, so that only the features that need one miss it.


@cache
def _module_calls() -> Override:
    """A module calls this attribute in place of itself, unless it is `None`."""
    return Override(Module, "_compiled_call_impl")


def around_modules(
    enter: Callable[[Module], Any], leave: Callable[[], Any] = lambda: None
) -> AbstractContextManager[None]:
    """PyTorch's global hooks would be traced by whatever another thread compiles.

    If `enter` gives a function, that is called in the module's place.
    """

    def wrapped(module: Module, name: str, inner: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            substitute = enter(module)
            try:
                forward = module._call_impl if inner is None else inner
                return (substitute if callable(substitute) else forward)(*args, **kwargs)
            finally:
                leave()

        return call

    return _module_calls().reading(wrapped)


@cache
def _checkpoint_patches() -> tuple[Patch, Patch]:
    brackets = torch.utils.checkpoint._checkpoint_hook
    return Patch(brackets, "__enter__"), Patch(brackets, "__exit__")


@contextmanager
def around_checkpoints(enter: Callable[[], Any], leave: Callable[[], Any]) -> Iterator[None]:
    """Brackets the forward pass of each checkpoint that is not reentrant."""

    def after(note: Callable[[], Any]) -> Callable[..., Any]:
        def listener(proceed: Callable[..., Any], *args: Any) -> Any:
            note()
            return proceed(*args)

        return listener

    entries, exits = _checkpoint_patches()
    with entries.listening(after(enter)), exits.listening(after(leave)):
        yield


@cache
def _engine_patch() -> Patch:
    return Patch(torch.autograd, "_engine_run_backward")


class BackwardPass(NamedTuple):
    """A call of `backward` or `torch.autograd.grad`."""

    outputs: Sequence[Any]
    inputs: Sequence[Any]
    """Empty if it goes on to all the leaves."""
    keeps_graph: bool
    creates_graph: bool
    accumulates: bool
    """Whether it writes to `.grad`."""
    run: Callable[[], Any]


def around_backward(handle: Callable[[BackwardPass], Any]) -> AbstractContextManager[None]:
    """`handle` runs each backward pass, those that a reentrant checkpoint starts too."""

    def listener(proceed: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        _, keeps_graph, creates_graph, inputs, *_ = args
        run = partial(proceed, outputs, *args, **kwargs)
        accumulates = kwargs["accumulate_grad"]
        return handle(BackwardPass(outputs, inputs, keeps_graph, creates_graph, accumulates, run))

    return _engine_patch().listening(listener)


@cache
def _step_hooks() -> Override:
    """An optimiser reads this attribute as its step begins."""
    return Override(torch.optim.Optimizer, "_optimizer_step_pre_hooks", of_instances=True)


def before_optimisers(notify: Callable[[Any], None]) -> AbstractContextManager[None]:
    """PyTorch's global hooks would run in other threads too."""

    def read(optimiser: Any, name: str, hooks: Any) -> Any:
        notify(optimiser)
        return hooks

    return _step_hooks().reading(read)


def has_compiler() -> bool:
    """Importing it takes seconds, and until then there is no compiled code."""
    return "torch._dynamo" in sys.modules


def never_compiled(wrapper: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the compiler off. The compiler also stops looking at `wrapper`'s frames."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(wrapper.__code__)
    return torch.compiler.disable(function)


def with_dynamic_axes(tensors: Sequence[Tensor], axes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """The compiler is to take these axes to vary. It marks tensors, so it is given aliases."""
    marked = list(tensors)
    for position in {position for position, _ in axes}:
        marked[position] = marked[position].view_as(marked[position])
    for position, axis in axes:
        torch._dynamo.maybe_mark_dynamic(marked[position], axis)
    return marked


def compiler_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile` raises when it cannot compile, as without a C++ compiler."""
    from torch._dynamo.exc import TorchDynamoException

    return (TorchDynamoException,)


def would_compile() -> bool:
    """What a compiled function asks at each call."""
    from torch._dynamo.eval_frame import _callback_from_stance

    any_compiler: Any = object()
    return _callback_from_stance(any_compiler) is not None


@cache
def _stances() -> Override:
    from torch._dynamo.eval_frame import DynamoStance

    return Override(DynamoStance, "stance")


def eager_stance() -> AbstractContextManager[None]:
    """`torch.compiler.set_stance("force_eager")`, for this thread."""
    return _stances().reading(lambda *_: "force_eager")
