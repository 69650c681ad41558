"""Recording a whole training step, which runs its own backward passes and optimiser."""

from typing import Any

from derivant._backends.torch.core import internals
from derivant._backends.torch.explain.recorder import ExecutionRecorder
from derivant._backends.torch.explain.recording import recording
from derivant._backends.torch.explain.run import ExplainRun
from derivant._backends.torch.explain.state import TrainingState
from derivant._ir.execution import BACKWARD, Execution

_SECOND_STEP = (
    "The step leaves gradients or optimiser state that it did not find. So these figures are for "
    "the step after it, which starts with them."
)


def record_step(run: ExplainRun) -> Execution | None:
    """`None` if `f` turns out to be no step."""
    training = run.training
    assert training is not None
    with run.entered(as_step=True):
        args = run.arguments(tracked=False)
        found = _carried(training)
        execution = _one_call(run, training, args)
        if execution is None:
            return None
        run.request.refuse_wrt_of_step()
        run.warms_up = _carried(training) > found
        if run.warms_up:
            execution = _one_call(run, training, args) or execution
            execution.notes.append(_SECOND_STEP)
    if training.obstacle:
        execution.notes.append(f"Not all could be put back: {training.obstacle}.")
    return execution


def _carried(training: TrainingState) -> int:
    """How many tensors one step hands to the next."""
    return len(training.gradients()) + len(training.optimiser_state())


def _one_call(run: ExplainRun, training: TrainingState, args: list[Any]) -> Execution | None:
    training.lend_copies()
    recorder = ExecutionRecorder(run)
    _assign_roles(recorder, training)
    try:
        with recording(recorder):
            result = run.request.apply(args)
            with recorder.unrecorded():
                if not recorder.own_passes.make_a_step(result):
                    return None
                _assign_roles(recorder, training)
                recorder.ledger.close()
    except Exception:
        # A loss may need arguments that require gradients. Its own run shows any other error.
        if recorder.own_passes.have_begun:
            raise
        return None
    execution = recorder.execution
    execution.is_step = True
    for op in reversed(execution.ops):
        if op.phase in BACKWARD:
            break
        op.phase = "update"
    return execution


def _assign_roles(recorder: ExecutionRecorder, training: TrainingState) -> None:
    with internals.no_function_modes():
        for gradient in training.gradients():
            recorder.ledger.assign_role(gradient, "gradient")
        for tensor in training.optimiser_state():
            recorder.ledger.assign_role(tensor, "optimiser state")
