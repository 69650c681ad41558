"""Recording a backward pass, and testing that the recording can stand in for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from derivant._backends.arrays import Arrays
from derivant._backends.torch.capture.cutoff import Cutoffs, Gradients, may_cut
from derivant._backends.torch.capture.missing_formulas import (
    OF_BACKWARD_KERNELS,
    without_derivative,
)
from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.capture.refusal import (
    REWRITE_THE_BACKWARD,
    REWRITE_THE_OPERATION,
    Refusal,
)
from derivant._backends.torch.capture.skipping import Skipper
from derivant._backends.torch.core import internals, tracing
from derivant._backends.torch.core.arrays import arrays_for, vmap
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.isolation import grad_mode
from derivant._backends.torch.core.reads import holds
from derivant._backends.torch.ops import fused
from derivant._ir.derivative import Derivative, Reason, extract_derivative
from derivant._ir.graph import Mark, Node
from derivant._util.state.reads import CannotKeep
from derivant._util.text import first_line

_UNSEEN_WORK = "a custom backward does work that PyTorch does not see"


@dataclass(frozen=True, eq=False)
class Tape:
    """The autograd graph of one forward pass."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    custom: Sequence[Any]
    """The nodes of custom Functions."""
    spelled: Sequence[Any]
    """The nodes that `fused.py` can spell."""
    roots: Sequence[Tensor | GradientEdge]
    """The outputs, as the forward pass left them."""

    @cached_property
    def checkpoints(self) -> list[Any]:
        return list(filter(autograd.is_reentrant_checkpoint, self.custom))

    @cached_property
    def respelling(self) -> fused.Respelling:
        return fused.Respelling()

    def backward(
        self, cotangents: Sequence[Tensor], create_graph: bool, hooks: autograd.Hooks | None = None
    ) -> Gradients:
        if hooks is None:
            hooks = partial(
                self.respelling.of, only=None if create_graph else fused.is_always_spelled
            )
        with hooks([*self.custom, *self.spelled]):
            return autograd.backward(
                self.roots, cotangents, self.inputs, self.checkpoints, create_graph, hooks
            )

    def pull(self, stacked: Sequence[Tensor], trainable: bool) -> Sequence[Tensor]:
        wanted = trainable or any(u.requires_grad for u in stacked)
        create_graph = wanted and torch.is_grad_enabled()
        return self.by_rows(partial(self.backward, create_graph=create_graph), stacked)

    def by_rows(
        self, backward: Callable[[Sequence[Tensor]], Gradients], stacked: Sequence[Tensor]
    ) -> list[Tensor]:
        def row(*cotangents: Tensor) -> list[Tensor]:
            # The backward of `as_strided_scatter` reads from the start of the storage.
            whole = [u.clone() if u.storage_offset() else u for u in cotangents]
            pairs = zip(backward(whole), self.inputs, strict=True)
            return [torch.zeros_like(x) if g is None else g.to_dense() for g, x in pairs]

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
    held: Sequence[Any]
    """What fills them, as the pass left it: Python's numbers are not yet tensors."""
    obstacle: Reason | None
    untrainable: Refusal | None
    """Why results have no derivative at all."""
    losses: Sequence[Refusal]
    """The tensors in which a custom backward has lost its own derivative."""
    reached: bool
    """Whether any gradient arrived."""
    extra_bytes: int
    """As for a `Linearization`."""
    gradients: Gradients | None
    """Of a fixed cotangent, if the pass did its arithmetic."""

    @property
    def is_sound(self) -> bool:
        """Whether its derivative says all that there is to know."""
        return self.reached and not (self.obstacle or self.untrainable or self.losses)


def record_backward(
    recorder: Recorder, tape: Tape, cutoffs: Cutoffs, trainable: bool, *, tested: bool = False
) -> Recording:
    """If `tested`, the caller knows that no code of the user's sees a cotangent.

    A recorder that keeps no slots needs that, and gives none.
    """
    untrainable, losses, first = None, list[Refusal](), autograd.next_sequence_number()
    if not trainable:
        inputs, gradients = _run_backward(recorder, tape, False)
    else:
        try:
            inputs, gradients = _run_with_graph(recorder, tape, cutoffs, losses)
        except RuntimeError as error:
            why = f"a backward fails under create_graph=True ({first_line(error)})"
            untrainable = Refusal(why, REWRITE_THE_BACKWARD, tape.outputs)
            inputs, gradients = _run_backward(recorder, tape, False)
    graph = recorder.graph(inputs, gradients)
    if trainable and untrainable is None and (severed := recorder.severed(graph, gradients)):
        why = f"the backward leaves autograd at {severed.describe()}"
        untrainable = Refusal(why, REWRITE_THE_BACKWARD, tape.outputs)

    derivative, filled = extract_derivative(graph)
    if trainable and untrainable is None:
        with tracing.unseen():
            missing = _missing_formula(recorder, derivative, gradients, first)
        untrainable = Refusal(missing, REWRITE_THE_OPERATION, tape.outputs) if missing else None
    held = [recorder.held[value] for value in filled] if recorder.keeps_slots else []
    slots = as_arrays(arrays_for(tape.inputs), held)
    skipped = recorder.skipper is not None and recorder.skipper.skipped
    obstacles = list(recorder.obstacles)
    if trainable and untrainable is None and recorder.second_rule is not None:
        obstacles.append(f"{recorder.second_rule.describe()} has a custom second derivative")
    if any(internals.version(recorder.held[v]) != was for v, was in recorder.versions.items()):
        obstacles.append("the backward pass overwrites a tensor that it has read")
    if not obstacles and recorder.ran_python and not tested:
        if skipped:
            gradients = tape.backward(_probes(tape), False)
        if not _replays(derivative, slots, _probes(tape), gradients):
            obstacles.append(_UNSEEN_WORK)
    obstacle = Reason(obstacles[0]) if obstacles else None
    reached = any(g is not None for g in gradients)
    extra_bytes, real = recorder.allocated_bytes(filled), None if skipped else gradients
    return Recording(
        derivative, slots, held, obstacle, untrainable, losses, reached, extra_bytes, real
    )


_DIFFERENTIABLE: set[tuple[str, str, Mark]] = set()
"""The steps of backward passes that were seen to have every formula. They spare a search."""


def _missing_formula(
    recorder: Recorder, derivative: Derivative, gradients: Gradients, first: int
) -> str | None:
    """Names a step of the backward pass that PyTorch cannot differentiate, and nor can we."""
    nodes = derivative.graph.nodes
    for node in nodes:
        is_false = node.op.facts.has_false_gradient
        if is_false is not None and is_false(node.call(derivative.graph.specs)):
            return f"PyTorch's formula at {node.describe()} is not the derivative"
    steps = {(node.site.rule, node.op.name, node.marks) for node in nodes if node.site}
    if steps <= _DIFFERENTIABLE:
        return None
    given = [g for g in gradients if g is not None]
    if recorder.skipper is not None:
        recorder.skipper.initialise()  # the nodes that are tried have saved cotangents
    for autograd_node, message in without_derivative(given, first, OF_BACKWARD_KERNELS):
        # The node of an operator that has no formula at all has no number, but names it.
        named = [node for node in nodes if f"::{node.op.name} " in message]
        step = next(iter(named), None) or recorder.step_of(autograd_node)
        if step is None:
            return f"PyTorch lacks a formula ({message})"
        if not named or not all(map(_is_spelled, named)):
            return f"PyTorch lacks a formula at {step.describe()} ({message})"
    _DIFFERENTIABLE.update(steps)
    return None


def _is_spelled(step: Node) -> bool:
    """Attention that draws a dropout mask is not."""
    rule = step.site.rule if step.site else ""
    return fused.has_spelling(rule) and Mark.EFFECT not in step.marks


def _probes(tape: Tape) -> list[Tensor]:
    """Cotangents that are not constant, which would hide much: softmax maps ones to zero."""
    return [
        torch.linspace(1, -0.6, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
        for y in tape.outputs
    ]


def _run_with_graph(
    recorder: Recorder, tape: Tape, cutoffs: Cutoffs, losses: list[Refusal]
) -> tuple[list[int], Gradients]:
    """Adds to `losses`."""

    @contextmanager
    def hooks(nodes: Sequence[Any]) -> Iterator[None]:
        with (
            tape.respelling.of(nodes, only=fused.lacks_rule),
            cutoffs.checking(nodes, lambda loss, _: losses.append(loss)),
        ):
            yield

    with cutoffs.following() if any(map(may_cut, tape.custom)) else nullcontext():
        return _run_backward(recorder, tape, True, hooks)


def _run_backward(
    recorder: Recorder, tape: Tape, create_graph: bool, hooks: autograd.Hooks | None = None
) -> tuple[list[int], Gradients]:
    cotangents = _probes(tape)
    inputs = [recorder.values.define(u, varying=True, zero=False) for u in cotangents]
    # A pass in which Python runs is compared with its recording, for which it must give values.
    if not (recorder.ran_python or recorder.may_have_hooks or recorder.met_checkpoint):
        recorder.skipper = recorder.skipper or Skipper()
    with recorder.recording(backward=True):
        return inputs, tape.backward(cotangents, create_graph, hooks)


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
        if not verdicts:
            return True
        if tracing.enclosing() is None:
            return holds(torch.stack(verdicts).all())
        if not tracing.peek(torch.stack(verdicts)):
            raise CannotKeep(_UNSEEN_WORK, "register that kernel with torch.library.custom_op")
        return True


def are_alike(first: Gradients, second: Gradients) -> Tensor | None:
    """Whether two passes agree to half their digits. With a graph, PyTorch takes other formulas."""
    with torch.no_grad():
        pairs = [(a, b) for a, b in zip(first, second, strict=True) if b is not None and b.numel()]
        verdicts = [_is_close(a, b, torch.finfo(b.dtype).eps ** -0.5) for a, b in pairs]
        return torch.stack([x.to(verdicts[0].device) for x in verdicts]).all() if pairs else None


def _is_close(ours: Tensor | None, theirs: Tensor, roundings: float = 16) -> Tensor:
    gap = (theirs - (0 if ours is None else ours)).nan_to_num(0, 0, 0).abs().max()
    return gap <= roundings * torch.finfo(theirs.dtype).eps * theirs.nan_to_num(0, 0, 0).abs().max()
