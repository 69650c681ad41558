"""The arguments and results of a traced function, as flat lists of arrays."""

from collections.abc import Iterator, Sequence
from itertools import compress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from derivant._backends import for_staging, owners
from derivant._backends.core import Backend
from derivant._backends.staging import StagingBackend
from derivant._ir.specs import Array, is_inexact
from derivant._util.errors import BadTypeError
from derivant._util.state.values import as_token


class TracedArguments(NamedTuple):
    """The arguments of one call. Arrays that are broadcast come first."""

    backend: Backend
    staging: StagingBackend
    arrays: Sequence[Array]
    points: tuple[int, ...]
    """The positions of the arguments that are broadcast."""
    tree: Any
    static: Sequence[Any]
    """The leaves that are not arrays. They are part of the state of `f`."""
    is_traced: Sequence[bool]
    """For each leaf of `tree`."""
    structure: Any
    """All but the arrays and `static`."""


_TRACED = object()


def flatten(backend: Backend, args: Any, kwargs: Any, *, broadcasts: bool) -> TracedArguments:
    staging, owns = for_staging(backend.name), backend.owns
    if not kwargs and all(map(owns, args)):
        points = tuple(range(len(args))) if broadcasts else ()
        return TracedArguments(backend, staging, args, points, None, (), (), (backend, len(args)))
    points, arrays = (), []
    if broadcasts:
        points = tuple(i for i, x in enumerate(args) if owns(x) or _is_number(x))
        arrays = staging.points([args[i] for i in points])
    rest = [x for i, x in enumerate(args) if i not in points]
    leaves, tree = staging.flatten((rest, kwargs))
    is_traced = tuple(map(staging.is_array, leaves))
    arrays += compress(leaves, is_traced)
    static = [leaf for leaf, traced in zip(leaves, is_traced, strict=True) if not traced]
    structure = backend, points, tree, is_traced
    return TracedArguments(backend, staging, arrays, points, tree, static, is_traced, structure)


def _is_number(x: Any) -> bool:
    return isinstance(x, Number | np.ndarray) and not isinstance(x, bool)


def unflatten(given: TracedArguments, arrays: Sequence[Array], count: int) -> tuple[Any, Any]:
    if given.tree is None:
        return arrays, {}
    points, others = iter(arrays), iter(arrays[len(given.points) :])
    static = iter(given.static)
    rest, kwargs = given.tree.unflatten([next(others if x else static) for x in given.is_traced])
    remaining = iter(rest)
    return [next(points if i in given.points else remaining) for i in range(count)], kwargs


def input_names(
    given: TracedArguments, names: Sequence[str], args: Any, kwargs: Any, *, traced: bool
) -> Iterator[str]:
    """Of the arrays that are not broadcast, in their order; or else of the other leaves."""
    backend, staging = given.backend, given.staging
    rest = [(names[i], x) for i, x in enumerate(args) if i not in given.points]
    keys = backend.flatten({key: key for key in kwargs})[0]
    for name, tree in (*rest, *((key, kwargs[key]) for key in keys)):
        for leaf, path in zip(backend.flatten(tree)[0], backend.paths(tree), strict=True):
            if staging.is_array(leaf) == traced:
                yield name + path


def named_arrays(backend: Backend, reached: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in reached.items():
        if backend.owns(value) or isinstance(value, np.ndarray):
            yield name, value
        elif callable(parameters := getattr(type(value), "named_parameters", None)):
            yield from parameters(value, "" if name == "f" else name)


class TracedResults:
    """What `f` returned. Anything that is no array is given back as it was."""

    def __init__(
        self, backend: Backend, staging: StagingBackend, call: str, *, floating: bool
    ) -> None:
        self._backend, self._staging, self._call, self._floating = backend, staging, call, floating

    def arrays(self, result: Any) -> list[Array]:
        backend, staging = self._backend, self._staging
        leaves, self._tree = staging.flatten(result)
        if any(other is not backend for other in owners(result)):
            raise BadTypeError._at(self._call, "f returns arrays of another framework", "use one.")
        if self._floating:
            leaves = [staging.points([y])[0] if _is_number(y) else y for y in leaves]
            if not leaves or not all(
                backend.owns(y) and is_inexact(backend.spec(y).dtype) for y in leaves
            ):
                problem = "f returns something other than floating arrays"
                raise BadTypeError._at(
                    self._call, problem, "return only what is to be differentiated."
                )
        for leaf in leaves:
            if not backend.owns(leaf) and not isinstance(leaf, Number | str | np.ndarray | None):
                problem = f"f returns a {type(leaf).__name__}, which may hide arrays"
                raise BadTypeError._at(self._call, problem, "return arrays, or pytrees of them.")
        self._static = [_TRACED if backend.owns(y) else y for y in leaves]
        self._single = backend.owns(result)
        self.paths = [
            p for p, y in zip(backend.paths(result), leaves, strict=True) if backend.owns(y)
        ]
        return list(filter(backend.owns, leaves))

    @property
    def key(self) -> Any:
        """Equal for results that differ only in their arrays."""
        return self._tree, tuple(map(as_token, self._static))

    def rebuild(self, arrays: Sequence[Array]) -> Any:
        if self._single:
            return arrays[0]
        given = iter(arrays)
        static = (y.copy() if isinstance(y, np.ndarray) else y for y in self._static)
        return self._tree.unflatten([next(given) if y is _TRACED else y for y in static])
