"""The settings under which a user's function is watched. They hold for this thread alone."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from derivant._backends.torch.core import selftest
from derivant._backends.torch.core.internals import generators, hooks

_sandbox_lock = threading.RLock()


@contextmanager
def grad_mode(enabled: bool) -> Iterator[None]:
    """Backward passes stay on this thread, as they do on the CPU.

    An accelerator's would run on a thread of autograd's, which has sequence numbers of its own, and
    none of our listeners.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))  # first, as it resets the two below
        stack.enter_context(torch.set_grad_enabled(enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def uncompiled(call: str) -> AbstractContextManager[None]:
    """Runs `torch.compile`d code eagerly: compiled, its backward pass is opaque and first-order."""
    if not hooks.has_compiler():
        return nullcontext()
    selftest.EAGER_STANCE.require(call)
    return hooks.eager_stance()


def private_draws(call: str) -> AbstractContextManager[None]:
    """This thread draws random numbers from copies of the default generators."""
    selftest.GENERATORS.require(call)
    return generators.private_draws()


def _nan_allowed() -> AbstractContextManager[object]:
    """Anomaly detection has one switch for all threads, so it is touched only if it is on."""
    return torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else nullcontext()


@contextmanager
def isolated(call: str) -> Iterator[None]:
    """For a run that is to be undone. One thread at a time, since modules' buffers are put back."""
    with uncompiled(call):
        for hook in selftest.OPERATORS, selftest.FUNCTIONS, selftest.MODULES:
            hook.require(call)
        with _sandbox_lock, private_draws(call), grad_mode(True), _nan_allowed():
            yield
