"""Plain NumPy, for the checker. It has no derivatives of its own, so the user brings them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from derivant._backends.check import CheckBackend, FlatFunction, NamedArray
from derivant._backends.core import Core
from derivant._ir.specs import Array, Spec


def is_host_array(leaf: Any) -> bool:
    """Whether `leaf` is a floating NumPy array or Python number."""
    return isinstance(leaf, float | complex | np.inexact) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc"
    )


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, dict):
        return tree
    return dict(enumerate(tree)) if isinstance(tree, tuple | list) else None


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    children = _children(tree)
    if children is None:
        yield path, tree
    for key, child in (children or {}).items():
        yield from _leaves(child, f"{path}[{key!r}]")


def _rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    children = _children(tree)
    if children is None:
        return next(leaves)
    items = {key: _rebuilt(child, leaves) for key, child in children.items()}
    if isinstance(tree, dict):
        return items
    return getattr(tree, "_make", type(tree))(items.values())


def _up_to(structure: Any, tree: Any) -> list[Any]:
    """The parts of `tree` that stand where `structure` has leaves."""
    expected, children = _children(structure), _children(tree)
    if expected is None:
        return [tree]
    if children is None or children.keys() != expected.keys():
        raise ValueError(f"expected the keys {list(expected)}")
    return [leaf for key in expected for leaf in _up_to(expected[key], children[key])]


class _HostTree:
    """Nested tuples, lists and dicts."""

    def __init__(self, tree: Any) -> None:
        self._structure = _rebuilt(tree, repeat(None))

    def unflatten(self, leaves: Any, /) -> Any:
        return _rebuilt(self._structure, iter(leaves))

    def flatten_up_to(self, tree: Any, /) -> list[Any]:
        return _up_to(self._structure, tree)


class PureHarness:
    """The harness of a function that has no state of the framework's, and no parameters."""

    parameters: Sequence[NamedArray] = ()
    notes: Sequence[str] = ()
    connected = has_cuts = False
    operations = 0
    widenings = 1

    def __init__(self) -> None:
        self.dtypes: set[str] = set()
        self.undifferentiable: set[int] = set()
        self.untracked: set[int] = set()

    def survey(self, function: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        return function([np.array(array) for array in inputs])

    def resolve(self, target: Any) -> None:
        return None

    def bind(self, originals: Sequence[Any], arrays: Sequence[Array]) -> None:
        return None

    def stand_ins(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int, compiled: bool
    ) -> FlatFunction:
        return lambda arrays: program([np.array(array) for array in arrays])


class _NumPyCore:
    name = "numpy"

    def owns(self, leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray | np.generic | float | complex)

    def flatten(self, tree: Any) -> tuple[list[Any], _HostTree]:
        return [leaf for _, leaf in _leaves(tree)], _HostTree(tree)

    def paths(self, tree: Any) -> list[str]:
        return [path for path, _ in _leaves(tree)]

    def spec(self, array: Array) -> Spec:
        return Spec(np.shape(array), np.asarray(array).dtype.name)

    def to_numpy(self, array: Array) -> Any:
        return np.array(array)  # f may return the same buffer each time


class _NumPyCheck:
    core: Core = _NumPyCore()
    conjugates = differentiates_scalars = True
    has_transforms = has_strides = False
    failure: type[Exception] = AssertionError

    def checking(self, call: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def device(self, array: Array) -> None:
        return None

    def from_host(self, values: Any, dtype: str | None = None, like: Array = None) -> Array:
        if like is None or np.shape(like) != np.shape(values):
            return np.asarray(values, dtype)
        array = np.empty_like(like, dtype)
        array[...] = values
        return array

    def split(self, leaf: Array, *, masked: bool = True) -> tuple[Array, Callable[[Array], Any]]:
        if isinstance(leaf, np.ndarray):
            return np.array(leaf), np.array
        return np.array(leaf), lambda values: values[()]  # a scalar stays a scalar

    def copier(self, leaf: Any) -> Callable[[], Any]:
        return lambda: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf

    def dense(self, array: Array) -> Array:
        return np.asarray(array)

    def zeros_like(self, array: Array) -> Array:
        return np.zeros_like(array)

    def harness(self, call: str, reachable: Mapping[str, Any]) -> PureHarness:
        return PureHarness()

    def is_dense(self, array: Array) -> bool:
        return True

    def copy(self, array: Array) -> Array:
        return np.array(array)

    def is_contiguous(self, array: Array) -> bool:
        return True

    def noncontiguous(self, array: Array, *, gaps: bool) -> Array:
        return array

    def is_unsupported(self, error: Exception, *, forward: bool) -> bool:
        return isinstance(error, NotImplementedError)

    def is_escape(self, error: Exception) -> bool:
        return False

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("NumPy cannot differentiate or trace a function")

    vjp = jvp = vmap = without_cotangent = cast_like = with_finite_values = with_finite_gradient = (
        intercept
    ) = _refuse


BACKEND: CheckBackend = _NumPyCheck()
