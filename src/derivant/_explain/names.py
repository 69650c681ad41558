"""`dv.label` and `dv.scope`."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from derivant._backends import for_explain, imported
from derivant._backends.core import Backend
from derivant._backends.explain import ACTIVE_RECORDERS
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.text import printable

T = TypeVar("T")


def _require_name(call: str, name: str) -> None:
    if not isinstance(name, str):
        raise BadTypeError._at(call, f"name is a {type(name).__name__}", "give a string.")
    if not name:
        raise BadValueError._at(call, "name is empty", "give a name.")


def _is_under_torch_compile() -> bool:
    """There, names do nothing, so that they cause no graph break."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def _backends_to_tell() -> list[Backend]:
    """JAX caches what it traces, so there a name is left even while nothing is recording."""
    return [backend for backend in imported() if ACTIVE_RECORDERS or backend.name == "jax"]


def label(x: T, name: str) -> T:
    """Name an array, or each array of a pytree, in pictures and memory reports.

    Use what it returns. No value or gradient changes, and in PyTorch it is `x` itself.
    """
    _require_name("dv.label", name)
    if _is_under_torch_compile():
        return x
    for backend in _backends_to_tell():
        mark = for_explain(backend.name).label
        if backend.owns(x):
            return mark(x, printable(name))
        leaves, tree = backend.flatten(x)
        if not ACTIVE_RECORDERS and not any(map(backend.owns, leaves)):
            continue
        names = [printable(name + path) for path in backend.paths(x)]
        marked = [mark(leaf, leaf_name) for leaf, leaf_name in zip(leaves, names, strict=True)]
        if any(new is not old for new, old in zip(marked, leaves, strict=True)):
            return tree.unflatten(marked)
    return x


def scope(name: str) -> AbstractContextManager[Any]:
    """Name a region, as `with dv.scope(name):` or as a decorator. Scopes nest."""
    _require_name("dv.scope", name)
    return nullcontext() if _is_under_torch_compile() else _scope(printable(name))


@contextmanager
def _scope(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for backend in _backends_to_tell():
            stack.enter_context(for_explain(backend.name).scope(name))
        yield
