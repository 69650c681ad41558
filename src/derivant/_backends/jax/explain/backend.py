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
from derivant._backends.jax.core.explicit_axes import type_of
from derivant._backends.jax.core.values import ARRAYS, NEEDS_VALUES, spec_of
from derivant._backends.jax.explain import hlo
from derivant._backends.jax.explain.shadow import shadow
from derivant._backends.jax.explain.tags import Tagger
from derivant._backends.jax.explain.unfold import Unfolding
from derivant._ir.execution import Execution, Value
from derivant._ir.lifetimes import free_when_read
from derivant._ir.specs import Array, is_inexact
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.source import raised_at
from derivant._util.text import printable

_ARRAYS = (*ARRAYS, jax.ShapeDtypeStruct)
_Run = Callable[[Sequence[Any]], Any]
"""Calls f on its arguments."""


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=type_of(aval)
    )


class _Subject:
    """A request, as functions of a flat list of arrays."""

    def __init__(self, request: ExplainRequest) -> None:
        if request.targets:
            problem = f"wrt holds a {type(request.targets[0]).__name__}"
            raise BadTypeError._at(request.call, problem, "in JAX, give argument positions.")
        for hook in selftest.JAXPRS, selftest.LISTENING, selftest.TRANSFORMS:
            hook.require(request.call)
        self.request = request
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(list(request.args))
        owners = [
            (position, printable(name + path))
            for position, (name, tree) in enumerate(zip(request.names, request.args, strict=True))
            for path in CORE.paths(tree)
        ]
        self._places = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, _ARRAYS)]
        self.arrays = [self._leaves[i] for i in self._places]
        self.names = [owners[i][1] for i in self._places]
        self.specs = list(map(_abstract, self.arrays))
        self.moving = [
            i
            for i, (place, like) in enumerate(zip(self._places, self.specs, strict=True))
            if is_inexact(str(like.dtype))
            and (request.positions is None or owners[place][0] in request.positions)
        ]
        self.is_abstract = any(
            isinstance(x, jax.ShapeDtypeStruct) or internals.is_tracer(x) for x in self.arrays
        )
        self.branches = False
        """Whether Python reads a value, so that f cannot be traced or compiled."""

    def arguments(self, arrays: Sequence[Array]) -> list[Any]:
        given = dict(zip(self._places, arrays, strict=True))
        return self._tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(self._leaves))

    def plain(self, run: _Run, *arrays: Array) -> list[Array]:
        return [y for y in jax.tree.leaves(run(self.arguments(arrays))) if isinstance(y, jax.Array)]

    def both(self, run: _Run, *arrays: Array) -> list[Array]:
        """The loss, the gradients, and what the pullback holds."""

        def loss(moved: Sequence[Array]) -> Array:
            given = dict(zip(self.moving, moved, strict=True))
            result = run(self.arguments([given.get(i, x) for i, x in enumerate(arrays)]))
            known = isinstance(result, _ARRAYS)
            self.request.require_scalar(result, spec_of(jax.typeof(result)) if known else None)
            return result

        value, pull = jax.vjp(loss, [arrays[i] for i in self.moving])
        with jax.named_scope(markers.BACKWARD):
            (gradients,) = pull(_seed(value))
        return [value, *gradients, *jax.tree.leaves(pull)]

    def closed_over(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for name, value in self.request.reachable.items():
            try:
                found = jax.tree.leaves_with_path(value)
            except (TypeError, ValueError):  # a dict whose keys cannot be sorted
                continue
            for path, leaf in found:
                if isinstance(leaf, jax.Array | np.ndarray):
                    names.setdefault(id(leaf), printable(name + jax.tree_util.keystr(path)))
        return names

    def unfolded(self, program: Callable[..., list[Array]]) -> tuple[Execution, list[Value | None]]:
        request = self.request
        if request.values and self.is_abstract:
            raise request.needs_values("values=True shows numbers")
        concrete = None
        if request.values or self.branches:
            concrete = [jnp.asarray(x) for x in self.arrays]
        execution = Execution()
        tagger = Tagger(execution.root, adjoints=request.values, eager=self.branches)
        function = partial(program, partial(tagger.call, request.f))
        try:
            if concrete is not None and self.branches:
                closed = shadow(function, concrete)
            else:
                closed = jax.make_jaxpr(function)(*self.specs)
        except NEEDS_VALUES as error:
            if self.branches:
                raise
            if self.is_abstract:
                raise request.needs_values(f"f reads a value at {raised_at(error)}") from None
            self.branches = True
        else:
            unfolding = Unfolding(execution, tagger, self.closed_over())
            shown = concrete if concrete and request.values else [None] * len(self.arrays)
            variables = internals.opened(closed)[0].invars
            inputs = [
                unfolding.given(var.aval, name, array)
                for var, name, array in zip(variables, self.names, shown, strict=True)
            ]
            return execution, unfolding.run(closed, inputs, evaluated=request.values)
        return self.unfolded(program)

    def executable(self, program: Callable[..., list[Array]], count: int | None = None) -> Any:
        def f(*arrays: Array) -> list[Array]:
            return program(lambda args: self.request.f(*args), *arrays)[:count]

        return jax.jit(f, keep_unused=True).lower(*self.specs).compile()


def _seed(value: Array) -> Array:
    """One operation, where `ones_like` of a scalar would be a literal or several."""
    aval = jax.typeof(value)
    return internals.marker(np.ones(aval.shape, aval.dtype)[()])


def _traced(subject: _Subject) -> Execution:
    execution, results = subject.unfolded(subject.plain)
    execution.results = [y for y in results if y is not None]
    return execution


def _gradient(subject: _Subject) -> Execution:
    if not subject.moving:
        raise subject.request.nothing_to_differentiate()
    execution, (loss, *rest) = subject.unfolded(subject.both)
    gradients, kept = rest[: len(subject.moving)], rest[len(subject.moving) :]
    for position, gradient in zip(subject.moving, gradients, strict=True):
        execution.inputs[position].adjoint = gradient
    execution.results = [] if loss is None else [loss]
    turn = len(execution.forward)
    backward = execution.ops[turn:]
    seed = next((op for op in backward if op.name == "copy"), None)
    if seed is not None and seed.region is execution.root:
        seed.name, seed.inputs = "seed", ()
    read = [x for op in backward for x in op.inputs]
    for value in (*read, *filter(None, kept)):
        value.buffer.saved = value.buffer.given or value.buffer.born < turn
    free_when_read(execution, (y.buffer for y in (loss, *gradients) if y is not None))
    return execution


def _compiled_peak(subject: _Subject) -> int | None:
    if subject.branches:
        return None
    sizes = subject.executable(subject.both, 1 + len(subject.moving)).memory_analysis()
    return sizes and sizes.temp_size_in_bytes + sizes.output_size_in_bytes


class _JaxExplain:
    def recognises(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)

    def traced(self, request: ExplainRequest) -> Execution:
        return _traced(_Subject(request))

    def compiled(self, request: ExplainRequest) -> Execution:
        subject = _Subject(request)
        try:
            text = subject.executable(subject.plain).as_text()
        except NEEDS_VALUES as error:
            raise BadValueError._at(
                request.call,
                f"XLA cannot compile f, which reads a value at {raised_at(error)}",
                'use stage="traced", or write the control flow with jax.lax.',
            ) from None
        return hlo.read(text, list(zip(subject.names, map(spec_of, subject.specs), strict=True)))

    def gradient(self, request: ExplainRequest) -> Execution:
        return _gradient(_Subject(request))

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        execution = _gradient(subject := _Subject(request))
        peak = partial(_compiled_peak, subject)
        return Footprint(execution, _traced(subject), True, compiled=peak)

    def label(self, array: Array, name: str) -> Array:
        if internals.is_tracer(array):
            wanted = isinstance(active_recorder(), Tagger) or internals.is_staging()
            return markers.labelled(array, name) if wanted else array
        if isinstance(tagger := active_recorder(), Tagger) and isinstance(
            array, jax.Array | np.ndarray
        ):
            if tagger.eager and isinstance(array, jax.Array):
                return markers.labelled(array, name)
            tagger.labels[id(array)] = array, name
        return array

    def scope(self, name: str) -> AbstractContextManager[Any]:
        return jax.named_scope(name)

    def array(self, values: Any, dtype: str) -> Array:
        if dtype in ("float64", "complex128"):
            jax.config.update("jax_enable_x64", True)
        return jnp.asarray(values).astype(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))


BACKEND: ExplainBackend = _JaxExplain()
