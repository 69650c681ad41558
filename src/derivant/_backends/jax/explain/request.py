"""Tracing `f`, its gradient or its step, as a function of a flat list of arrays."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.explain import (
    ExplainRequest,
    loss_in,
)
from derivant._backends.jax.core import internals, markers, nnx, selftest
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.values import NEEDS_VALUES
from derivant._backends.jax.explain import modules, step
from derivant._backends.jax.explain.arguments import FlatArguments, arrays_in, spec_or_none
from derivant._backends.jax.explain.eager import record_eagerly
from derivant._backends.jax.explain.step import Caller
from derivant._backends.jax.explain.tags import Tagger
from derivant._backends.jax.explain.unfold import Unfolding
from derivant._ir.execution import Execution, Phase, Value
from derivant._ir.specs import Array
from derivant._util.errors import BadTypeError
from derivant._util.source import is_users, raised_at
from derivant._util.state.code import names_in
from derivant._util.state.reads import CannotKeep
from derivant._util.state.values import is_mutable
from derivant._util.state.watch import Watch
from derivant._util.text import printable

_FlatProgram = Callable[..., list[Array]]
"""Takes a `Caller` and then the arrays, as `FlatRequest.forward` does."""


def plainly(function: Callable[[], Any]) -> Any:
    return function()


def _may_store(value: Any) -> bool:
    """Whether it is a model that is updated in place, or a function that assigns outside itself."""
    if inspect.isfunction(value) and is_users(value.__code__.co_filename):
        return bool(names_in(value.__code__).assigned)
    return nnx.is_model(value)


class Recorded(NamedTuple):
    execution: Execution
    results: list[Value | None]
    """`None` is a literal number."""
    inputs: list[Value]
    tagger: Tagger
    donated: list[Value]


class FlatRequest:
    """A request, as functions of a flat list of arrays."""

    def __init__(self, request: ExplainRequest, *, guarded: bool = False) -> None:
        """If `guarded`, what `f` changes in Python is undone. A step may store tracers there."""
        if request.targets:
            problem = f"wrt holds a {type(request.targets[0]).__name__}"
            raise BadTypeError._at(request.call, problem, "in JAX, give argument positions.")
        for interface in selftest.JAXPRS, selftest.LISTENING, selftest.TRANSFORMS:
            interface.require(request.call)
        self.request, self.arguments = request, FlatArguments(request)
        self.reads_values = False
        """Whether Python reads a value, so that f cannot be traced or compiled."""
        self.returns_loss = False
        """Whether the latest run of `step` did. The loss is then its first result."""
        self.aux_count = 0
        """How many arrays `f` gave beside its loss, in the latest `forward_and_backward`."""
        self._guarded = (
            guarded
            or any(map(_may_store, request.reachable.values()))
            or any(is_mutable(x) and not callable(x) for x in self.arguments.objects)
        )
        self._watch: Watch | None = None
        """That of the run in progress."""
        self.obstacle = ""
        """Why what `f` changes could not be put back, if it could not."""

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Each run has its own watch. A report compiles late, when training may have gone on."""
        roots = [self.request.f, *self.arguments.objects]
        with ExitStack() as stack:
            try:
                watch = Watch(CORE.habits, roots) if self._guarded else None
            except CannotKeep as obstacle:
                watch, self.obstacle = None, obstacle.why
            if watch is not None:
                stack.enter_context(watch.active())
                stack.enter_context(watch.trial_run(stops=False))
            stack.callback(setattr, self, "_watch", None)
            self._watch = watch
            yield
            if watch is not None and watch.obstacle is not None:
                self.obstacle = watch.obstacle.why

    def _apply(self, arrays: Sequence[Array]) -> Any:
        return self._call(self.arguments.rebuilt(arrays))

    def _call(self, args: Sequence[Any]) -> Any:
        """If it will be undone, `f` may update an NNX model that it closes over."""
        request = self.request
        reached = request.reachable.values()
        with ExitStack() as stack:
            if self._watch is not None:
                stack.enter_context(nnx.adopting_models())
            # An earlier trace has no scopes of modules. But retracing changes what a seed gives.
            if any(map(nnx.is_model, reached)) and not (request.values or self.reads_values):
                selftest.STEPS.require(request.call)
                stack.enter_context(internals.retracing())
            return modules.call_with_scopes(partial(request.apply, args), reached)

    def forward(self, call: Caller, *arrays: Array) -> list[Array]:
        with self._undone():
            return arrays_in(call(partial(self._apply, arrays)))

    def forward_and_backward(self, call: Caller, *arrays: Array) -> list[Array]:
        """The loss, the gradients, the other results of `f`, and what the pullback holds."""
        differentiated = self.arguments.differentiated

        def loss_and_aux(primals: Sequence[Array]) -> tuple[Array, list[Array]]:
            given = dict(zip(differentiated, primals, strict=True))
            result = self._apply([given.get(i, x) for i, x in enumerate(arrays)])
            loss = self.request.require_loss(result, spec_or_none)
            return loss, [y for y in arrays_in(result) if y is not loss]

        with self._undone():
            value, pullback, aux = jax.vjp(
                lambda primals: call(partial(loss_and_aux, primals)),
                [arrays[i] for i in differentiated],
                has_aux=True,
            )
        with jax.named_scope(markers.BACKWARD):
            (gradients,) = pullback(_seed(value))
        self.aux_count = len(aux)
        return [value, *gradients, *aux, *jax.tree.leaves(pullback)]

    def value_and_gradient(self, call: Caller, *arrays: Array) -> list[Array]:
        results = self.forward_and_backward(call, *arrays)
        return results[: 1 + len(self.arguments.differentiated) + self.aux_count]

    def step(self, call: Caller, *arrays: Array) -> list[Array]:
        """What a step returns, and what it stores in its arguments or elsewhere in Python."""
        args = self.arguments.rebuilt(arrays)
        with self._undone(), step.marking_passes(call):
            before = self._reached_arrays()
            result = self._call(args)
            stored = [x for key, x in self._reached_arrays().items() if key not in before]
        loss = loss_in(result, spec_or_none)
        self.returns_loss = isinstance(loss, jax.Array)
        given = set(map(id, arrays))
        updated = [x for x in arrays_in([args, stored]) if id(x) not in given]
        return list({id(y): y for y in arrays_in([loss, result, updated])}.values())

    def _reached_arrays(self) -> dict[int, Array]:
        with suppress(CannotKeep):  # the watch has met the same obstacle
            if self._watch is not None:
                return {id(x): x for x in self._watch.snapshot().arrays()}
        return {}

    def closure_names(self) -> dict[int, str]:
        """The names of the arrays that `f` may close over, by identity."""
        names: dict[int, str] = {}
        for name, value in self.request.reachable.items():
            try:
                leaves = jax.tree.leaves_with_path(value)
            except (TypeError, ValueError):  # a dict whose keys cannot be sorted
                continue
            for path, leaf in leaves:
                if isinstance(leaf, jax.Array | np.ndarray):
                    names.setdefault(id(leaf), printable(name + jax.tree_util.keystr(path)))
        return names

    def record(self, program: _FlatProgram, unmarked: Phase = "forward") -> Recorded:
        """`f` is traced, or run eagerly if it reads a value."""
        request, arguments = self.request, self.arguments
        if request.values and arguments.is_abstract:
            raise request.needs_values("values=True shows numbers")
        concrete = []
        if request.values or self.reads_values:
            concrete = [jnp.asarray(x) for x in arguments.arrays]
        execution = Execution()
        tagger = Tagger(execution.root, adjoints=request.values, eager=self.reads_values)
        function = partial(program, tagger.call)
        if self.reads_values:
            closed = record_eagerly(function, concrete)
        else:
            closed = self._jaxpr(function)
            if closed is None:
                self.reads_values = True
                return self.record(program, unmarked)
        unfolding = Unfolding(execution, tagger, self.closure_names())
        shown = concrete if request.values else [None] * len(arguments.arrays)
        variables = internals.opened(closed)[0].invars
        inputs = [
            unfolding.given(var.aval, name, array)
            for var, name, array in zip(variables, arguments.names, shown, strict=True)
        ]
        results = unfolding.run(closed, inputs, evaluated=request.values, unmarked=unmarked)
        return Recorded(execution, results, inputs, tagger, unfolding.donated)

    def _jaxpr(self, function: Callable[..., list[Array]]) -> Any:
        """`None` if it reads a value."""
        try:
            return jax.make_jaxpr(function)(*self.arguments.specs)
        except NEEDS_VALUES as error:
            if self.arguments.is_abstract:
                raise self.request.needs_values(f"f reads a value at {raised_at(error)}") from None
            return None

    def executable(
        self, program: _FlatProgram, call: Caller = plainly, donated: Sequence[int] = ()
    ) -> Any:
        def f(*arrays: Array) -> list[Array]:
            return program(call, *arrays)

        jitted = jax.jit(f, keep_unused=True, donate_argnums=donated)
        return jitted.lower(*self.arguments.specs).compile()


def _seed(value: Array) -> Array:
    """The cotangent 1, made by one operation. `ones_like` would be a literal or several."""
    aval = jax.typeof(value)
    return internals.marker(np.ones(aval.shape, aval.dtype)[()])
