"""Running a PyTorch function once, and recording the backward pass that defines its derivative."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from derivant._backends.protocol import Linearization
from derivant._backends.torch import internals, layer_rules  # noqa: F401  (registers its rules)
from derivant._backends.torch.arrays import arrays_for, vmap
from derivant._backends.torch.inference import AdoptInferenceTensors
from derivant._backends.torch.loops import full_precision
from derivant._backends.torch.record import Recorder
from derivant._backends.torch.watch import Watch
from derivant._errors import BadStateError, BadValueError
from derivant._graph.derivative import Derivative, Reason, extract_derivative
from derivant._graph.graph import Graph, Node
from derivant._graph.specs import Array


@dataclass(frozen=True, eq=False)
class _Tape:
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


@dataclass(frozen=True, eq=False, kw_only=True)
class _TorchLinearization(Linearization):
    watch: Watch
    untrainable: str | None = None
    """Why results have no derivative, although `f` has trainable inputs."""

    connected: bool = False
    """Whether the slots lead back to tensors of the user's that require grad."""

    @contextmanager
    def session(
        self, call: str, vector: Sequence[Array] = ()
    ) -> Iterator[Callable[[Array], Array]]:
        _refuse_transforms(call)
        self.watch.check(call)
        enabled = torch.is_grad_enabled()

        def finish(result: Tensor) -> Tensor:
            if self.untrainable is None or not enabled:
                return result
            with torch.enable_grad():
                return _Untrainable.apply(call, self.untrainable, result, *self.outputs)

        wanted = self.connected or any(v.requires_grad for v in vector)
        with _grad_mode(enabled and wanted and self.untrainable is None), full_precision():
            yield finish


class _Untrainable(torch.autograd.Function):
    """Ties a result to f's graph, so that differentiating it raises and gives no silent zero."""

    @staticmethod
    def forward(ctx: Any, call: str, why: str, result: Tensor, *outputs: Tensor) -> Tensor:
        ctx.call, ctx.why = call, why
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> NoReturn:
        raise BadStateError._at(
            ctx.call,
            f"the result cannot be differentiated, because {ctx.why}",
            "write that backward in differentiable PyTorch operations, or detach the result.",
        )


def linearize(
    function: Callable[[Sequence[Array]], tuple[Sequence[Array], Any]],
    inputs: Sequence[Tensor],
    call: str,
) -> Linearization:
    _refuse_transforms(call)
    enabled = torch.is_grad_enabled()
    adopting = torch.is_inference_mode_enabled() or any(x.is_inference() for x in inputs)
    recorder = Recorder(everything=False)
    with _grad_mode(True):
        first = internals.next_sequence_number()
        anchors = [_anchor(x, enabled) for x in inputs]
        # Copies, because f may change its argument in place.
        copies = [anchor.clone() for anchor in anchors]
        adopt: AbstractContextManager[Any] = AdoptInferenceTensors() if adopting else nullcontext()
        with internals.uncompiled(call), recorder.recording(backward=False), adopt:
            outputs, aux = function(copies)

        leaves, tree = internals.flatten(aux)
        results = [*outputs, *(y for y in leaves if isinstance(y, Tensor))]
        nodes = list(internals.walk(results, first))
        custom = list(filter(internals.is_custom, nodes))
        tape = _Tape(anchors, outputs, list(filter(internals.is_reentrant_checkpoint, custom)))
        trainable = enabled and _is_trainable(tape, results, nodes, first, inputs)
        recorder.ran_python = bool(custom)
        with full_precision():
            recording = _record_backward(recorder, tape, trainable)

    _check_parameters_are_used(inputs, recording, call)
    connected = trainable and recording.untrainable is None
    slots = [x if connected else x.detach() for x in recording.slots]
    # What f itself writes to, such as running statistics, will change again at its next call.
    read = [(tensor(), version) for tensor, version in recorder.read.values()]
    unchanged = [x for x, was in read if x is not None and internals.version(x) == was]
    return _TorchLinearization(
        arrays_for(inputs),
        outputs,
        aux
        if trainable
        else tree.unflatten([y.detach() if isinstance(y, Tensor) else y for y in leaves]),
        recording.derivative,
        slots,
        recording.obstacle,
        linear=not recorder.ran_python,
        pull=lambda stacked: tape.pull(stacked, connected),
        watch=Watch([*unchanged, *inputs, *slots]),
        untrainable=recording.untrainable,
        connected=connected,
    )


def record_both(
    function: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Tensor]
) -> Graph:
    recorder = Recorder(everything=True)
    with _grad_mode(True):
        first = internals.next_sequence_number()
        anchors = [_anchor(x, False) for x in inputs]
        copies = [anchor.clone() for anchor in anchors]
        points = list(map(recorder.values.read, copies))
        with recorder.recording(backward=False):
            outputs = function(copies)
        checkpoints = list(
            filter(internals.is_reentrant_checkpoint, internals.walk(outputs, first))
        )
        cotangents, gradients = _run_backward(recorder, _Tape(anchors, outputs, checkpoints), False)
    return recorder.graph([*points, *cotangents], [*outputs, *gradients])


@dataclass(frozen=True)
class _Recording:
    derivative: Derivative
    slots: Sequence[Tensor]
    obstacle: Reason | None
    untrainable: str | None
    reached: bool
    """Whether any gradient arrived."""


def _record_backward(recorder: Recorder, tape: _Tape, trainable: bool) -> _Recording:
    untrainable = None
    try:
        inputs, gradients = _run_backward(recorder, tape, trainable)
    except RuntimeError as error:
        if not trainable:
            raise
        untrainable = f"a backward fails under create_graph=True ({str(error).splitlines()[0]})"
        inputs, gradients = _run_backward(recorder, tape, False)
    graph = recorder.graph(inputs, gradients)
    if trainable and untrainable is None and (severed := recorder.severed(graph, gradients)):
        untrainable = f"the backward leaves autograd at {severed.describe()}"

    derivative, filled = extract_derivative(graph)
    xp = arrays_for(tape.inputs)
    held = [recorder.held[value] for value in filled]
    slots = [xp.asarray(x) if isinstance(x, Tensor) else xp.full((), x, "float64") for x in held]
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
    return _Recording(
        derivative, slots, obstacle, untrainable, any(g is not None for g in gradients)
    )


def _probes(tape: _Tape) -> list[Tensor]:
    """Cotangents that are not constant, which would hide much: softmax maps ones to zero."""
    return [
        torch.linspace(1, -0.6, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
        for y in tape.outputs
    ]


def _run_backward(
    recorder: Recorder, tape: _Tape, create_graph: bool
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
        for ours, theirs in zip(results, gradients, strict=True):
            if theirs is not None and theirs.numel():
                gap = (theirs - (0 if ours is None else ours)).nan_to_num(0, 0, 0).abs().max()
                if (
                    gap
                    > 16 * torch.finfo(theirs.dtype).eps * theirs.nan_to_num(0, 0, 0).abs().max()
                ):
                    return False
    return True


def _anchor(x: Tensor, enabled: bool) -> Tensor:
    """What to differentiate with respect to: not `x` itself, which `f` may also close over."""
    if enabled and x.requires_grad:
        return x.view_as(x)
    return (x.clone() if x.is_inference() else x).detach().requires_grad_()


def _is_trainable(
    tape: _Tape,
    results: Sequence[Tensor],
    nodes: Sequence[Any],
    first: int,
    inputs: Sequence[Tensor],
) -> bool:
    """Whether anything of the user's that requires grad lies behind the results."""
    ours = set(map(id, tape.inputs))
    return (
        bool(tape.checkpoints)
        or any(x.requires_grad for x in inputs)
        or any(y.requires_grad and y.is_leaf for y in results)
        or any(internals.sequence_number(node) < first for node in nodes)
        or any(id(node.variable) not in ours for node in nodes if hasattr(node, "variable"))
    )


def _check_parameters_are_used(inputs: Sequence[Tensor], recording: _Recording, call: str) -> None:
    if not recording.reached and any(isinstance(x, torch.nn.Parameter) for x in inputs):
        raise BadValueError._at(
            call,
            "x holds parameters, but f does not use its argument (what f closes over is constant)",
            "run the module on the parameters that f is given:\n"
            "    f = lambda params: torch.func.functional_call(model, params, (inputs,))\n"
            "    dv.jacobian(f, dict(model.named_parameters()))",
        )


def _refuse_transforms(call: str) -> None:
    transform = internals.active_transform()
    if transform is not None:
        raise BadStateError._at(
            call,
            f"PyTorch operators cannot be made or used under {transform}",
            "pass the whole batch with batched=True in place of vmap, and differentiate the "
            "result with .backward() or torch.autograd.grad.",
        )


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(enabled))
        yield
