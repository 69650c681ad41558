"""Making one trace of a function: watching it, differentiating it, and simplifying it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from derivant._backends.staging import Caution, Flat, Guard, TraceOptions, unguarded
from derivant._ir.specs import Array, is_real
from derivant._ir.terms import Expression
from derivant._staging.arguments import TracedArguments, TracedResults, input_names, unflatten
from derivant._staging.orders import differentiate
from derivant._staging.pipeline import Simplifier
from derivant._staging.plan import StagingPlan, plan_of, routes_noted
from derivant._staging.recognition import Recogniser
from derivant._staging.request import StagingRequest
from derivant._util.arguments import argument_names, argument_position, function_name
from derivant._util.errors import BadTypeError, DerivantError
from derivant._util.reachable import reachable
from derivant._util.source import raised_at
from derivant._util.state.snapshot import StateSnapshot
from derivant._util.state.watch import Watch, listening
from derivant._util.text import described


@dataclass
class StagedTrace:
    expression: Expression
    """Its inputs are the arrays of the arguments, and then those of the state."""
    plan: StagingPlan
    rebuild: Callable[[Sequence[Array]], Any]
    guard: Guard
    run: Flat | None = None


class Staging:
    """One call's arguments, and the steps by which `f` becomes an expression of them."""

    def __init__(
        self, request: StagingRequest, given: TracedArguments, args: Any, kwargs: Any
    ) -> None:
        self.request, self.given, self._args, self._kwargs = request, given, args, kwargs
        self.backend, self.staging = given.backend, given.staging
        self._names, count = argument_names(request.f, len(args)), len(given.points)
        self.orders = request.orders and [(self._input(n), k) for n, k in request.orders]
        self.like = [*map(self.staging.first, given.arrays[:count]), *given.arrays[count:]]
        self.results = TracedResults(
            self.backend, self.staging, request.call, floating=self.orders is not None
        )
        named = dict(zip(self._names, args, strict=True))
        self.options = TraceOptions(
            reachable({"f": request.f, **named, **kwargs}),
            smooth=self.orders is not None,
            notes_requests=request.call == "dv.simplify" and not request.exact,
            in_transform=self.staging.in_transform(),
        )

    @property
    def input_names(self) -> list[str]:
        given, names = self.given, self._names
        inputs = [names[i] for i in given.points]
        inputs += input_names(given, names, self._args, self._kwargs, traced=True)
        return ["x"] if inputs == ["args[0]"] else inputs

    def _input(self, wrt: int) -> int:
        call, given, names = self.request.call, self.given, self._names
        position = argument_position(call, "wrt", wrt, len(names))
        if position not in given.points:
            problem = f"{names[position]} is neither a number nor an array"
            raise BadTypeError._at(call, problem, "set wrt to the position of a scalar.")
        index = given.points.index(position)
        if not is_real(dtype := given.backend.spec(given.arrays[index]).dtype):
            problem = f"{names[position]} is {dtype}"
            raise BadTypeError._at(call, problem, "pass real floating-point numbers.")
        return index

    def plain(self, *arrays: Array) -> list[Array]:
        """`f` on flat arrays, with all its effects."""
        args, kwargs = unflatten(self.given, arrays, len(self._args))
        return self.results.arrays(self.request.f(*args, **kwargs))

    def watch(self) -> Watch:
        tree = self.given.tree
        anchors = [] if tree is None else self.staging.static_parts(tree)
        return Watch(self.backend.habits, [self.request.f, *self.given.static], anchors)

    def undone(self, watch: Watch, *, stops: bool) -> Flat:
        """`f` on flat arrays, without its effects."""

        def run(*arrays: Array) -> list[Array]:
            args, kwargs = unflatten(self.given, arrays, len(self._args))
            containers = () if self.given.tree is None else (args, kwargs)
            with watch.trial_run(containers, stops=stops):
                result = self.request.f(*args, **kwargs)
            return self.results.arrays(result)

        return run

    def traced(self, function: Flat) -> Expression:
        try:
            with routes_noted() as self._routes:
                return self.staging.trace(function, self.like, self.request.call, self.options)
        except Exception as error:  # f is the user's code
            if self.orders is None or isinstance(error, DerivantError):
                raise
            raise self.cannot_take_scalars(error) from error

    def cannot_take_scalars(self, error: Exception) -> BadTypeError:
        where = f"at {line} " if (line := raised_at(error)) else ""
        return BadTypeError._at(
            self.request.call,
            f"f cannot take scalars: {where}it raised {described(error)}",
            "write f for one point, as in lambda x, t: net(stack([x, t])). For a network that "
            "takes an (N, d) array, use dv.partials(net, x, [dv.D(0)], batched=True).",
        )

    def simplified(
        self, traced: Expression, function: Flat, *, labels: bool = False
    ) -> tuple[Expression, StagedTrace]:
        """The simple expression, and a trace of it with its constant parts computed."""
        call, staging = self.request.call, self.staging
        simplifier, route = Simplifier(staging, self.like, self.request.exact, labels), ""
        guard: Guard = unguarded
        xp, found = self.backend.arrays(self.given.arrays), self._routes
        if self.orders is None:
            recogniser = Recogniser(self.backend, staging, xp, self.like, call)
            simple = simplifier(recogniser(traced))
            found = [*found, *recogniser.notes]
        else:
            guard = staging.guard(function, traced, self.like, self.orders, call, self.options)
            # A custom rule is the user's code too, and runs only now.
            has_rules = any(x.op == "call" and x.attr.custom for x in traced.terms)
            with listening() if has_rules and self.options.watch else nullcontext():
                simple, simplifier, route = differentiate(traced, self.orders, simplifier, xp, call)
        final = simple if labels else simplifier.precomputed(simple)
        plan = plan_of(function_name(self.request.f), traced, final, simplifier, route, found)
        return simple, StagedTrace(final, plan, self.results.rebuild, guard)

    def with_state(self, expression: Expression, state: Sequence[Array]) -> Expression:
        held = list(map(self.options.held_for, state))
        return expression.with_arrays(held, list(map(self.backend.spec, state)))

    def compiled(self, expression: Expression, arrays: Sequence[Array], *, native: bool) -> Flat:
        if self.orders is None:
            return self.staging.compiled(expression, arrays, native=native)
        count = len(self.given.points)
        return self.staging.pointwise(expression, arrays, count, self.request.call, native=native)


@dataclass
class WatchedTrace:
    trace: StagedTrace
    simple: Expression
    """With no part computed in advance, since a part may depend on a size."""
    snapshot: StateSnapshot
    watch: Watch
    reads_modes: bool
    result_key: Hashable


def watched_trace(
    staging: Staging, caution: Caution, sizes: Any, *, mirrors_modes: bool
) -> WatchedTrace:
    """Raises `CannotKeep` if no trace can stand for `f`."""
    watch, backend = staging.watch(), staging.staging
    staging.options = replace(
        staging.options, watch=watch, caution=caution, sizes=sizes, mirrors_modes=mirrors_modes
    )
    function = staging.undone(watch, stops=True)
    with watch.active():
        traced = staging.traced(function)
        reads_modes = staging.orders is None and not backend.mode_names.isdisjoint(watch.names)
        if reads_modes != mirrors_modes and backend.modes(staging.like) is not None:
            raise ModesMisjudged
        simple, trace = staging.simplified(traced, function)
    if watch.obstacle:
        raise watch.obstacle
    snapshot = watch.snapshot()
    state = snapshot.arrays()
    trace.expression = staging.with_state(trace.expression, state)
    simple = staging.with_state(simple, state)
    return WatchedTrace(trace, simple, snapshot, watch, reads_modes, staging.results.key)


class ModesMisjudged(Exception):
    """`f` is traced in the modes of the call, such as grad mode, only if it asks for them."""


def unkept_trace(staging: Staging, *, labels: bool) -> StagedTrace:
    """Of one run of `f`, whatever that reads or changes."""
    watch = staging.watch()
    function = staging.undone(watch, stops=False)
    with watch.active():
        return staging.simplified(staging.traced(function), function, labels=labels)[1]
