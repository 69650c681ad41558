"""Functions that are traced once for each signature: what `simplify` and `derivative` return."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from derivant._backends import candidates, for_staging
from derivant._backends.core import Backend
from derivant._backends.staging import Flat, Guard, unguarded
from derivant._ir.specs import Array, is_real
from derivant._ir.terms import Expression
from derivant._staging.arguments import (
    TracedArguments,
    TracedResults,
    flatten,
    input_names,
    named_arrays,
    signature,
    unflatten,
)
from derivant._staging.orders import differentiate
from derivant._staging.pipeline import Simplifier
from derivant._staging.plan import StagingPlan
from derivant._symbolic.rewrites import DROP, RULES
from derivant._util.arguments import argument_names, argument_position, function_name
from derivant._util.cache import BoundedCache
from derivant._util.errors import BadTypeError, BadValueError, DerivantError
from derivant._util.reachable import reachable
from derivant._util.source import raised_at
from derivant._util.text import described

_MOST_TRACES = 64


@dataclass
class StagedTrace:
    expression: Expression
    plan: StagingPlan
    names: list[str]
    """Of the inputs."""
    paths: list[str]
    """Of the outputs."""
    rebuild: Callable[[Sequence[Array]], Any]
    constants: dict[int, str]
    guard: Guard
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
        self._call, self._f, self._orders = call, f, orders
        self._exact, self._native = exact, native
        self._cache = BoundedCache[Hashable, StagedTrace](_MOST_TRACES)
        self._backend: Backend | None = None
        self.__wrapped__ = getattr(f, "forward", f)
        self.__name__ = function_name(f)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, trace = self._staged(args, kwargs)
        if trace.run is None:
            trace.run = self._compiled(given, trace.expression)
        if len(given.points) > 1:
            self._require_broadcast(given.arrays[: len(given.points)])
        return trace.rebuild(trace.guard(given.arrays, trace.run(*given.arrays)))

    def plan(self, *args: Any, **kwargs: Any) -> StagingPlan:
        """The operation counts before and after, and the rules that were applied."""
        return self._staged(args, kwargs)[1].plan

    def __repr__(self) -> str:
        plans = [repr(trace.plan) for trace in self._cache.values()]
        return "\n".join(plans) or f"{self._call}({self.__name__!r}), not traced yet"

    def _staged(self, args: Any, kwargs: Any) -> tuple[TracedArguments, StagedTrace]:
        first: Exception | None = None
        for backend in self._backends(args, kwargs):
            try:
                given = flatten(backend, args, kwargs, broadcasts=self._orders is not None)
                key = signature(given, self._call)
                trace = self._cache.get(key)
                if trace is None or not trace.expression.is_current():
                    trace = self._stage(given, args, kwargs, labels=False)
                    self._cache.put(key, trace)
                    self._backend = backend
                return given, trace
            except Exception as error:  # with no array to go by, each framework is tried
                first = first or error
        assert first is not None
        raise first

    def _backends(self, args: Any, kwargs: Any) -> Sequence[Backend]:
        last = self._backend
        if last is not None and args and last.owns(args[0]):
            return (last,)
        possible = candidates((args, kwargs), self._call, "args")
        return sorted(possible, key=lambda backend: backend is not last)

    def _require_broadcast(self, arrays: Sequence[Array]) -> None:
        shapes = [tuple(x.shape) for x in arrays]
        try:
            if len(set(shapes)) > 1:
                np.broadcast_shapes(*shapes)
        except ValueError:
            problem = f"arguments of shapes {', '.join(map(str, shapes))} do not broadcast"
            fix = "put an array that f takes whole in a tuple or dict, or close over it."
            raise BadValueError._at(self._call, problem, fix) from None

    def _compiled(self, given: TracedArguments, expression: Expression) -> Flat:
        staging = for_staging(given.backend.name)
        if self._orders is None:
            return staging.compiled(expression, given.arrays, native=self._native)
        count = len(given.points)
        return staging.pointwise(expression, given.arrays, count, self._call, native=self._native)

    def _formula_of(self, args: Any, kwargs: Any) -> StagedTrace:
        """Staged again, with labels kept."""
        return self._stage(self._staged(args, kwargs)[0], args, kwargs, labels=True)

    def _stage(
        self, given: TracedArguments, args: Any, kwargs: Any, *, labels: bool
    ) -> StagedTrace:
        backend, staging, count = given.backend, for_staging(given.backend.name), len(given.points)
        names = argument_names(self._f, len(args))
        orders = self._orders and [(self._input(given, n, names), k) for n, k in self._orders]
        like = [*map(staging.first, given.arrays[:count]), *given.arrays[count:]]
        results = TracedResults(backend, staging, self._call, floating=orders is not None)

        def flat(*arrays: Array) -> list[Array]:
            given_args, given_kwargs = unflatten(given, arrays, len(args))
            return results.arrays(self._f(*given_args, **given_kwargs))

        reached = reachable({"f": self._f, **dict(zip(names, args, strict=True)), **kwargs})
        try:
            traced = staging.trace(flat, like, self._call, reached, smooth=orders is not None)
        except Exception as error:  # f is the user's code
            if orders is None or isinstance(error, DerivantError):
                raise
            where = f"at {line} " if (line := raised_at(error)) else ""
            raise BadTypeError._at(
                self._call,
                f"f cannot take scalars: {where}it raised {described(error)}",
                "write f for one point, as in lambda x, t: net(stack([x, t])).",
            ) from error
        simplifier, route = Simplifier(staging, like, self._exact, labels), ""
        guard: Guard = unguarded
        if orders is None:
            simple = simplifier(traced)
        else:
            guard = staging.guard(flat, traced, like, orders, self._call, reached)
            simple, simplifier, route = differentiate(traced, orders, simplifier, self._call)
        if not labels:
            simple = simplifier.precomputed(simple)
        plan = self._plan(traced, simple, simplifier, route)
        inputs = [names[i] for i in given.points] + list(input_names(given, names, args, kwargs))
        closed_over = named_arrays(backend, reachable({"f": self._f})) if labels else ()
        inputs = ["x"] if inputs == ["args[0]"] else inputs
        constants = {id(value): name for name, value in reversed(list(closed_over))}
        simple = replace(simple, is_current=traced.is_current)
        return StagedTrace(simple, plan, inputs, results.paths, results.rebuild, constants, guard)

    def _input(self, given: TracedArguments, wrt: int, names: Sequence[str]) -> int:
        position = argument_position(self._call, "wrt", wrt, len(names))
        if position not in given.points:
            problem = f"{names[position]} is neither a number nor an array"
            raise BadTypeError._at(self._call, problem, "set wrt to the position of a scalar.")
        index = given.points.index(position)
        if not is_real(dtype := given.backend.spec(given.arrays[index]).dtype):
            problem = f"{names[position]} is {dtype}"
            raise BadTypeError._at(self._call, problem, "pass real floating-point numbers.")
        return index

    def _plan(
        self, traced: Expression, simple: Expression, by: Simplifier, route: str
    ) -> StagingPlan:
        used = by.used.copy()
        if not route:
            used[DROP] += traced.dead
        rules = [rule for rule in RULES if used[rule] > 0]
        rounding = frozenset(rule.name for rule in rules if not rule.exact)
        specs = [str(x.spec) for x in traced.inputs]
        title = f"{self.__name__}({', '.join([*specs[:4], '…'] if len(specs) > 4 else specs)})"
        counts = {rule.name: used[rule] for rule in rules}
        exact, finished = not rounding and not route, by.work.left >= 0
        return StagingPlan(
            traced.written, simple.operations, route, counts, exact, finished, title, rounding
        )
