"""Finding the back end for a user's arrays. One loads only if its framework is imported."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from traceback import walk_tb
from typing import Any

from derivant._backends.check import CheckBackend
from derivant._backends.core import Backend
from derivant._backends.explain import ExplainBackend
from derivant._backends.layers import LayersBackend
from derivant._backends.operators import OperatorBackend
from derivant._backends.ragged import RaggedBackend
from derivant._backends.selftest import unsupported
from derivant._backends.staging import StagingBackend
from derivant._util.errors import BadTypeError
from derivant._util.source import in_package
from derivant._util.text import described

_FRAMEWORKS = {"jax": "JAX", "torch": "PyTorch"}
_ARRAY_TYPES = {"jax": ("Tracer", "jax"), "torch": ("Tensor",)}


def _import(framework: str, module: str) -> Any:
    version = import_module(framework).__version__
    try:
        return import_module(f"{__name__}.{framework}.{module}")
    except (ImportError, AttributeError) as error:
        problem = f"{_FRAMEWORKS[framework]} {version} lacks an interface ({described(error)})"
        raise unsupported("Derivant", problem) from error


@cache
def _load(framework: str) -> Backend:
    return _import(framework, "core.backend").CORE


@cache
def for_operators(framework: str) -> OperatorBackend:
    return _import(framework, "capture.backend").BACKEND


@cache
def for_staging(framework: str) -> StagingBackend:
    return _import(framework, "capture.terms.backend").BACKEND


@cache
def for_check(framework: str) -> CheckBackend:
    return _import(framework, "check.backend").BACKEND


@cache
def for_explain(framework: str) -> ExplainBackend:
    return _import(framework, "explain.backend").BACKEND


@cache
def for_ragged(framework: str) -> RaggedBackend:
    return _import(framework, "ragged.backend").BACKEND


@cache
def for_layers() -> LayersBackend:
    """peft is a library for PyTorch alone."""
    return _import("torch", "layers.backend").BACKEND


def imported() -> list[Backend]:
    return [_load(framework) for framework in _FRAMEWORKS if sys.modules.get(framework)]


def owner(leaf: Any) -> Backend | None:
    return next((backend for backend in imported() if backend.owns(leaf)), None)


def owners(tree: Any) -> list[Backend]:
    """The back ends that have arrays in `tree`."""
    if only := owner(tree):
        return [only]
    backends = imported()
    leaves = [leaf for backend in backends for leaf in backend.flatten(tree)[0]]
    return [backend for backend in backends if any(map(backend.owns, leaves))]


def candidates(tree: Any, call: str, name: str) -> list[Backend]:
    """The back end of the arrays in `tree`; if it has none, those that could serve."""
    backends = owners(tree)
    if len(backends) > 1:
        raise mixed(call, f"{name} holds both JAX arrays and PyTorch tensors")
    backends = backends or imported() or [_load(f) for f in _FRAMEWORKS if find_spec(f)][:1]
    if not backends:
        raise BadTypeError._at(
            call,
            "neither JAX nor PyTorch is installed",
            "pip install jax, or pip install torch.",
        )
    return backends


def title(backend: Backend) -> str:
    return _FRAMEWORKS[backend.name]


def mixed(call: str, problem: str) -> BadTypeError:
    return BadTypeError._at(
        call,
        f"mixed frameworks: {problem}",
        "use one framework throughout. Convert arrays with torch.from_dlpack(a) or "
        "jax.numpy.from_dlpack(t).",
    )


def foreign_framework(error: Exception, backend: Backend) -> str | None:
    """The other framework, if `error` is what it raised on meeting an array of `backend`."""
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    message = str(error)
    if not any(name in message for name in _ARRAY_TYPES[backend.name]):
        return None
    for other, name in _FRAMEWORKS.items():
        if other != backend.name and sys.modules.get(other):
            named = any(word in message for word in _ARRAY_TYPES[other])
            if named or any(in_package(file, other) for file in files):
                return name
    return None
