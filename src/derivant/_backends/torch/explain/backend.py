"""PyTorch, for pictures and memory reports."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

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
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.internals import hooks
from derivant._backends.torch.explain.compiled import compiled
from derivant._backends.torch.explain.recorder import ExecutionRecorder, numbers
from derivant._backends.torch.explain.recording import recording
from derivant._backends.torch.explain.run import (
    ExplainRun,
    ExplainStandIns,
    UnforeseenStep,
    split_result,
)
from derivant._backends.torch.explain.state import may_train
from derivant._backends.torch.explain.step import record_step
from derivant._ir.execution import Execution
from derivant._ir.specs import Array

T = TypeVar("T")


def _guarding(
    request: ExplainRequest, record: Callable[[ExplainRun], T], *, always: bool = False
) -> T:
    """Guards a function that may train. If one does unforeseen, it is started again."""
    try:
        return record(ExplainRun(request, may_train=may_train(request), guarded=always))
    except UnforeseenStep:
        pass
    return record(ExplainRun(request, may_train=True))


@contextmanager
def _observed(run: ExplainRun, *, tracked: bool) -> Iterator[tuple[ExecutionRecorder, list[Any]]]:
    """Gives the active recorder, and the arguments to call f with."""
    recorder = ExecutionRecorder(run)
    if run.meta and run.request.values:
        raise run.request.needs_values("values=True shows numbers")
    with run.entered():
        args = run.arguments(tracked=tracked)
        with recording(recorder):
            yield recorder, args
    for value, tensor in recorder.ledger.given.items():
        if run.request.values and not value.numbers:
            value.numbers = numbers(tensor)


def _traced(run: ExplainRun) -> Execution:
    with _observed(run, tracked=False) as (recorder, args):
        leaves = internals.flatten(run.request.apply(args))[0]
        with recorder.unrecorded():
            results = [recorder.ledger.read(y) for y in leaves if isinstance(y, Tensor)]
    recorder.execution.results = results
    return recorder.execution


def _gradient(run: ExplainRun) -> Execution:
    with _observed(run, tracked=True) as (recorder, args):
        execution, ledger = recorder.execution, recorder.ledger
        returned = run.request.apply(args)
        with recorder.unrecorded():
            if recorder.own_passes.make_a_step(returned):
                raise run.request.not_a_loss()
            loss, held = split_result(run.request, returned)
            del returned
            if not run.leaves and not loss.requires_grad:
                raise run.request.nothing_to_differentiate()
            result = ledger.read(loss)
            execution.results = [result]
        with recorder.backward_pass(execution.buffers):
            with recorder.unrecorded():
                seed = torch.ones_like(loss)
                if loss.requires_grad:
                    op = execution.op("seed", execution.root, None, "backward", ())
                    op.outputs = [ledger.define(seed, op)]
                    result.adjoint = op.outputs[0]
                    result.adjoint.numbers = "1" if run.request.values else ""
                else:
                    execution.notes.append("The result does not depend on what is differentiated.")
                inputs = {key: ledger.read(tensor) for key, tensor in run.argument_copies.items()}
            gradients = run.backward(loss, seed)
            with recorder.unrecorded():
                for leaf, gradient in gradients:
                    if id(leaf) in inputs or ledger.knows(leaf):
                        value = inputs.get(id(leaf)) or ledger.read(leaf)
                        value.origin.adjoint = ledger.read(gradient)
                        ledger.assign_role(gradient, "gradient")
            # What dies with the graph was held by it, as is a tensor on `ctx` that is never read.
            del loss
        ledger.close()
        del held
    return execution


def _allocator_peak(device: torch.device, run: Callable[[], Any]) -> int | None:
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or internals.is_profiling() or not selftest.ALLOCATIONS.works():
        return None
    return max(accumulate(internals.allocations(run), initial=0))


def _measured(run: ExplainRun, *, as_step: bool) -> int | None:
    """The allocator's peak in another run, which no dispatch mode disturbs if that is safe."""
    with run.entered(as_step=as_step):
        args = run.arguments(tracked=True)
        tensors = [*tensors_within(args), *run.parameters]
        cpu = torch.device("cpu")
        accelerators = {tensor.device for tensor in tensors} - {cpu}
        if len(accelerators) > 1:
            return None
        held: list[Tensor] = []

        def gradient() -> None:
            with ExplainStandIns(run).installed():
                loss, _held = split_result(run.request, run.request.apply(args))
                run.backward(loss, torch.ones_like(loss))

        def step() -> None:
            assert run.training is not None
            # To free what was allocated before the measurement would lower the count.
            held.extend(run.training.lend_copies())
            with ExitStack() as stack:
                stack.enter_context(ExplainStandIns(run).installed())
                # With the next batch of an iterator, it may write where it has not so far.
                if run.training.obstacle:
                    stack.enter_context(hooks.before_optimisers(run.training.keep))
                    stack.enter_context(run.sandbox.before_writes(run.tensors.keep_contents))
                run.request.apply(args)

        if as_step and run.warms_up:
            step()
        device = accelerators.pop() if accelerators else cpu
        return _allocator_peak(device, step if as_step else gradient)


def _footprint(run: ExplainRun, *, measure: bool) -> Footprint:
    step = record_step(run) if run.may_train else None
    execution = step or _gradient(run)
    measured = _measured(run, as_step=execution.is_step) if measure and not run.meta else None
    return Footprint(execution, plain=execution, prunes=False, measured=measured)


class _TorchExplain:
    compiled = staticmethod(compiled)

    def recognises(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor | torch.nn.Module | torch.optim.Optimizer)

    def traced(self, request: ExplainRequest) -> Execution:
        return _guarding(request, _traced)

    def gradient(self, request: ExplainRequest) -> Execution:
        return _guarding(request, _gradient)

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        return _guarding(request, partial(_footprint, measure=measure), always=True)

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
