"""Running a PyTorch function once, for both its forward graph and its nested backward passes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from derivant._backends.operators import Linearization, Trace, Traced
from derivant._backends.torch.capture.forward_recorder import ForwardRecorder
from derivant._backends.torch.capture.linearize import Run, check_parameters_are_used
from derivant._backends.torch.capture.missing_formulas import without_second_derivative
from derivant._backends.torch.capture.replay import replay_of
from derivant._backends.torch.core import following, internals
from derivant._backends.torch.core.chunk_loops import is_chunk_loop
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.isolation import grad_mode
from derivant._backends.torch.ops.elementary import Elementary
from derivant._ir.derivative import derivative_of
from derivant._ir.graph import Graph, needed


def trace(function: Traced, inputs: Sequence[Tensor], call: str) -> Trace:
    recorder = ForwardRecorder()

    def elementary(copies: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        with Elementary(), following.followed_by(recorder.depends_on_x):
            return function(copies)

    run = Run.start(elementary, inputs, call, recorder.starting_from)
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
        derivative, held = derivative_of(graph, recorder.held)
        linearization = run.linearization_of(derivative, held, forward=True)
    replay = replay_of(linearization, held, run.anchors)
    return Trace(again, linearize, (), linearization, symmetric=not recorder.stops, replay=replay)


def _obstacle(run: Run, recorder: ForwardRecorder, outputs: Sequence[int | None]) -> str | None:
    def follows_x(node: Any) -> bool:
        return autograd.reaches(autograd.walk_from([node], run.first), run.anchors)

    # The oldest first: in a trace, PyTorch 2.14 has nodes of ours after each of the user's.
    for node in sorted(run.custom, key=autograd.sequence_number):
        # A chunk loop of ours that x does not reach only lies in the history of a constant.
        if not is_chunk_loop(node) or follows_x(node):
            name, line = node.name().removesuffix("Backward"), recorder.line_of(node)
            return f"`{name}` at {line} has a custom backward"
    if recorder.obstacles:
        return recorder.obstacles[0]
    if recorder.values.untracked:
        return "a write in place through a view cannot be followed"
    # What no output reads cannot matter, such as the trial backward pass of an inner operator.
    nodes = (recorder.nodes[position] for position in needed(recorder.nodes, outputs))
    read = {*outputs, *(value for node in nodes for value in node.inputs)}
    held = {value: x for value, x in recorder.held.items() if value in read}
    if any(v in held and internals.version(held[v]) != was for v, was in recorder.versions.items()):
        return "f overwrites a constant that it has read"
    constants = [x for x in held.values() if isinstance(x, Tensor)]
    constants += [y for y, value in zip(run.outputs, outputs, strict=True) if value is None]
    if autograd.reaches(autograd.walk(constants, run.first), run.anchors):
        return "autograd follows x through code that cannot be recorded, such as TorchScript"
    for node in without_second_derivative(run.outputs, run.nodes, run.first):
        if follows_x(node):
            return (
                f"PyTorch cannot differentiate `{node.name()}` at {recorder.line_of_built_in(node)}"
            )
    return None
