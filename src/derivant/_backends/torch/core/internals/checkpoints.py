"""Running checkpoints so that a backward pass reaches all that they read.

A reentrant checkpoint has no edge in the autograd graph to what it closes over, whose gradients can
only be written to `.grad`. And any checkpoint inside `functional_call` runs again only after that
has put the module's own parameters back.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any

from torch.nn.utils import stateless
from torch.utils.checkpoint import CheckpointFunction, _checkpoint_hook, checkpoint

from derivant._util.patch import Patch


class _ClassMethodPatch(Patch):
    def _inherited(self, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(self._owner, self._owner), self._name)(first, *args, **kwargs)


_APPLY = _ClassMethodPatch(CheckpointFunction, "apply")
_START = Patch(_checkpoint_hook, "__init__")


@contextmanager
def differentiable_checkpoints() -> Iterator[None]:
    """For this thread alone."""
    with _APPLY.listening(_not_reentrant), _START.listening(_with_the_same_parameters):
        yield


def _not_reentrant(proceed: Any, function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
    def run(*inputs: Any) -> Any:
        # It runs again in a backward pass, and may hold checkpoints too.
        with _APPLY.listening(_not_reentrant):
            return function(*inputs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=preserve)


def _with_the_same_parameters(proceed: Any, hook: Any, state: Any) -> None:
    """`state` is PyTorch's record of one checkpoint that is not reentrant."""
    stack = (frame for frame, _ in walk_stack(inspect.currentframe()))
    calls = [
        frame.f_locals for frame in stack if frame.f_code is stateless._functional_call.__code__
    ]
    swaps = [(x["module"], dict(x["parameters_and_buffers"]), x["tie_weights"]) for x in calls]
    recompute = state.recompute_fn

    def with_swaps(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as swapped:
            for module, tensors, tied in reversed(swaps):
                swapped.enter_context(stateless._reparametrize_module(module, dict(tensors), tied))
            return recompute(*args, **kwargs)

    if swaps:
        state.recompute_fn = with_swaps
    proceed(hook, state)
