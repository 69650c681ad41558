"""What `simplify` and `derivative` return: a function that finds a current trace, or runs `f`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from derivant._backends import candidates
from derivant._backends.compiler import outside_compiler
from derivant._backends.core import Backend
from derivant._backends.staging import AssumptionFailedError, Caution
from derivant._ir.differential import IDENTITY, D
from derivant._ir.specs import Array, is_real
from derivant._staging.anew import derivative_anew
from derivant._staging.arguments import TracedArguments, flatten
from derivant._staging.finder import TraceFinder
from derivant._staging.plan import StagingPlan
from derivant._staging.request import StagingRequest
from derivant._staging.tracing import StagedTrace, Staging, unkept_trace
from derivant._util.arguments import function_name
from derivant._util.closures import copied_callable
from derivant._util.errors import BadValueError
from derivant._util.state.reads import CannotKeep
from derivant._util.state.static import reaches_arrays

_UNSTEADY = CannotKeep(
    "a test of values in f has come out in yet another way", "do that test outside f"
)


class Staged:
    """Call it as you would `f`. `plan(*args)` says what is run."""

    def __init__(self, request: StagingRequest) -> None:
        self._request, self._finder = request, TraceFinder(request)
        self._backend: Backend | None = None
        self._broadcasts = request.orders is not None
        self.__wrapped__ = getattr(request.f, "forward", request.f)
        self.__name__ = function_name(request.f)

    @outside_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        last = self._backend
        if last is not None and args and last.owns(args[0]):
            return self._call_in(last, args, kwargs)
        return self._in_some_framework(self._call_in, args, kwargs)

    @outside_compiler
    def plan(self, *args: Any, **kwargs: Any) -> StagingPlan:
        """The operation counts before and after, and the rules that were applied."""
        return self._trace(args, kwargs).plan

    def __repr__(self) -> str:
        plans = [repr(trace.plan) for trace in self._finder.store.traces()]
        return "\n".join(plans) or f"{self._request.call}({self.__name__!r}), not traced yet"

    def __getstate__(self) -> StagingRequest:
        """A copy finds the traces again, if they still stand."""
        return self._request

    def __setstate__(self, request: StagingRequest) -> None:
        Staged.__init__(self, request)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Staged":
        memo[id(self)] = twin = Staged.__new__(Staged)
        f = copied_callable(self._request.f, memo)
        twin.__setstate__(self._request._replace(f=f))
        return twin

    def _state(self) -> dict[str, Any]:
        """What another trace, which calls this function, depends on."""
        return {"": self._request.f, ".orders": self._request.orders}

    def _in_some_framework(self, work: Any, args: Any, kwargs: Any) -> Any:
        possible = candidates((args, kwargs), self._request.call, "args")
        if len(possible) > 1 and self._backend is None:
            roots = self._request.f, args, kwargs
            possible = [x for x in possible if reaches_arrays(x.habits, roots)] or possible
        first: Exception | None = None
        for backend in sorted(possible, key=lambda backend: backend is not self._backend):
            try:
                result = work(backend, args, kwargs, is_sure=len(possible) == 1)
            except Exception as error:  # with no array to go by, each framework is tried
                first = first or error
            else:
                self._backend = backend
                return result
        assert first is not None
        raise first

    def _call_in(self, backend: Backend, args: Any, kwargs: Any, *, is_sure: bool = True) -> Any:
        given = flatten(backend, args, kwargs, broadcasts=self._broadcasts)
        if len(given.points) > 1:
            self._require_broadcast(given.arrays[: len(given.points)])
        if given.staging.is_tracing():
            if not self._broadcasts:
                return self._request.f(*args, **kwargs)
            backend.arrays(given.arrays).reveal(_whole_sizes(given))
        return self._run(given, args, kwargs, Caution.TRUSTING, is_sure)

    def _run(
        self, given: TracedArguments, args: Any, kwargs: Any, caution: Caution, is_sure: bool
    ) -> Any:
        obstacle: CannotKeep | None
        try:
            trace, arrays = self._finder.find(given, args, kwargs, caution, is_sure=is_sure)
            results = trace.guard(arrays, trace.run(*arrays))  # type: ignore[misc]
            if self._broadcasts and given.staging.is_tracing():
                self._note_operator(given, args, kwargs, results)
            return trace.rebuild(results)
        except CannotKeep as caught:
            obstacle = caught.again()
        except AssumptionFailedError as failure:
            obstacle, same_draws = None, failure.same_draws
        if obstacle is None:
            with same_draws():
                if caution is not Caution.SAFE:
                    return self._run(given, args, kwargs, Caution(caution + 1), is_sure)
                result, obstacle = self._plain(given, args, kwargs), _UNSTEADY
        else:
            result = self._plain(given, args, kwargs)
        self._finder.say(obstacle)
        return result

    def _note_operator(
        self, given: TracedArguments, args: Any, kwargs: Any, results: Sequence[Array]
    ) -> None:
        """An enclosing trace needs f's own value, to share a pass between this call and others."""
        powers = Counter[int]()
        for position, order in self._request.orders or ():
            powers[given.points.index(position % len(args))] += order
        points, varied = given.arrays[: len(given.points)], sorted(+powers)
        shape = np.broadcast_shapes(*(tuple(x.shape) for x in points))
        is_batch = len(shape) > 0 and prod(shape) == shape[0]
        if not varied or not is_batch or any(points[i].shape != shape for i in varied):
            return
        finder = TraceFinder(self._request._replace(orders=((given.points[varied[0]], 0),)))
        try:
            trace, arrays = finder.find(given, args, kwargs, Caution.TRUSTING, is_sure=True)
        except CannotKeep:
            return
        if trace.run is None or trace.expression.effects:
            return
        # All the points are variables, so that calls in different ones can share them.
        full = [
            i
            for i, x in enumerate(points)
            if x.shape == shape and is_real(given.backend.spec(x).dtype)
        ]
        anchors = dict(zip(full, given.staging.anchors([points[i] for i in full]), strict=True))
        operator = prod((D(full.index(i)) ** powers[i] for i in varied), start=IDENTITY)
        values = trace.run(*(anchors.get(i, x) for i, x in enumerate(arrays)))
        given.staging.note_operators(
            values, [*anchors.values()], results, [operator] * len(results)
        )

    def _plain(self, given: TracedArguments, args: Any, kwargs: Any) -> Any:
        if not self._broadcasts:
            return self._request.f(*args, **kwargs)
        staging = Staging(self._request, given, args, kwargs)
        try:
            return derivative_anew(staging, self._finder.store.family.anew)
        except CannotKeep as obstacle:
            raise obstacle.error(self._request.call) from None

    def _unkept(
        self, given: TracedArguments, args: Any, kwargs: Any, *, labels: bool
    ) -> tuple[Staging, StagedTrace]:
        staging = Staging(self._request, given, args, kwargs)
        try:
            return staging, unkept_trace(staging, labels=labels)
        except CannotKeep as obstacle:
            raise obstacle.error(self._request.call) from None

    def _trace(self, args: Any, kwargs: Any) -> StagedTrace:
        def find(backend: Backend, args: Any, kwargs: Any, *, is_sure: bool) -> StagedTrace:
            given = flatten(backend, args, kwargs, broadcasts=self._broadcasts)
            try:
                return self._finder.insist(given, args, kwargs)
            except CannotKeep as obstacle:
                why = obstacle.why
            _, trace = self._unkept(given, args, kwargs, labels=False)
            return replace(trace, plan=replace(trace.plan, plain=why))

        return self._in_some_framework(find, args, kwargs)

    def _labelled(self, args: Any, kwargs: Any) -> tuple[Staging, StagedTrace]:
        """A trace for a formula, with its labels kept."""

        def trace(backend: Backend, args: Any, kwargs: Any, *, is_sure: bool) -> Any:
            given = flatten(backend, args, kwargs, broadcasts=self._broadcasts)
            return self._unkept(given, args, kwargs, labels=True)

        return self._in_some_framework(trace, args, kwargs)

    def _require_broadcast(self, arrays: Sequence[Array]) -> None:
        shapes = [tuple(x.shape) for x in arrays]
        try:
            if len(set(shapes)) > 1:
                np.broadcast_shapes(*shapes)
        except ValueError:
            problem = f"arguments of shapes {', '.join(map(str, shapes))} do not broadcast"
            fix = "put an array that f takes whole in a tuple or dict, or close over it."
            raise BadValueError._at(self._request.call, problem, fix) from None


def _whole_sizes(given: TracedArguments) -> tuple[int, ...]:
    """Of the arrays that `f` is given whole."""
    return tuple(size for x in given.arrays[len(given.points) :] for size in x.shape)
