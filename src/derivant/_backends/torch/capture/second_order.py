"""Running a PyTorch function once, for both its forward graph and its nested backward passes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from derivant._backends.operators import Linearization, Trace, Traced
from derivant._backends.torch.capture.forward_recorder import ForwardRecorder
from derivant._backends.torch.capture.linearize import Run, check_parameters_are_used
from derivant._backends.torch.capture.missing_formulas import without_second_derivative
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.isolation import grad_mode
from derivant._backends.torch.ops.elementary import Elementary
from derivant._ir.derivative import derivative_of
from derivant._ir.graph import Graph


def trace(function: Traced, inputs: Sequence[Tensor], call: str) -> Trace:
    def elementary(copies: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        with Elementary():
            return function(copies)

    run = Run.start(elementary, inputs, call, ForwardRecorder)
    recorder = run.recorder
    assert isinstance(recorder, ForwardRecorder)
    check_parameters_are_used(inputs, autograd.reaches(run.nodes, run.anchors), call)

    def again(given: Sequence[Tensor], closure: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        return run.outputs, run.aux if given is run.anchors else run.given_aux

    def linearize(function: Traced, inputs: Sequence[Tensor]) -> Linearization:
        return run.continued(function, inputs).linearization()

    with grad_mode(True):
        outputs = [recorder.values.read(y) if recorder.is_active(y) else None for y in run.outputs]
    if obstacle := _obstacle(run, recorder, outputs):
        return Trace(again, linearize, obstacle=obstacle)
    graph = Graph(recorder.values.specs, recorder.nodes, tuple(recorder.inputs), tuple(outputs))
    with grad_mode(True):
        linearization = run.linearization_of(*derivative_of(graph, recorder.held), forward=True)
    return Trace(again, linearize, (), linearization, symmetric=not recorder.stops)


def _obstacle(run: Run, recorder: ForwardRecorder, outputs: Sequence[int | None]) -> str | None:
    if run.custom:
        name, line = run.custom[0].name().removesuffix("Backward"), recorder.line_of(run.custom[0])
        return f"`{name}` at {line} has a custom backward"
    if recorder.obstacles:
        return recorder.obstacles[0]
    if recorder.values.untracked:
        return "a write in place through a view cannot be followed"
    if any(internals.version(recorder.held[v]) != was for v, was in recorder.versions.items()):
        return "f overwrites a constant that it has read"
    constants = [x for x in recorder.held.values() if isinstance(x, Tensor)]
    constants += [y for y, value in zip(run.outputs, outputs, strict=True) if value is None]
    if autograd.reaches(autograd.walk(constants, run.first), run.anchors):
        return "autograd follows x through code that cannot be recorded, such as TorchScript"
    for node in without_second_derivative(run.outputs, run.nodes, run.first):
        if autograd.reaches(autograd.walk_from([node], run.first), run.anchors):
            return (
                f"PyTorch cannot differentiate `{node.name()}` at {recorder.line_of_built_in(node)}"
            )
    return None
