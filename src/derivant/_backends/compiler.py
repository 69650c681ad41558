"""Keeping `torch.compile` out of Derivant's calls, without importing it."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def outside_compiler(function: F) -> F:
    """In compiled code, a call of the result breaks the graph and runs eagerly."""
    disabled: Any = None

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if disabled is None:
            disabled = sys.modules["torch"].compiler.disable(partial(_skip, call, function))()
        return disabled(*args, **kwargs)

    vars(call)["_torchdynamo_disable"] = True  # as `torch.compiler.disable` marks its results
    return cast(F, call)


def _skip(wrapper: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    hooks = import_module("derivant._backends.torch.core.internals.hooks")
    return hooks.never_compiled(wrapper, function)
