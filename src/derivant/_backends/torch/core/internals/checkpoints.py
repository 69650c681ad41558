"""Running reentrant checkpoints as ones that are not.

A reentrant checkpoint has no edge in the autograd graph to the weights that it uses. Their
gradients can only be written to `.grad`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction, checkpoint

from derivant._util.patch import Patch


class _ClassMethodPatch(Patch):
    def _inherited(self, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(self._owner, self._owner), self._name)(first, *args, **kwargs)


_APPLY = _ClassMethodPatch(CheckpointFunction, "apply")


def not_reentrant() -> AbstractContextManager[None]:
    """For this thread alone."""
    return _APPLY.listening(_checkpoint)


def _checkpoint(proceed: Any, function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
    def run(*inputs: Any) -> Any:
        with not_reentrant():  # it runs again in a backward pass, and may hold checkpoints too
            return function(*inputs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=preserve)
