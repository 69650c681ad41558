"""JAX, for pictures and memory reports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.explain import ExplainBackend, ExplainRequest, Footprint, active_recorder
from derivant._backends.jax.core import internals, markers, selftest
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.typed_axes import type_of
from derivant._backends.jax.core.values import ARRAYS, NEEDS_VALUES, spec_of
from derivant._backends.jax.explain import hlo
from derivant._backends.jax.explain.eager import record_eagerly
from derivant._backends.jax.explain.tags import Tagger
from derivant._backends.jax.explain.unfold import Unfolding
from derivant._ir.execution import Execution, Value
from derivant._ir.lifetimes import free_when_read
from derivant._ir.specs import Array, is_inexact
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.source import raised_at
from derivant._util.text import printable

_ARRAYS = (*ARRAYS, jax.ShapeDtypeStruct)
_CallF = Callable[[Sequence[Any]], Any]
"""Calls `f` on a list of its arguments."""
_FlatProgram = Callable[..., list[Array]]
"""Takes a `_CallF` and then the arrays, as `_FlatRequest.forward` does."""


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=type_of(aval)
    )


class _FlatRequest:
    """A request, as functions of a flat list of arrays."""

    def __init__(self, request: ExplainRequest) -> None:
        if request.targets:
            problem = f"wrt holds a {type(request.targets[0]).__name__}"
            raise BadTypeError._at(request.call, problem, "in JAX, give argument positions.")
        for interface in selftest.JAXPRS, selftest.LISTENING, selftest.TRANSFORMS:
            interface.require(request.call)
        self.request = request
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(list(request.args))
        positions, names = [], []  # for each leaf: its argument's position, and its own name
        for position, (name, tree) in enumerate(zip(request.names, request.args, strict=True)):
            for path in CORE.paths(tree):
                positions.append(position)
                names.append(printable(name + path))
        self._places = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, _ARRAYS)]
        """Where the arrays are among the leaves."""
        self.arrays = [self._leaves[place] for place in self._places]
        self.names = [names[place] for place in self._places]
        self.specs = list(map(_abstract, self.arrays))
        self.differentiated = [
            i
            for i, (place, like) in enumerate(zip(self._places, self.specs, strict=True))
            if is_inexact(str(like.dtype))
            and (request.positions is None or positions[place] in request.positions)
        ]
        """Positions in `arrays`."""
        self.is_abstract = any(
            isinstance(x, jax.ShapeDtypeStruct) or internals.is_tracer(x) for x in self.arrays
        )
        self.reads_values = False
        """Whether Python reads a value, so that f cannot be traced or compiled."""

    def arguments(self, arrays: Sequence[Array]) -> list[Any]:
        given = dict(zip(self._places, arrays, strict=True))
        return self._tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(self._leaves))

    def forward(self, call_f: _CallF, *arrays: Array) -> list[Array]:
        result = call_f(self.arguments(arrays))
        return [y for y in jax.tree.leaves(result) if isinstance(y, jax.Array)]

    def forward_and_backward(self, call_f: _CallF, *arrays: Array) -> list[Array]:
        """The loss, the gradients, and what the pullback holds."""

        def loss(primals: Sequence[Array]) -> Array:
            given = dict(zip(self.differentiated, primals, strict=True))
            result = call_f(self.arguments([given.get(i, x) for i, x in enumerate(arrays)]))
            is_array = isinstance(result, _ARRAYS)
            self.request.require_scalar(result, spec_of(jax.typeof(result)) if is_array else None)
            return result

        value, pullback = jax.vjp(loss, [arrays[i] for i in self.differentiated])
        with jax.named_scope(markers.BACKWARD):
            (gradients,) = pullback(_seed(value))
        return [value, *gradients, *jax.tree.leaves(pullback)]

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

    def execution_of(self, program: _FlatProgram) -> tuple[Execution, list[Value | None]]:
        """The execution and its results. `f` is traced, or run eagerly if it reads a value."""
        request = self.request
        if request.values and self.is_abstract:
            raise request.needs_values("values=True shows numbers")
        concrete = []
        if request.values or self.reads_values:
            concrete = [jnp.asarray(x) for x in self.arrays]
        execution = Execution()
        tagger = Tagger(execution.root, adjoints=request.values, eager=self.reads_values)
        function = partial(program, partial(tagger.call, request.f))
        if self.reads_values:
            closed = record_eagerly(function, concrete)
        else:
            closed = self._jaxpr(function)
            if closed is None:
                self.reads_values = True
                return self.execution_of(program)
        unfolding = Unfolding(execution, tagger, self.closure_names())
        shown = concrete if request.values else [None] * len(self.arrays)
        variables = internals.opened(closed)[0].invars
        inputs = [
            unfolding.given(var.aval, name, array)
            for var, name, array in zip(variables, self.names, shown, strict=True)
        ]
        return execution, unfolding.run(closed, inputs, evaluated=request.values)

    def _jaxpr(self, function: Callable[..., list[Array]]) -> Any:
        """`None` if it reads a value."""
        try:
            return jax.make_jaxpr(function)(*self.specs)
        except NEEDS_VALUES as error:
            if self.is_abstract:
                raise self.request.needs_values(f"f reads a value at {raised_at(error)}") from None
            return None

    def executable(self, program: _FlatProgram, result_count: int | None = None) -> Any:
        def f(*arrays: Array) -> list[Array]:
            return program(lambda args: self.request.f(*args), *arrays)[:result_count]

        return jax.jit(f, keep_unused=True).lower(*self.specs).compile()


def _seed(value: Array) -> Array:
    """The cotangent 1, made by one operation. `ones_like` would be a literal or several."""
    aval = jax.typeof(value)
    return internals.marker(np.ones(aval.shape, aval.dtype)[()])


def _traced(flat: _FlatRequest) -> Execution:
    execution, results = flat.execution_of(flat.forward)
    execution.results = [y for y in results if y is not None]
    return execution


def _gradient(flat: _FlatRequest) -> Execution:
    if not flat.differentiated:
        raise flat.request.nothing_to_differentiate()
    execution, (loss, *rest) = flat.execution_of(flat.forward_and_backward)
    gradients, residuals = rest[: len(flat.differentiated)], rest[len(flat.differentiated) :]
    for position, gradient in zip(flat.differentiated, gradients, strict=True):
        execution.inputs[position].adjoint = gradient
    execution.results = [] if loss is None else [loss]
    backward_start = len(execution.forward)
    backward = execution.ops[backward_start:]
    seed = next((op for op in backward if op.name == "copy"), None)
    if seed is not None and seed.region is execution.root:
        seed.name, seed.inputs = "seed", ()
    read_backward = [x for op in backward for x in op.inputs]
    for value in (*read_backward, *filter(None, residuals)):
        value.buffer.saved = value.buffer.given or value.buffer.born < backward_start
    free_when_read(execution, (y.buffer for y in (loss, *gradients) if y is not None))
    return execution


def _compiled_peak(flat: _FlatRequest) -> int | None:
    if flat.reads_values:
        return None
    executable = flat.executable(flat.forward_and_backward, 1 + len(flat.differentiated))
    sizes = executable.memory_analysis()
    return None if sizes is None else sizes.temp_size_in_bytes + sizes.output_size_in_bytes


class _JaxExplain:
    def recognises(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)

    def traced(self, request: ExplainRequest) -> Execution:
        return _traced(_FlatRequest(request))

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
        return hlo.parse(text, list(zip(flat.names, map(spec_of, flat.specs), strict=True)))

    def gradient(self, request: ExplainRequest) -> Execution:
        return _gradient(_FlatRequest(request))

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        flat = _FlatRequest(request)
        execution = _gradient(flat)
        peak = partial(_compiled_peak, flat)
        return Footprint(execution, _traced(flat), prunes=True, compiled=peak)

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
