"""PyTorch, for pictures and memory reports."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from derivant._backends.explain import (
    ExplainBackend,
    ExplainRequest,
    Footprint,
    TakesLabels,
    active_recorder,
)
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.explain.compiled import compiled
from derivant._backends.torch.explain.guarded import Guarded
from derivant._backends.torch.explain.recorder import ExecutionRecorder, numbers
from derivant._backends.torch.explain.sandbox import Sandbox
from derivant._ir.execution import Execution, Op
from derivant._ir.specs import Array
from derivant._util.source import raised_at
from derivant._util.text import printable


@contextmanager
def _observed(sandbox: Sandbox, *, tracked: bool) -> Iterator[tuple[ExecutionRecorder, list[Any]]]:
    request, recorder = sandbox.request, ExecutionRecorder(sandbox)
    ledger = recorder.ledger
    if sandbox.meta and request.values:
        raise request.needs_values("values=True shows numbers")
    try:
        with sandbox.entered():
            args = sandbox.arguments(tracked=tracked)
            for tensor in sandbox.anchors.values():
                value = ledger.read(tensor)
                value.numbers = numbers(tensor) if request.values else ""
            with recorder.installed():
                yield recorder, args
    except RuntimeError as error:  # NotImplementedError is one
        if not sandbox.meta or not any(w in str(error).lower() for w in ("meta", "data-dependent")):
            raise
        raise request.needs_values(f"f reads a value at {raised_at(error)}") from error
    finally:
        ledger.close()
    for value, tensor in ledger.given.items():
        value.name = printable(sandbox.names.get(id(tensor), ""))
        if request.values and not value.numbers:
            value.numbers = numbers(tensor)


def _gradient(sandbox: Sandbox) -> Execution:
    with _observed(sandbox, tracked=True) as (recorder, args):
        execution, ledger = recorder.execution, recorder.ledger
        loss = sandbox.request.f(*args)
        with recorder.aside():
            sandbox.require_scalar(loss)
            if not sandbox.leaves and not loss.requires_grad:
                raise sandbox.request.nothing_to_differentiate()
            execution.results = [result := ledger.read(loss)]
            alive = {b for b in execution.buffers if b not in ledger.freed}
            turn, seed = len(execution.ops), torch.ones_like(loss)
            if loss.requires_grad:
                op = execution.op("seed", execution.root, None, "backward", ())
                op.outputs = [ledger.define(seed, op)]
                result.adjoint = op.outputs[0]
                result.adjoint.numbers = "1" * sandbox.request.values
            else:
                execution.notes.append("The result does not depend on what is differentiated.")
            inputs = {key: ledger.read(tensor) for key, tensor in sandbox.anchors.items()}
        recorder.backward = True
        gradients = sandbox.backward(loss, seed)
        with recorder.aside():
            for leaf, gradient in gradients:
                if id(leaf) in inputs or ledger.knows(leaf):
                    value = inputs.get(id(leaf)) or ledger.read(leaf)
                    value.origin.adjoint = ledger.read(gradient)
            # What dies with the graph was held by it, as is a tensor on `ctx` that is never read.
            kept = loss.detach()
            del loss
            read = {x.buffer for op in execution.ops[turn:] for x in op.inputs}
            for buffer in alive:
                buffer.saved = buffer in read or buffer in ledger.freed
            ledger.close()
            del kept
    for op in recorder.sums:
        _add_in_place(op, turn)
    return execution


def _add_in_place(op: Op, turn: int) -> None:
    """Unwatched, autograd adds into a gradient that nothing else holds. A view holds its base."""
    first, buffer = op.inputs[0], op.inputs[0].buffer
    alone = first is buffer.value or (first.maker and first.maker.name == "_unsafe_view")
    spent = buffer.born >= turn and buffer.died == op.index + 1
    if alone and spent and buffer.nbytes == op.outputs[0].buffer.nbytes:
        buffer.died = op.index


def _allocator_peak(device: torch.device, run: Callable[[], Any]) -> int | None:
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or internals.is_profiling() or not selftest.ALLOCATIONS.works():
        return None
    return max(accumulate(internals.allocations(run), initial=0))


def _measured(sandbox: Sandbox) -> int | None:
    """The allocator's peak in a second run, which no dispatch mode disturbs."""
    with sandbox.entered():
        args = sandbox.arguments(tracked=True)
        tensors = [*sandbox.anchors.values(), *(p for m in sandbox.modules for p in m.parameters())]
        devices = {x.device for x in tensors} - {torch.device("cpu")} or {torch.device("cpu")}

        def run() -> None:
            with Guarded(sandbox).installed():
                loss = sandbox.request.f(*args)
                sandbox.backward(loss, torch.ones_like(loss))

        return _allocator_peak(devices.pop(), run) if len(devices) == 1 else None


class _TorchExplain:
    compiled = staticmethod(compiled)

    def recognises(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor | torch.nn.Module)

    def traced(self, request: ExplainRequest) -> Execution:
        with _observed(Sandbox(request), tracked=False) as (recorder, args):
            leaves = internals.flatten(request.f(*args))[0]
            with recorder.aside():
                results = [recorder.ledger.read(y) for y in leaves if isinstance(y, Tensor)]
        recorder.execution.results = results
        return recorder.execution

    def gradient(self, request: ExplainRequest) -> Execution:
        return _gradient(Sandbox(request))

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        execution = _gradient(sandbox := Sandbox(request))
        measured = _measured(sandbox) if measure and not sandbox.meta else None
        return Footprint(execution, execution, False, measured)

    def label(self, array: Array, name: str) -> Array:
        if isinstance(recorder := active_recorder(), TakesLabels) and isinstance(array, Tensor):
            recorder.label(array, name)
        return array

    def scope(self, name: str) -> AbstractContextManager[Any]:
        return (
            recorder.scope(name)
            if isinstance(recorder := active_recorder(), ExecutionRecorder)
            else nullcontext()
        )

    def array(self, values: Any, dtype: str) -> Array:
        return torch.tensor(values).to(getattr(torch, dtype))


BACKEND: ExplainBackend = _TorchExplain()
