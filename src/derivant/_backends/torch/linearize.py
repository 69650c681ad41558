"""Running a PyTorch function once, and recording the backward pass that defines its derivative."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from derivant._backends.protocol import Arrays, Linearization, Traced
from derivant._backends.torch import internals, layer_rules  # noqa: F401  (registers its rules)
from derivant._backends.torch.arrays import arrays_for, vmap
from derivant._backends.torch.inference import AdoptInferenceTensors
from derivant._backends.torch.loops import full_precision
from derivant._backends.torch.record import Recorder
from derivant._backends.torch.watch import Watch
from derivant._errors import BadStateError, BadValueError
from derivant._graph.derivative import Derivative, Reason, extract_derivative
from derivant._graph.graph import Node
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
        with grad_mode(enabled and wanted and self.untrainable is None), full_precision():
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


@dataclass(frozen=True, eq=False)
class Run:
    """One forward pass, with its autograd graph."""

    call: str
    inputs: Sequence[Tensor]
    anchors: Sequence[Tensor]
    first: int
    """The number of its first autograd node."""
    enabled: bool
    """The grad mode of the call."""
    recorder: Recorder
    outputs: Sequence[Tensor]
    aux: Any

    @staticmethod
    def start(
        function: Traced,
        inputs: Sequence[Tensor],
        call: str,
        recorder_for: Callable[[Sequence[Tensor]], Recorder],
    ) -> "Run":
        _refuse_transforms(call)
        enabled = torch.is_grad_enabled()
        adopting = torch.is_inference_mode_enabled() or any(x.is_inference() for x in inputs)
        adopt: AbstractContextManager[Any] = AdoptInferenceTensors() if adopting else nullcontext()
        with grad_mode(True):
            first = internals.next_sequence_number()
            anchors = [_anchor(x, enabled) for x in inputs]
            # Copies, because f may change its argument in place.
            copies = [anchor.clone() for anchor in anchors]
            recorder = recorder_for(copies)
            with internals.uncompiled(call), recorder.recording(backward=False), adopt:
                outputs, aux = function(copies)
        return Run(call, inputs, anchors, first, enabled, recorder, outputs, aux)

    def continued(self, function: Traced, inputs: Sequence[Tensor]) -> "Run":
        """The run of a function that goes on from this one's results, in the same graph."""
        enabled, recorder = torch.is_grad_enabled(), self.recorder.successor()
        with grad_mode(True), recorder.recording(backward=False):
            outputs, aux = function(self.anchors)
        return Run(self.call, inputs, self.anchors, self.first, enabled, recorder, outputs, aux)

    @cached_property
    def _results(self) -> list[Tensor]:
        return [
            *self.outputs,
            *(y for y in internals.flatten(self.aux)[0] if isinstance(y, Tensor)),
        ]

    @cached_property
    def nodes(self) -> list[Any]:
        return list(internals.walk(self._results, self.first))

    @cached_property
    def custom(self) -> list[Any]:
        return list(filter(internals.is_custom, self.nodes))

    @cached_property
    def tape(self) -> _Tape:
        checkpoints = list(filter(internals.is_reentrant_checkpoint, self.custom))
        return _Tape(self.anchors, self.outputs, checkpoints)

    @cached_property
    def trainable(self) -> bool:
        """Whether anything of the user's that requires grad lies behind the results."""
        ours = set(map(id, self.anchors))
        leaves = (node.variable for node in self.nodes if hasattr(node, "variable"))
        return self.enabled and (
            bool(self.tape.checkpoints)
            or any(x.requires_grad for x in self.inputs)
            or any(y.requires_grad and y.is_leaf for y in self._results)
            or any(internals.sequence_number(node) < self.first for node in self.nodes)
            or any(id(leaf) not in ours for leaf in leaves)
        )

    @property
    def given_aux(self) -> Any:
        """`aux` as the user gets it: with a graph only if that leads to something of theirs."""
        return self.aux if self.trainable else internals.map_tensors(Tensor.detach, self.aux)

    def linearization(self, *, uses_inputs: bool = False) -> Linearization:
        self.recorder.ran_python = bool(self.custom)
        with grad_mode(True), full_precision():
            recording = _record_backward(self.recorder, self.tape, self.trainable)
        check_parameters_are_used(self.inputs, recording.reached or not uses_inputs, self.call)
        tape, connected = self.tape, self.trainable and recording.untrainable is None
        return self.linearization_of(
            recording.derivative,
            recording.slots,
            obstacle=recording.obstacle,
            linear=not self.recorder.ran_python,
            pull=lambda stacked: tape.pull(stacked, connected),
            untrainable=recording.untrainable,
        )

    def linearization_of(
        self, derivative: Derivative, held: Sequence[Any], **fields: Any
    ) -> Linearization:
        xp, connected = arrays_for(self.inputs), self.trainable and not fields.get("untrainable")
        slots = [x if connected else x.detach() for x in _as_arrays(xp, held)]
        # What f itself writes to, such as running statistics, will change again at its next call.
        read = [(tensor(), version) for tensor, version in self.recorder.read.values()]
        unchanged = [x for x, was in read if x is not None and internals.version(x) == was]
        watch = Watch([*unchanged, *self.inputs, *slots])
        given = xp, self.outputs, self.given_aux, derivative, slots
        return _TorchLinearization(*given, watch=watch, connected=connected, **fields)


def _as_arrays(xp: Arrays, held: Sequence[Any]) -> list[Tensor]:
    with grad_mode(True):
        return [xp.asarray(x) if isinstance(x, Tensor) else xp.full((), x, "float64") for x in held]


def linearize(function: Traced, inputs: Sequence[Tensor], call: str) -> Linearization:
    run = Run.start(function, inputs, call, lambda copies: Recorder())
    return run.linearization(uses_inputs=True)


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
    slots = _as_arrays(arrays_for(tape.inputs), [recorder.held[value] for value in filled])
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


def check_parameters_are_used(inputs: Sequence[Tensor], used: bool, call: str) -> None:
    if not used and any(isinstance(x, torch.nn.Parameter) for x in inputs):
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
def grad_mode(enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(enabled))
        yield
