"""A probe for each of PyTorch's private interfaces that could stop working without an error."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from derivant._backends.selftest import probes_of
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd, functions, generators, hooks

_hook = probes_of(f"PyTorch {torch.__version__}")


def _point() -> Tensor:
    return torch.tensor([1.0, 2.0], dtype=torch.float32, device="cpu", requires_grad=True)


def _gradient(y: Tensor, x: Tensor) -> Any:
    checkpoints = list(autograd.walk([y], 0))
    (gradient,) = autograd.backward([y], [torch.ones_like(y)], [x], checkpoints, False)
    return None if gradient is None else gradient.tolist()


class _Tripled(torch.autograd.Function):
    """Its gradient is not that of its value, so it shows whether the rule was used."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.neg()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent.mul(3)


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        return func(*args, **kwargs or {})


@_hook("follow the operators of a backward pass")
def OPERATORS() -> bool:
    seen: dict[str, tuple[Any, bool, bool]] = {}

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(1).f_back
        built_in = caller is None or caller.f_code is autograd.ENGINE_CODE
        facts = autograd.current_node(), built_in, internals.in_custom_forward()
        seen.setdefault(internals.schema(func).name, facts)
        return func(*args, **kwargs)

    x, first = _point(), autograd.next_sequence_number()
    with internals.Operators(handle), _Calls() as calls:
        y = _Tripled.apply(x.tanh())
        _gradient(y, x)
    custom, plain, _ = autograd.walk([y], first)
    return (
        [autograd.sequence_number(node) - first for node in (plain, custom)] == [0, 1]
        and [autograd.is_custom(node) for node in (plain, custom)] == [False, True]
        and seen["neg"] == (None, False, True)
        and seen["mul"] == (custom, False, False)
        and seen["tanh_backward"] == (plain, True, False)
        and Tensor.mul in calls.seen
    )


@_hook("see custom autograd Functions")
def FUNCTIONS() -> bool:
    alias, x = _Tripled.apply, _point()

    def replace(proceed: Callable[..., Any], cls: type, argument: Tensor) -> Tensor:
        return proceed(cls, x) * 2

    with functions.listening(replace):
        results = [apply(x.detach() * 5) for apply in (_Tripled.apply, alias)]
    return all(y.tolist() == [-2, -4] and _gradient(y, x) == [6, 6] for y in results)


@_hook("see calls of modules")
def MODULES() -> bool:
    class Unhooked(torch.nn.Module):
        def _call_impl(self) -> None:
            """PyTorch's own would run the user's global hooks."""

    module, events = Unhooked(), list[Any]()
    with hooks.around_modules(events.append, lambda: events.append("left")):
        module()
    return events == [module, "left"]


@_hook("see checkpoints")
def CHECKPOINTS() -> bool:
    events: list[str] = []
    with hooks.around_checkpoints(lambda: events.append("in"), lambda: events.append("out")):
        checkpoint(events.append, "run", use_reentrant=False, preserve_rng_state=False)
    return events == ["in", "run", "out"]


@_hook("follow a training step")
def STEPS() -> bool:
    class Idle(torch.optim.Optimizer):
        def __init__(self) -> None:
            """PyTorch's own would import the compiler, which takes seconds."""
            vars(self).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})

    x, optimiser, events = _point(), Idle(), list[Any]()
    with hooks.around_backward(events.append), hooks.before_optimisers(events.append):
        x.sum().backward(retain_graph=True)
        torch.optim.Optimizer.profile_hook_step(lambda _: None)(optimiser)
    backward, stepped = events
    flags = backward.keeps_graph, backward.creates_graph, backward.accumulates
    return flags == (True, False, True) and not backward.inputs and stepped is optimiser


@_hook("differentiate a reentrant checkpoint")
def RECOMPUTATION() -> bool:
    y = CheckpointFunction.apply(torch.square, False, x := _point())
    return autograd.is_reentrant_checkpoint(y.grad_fn) and _gradient(y, x) == [2, 4]


@_hook("differentiate fused layers twice")
def FUSED_NODES() -> bool:
    node: Any = torch.nn.functional.layer_norm(x := _point(), (2,)).grad_fn
    with autograd.unpacking_again():
        return node.name() == "NativeLayerNormBackward0" and autograd.saved(node, "input") is x


@_hook("tell autograd graphs apart")
def SAVED_STATE() -> bool:
    y = _point()[None].softmax(1)
    ((_, result),) = autograd.saved_tensors_of(y.grad_fn)
    return autograd.settings_of(y.grad_fn) == (1,) and result.data_ptr() == y.data_ptr()


@_hook("run compiled code eagerly")
def EAGER_STANCE() -> bool:
    # To compile something would be the plainer proof, but that patches PyTorch for good.
    with hooks.eager_stance():
        return not hooks.would_compile()


@_hook("replay random numbers")
def GENERATORS() -> bool:
    with generators.private_draws():
        own = torch.Generator().set_state(torch.get_rng_state())
        with generators.private_draws():
            first = torch.rand(4, device="cpu")
        with internals.Operators(lambda func, args, kwargs: func(*args, **kwargs)):
            again = torch.rand(4, device="cpu")
        state = torch.get_rng_state()
    wanted = torch.rand(4, generator=own, device="cpu")
    return first.equal(wanted) and again.equal(wanted) and state.equal(own.get_state())


@_hook("measure allocations")
def ALLOCATIONS() -> bool:
    return internals.allocations(lambda: torch.empty(64, dtype=torch.uint8, device="cpu")) == [
        64,
        -64,
    ]
