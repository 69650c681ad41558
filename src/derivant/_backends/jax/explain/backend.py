"""JAX, for pictures and memory reports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.explain import (
    ExplainBackend,
    ExplainRequest,
    Footprint,
    Wrapped,
    active_recorder,
)
from derivant._backends.jax.core import internals, markers, selftest
from derivant._backends.jax.core.values import NEEDS_VALUES, spec_of
from derivant._backends.jax.explain import hlo, step
from derivant._backends.jax.explain.checkpoints import Checkpointing
from derivant._backends.jax.explain.request import FlatRequest, Recorded, plainly
from derivant._backends.jax.explain.step import Caller
from derivant._backends.jax.explain.tags import Tagger
from derivant._ir.dataflow import after_backward
from derivant._ir.execution import Execution
from derivant._ir.lifetimes import free_when_read
from derivant._ir.specs import Array
from derivant._util.errors import BadValueError
from derivant._util.source import raised_at


def _traced(flat: FlatRequest) -> Recorded:
    recorded = flat.record(flat.forward)
    recorded.execution.results = [y for y in recorded.results if y is not None]
    return recorded


def _gradient(flat: FlatRequest) -> Recorded:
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


def _step(flat: FlatRequest) -> Recorded | None:
    """`None` if the backward passes in `f` only help to make the loss that it returns."""
    selftest.STEPS.require(flat.request.call)
    recorded = flat.record(flat.step, "update")
    execution = recorded.execution
    if not execution.backward_starts:
        return None
    loss = recorded.results[0] if flat.returns_loss else None
    is_chosen = flat.request.positions is not None
    if loss is not None and (is_chosen or loss.buffer in after_backward(execution)):
        return None
    flat.request.refuse_wrt_of_step()
    step.complete(execution, [y for y in recorded.results if y is not None], recorded.donated)
    if flat.obstacle:
        execution.notes.append(f"Not all could be put back: {flat.obstacle}.")
    return recorded


def _compiled_peak(
    flat: FlatRequest, recorded: Recorded, checkpoints: Sequence[Wrapped]
) -> int | None:
    if flat.reads_values:
        return None
    call: Caller = plainly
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
        return _traced(FlatRequest(request)).execution

    def compiled(self, request: ExplainRequest) -> Execution:
        flat = FlatRequest(request)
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
        return _gradient(FlatRequest(request)).execution

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        flat = FlatRequest(request, guarded=True)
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
