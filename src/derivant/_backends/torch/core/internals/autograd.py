"""Autograd's graph of nodes, and the engine that runs backward passes over it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import c_int64
from functools import cache
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import GradientEdge

current_node = torch._C._current_autograd_node
next_sequence_number = torch._C._autograd._get_sequence_nr
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`, read unheard: a recorder takes any read for the start of a user's hook."""
    with torch._C.DisableTorchFunction():
        return tensor.grad_fn


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """The node that takes its gradient, and which of that node's cotangents it is."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def root_of(tensor: Tensor) -> Tensor | GradientEdge:
    """Where a backward pass from it starts now. A later write gives the tensor another node."""
    with torch._C.DisableTorchFunction():
        node = tensor.grad_fn
        # An edge would not keep the node of a custom Function alive.
        return tensor if node is None or is_custom(node) else GradientEdge(node, tensor.output_nr)


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def undefine(tensor: Tensor) -> Tensor:
    return torch._C._functions.UndefinedGrad()(tensor)  # type: ignore[return-value]


def differentiate(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor], nested: bool
) -> Sequence[Tensor | None]:
    """Gradients as `backward` gives them, with what a custom backward adds to `.grad` itself.

    A reentrant checkpoint reaches the parameters inside it only in a pass that accumulates.
    """
    checkpoints = list(filter(is_reentrant_checkpoint, walk(outputs, 0)))
    if nested or not all(x.is_leaf for x in inputs):
        return backward(outputs, cotangents, inputs, checkpoints, nested)
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if checkpoints:
        pairs = [(y, u) for y, u in zip(outputs, cotangents, strict=True) if y.requires_grad]
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.graph._engine_run_backward(
                *zip(*pairs, strict=True), True, False, (), True, accumulate_grad=True
            )
    else:
        gradients = backward(outputs, cotangents, inputs, (), False)
    totals = []
    for x, gradient in zip(inputs, gradients, strict=True):
        added, x.grad = x.grad, None
        totals.append(
            added if gradient is None else gradient if added is None else gradient + added
        )
    return totals


def is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def function_of(node: Any) -> type | None:
    """The custom Function that made this node."""
    return getattr(node, "_forward_cls", None)


def saved(node: Any, name: str) -> Any:
    """What a built-in node has saved for its backward."""
    value = getattr(node, f"_saved_{name}")
    return c_int64(value).value if type(value) is int else value  # an axis of -1 comes unsigned


@cache
def _saved_names(kind: type) -> tuple[list[str], list[tuple[str, str]]]:
    """The attributes of a built-in node for its settings; and each tensor's role and attribute."""
    roles = [name.removeprefix("_saved_") for name in dir(kind) if name.startswith("_saved_")]
    tensors = {role: f"_saved_{role}" for role in roles if hasattr(kind, f"_raw_saved_{role}")}
    return [f"_saved_{role}" for role in roles if role not in tensors], list(tensors.items())


def settings_of(node: Any) -> Hashable:
    """What a built-in node has saved, other than tensors."""
    return tuple([getattr(node, name) for name in _saved_names(node.__class__)[0]])


def saved_tensors_of(node: Any) -> list[tuple[str, Any]]:
    """Each with its role, and as the node's formula gets it. Some are `None`."""
    tensors = []
    for role, name in _saved_names(node.__class__)[1]:
        held = getattr(node, name)
        tensors += [(role, x) for x in held] if isinstance(held, tuple) else [(role, held)]
    return tensors


@contextmanager
def unpacking_again() -> Iterator[None]:
    """A checkpoint gives each saved tensor once to a backward pass, so this counts as a new one."""
    native: Any = torch._C
    before = native._get_graph_exec_group()
    native._set_graph_exec_group(torch.utils.checkpoint.GraphExecGroup())
    try:
        yield
    finally:
        native._set_graph_exec_group(before)


@contextmanager
def first_hook(node: Any, hook: Callable[..., Any]) -> Iterator[None]:
    """A hook on a node's gradients, which runs before any of the user's."""
    with node.register_hook(hook) as handle:
        hooks = handle.hooks_dict_ref()
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)
        yield


def results_of(node: Any) -> Sequence[Any]:
    """The shape, dtype and device of each result of the operation that made this node."""
    return node._input_metadata


def has_saved_tensor_hooks() -> bool:
    """As there are inside a checkpoint that is not reentrant."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_reentrant_checkpoint(node: Any) -> bool:
    return function_of(node) is torch.utils.checkpoint.CheckpointFunction


def is_recomputing(node: Any) -> bool:
    """Whether it is a reentrant checkpoint in a pass of ours."""
    return function_of(node) is _Recompute


def walk(tensors: Sequence[Tensor], first: int) -> Iterator[Any]:
    """The autograd nodes behind `tensors`, going no further than those older than `first`."""
    return walk_from(set(map(node_of, tensors)) - {None}, first)


def walk_from(nodes: Iterable[Any], first: int) -> Iterator[Any]:
    stack = list(nodes)
    seen = {*stack, None}
    while stack:
        node: Any = stack.pop()
        yield node
        if sequence_number(node) >= first:
            fresh = {parent for parent, _ in node.next_functions} - seen
            seen |= fresh
            stack += fresh


def edges_into(tensors: Sequence[Tensor], first: int) -> list[GradientEdge]:
    """Where gradients leave the nodes from `first` on: for leaves, and for older results."""

    def is_outside(node: Any) -> bool:
        return hasattr(node, "variable") or sequence_number(node) < first

    inside = (node for node in walk(tensors, first) if not is_outside(node))
    edges = dict.fromkeys(edge for node in inside for edge in node.next_functions)
    return [GradientEdge(node, i) for node, i in edges if node is not None and is_outside(node)]


def reaches(nodes: Iterable[Any], tensors: Sequence[Tensor]) -> bool:
    """Whether these autograd nodes include that of one of the tensors."""
    reached = {id(end): end for end in (getattr(node, "variable", node) for node in nodes)}
    return any(id(node_of(x) or x) in reached for x in tensors)


Hooks = Callable[[Sequence[Any]], AbstractContextManager[Any]]
"""Puts hooks on these autograd nodes for a while."""


def backward(
    outputs: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    inputs: Sequence[Tensor],
    checkpoints: Sequence[Any],
    create_graph: bool,
    hooks: Hooks = nullcontext,
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, on this thread and with function modes left in place.

    `hooks` is given the nodes that each reentrant checkpoint makes anew.
    """
    given = zip(outputs, cotangents, strict=True)
    pairs = [(y, u) for y, u in given if isinstance(y, GradientEdge) or y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    with torch.autograd.set_multithreading_enabled(False), _recomputing(checkpoints, hooks):
        return torch.autograd.graph._engine_run_backward(
            *zip(*pairs, strict=True),
            True,
            create_graph,
            tuple(inputs),
            True,
            accumulate_grad=False,
        )


@contextmanager
def _recomputing(checkpoints: Sequence[Any], hooks: Hooks) -> Iterator[None]:
    checkpoints = list(filter(is_reentrant_checkpoint, checkpoints))  # not those of an outer call
    for node in checkpoints:
        node._forward_cls, node.derivant_hooks = _Recompute, hooks
    try:
        yield
    finally:
        for node in checkpoints:
            del node._forward_cls, node.derivant_hooks


class _Recompute(torch.autograd.Function):
    """Stands in for a reentrant checkpoint's backward, which works only by writing to `.grad`."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        create_graph, first = torch.is_grad_enabled(), next_sequence_number()
        devices = ctx.fwd_devices if ctx.preserve_rng_state and ctx.had_device_in_fwd else []
        with (
            torch.random.fork_rng(devices, ctx.preserve_rng_state, device_type=ctx.device_type),
            torch.enable_grad(),
            torch.autocast(ctx.device_type, **ctx.device_autocast_kwargs),
            torch.autocast("cpu", **ctx.cpu_autocast_kwargs),
        ):
            if ctx.preserve_rng_state:
                torch.set_rng_state(ctx.fwd_cpu_state)
            if devices:
                torch.utils.checkpoint.set_device_states(
                    devices, ctx.fwd_device_states, device_type=ctx.device_type
                )
            saved = zip(ctx.tensor_indices, ctx.saved_tensors, strict=True)
            aliases = {position: tensor.view_as(tensor) for position, tensor in saved}
            results = ctx.run_function(*(aliases.get(i, arg) for i, arg in enumerate(ctx.inputs)))
        results = [results] if isinstance(results, Tensor) else results
        kept = [position for position, y in enumerate(results) if isinstance(y, Tensor)]
        outputs = [results[position] for position in kept]
        wanted = {position: alias for position, alias in aliases.items() if alias.requires_grad}
        nodes = [node for node in walk(outputs, first) if sequence_number(node) >= first]
        seeds, hooks = [cotangents[i] for i in kept], ctx.derivant_hooks
        with hooks(nodes):
            gradients = backward(outputs, seeds, list(wanted.values()), nodes, create_graph, hooks)
        by_input = dict(zip(wanted, gradients, strict=True))
        return None, None, *(by_input.get(position) for position in range(len(ctx.inputs)))


def consume(output: Tensor, seed: Tensor, inputs: Sequence[Tensor] | None) -> Any:
    """A backward pass that frees the graph as it goes. Without `inputs`, it writes to `.grad`."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(
            (output,), (seed,), False, False, tuple(inputs or ()), True, accumulate_grad=not inputs
        )
