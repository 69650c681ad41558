"""Recording a backward pass, and testing that the recording can stand in for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from derivant._backends.arrays import Arrays
from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.arrays import arrays_for, vmap
from derivant._backends.torch.core.isolation import grad_mode
from derivant._backends.torch.core.reads import holds
from derivant._ir.derivative import Derivative, Reason, extract_derivative
from derivant._ir.graph import Node
from derivant._util.text import first_line


@dataclass(frozen=True, eq=False)
class Tape:
    """The autograd graph of one forward pass."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    checkpoints: Sequence[Any]

    def backward(self, cotangents: Sequence[Tensor], create_graph: bool) -> Sequence[Tensor | None]:
        return internals.backward(
            self.outputs, cotangents, self.inputs, self.checkpoints, create_graph
        )

    def pull(self, stacked: Sequence[Tensor], trainable: bool) -> Sequence[Tensor]:
        wanted = trainable or any(u.requires_grad for u in stacked)
        create_graph = wanted and torch.is_grad_enabled()

        def row(*cotangents: Tensor) -> list[Tensor]:
            found = zip(self.backward(cotangents, create_graph), self.inputs, strict=True)
            return [torch.zeros_like(x) if g is None else g.to_dense() for g, x in found]

        placed = [u.to(y.device) for u, y in zip(stacked, self.outputs, strict=True)]
        rows = vmap(row, [True] * len(placed))(*placed)
        return [gradients.to(self.inputs[0].device) for gradients in rows]


def as_arrays(xp: Arrays, held: Sequence[Any]) -> list[Tensor]:
    with grad_mode(True):
        return [
            xp.asarray(x) if isinstance(x, Tensor) else xp.full((), x.value, x.spec.dtype)
            for x in held
        ]


@dataclass(frozen=True)
class Recording:
    derivative: Derivative
    slots: Sequence[Tensor]
    obstacle: Reason | None
    untrainable: str | None
    reached: bool
    """Whether any gradient arrived."""


def record_backward(recorder: Recorder, tape: Tape, trainable: bool) -> Recording:
    untrainable = None
    try:
        inputs, gradients = _run_backward(recorder, tape, trainable)
    except RuntimeError as error:
        if not trainable:
            raise
        untrainable = f"a backward fails under create_graph=True ({first_line(error)})"
        inputs, gradients = _run_backward(recorder, tape, False)
    graph = recorder.graph(inputs, gradients)
    if trainable and untrainable is None and (severed := recorder.severed(graph, gradients)):
        untrainable = f"the backward leaves autograd at {severed.describe()}"

    derivative, filled = extract_derivative(graph)
    slots = as_arrays(arrays_for(tape.inputs), [recorder.held[value] for value in filled])
    obstacles: list[tuple[str, Node | None]] = list(recorder.obstacles)
    if trainable and untrainable is None and recorder.second_rule is not None:
        obstacles.append(("{op} has a custom second derivative", recorder.second_rule))
    if any(internals.version(recorder.held[v]) != was for v, was in recorder.versions.items()):
        obstacles.append(("the backward pass overwrites a tensor that it has read", None))
    if not obstacles and recorder.ran_python:
        if recorder.skipped_work:
            gradients = tape.backward(_probes(tape), False)
        if not _replays(derivative, slots, _probes(tape), gradients):
            obstacles.append(("a custom backward does work that PyTorch does not see", None))
    obstacle = None
    if obstacles:
        text, node = obstacles[0]
        obstacle = Reason(text.replace("{op}", node.describe()) if node else text)
    return Recording(
        derivative, slots, obstacle, untrainable, any(g is not None for g in gradients)
    )


def _probes(tape: Tape) -> list[Tensor]:
    """Cotangents that are not constant, which would hide much: softmax maps ones to zero."""
    return [
        torch.linspace(1, -0.6, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
        for y in tape.outputs
    ]


def _run_backward(
    recorder: Recorder, tape: Tape, create_graph: bool
) -> tuple[list[int], Sequence[Tensor | None]]:
    cotangents = _probes(tape)
    inputs = [recorder.values.define(u, varying=True, zero=False) for u in cotangents]
    with recorder.recording(backward=True):
        return inputs, tape.backward(cotangents, create_graph)


def _replays(
    derivative: Derivative,
    slots: Sequence[Tensor],
    probes: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> bool:
    """Whether the recording gives what the backward pass gave. An extension kernel is unseen."""
    with torch.no_grad():
        try:
            results = derivative.run(arrays_for(probes), slots, probes)
        except RuntimeError:
            return False
        verdicts = [
            _is_close(ours, theirs).to(probes[0].device)
            for ours, theirs in zip(results, gradients, strict=True)
            if theirs is not None and theirs.numel()
        ]
        return not verdicts or holds(torch.stack(verdicts).all())


def _is_close(ours: Tensor | None, theirs: Tensor) -> Tensor:
    gap = (theirs - (0 if ours is None else ours)).nan_to_num(0, 0, 0).abs().max()
    return gap <= 16 * torch.finfo(theirs.dtype).eps * theirs.nan_to_num(0, 0, 0).abs().max()
