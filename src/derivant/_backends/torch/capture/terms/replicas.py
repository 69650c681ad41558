"""DistributedDataParallel in a trace: its module is traced, and its duties are done round that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from derivant._backends.staging import AssumptionFailedError, Flat
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.internals import replicas
from derivant._util.state.reads import CannotKeep

_DISTRIBUTED = ("torch.nn.parallel", "torch.distributed")


def is_distributed(module: Module) -> bool:
    return any(base.__module__.startswith(_DISTRIBUTED) for base in type(module).__mro__)


def wrapped_module(wrapper: Module, args: Any, kwargs: Any, *, is_first: bool) -> Module:
    """What to trace in its place. Raises if its duties cannot be done round a trace."""
    if type(wrapper) is DistributedDataParallel and is_first and torch.is_grad_enabled():
        home = next(wrapper.parameters()).device
        is_placed = all(x.device == home for x in tensors_within((args, kwargs)))
        if replicas.is_ordinary(wrapper) and (is_placed or not wrapper.device_ids):
            return wrapper.module
    name = type(wrapper).__name__
    fix = f"call the simplified function inside the module that {name} wraps"
    raise CannotKeep(f"f calls {name}, which works with other processes at each call", fix)


def synchronised(wrappers: Sequence[Any], run: Flat, *arrays: Tensor) -> Sequence[Tensor]:
    for wrapper in wrappers:
        replicas.before_forward(wrapper)
    try:
        results = run(*arrays)
    except AssumptionFailedError as failure:
        failure.same_draws = partial(_second_attempt, wrappers, failure.same_draws)
        raise
    for wrapper in wrappers:
        results = replicas.after_forward(wrapper, list(results))
    return results


@contextmanager
def _second_attempt(
    wrappers: Sequence[Any], same_draws: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """The buffers have been broadcast, and the other ranks will not do it again."""
    for wrapper in wrappers:
        wrapper.require_forward_param_sync = False
    with same_draws():
        yield
