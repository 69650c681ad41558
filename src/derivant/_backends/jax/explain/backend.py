"""JAX, for pictures and memory reports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.explain import (
    ExplainBackend,
    ExplainRequest,
    Footprint,
    Wrapped,
    active_recorder,
    loss_in,
)
from derivant._backends.jax.core import internals, markers, nnx, selftest
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.values import NEEDS_VALUES, spec_of
from derivant._backends.jax.explain import hlo, step
from derivant._backends.jax.explain.arguments import FlatArguments, arrays_in, spec_or_none
from derivant._backends.jax.explain.checkpoints import Checkpointing
from derivant._backends.jax.explain.eager import record_eagerly
from derivant._backends.jax.explain.step import Caller
from derivant._backends.jax.explain.tags import Tagger
from derivant._backends.jax.explain.unfold import Unfolding
from derivant._ir.execution import Execution, Phase, Value
from derivant._ir.lifetimes import free_when_read
from derivant._ir.specs import Array
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.source import raised_at
from derivant._util.state.reads import CannotKeep
from derivant._util.state.watch import Watch
from derivant._util.text import printable

_FlatProgram = Callable[..., list[Array]]
"""Takes a `Caller` and then the arrays, as `_FlatRequest.forward` does."""


def _plainly(function: Callable[[], Any]) -> Any:
    return function()


class _Recorded(NamedTuple):
    execution: Execution
    results: list[Value | None]
    """`None` is a literal number."""
    inputs: list[Value]
    tagger: Tagger
    donated: list[Value]


class _FlatRequest:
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
        self._watch: Watch | None = None
        if guarded or any(map(nnx.is_model, request.reachable.values())):
            with suppress(CannotKeep):  # f reaches too much, and its effects stay as under `jit`
                self._watch = Watch(CORE.habits, [request.f])

    @contextmanager
    def _undone(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._watch is not None:
                stack.enter_context(self._watch.active())
                stack.enter_context(self._watch.trial_run(stops=False))
            yield

    def _apply(self, arrays: Sequence[Array]) -> Any:
        return self._call(self.arguments.rebuilt(arrays))

    def _call(self, args: Sequence[Any]) -> Any:
        """If it will be undone, `f` may update an NNX model that it closes over."""
        with nullcontext() if self._watch is None else nnx.adopting_models():
            return self.request.apply(args)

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
        return {} if self._watch is None else {id(x): x for x in self._watch.snapshot().arrays()}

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

    def record(self, program: _FlatProgram, unmarked: Phase = "forward") -> _Recorded:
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
        return _Recorded(execution, results, inputs, tagger, unfolding.donated)

    def _jaxpr(self, function: Callable[..., list[Array]]) -> Any:
        """`None` if it reads a value."""
        try:
            return jax.make_jaxpr(function)(*self.arguments.specs)
        except NEEDS_VALUES as error:
            if self.arguments.is_abstract:
                raise self.request.needs_values(f"f reads a value at {raised_at(error)}") from None
            return None

    def executable(
        self, program: _FlatProgram, call: Caller = _plainly, donated: Sequence[int] = ()
    ) -> Any:
        def f(*arrays: Array) -> list[Array]:
            return program(call, *arrays)

        jitted = jax.jit(f, keep_unused=True, donate_argnums=donated)
        return jitted.lower(*self.arguments.specs).compile()


def _seed(value: Array) -> Array:
    """The cotangent 1, made by one operation. `ones_like` would be a literal or several."""
    aval = jax.typeof(value)
    return internals.marker(np.ones(aval.shape, aval.dtype)[()])


def _traced(flat: _FlatRequest) -> _Recorded:
    recorded = flat.record(flat.forward)
    recorded.execution.results = [y for y in recorded.results if y is not None]
    return recorded


def _gradient(flat: _FlatRequest) -> _Recorded:
    differentiated = flat.arguments.differentiated
    if not differentiated:
        raise flat.request.nothing_to_differentiate()
    recorded = flat.record(flat.forward_and_backward)
    execution, returned_count = recorded.execution, 1 + len(differentiated) + flat.aux_count
    returned, residuals = recorded.results[:returned_count], recorded.results[returned_count:]
    backward_start = len(execution.forward)
    for position, gradient in zip(differentiated, returned[1:], strict=False):
        execution.inputs[position].adjoint = gradient
        if gradient is not None and gradient.buffer.born >= backward_start:
            gradient.buffer.role = "" if gradient.buffer.given else "gradient"
    execution.results = [] if returned[0] is None else [returned[0]]
    backward = execution.ops[backward_start:]
    seed = next((op for op in backward if op.name == "copy"), None)
    if seed is not None and seed.region is execution.root:
        seed.name, seed.inputs = "seed", ()
    read_backward = [x for op in backward for x in op.inputs]
    for value in (*read_backward, *filter(None, residuals)):
        value.buffer.saved = value.buffer.given or value.buffer.born < backward_start
    free_when_read(execution, (y.buffer for y in returned if y is not None))
    return recorded


def _step(flat: _FlatRequest) -> _Recorded | None:
    """`None` if the backward passes in `f` only help to make the loss that it returns."""
    selftest.STEPS.require(flat.request.call)
    recorded = flat.record(flat.step, "update")
    execution = recorded.execution
    if not execution.backward_starts:
        return None
    loss = recorded.results[0] if flat.returns_loss else None
    is_chosen = flat.request.positions is not None
    if loss is not None and (is_chosen or step.follows_from_backward(execution, loss)):
        return None
    flat.request.refuse_wrt_of_step()
    step.complete(execution, [y for y in recorded.results if y is not None], recorded.donated)
    return recorded


def _compiled_peak(
    flat: _FlatRequest, recorded: _Recorded, checkpoints: Sequence[Wrapped]
) -> int | None:
    if flat.reads_values:
        return None
    call: Caller = _plainly
    if checkpoints:
        tagger = Tagger(Execution().root, adjoints=False, eager=False)
        checkpointing = Checkpointing(recorded.tagger.regions, checkpoints)

        def call(function: Callable[[], Any]) -> Any:
            return checkpointing.call(partial(tagger.call, function))

    execution = recorded.execution
    program = flat.step if execution.is_step else flat.value_and_gradient
    donated = set(recorded.donated)
    positions = [i for i, x in enumerate(recorded.inputs) if x in donated]
    sizes = flat.executable(program, call, positions).memory_analysis()
    if sizes is None:
        return None
    state = sum(b.nbytes for b in execution.buffers if b.role == "optimiser state")
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + state


class _JaxExplain:
    def recognises(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)

    def traced(self, request: ExplainRequest) -> Execution:
        return _traced(_FlatRequest(request)).execution

    def compiled(self, request: ExplainRequest) -> Execution:
        flat = _FlatRequest(request)
        try:
            text = flat.executable(flat.forward).as_text()
        except NEEDS_VALUES as error:
            raise BadValueError._at(
                request.call,
                f"XLA cannot compile f, which reads a value at {raised_at(error)}",
                'use stage="traced", or write the control flow with jax.lax.',
            ) from None
        specs = map(spec_of, flat.arguments.specs)
        return hlo.parse(text, list(zip(flat.arguments.names, specs, strict=True)))

    def gradient(self, request: ExplainRequest) -> Execution:
        return _gradient(_FlatRequest(request)).execution

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        flat = _FlatRequest(request, guarded=True)
        plain = _traced(flat)
        recorded = _step(flat) if plain.tagger.has_seen_backward else None
        if recorded is None:
            recorded = _gradient(flat)
        else:
            plain = recorded
        peak = partial(_compiled_peak, flat, recorded)
        return Footprint(recorded.execution, plain.execution, prunes=True, compiled=peak)

    def label(self, array: Array, name: str) -> Array:
        recorder = active_recorder()
        if internals.is_tracer(array):
            wanted = isinstance(recorder, Tagger) or internals.is_staging()
            return markers.labelled(array, name) if wanted else array
        if isinstance(recorder, Tagger) and isinstance(array, jax.Array | np.ndarray):
            if recorder.eager and isinstance(array, jax.Array):
                return markers.labelled(array, name)
            recorder.label_constant(array, name)
        return array

    def scope(self, name: str) -> AbstractContextManager[Any]:
        return jax.named_scope(name)

    def array(self, values: Any, dtype: str) -> Array:
        if dtype in ("float64", "complex128"):
            jax.config.update("jax_enable_x64", True)
        return jnp.asarray(values).astype(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))


BACKEND: ExplainBackend = _JaxExplain()
