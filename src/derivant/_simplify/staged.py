"""Functions that are traced once for each signature: what `simplify` and `derivative` return."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from derivant._backends import candidates, dialect, owners
from derivant._backends.dialect import Dialect, Flat
from derivant._backends.protocol import Backend
from derivant._calls import argument_names, argument_position
from derivant._errors import BadTypeError, BadValueError, DerivantError
from derivant._graph.specs import Array, is_inexact, is_real
from derivant._graph.terms import Expression
from derivant._reach import reachable
from derivant._simplify.orders import differentiate
from derivant._simplify.pipeline import Simplifier
from derivant._simplify.plan import Plan
from derivant._simplify.rules import DROP, RULES
from derivant._source import raised_at

_MOST_TRACES = 64


class _Given(NamedTuple):
    """The arguments of one call. Arrays that are broadcast come first."""

    backend: Backend
    arrays: list[Array]
    points: tuple[int, ...]
    """The positions of the arguments that are broadcast."""
    tree: Any
    static: tuple[Any, ...]
    """The other leaves, with `_TRACED` for each array."""


class _Traced:
    pass


_TRACED = _Traced()


@dataclass
class Staging:
    expression: Expression
    plan: Plan
    names: list[str]
    """Of the inputs."""
    paths: list[str]
    """Of the outputs."""
    rebuild: Callable[[Sequence[Array]], Any]
    constants: dict[int, str]
    run: Flat | None = None


class Staged:
    """Call it as you would `f`. `plan(*args)` says what is run."""

    def __init__(
        self,
        call: str,
        f: Callable[..., Any],
        orders: Sequence[tuple[int, int]] | None,
        *,
        exact: bool,
        native: bool,
    ) -> None:
        """`orders` pairs argument positions with orders. It is `None` for `simplify`."""
        self._call, self._f, self._orders, self._exact, self._native = (
            call,
            f,
            orders,
            exact,
            native,
        )
        self._cache: dict[Hashable, Staging] = {}
        self._backend: Backend | None = None
        self.__wrapped__ = getattr(f, "forward", f)
        self.__name__ = str(getattr(getattr(f, "func", f), "__name__", type(f).__name__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, staging = self._staged(args, kwargs)
        if staging.run is None:
            staging.run = self._compiled(given, staging.expression)
        if len(given.points) > 1:
            self._require_broadcast(given.arrays[: len(given.points)])
        return staging.rebuild(staging.run(*given.arrays))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The operation counts before and after, and the rules that were applied."""
        return self._staged(args, kwargs)[1].plan

    def __repr__(self) -> str:
        plans = [repr(staging.plan) for staging in self._cache.values()]
        return "\n".join(plans) or f"{self._call}({self.__name__!r}), not traced yet"

    def _staged(self, args: Any, kwargs: Any) -> tuple[_Given, Staging]:
        first: Exception | None = None
        for backend in self._backends(args, kwargs):
            try:
                given = self._flatten(backend, args, kwargs)
                key = self._key(given)
                staging = self._cache.get(key)
                if staging is None or not staging.expression.is_current():
                    staging = self._stage(given, args, kwargs, labels=False)
                    if len(self._cache) >= _MOST_TRACES:
                        self._cache.pop(next(iter(self._cache)), None)
                    self._cache[key], self._backend = staging, backend
                return given, staging
            except Exception as error:  # with no array to go by, each framework is tried
                first = first or error
        assert first is not None
        raise first

    def _backends(self, args: Any, kwargs: Any) -> Sequence[Backend]:
        last = self._backend
        if last is not None and args and last.owns(args[0]):
            return (last,)
        found = candidates((args, kwargs), self._call, "args")
        return sorted(found, key=lambda backend: backend is not last)

    def _flatten(self, backend: Backend, args: Any, kwargs: Any) -> _Given:
        speak, owns = dialect(backend.name), backend.owns
        if not kwargs and all(map(owns, args)):
            points = () if self._orders is None else tuple(range(len(args)))
            return _Given(backend, list(args), points, None, ())
        points, arrays = (), []
        if self._orders is not None:
            points = tuple(i for i, x in enumerate(args) if owns(x) or _is_number(x))
            arrays = speak.points([args[i] for i in points])
        rest = [x for i, x in enumerate(args) if i not in points]
        leaves, tree = backend.flatten((rest, kwargs))
        arrays += filter(speak.is_array, leaves)
        static = tuple(_TRACED if speak.is_array(leaf) else leaf for leaf in leaves)
        return _Given(backend, arrays, points, tree, static)

    def _key(self, given: _Given) -> Hashable:
        speak, count = dialect(given.backend.name), len(given.points)
        if given.tree is None:
            return speak.signature(given.arrays, shapes=not count)
        arrays = given.arrays
        signatures = speak.signature(arrays[:count], shapes=False), speak.signature(arrays[count:])
        static = tuple((type(x), repr(x) if isinstance(x, float) else x) for x in given.static)
        try:
            hash(static)
        except TypeError as error:
            problem = f"an argument is neither an array nor hashable ({error})"
            raise BadTypeError._at(
                self._call, problem, "make it an array, or close over it."
            ) from None
        key: Any = signatures, given.points, given.tree, static
        return key

    def _require_broadcast(self, arrays: Sequence[Array]) -> None:
        shapes = [tuple(x.shape) for x in arrays]
        try:
            if len(set(shapes)) > 1:
                np.broadcast_shapes(*shapes)
        except ValueError:
            problem = f"arguments of shapes {', '.join(map(str, shapes))} do not broadcast"
            fix = "put an array that f takes whole in a tuple or dict, or close over it."
            raise BadValueError._at(self._call, problem, fix) from None

    def _compiled(self, given: _Given, expression: Expression) -> Flat:
        speak = dialect(given.backend.name)
        if self._orders is None:
            return speak.compiled(expression, given.arrays, native=self._native)
        count = len(given.points)
        return speak.pointwise(expression, given.arrays, count, self._call, native=self._native)

    def _formula_of(self, args: Any, kwargs: Any) -> Staging:
        """Staged again, with labels kept."""
        return self._stage(self._staged(args, kwargs)[0], args, kwargs, labels=True)

    def _stage(self, given: _Given, args: Any, kwargs: Any, *, labels: bool) -> Staging:
        backend, speak, count = given.backend, dialect(given.backend.name), len(given.points)
        names = argument_names(self._f, len(args))
        orders = self._orders and [(self._input(given, n, names), k) for n, k in self._orders]
        like = [*map(speak.first, given.arrays[:count]), *given.arrays[count:]]
        results = _Results(backend, speak, self._call, floating=orders is not None)

        def flat(*arrays: Array) -> list[Array]:
            given_args, given_kwargs = _unflatten(given, arrays, len(args))
            return results.arrays(self._f(*given_args, **given_kwargs))

        reached = reachable({"f": self._f, **dict(zip(names, args, strict=True)), **kwargs})
        try:
            traced = speak.trace(flat, like, self._call, reached, smooth=orders is not None)
        except Exception as error:
            if orders is None or isinstance(error, DerivantError):
                raise
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise BadTypeError._at(
                self._call,
                f"f cannot take scalars: at {raised_at(error)} it raised {reason}",
                "write f for one point, as in lambda x, t: net(stack([x, t])).",
            ) from error
        simplifier, route = Simplifier(speak, like, self._exact, labels), ""
        if orders is None:
            simple = simplifier(traced)
        else:
            simple, simplifier, route = differentiate(traced, orders, simplifier, self._call)
        if not labels:
            simple = simplifier.precomputed(simple)
        plan = self._plan(traced, simple, simplifier, route)
        inputs = [names[i] for i in given.points] + list(_names(given, names, args, kwargs))
        closed_over = _named(backend, reachable({"f": self._f})) if labels else ()
        constants = {id(value): name for name, value in reversed(list(closed_over))}
        simple = replace(simple, is_current=traced.is_current)
        return Staging(simple, plan, inputs, results.paths, results.rebuild, constants)

    def _input(self, given: _Given, wrt: int, names: Sequence[str]) -> int:
        position = argument_position(self._call, "wrt", wrt, len(names))
        if position not in given.points:
            problem = f"{names[position]} is neither a number nor an array"
            raise BadTypeError._at(self._call, problem, "set wrt to the position of a scalar.")
        index = given.points.index(position)
        if not is_real(dtype := dialect(given.backend.name).spec(given.arrays[index]).dtype):
            problem = f"{names[position]} is {dtype}"
            raise BadTypeError._at(self._call, problem, "pass real floating-point numbers.")
        return index

    def _plan(self, traced: Expression, simple: Expression, by: Simplifier, route: str) -> Plan:
        used = by.used.copy()
        used[DROP] += 0 if route else traced.written - traced.operations
        rules = [rule for rule in RULES if used[rule] > 0]
        rounding = frozenset(rule.name for rule in rules if not rule.exact)
        specs = [str(x.spec) for x in traced.inputs]
        title = f"{self.__name__}({', '.join(specs[:4] + ['…'] * (len(specs) > 4))})"
        counts = {rule.name: used[rule] for rule in rules}
        exact, finished = not rounding and not route, by.work.left >= 0
        return Plan(
            traced.written, simple.operations, route, counts, exact, finished, title, rounding
        )


def _is_number(x: Any) -> bool:
    return isinstance(x, Number | np.ndarray) and not isinstance(x, bool)


def _unflatten(given: _Given, arrays: Sequence[Array], count: int) -> tuple[Any, Any]:
    if given.tree is None:
        return arrays, {}
    points, others = iter(arrays), iter(arrays[len(given.points) :])
    rest, kwargs = given.tree.unflatten([next(others) if x is _TRACED else x for x in given.static])
    remaining = iter(rest)
    return [next(points if i in given.points else remaining) for i in range(count)], kwargs


def _names(given: _Given, names: Sequence[str], args: Any, kwargs: Any) -> Iterator[str]:
    """Of the arrays that are not broadcast, in their order."""
    backend, speak = given.backend, dialect(given.backend.name)
    rest = [(names[i], x) for i, x in enumerate(args) if i not in given.points]
    keys = backend.flatten({key: key for key in kwargs})[0]
    for name, tree in (*rest, *((key, kwargs[key]) for key in keys)):
        for leaf, path in zip(backend.flatten(tree)[0], backend.paths(tree), strict=True):
            if speak.is_array(leaf):
                yield name + path


def _named(backend: Backend, reached: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in reached.items():
        if backend.owns(value) or isinstance(value, np.ndarray):
            yield name, value
        elif callable(parameters := getattr(type(value), "named_parameters", None)):
            yield from parameters(value, "" if name == "f" else name)


class _Results:
    """What `f` returned. Anything that is no array is given back as it was."""

    def __init__(self, backend: Backend, speak: Dialect, call: str, *, floating: bool) -> None:
        self._backend, self._speak, self._call, self._floating = backend, speak, call, floating

    def arrays(self, result: Any) -> list[Array]:
        backend, speak = self._backend, self._speak
        leaves, self._tree = backend.flatten(result)
        if any(other is not backend for other in owners(result)):
            raise BadTypeError._at(self._call, "f returns arrays of another framework", "use one.")
        if self._floating:
            leaves = [speak.points([y])[0] if _is_number(y) else y for y in leaves]
            if not leaves or not all(
                backend.owns(y) and is_inexact(speak.spec(y).dtype) for y in leaves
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

    def rebuild(self, arrays: Sequence[Array]) -> Any:
        if self._single:
            return arrays[0]
        given = iter(arrays)
        return self._tree.unflatten([next(given) if y is _TRACED else y for y in self._static])
