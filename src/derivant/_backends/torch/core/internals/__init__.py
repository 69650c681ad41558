"""Everything that touches PyTorch's private interfaces. docs/internals.md lists them.

This module and `autograd` read and call them. The others in this package patch them.
"""

import linecache
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.utils._device
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from derivant._backends.torch.core.internals import functions, generators

no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes
storage_address = torch._C._storage_address  # type: ignore[attr-defined]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_ONE_LEAF = _pytree.tree_structure(0)
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__
SET_HOOKS = vars(torch._C.TensorBase)["_backward_hooks"].__set__
"""Autograd calls it while it holds a view's lock, so a mode that then reads `grad_fn` hangs."""


OperatorHandler = Callable[[Any, Any, dict[str, Any]], Any]
"""Takes an operator and its arguments, and gives its result."""


class Operators(TorchDispatchMode, generators.Deferring):
    """Leaves each operator to a handler, which function modes do not see.

    Without `higher_order`, PyTorch refuses such operators as `cond`.
    """

    def __init__(
        self, handler: OperatorHandler, higher_order: OperatorHandler | None = None
    ) -> None:
        super().__init__()
        self._handler, self._higher_order = handler, higher_order
        self.supports_higher_order_operators = higher_order is not None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Dynamo leaves code under a dispatch mode alone anyway, and importing it takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes(), generators.below_mode():
            if self._higher_order is not None and is_higher_order(func):
                return self._higher_order(func, args, kwargs or {})
            return self._handler(func, args, kwargs or {})


def flatten(tree: Any) -> tuple[list[Any], Any]:
    return ([tree], _ONE_LEAF) if type(tree) is Tensor else _pytree.tree_flatten(tree)


def map_tensors(function: Any, tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def paths(tree: Any) -> list[str]:
    return [_pytree.keystr(path) for path, _ in _pytree.tree_leaves_with_path(tree)]


def version(tensor: Tensor) -> int:
    if type(tensor) in PLAIN_TYPES and not torch._C._is_torch_function_mode_enabled():
        return 0 if tensor.is_inference() else tensor._version
    with no_function_modes():  # or each enclosing recorder would note these two reads
        return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    """For a tensor whose contents have been put back, so that graphs which saved it stay valid."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def claim_address(tensor: Tensor) -> object:
    """While this lives, the storage's address is not reused, although its data may be freed."""
    return StorageWeakRef(tensor.untyped_storage())


def in_functorch() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def reverse_transforms() -> int:
    """How many calls of `torch.func.grad` or its relatives are in progress."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return sum(each.key() == torch._C._functorch.TransformType.Grad for each in stack)


def active_transform() -> str | None:
    if in_functorch():
        return "a torch.func transform"
    is_open = torch.autograd.forward_ad._current_level >= 0
    anothers = bool(_checking_forward_mode) and threading.get_ident() not in _checking_forward_mode
    return "forward-mode AD" if is_open and not anothers else None


_checking_forward_mode: list[int] = []


@contextmanager
def own_forward_mode() -> Iterator[None]:
    """Forward mode is open for all threads or none. Ours is no reason to refuse other threads."""
    _checking_forward_mode.append(threading.get_ident())
    try:
        yield
    finally:
        _checking_forward_mode.remove(threading.get_ident())


def in_custom_forward() -> bool:
    """PyTorch switches forward mode off there, and otherwise only in inference mode."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def compile_count() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return 0 if dynamo is None else dynamo.counters.get("stats", {}).get("unique_graphs", 0)


weight_norm = torch._weight_norm


class Schema(NamedTuple):
    name: str
    """The operator's name, without the underscore of an in-place variant."""
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    """The arguments whose data it overwrites."""
    functional: Any
    """The variant that overwrites nothing, if there is one."""
    random: bool
    views: bool
    """Whether a result may share memory with an argument that it does not overwrite."""
    reads_values: bool
    """Whether its operands' values decide the shape of a result, or become a Python value."""

    def bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs

    def draws(self, given: dict[str, Any]) -> bool:
        """Fused attention is tagged as random, backward too, even when it has no dropout."""
        if not self.random:
            return False
        rates = [name for name in ("dropout_p", "dropout") if name in self.arguments]
        return not rates or bool(given.get(rates[0]))


_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


@cache
def schema(func: Any) -> Schema:
    declared = func._schema
    name = declared.name.removeprefix("aten::")
    written = tuple(a.name for a in declared.arguments if a.alias_info and a.alias_info.is_write)
    functional = None if written else func
    if written == ("self",) and name.endswith("_") and func.namespace == "aten":
        name = name[:-1]
        overload = "int" if name == "transpose" else func.__name__.partition(".")[2]
        functional = getattr(getattr(torch.ops.aten, name, None), overload, None)
    overwritten = () if torch.Tag.inplace_view in func.tags else written
    return Schema(
        name,
        tuple(a.name for a in declared.arguments),
        {a.name: a.default_value for a in declared.arguments if a.has_default_value()},
        overwritten,
        functional,
        torch.Tag.nondeterministic_seeded in func.tags
        or any(a.name == "generator" for a in declared.arguments),
        name in _UNDECLARED_VIEWS
        or (not overwritten and any(y.alias_info for y in declared.returns)),
        not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(func.tags),
    )


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)


@contextmanager
def without_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    with no_function_modes():
        held = [(hooks, dict(hooks)) for x in tensors if (hooks := x._backward_hooks)]
    try:
        for hooks, _ in held:
            hooks.clear()
        yield
    finally:
        for hooks, before in held:
            hooks.update(before)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    everywhere = (hooks for name, hooks in _GLOBAL_HOOKS.items() if "backward" in name)
    return bool(module._backward_hooks or module._backward_pre_hooks or any(everywhere))


def state_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dictionaries that hold a module's attributes."""
    held = (vars(module), module._buffers, module._parameters)
    return [state for state in held if isinstance(state, dict)]


_COMPILER_MARKS = "_dynamo_", "_has_dynamo_", "_specialize_on"
_GLOBAL_HOOKS = {
    name.removeprefix("_"): hooks
    for name, hooks in vars(torch.nn.modules.module).items()
    if name.startswith("_global") and name.endswith(("ward_hooks", "pre_hooks"))
}


def global_hooks(value: Any) -> dict[str, Any]:
    """The hooks that every module runs, if `value` is one."""
    return _GLOBAL_HOOKS if isinstance(value, torch.nn.Module) else {}


def derived_attributes(value: Any) -> list[str]:
    """The weights that `weight_norm`, `spectral_norm` and pruning assign before each call.

    And the bookkeeping of DistributedDataParallel, which is done outside a trace, and the marks
    that `torch.compile` leaves on a tensor.
    """
    if isinstance(value, Tensor):
        return [name for name in vars(value) if name.startswith(_COMPILER_MARKS)]
    if not isinstance(value, torch.nn.Module):
        return []
    if type(value) is torch.nn.parallel.DistributedDataParallel:
        return list(vars(value).keys() - vars(torch.nn.Module()).keys())
    hooks = vars(value).get("_forward_pre_hooks", {}).values()
    theirs = [hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils.")]
    return [getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in theirs]


def scripted_attributes(value: Any) -> list[str]:
    kind = vars(value).get("_concrete_type") if isinstance(value, torch.jit.ScriptModule) else None
    return [] if kind is None else list(kind.get_attributes())


def is_machinery(value: Any) -> bool:
    is_inner = str(type(value).__module__).startswith(("torch._dynamo", "torch._ops"))
    return is_inner and not isinstance(value, torch.nn.Module)


def is_tree(value: Any) -> bool:
    return type(value) in _pytree.SUPPORTED_NODES


def static_parts(tree: Any) -> list[Any]:
    """What the structure of a pytree holds beside its leaves."""
    own = [] if tree.context is None else [tree.context]
    return [*own, *(part for child in tree.children() for part in static_parts(child))]


has_hooks = attrgetter("_backward_hooks")
"""What it gives is true if a tensor has hooks."""


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_any_mode() -> bool:
    """A default device does not count."""
    modes = torch.overrides._get_current_function_mode_stack()
    is_device = (isinstance(mode, torch.utils._device.DeviceContext) for mode in modes)
    return in_dispatch_mode() or not all(is_device)


def is_on(mode: TorchDispatchMode) -> bool:
    return any(other is mode for other in _get_current_dispatch_mode_stack())


def with_function_mode(mode: Any) -> AbstractContextManager[Any]:
    """Switches it on again, as PyTorch has switched it off to let it handle a call."""
    is_active = any(other is mode for other in torch.overrides._get_current_function_mode_stack())
    return nullcontext() if is_active else mode


def operator_namespace(func: Any) -> str | None:
    """For an operator called through `torch.ops`, the library that defines it."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return str(func).partition(".")[0]
    return func.namespace if isinstance(func, torch._ops.OpOverload) else None


def is_operator(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def gives_one(func: Any) -> bool:
    """Whether an operator returns one tensor."""
    return [str(result.type) for result in func._schema.returns] == ["Tensor"]


def gradcheck_error() -> type[Exception]:
    return sys.modules["torch.autograd.gradcheck"].GradcheckError


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


# `torch.cond` compiles, and may be the first thing to import Dynamo. This keeps it out of handlers.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    Operators.__torch_dispatch__.__code__,
    _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2),
)


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that a `torch.func` transform really computes with."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values() if tensor.is_nested else tensor]


def convolves_with_onednn(x: Tensor, weights: Tensor, settings: Sequence[Any]) -> bool:
    """`settings` are those of `aten.convolution`, from its stride to its groups."""
    native: Any = torch._C
    with no_dispatch_modes():
        return native._select_conv_backend(x, weights, None, *settings).name == "Mkldnn"


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def allocations(run: Callable[[], Any]) -> list[int]:
    """The bytes that `run` allocates on the CPU, and negative those that it frees, in order.

    The legacy profiler is used because the newer one logs to the terminal.
    """
    native: Any = torch._C._profiler
    shapes_memory_stack_flops_modules = False, True, False, False, False
    options = *shapes_memory_stack_flops_modules, native._ExperimentalConfig()
    torch._C._autograd._enable_profiler_legacy(
        native.ProfilerConfig(native.ProfilerState.CPU, *options)
    )
    try:
        run()
    finally:
        threads: Any = torch._C._autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]


@contextmanager
def no_modes() -> Iterator[None]:
    """As inside a dispatch mode's own handler."""
    with no_function_modes(), no_dispatch_modes():
        yield


def outside_transforms() -> AbstractContextManager[Any]:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack() if in_functorch() else nullcontext()


@contextmanager
def at_top_level() -> Iterator[None]:
    """Steps outside every mode and `torch.func` transform."""
    with ExitStack() as stack:
        stack.enter_context(outside_transforms())
        for mode in reversed(torch.overrides._get_current_function_mode_stack()):
            if not isinstance(mode, torch.utils._device.DeviceContext):
                stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(functions.deaf())
        yield


no_autocast = torch._C._DisableAutocast
any_autocast = torch._C._is_any_autocast_enabled


def first_sample(tensor: Tensor) -> Tensor:
    """Inside `torch.func` transforms, real values of the shape that the tensor seems to have."""
    functorch, shape = torch._C._functorch, tensor.shape
    while is_transformed(tensor):
        axis = functorch.maybe_get_bdim(tensor)
        tensor = functorch.get_unwrapped(tensor)
        if axis >= 0 and not is_transformed(tensor):
            tensor = tensor.movedim(axis, 0)
    if tensor.shape == shape:
        return tensor
    return (
        tensor.flatten()[: shape.numel()].view(shape) if tensor.numel() else tensor.new_ones(shape)
    )


def callable_of(func: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper."""
    return getattr(func, "_op", func)


def forget_source(module: torch.fx.GraphModule) -> None:
    """`torch.fx` would keep the text of every graph for as long as the process runs."""
    file = module.forward.__code__.co_filename
    torch.fx.graph_module._loader.eval_cache.pop(file, None)
    linecache.cache.pop(file, None)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
