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
from derivant._backends.torch.explain.recorder import ExecutionRecorder, numbers
from derivant._backends.torch.explain.run import ExplainRun, ExplainStandIns
from derivant._ir.execution import Execution, Op
from derivant._ir.specs import Array
from derivant._util.source import raised_at
from derivant._util.text import printable


@contextmanager
def _observed(run: ExplainRun, *, tracked: bool) -> Iterator[tuple[ExecutionRecorder, list[Any]]]:
    """Gives the active recorder, and the arguments to call f with."""
    request, recorder = run.request, ExecutionRecorder(run)
    ledger = recorder.ledger
    if run.meta and request.values:
        raise request.needs_values("values=True shows numbers")
    try:
        with run.entered():
            args = run.arguments(tracked=tracked)
            for tensor in run.argument_copies.values():
                value = ledger.read(tensor)
                value.numbers = numbers(tensor) if request.values else ""
            with recorder.installed():
                yield recorder, args
    except RuntimeError as error:  # NotImplementedError is one
        lacks_values = any(word in str(error).lower() for word in ("meta", "data-dependent"))
        if not (run.meta and lacks_values):
            raise
        raise request.needs_values(f"f reads a value at {raised_at(error)}") from error
    finally:
        ledger.close()
    for value, tensor in ledger.given.items():
        value.name = printable(run.sandbox.names.get(tensor, ""))
        if request.values and not value.numbers:
            value.numbers = numbers(tensor)


def _gradient(run: ExplainRun) -> Execution:
    with _observed(run, tracked=True) as (recorder, args):
        execution, ledger = recorder.execution, recorder.ledger
        loss = run.request.f(*args)
        with recorder.unrecorded():
            run.require_scalar(loss)
            if not run.leaves and not loss.requires_grad:
                raise run.request.nothing_to_differentiate()
            result = ledger.read(loss)
            execution.results = [result]
            alive = {buffer for buffer in execution.buffers if buffer not in ledger.freed}
            backward_start = len(execution.ops)
            seed = torch.ones_like(loss)
            if loss.requires_grad:
                op = execution.op("seed", execution.root, None, "backward", ())
                op.outputs = [ledger.define(seed, op)]
                result.adjoint = op.outputs[0]
                result.adjoint.numbers = "1" if run.request.values else ""
            else:
                execution.notes.append("The result does not depend on what is differentiated.")
            inputs = {key: ledger.read(tensor) for key, tensor in run.argument_copies.items()}
        recorder.backward = True
        gradients = run.backward(loss, seed)
        with recorder.unrecorded():
            for leaf, gradient in gradients:
                if id(leaf) in inputs or ledger.knows(leaf):
                    value = inputs.get(id(leaf)) or ledger.read(leaf)
                    value.origin.adjoint = ledger.read(gradient)
            # What dies with the graph was held by it, as is a tensor on `ctx` that is never read.
            value_without_graph = loss.detach()
            del loss
            read = {x.buffer for op in execution.ops[backward_start:] for x in op.inputs}
            for buffer in alive:
                buffer.saved = buffer in read or buffer in ledger.freed
            ledger.close()
            del value_without_graph
    for op in recorder.sums:
        _add_in_place(op, backward_start)
    return execution


def _add_in_place(op: Op, backward_start: int) -> None:
    """Count a sum of gradients as in place, if autograd would do it so without a mode watching.

    It adds into a gradient that nothing else holds. A view holds its base.
    """
    first = op.inputs[0]
    buffer = first.buffer
    is_sole_holder = first is buffer.value or (first.maker and first.maker.name == "_unsafe_view")
    is_last_use = buffer.born >= backward_start and buffer.died == op.index + 1
    if is_sole_holder and is_last_use and buffer.nbytes == op.outputs[0].buffer.nbytes:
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


def _measured(run: ExplainRun) -> int | None:
    """The allocator's peak in a second run, which no dispatch mode disturbs."""
    with run.entered():
        args = run.arguments(tracked=True)
        parameters = [p for module in run.sandbox.names.roots for p in module.parameters()]
        cpu = torch.device("cpu")
        accelerators = {x.device for x in (*run.argument_copies.values(), *parameters)} - {cpu}
        if len(accelerators) > 1:
            return None

        def step() -> None:
            with ExplainStandIns(run).installed():
                loss = run.request.f(*args)
                run.backward(loss, torch.ones_like(loss))

        return _allocator_peak(accelerators.pop() if accelerators else cpu, step)


class _TorchExplain:
    compiled = staticmethod(compiled)

    def recognises(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor | torch.nn.Module)

    def traced(self, request: ExplainRequest) -> Execution:
        with _observed(ExplainRun(request), tracked=False) as (recorder, args):
            leaves = internals.flatten(request.f(*args))[0]
            with recorder.unrecorded():
                results = [recorder.ledger.read(y) for y in leaves if isinstance(y, Tensor)]
        recorder.execution.results = results
        return recorder.execution

    def gradient(self, request: ExplainRequest) -> Execution:
        return _gradient(ExplainRun(request))

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        run = ExplainRun(request)
        execution = _gradient(run)
        measured = _measured(run) if measure and not run.meta else None
        return Footprint(execution, plain=execution, prunes=False, measured=measured)

    def label(self, array: Array, name: str) -> Array:
        recorder = active_recorder()
        if isinstance(recorder, TakesLabels) and isinstance(array, Tensor):
            recorder.label(array, name)
        return array

    def scope(self, name: str) -> AbstractContextManager[Any]:
        recorder = active_recorder()
        return recorder.scope(name) if isinstance(recorder, ExecutionRecorder) else nullcontext()

    def array(self, values: Any, dtype: str) -> Array:
        return torch.tensor(values).to(getattr(torch, dtype))


BACKEND: ExplainBackend = _TorchExplain()
