"""Recurrent layers, a step at a time. The fused kernels have no second derivative."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from derivant._backends.torch.core.calls import builtin_name
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.operations import AnyCall

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the input's and the hidden state's shares of the gates, and the state, to the next state."""


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return (candidate + update * (state[0] - candidate),)


_CELLS: dict[str, Cell] = {
    "rnn_relu": lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),),
    "rnn_tanh": lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),),
    "lstm": _lstm,
    "gru": _gru,
}
"""In the order of cuDNN's modes."""


def _direction(
    cell: Cell,
    x: Tensor,
    batch_sizes: list[int] | None,
    state: State,
    weights: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, State]:
    """`weights` are two matrices, then perhaps two biases, and then perhaps a projection."""
    biases = weights[2:4] if len(weights) >= 4 else (None, None)
    gates = functional.linear(x, weights[0], biases[0])
    steps = gates.unbind() if batch_sizes is None else gates.split(batch_sizes)
    outputs = []
    for step in reversed(steps) if reverse else steps:
        # In a packed batch, only the first sequences are this long. The others wait.
        count, ragged = len(step), len(step) < len(state[0])
        active = [part[:count] for part in state] if ragged else state
        new = list(cell(step, functional.linear(active[0], weights[1], biases[1]), active))
        if len(weights) % 2:
            new[0] = functional.linear(new[0], weights[-1])
        outputs.append(new[0])
        if ragged:
            new = [torch.cat([part, old[count:]]) for part, old in zip(new, state, strict=True)]
        state = new
    join = torch.stack if batch_sizes is None else torch.cat
    return join(outputs[::-1] if reverse else outputs), state


def _layers(
    cell: Cell,
    input: Tensor,
    hx: Tensor | State,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
    batch_sizes: list[int] | None = None,
) -> tuple[Tensor, ...]:
    """It takes the arguments of `torch.lstm`. The count of `params` tells if there are biases."""
    directions, initial = 1 + bidirectional, [hx] if isinstance(hx, Tensor) else hx
    each = len(params) // (num_layers * directions)
    x, finals = input.transpose(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        if layer and dropout:
            x = functional.dropout(x, dropout, train)
        outputs = []
        for direction in range(directions):
            i = layer * directions + direction
            first, weights = [part[i] for part in initial], params[i * each : (i + 1) * each]
            output, state = _direction(cell, x, batch_sizes, first, weights, direction == 1)
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _layer(cell: Cell, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if len(args) > 1 and isinstance(args[1], Tensor) and not args[1].is_floating_point():
        args, kwargs = (args[0], *args[2:]), kwargs | {"batch_sizes": args[1].tolist()}
    return _layers(cell, *args, **kwargs)


def _step(
    cell: Cell,
    input: Tensor,
    hx: Tensor | State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = [hx] if isinstance(hx, Tensor) else hx
    new = cell(functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh), state)
    return new[0] if isinstance(hx, Tensor) else new


def _cudnn(x: Tensor, weights: Any, _: int, buffer: Any, hx: Tensor, cx: Any, *options: Any) -> Any:
    """As an exported graph calls it. The last two results serve only the kernel's backward."""
    mode, _, _, layers, batch_first, dropout, train, bidirectional, sizes, _ = options
    cell, state = list(_CELLS.values())[mode], [hx] if cx is None else [hx, cx]
    settings = layers, dropout, train, bidirectional, batch_first and not sizes, [*sizes] or None
    output, hidden, *memory = _layers(cell, x, state, weights, True, *settings)
    nothing = x.new_empty(0)
    return output, hidden, memory[0] if memory else nothing, nothing.byte(), nothing


STEPWISE: dict[str, Callable[..., Any]] = {
    **{name: partial(_layer, cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": partial(_step, cell) for name, cell in _CELLS.items()},
    "_cudnn_rnn": _cudnn,
}
"""By the name of the operator that each replaces."""
RECURRENT = tuple(STEPWISE)


def twice_differentiable(func: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """`func`, unless it would use cuDNN or the like, whose backward also needs training mode."""
    name = builtin_name(func)
    if name not in STEPWISE:
        return func
    on_cpu = name != "_cudnn_rnn" and (not args or args[0].is_cpu)
    if on_cpu and not (name == "lstm" and _has_varying_weights(args)):
        return func
    if not autograd.has_saved_tensor_hooks():
        return STEPWISE[name]
    if has_dropout(args):
        return func  # with dropout, a checkpoint would recompute other values than ours
    return partial(_beside_checkpoint, func, STEPWISE[name])


def _has_varying_weights(args: Sequence[Any]) -> bool:
    """As they are in per-sample gradients. The CPU's fused LSTM would sum those over the batch."""
    *_, weights = ((), *(arg for arg in args if isinstance(arg, list | tuple)))
    return any(weight.grad_fn is not None for weight in weights)


def has_dropout(args: Sequence[Any]) -> bool:
    """Among a layer's arguments, the rate is the only float, and `train` follows it."""
    rate = next((i for i, arg in enumerate(args) if type(arg) is float), None)
    return rate is not None and bool(args[rate] and args[rate + 1])


def outside_checkpoint() -> AbstractContextManager[Any]:
    """What autograd saves meanwhile is kept, and no checkpoint counts it."""
    if not autograd.has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _beside_checkpoint(fused: Any, stepwise: Any, *args: Any, **kwargs: Any) -> Any:
    """The user's backward pass will recompute the fused layer, and expect what that saves."""
    fused(*args, **kwargs)
    with outside_checkpoint():
        return stepwise(*args, **kwargs)


def _fused_layer_terms(call: AnyCall) -> list[int]:
    x, from_input, from_hidden = (array.shape for array in call.inputs[:3])
    return [*x[:-1], prod(from_input) + prod(from_hidden)]


FACTS.declare("mkldnn_rnn_layer", multiply_adds=_fused_layer_terms)
