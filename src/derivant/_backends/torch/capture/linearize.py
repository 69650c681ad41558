"""Running a PyTorch function once, and recording the backward pass that defines its derivative."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from derivant._backends.operators import Linearization, Traced
from derivant._backends.torch.capture.backward import (
    Recording,
    Tape,
    as_arrays,
    record_backward,
)
from derivant._backends.torch.capture.cutoff import Cutoffs
from derivant._backends.torch.capture.inference_mode import AdoptInferenceTensors
from derivant._backends.torch.capture.inner_passes import InnerPasses
from derivant._backends.torch.capture.missing_formulas import lacks_formula, without_derivative
from derivant._backends.torch.capture.pulling import Pull
from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.capture.refusal import Refusal, refusals_among, refusing
from derivant._backends.torch.capture.staleness import StalenessCheck
from derivant._backends.torch.core import following, internals, selftest, tracing
from derivant._backends.torch.core.arrays import arrays_for
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.internals.checkpoints import differentiable_checkpoints
from derivant._backends.torch.core.isolation import grad_mode, uncompiled
from derivant._backends.torch.core.precision import full_precision
from derivant._backends.torch.core.tensors import address
from derivant._backends.torch.ops import fused
from derivant._ir.derivative import Derivative
from derivant._ir.specs import Array
from derivant._util.errors import BadStateError, BadValueError, DerivantError
from derivant._util.text import first_line


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchLinearization(Linearization):
    watch: StalenessCheck
    connected: bool
    """Whether the slots lead back to tensors of the user's that require grad."""

    refusals: Sequence[Refusal] = ()
    """Which derivatives the results lack, although `f` has trainable inputs."""

    untrainable: bool = False
    """Whether they lack every derivative."""

    def builds_graph(self) -> bool:
        return self.connected and torch.is_grad_enabled()

    @contextmanager
    def session(
        self, call: str, vector: Sequence[Array] = ()
    ) -> Iterator[Callable[[Array], Array]]:
        _refuse_transforms(call)
        self.watch.check(call)
        enabled = torch.is_grad_enabled()

        def finish(result: Tensor) -> Tensor:
            return refusing(call, self.refusals, result) if enabled else result

        wanted = self.connected or any(v.requires_grad for v in vector)
        with grad_mode(enabled and wanted and not self.untrainable), full_precision():
            yield finish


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
    cutoffs: Cutoffs
    outputs: Sequence[Tensor]
    aux: Any
    heard: range | None = None
    """The numbers of its autograd nodes, if each was made by a call that the recorder heard."""
    is_alone: bool = False
    """Whether it ran outside all modes, traces and checkpoints, and so can be recorded later."""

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
        with uncompiled(call), grad_mode(True):
            with tracing.unseen():
                selftest.OPERATORS.require(call)
                selftest.FUSED_NODES.require(call)
            is_alone = not (
                internals.in_any_mode()
                or internals.in_custom_forward()
                or autograd.has_saved_tensor_hooks()
                or torch.is_anomaly_enabled()
            )
            first = autograd.next_sequence_number()
            anchors = [_anchor(x, enabled) for x in inputs]
            # Copies, because f may change its argument in place.
            copies = [anchor.clone() for anchor in anchors]
            recorder, cutoffs = recorder_for(copies), Cutoffs()
            inner = InnerPasses(call, anchors, first, cutoffs)
            start = autograd.next_sequence_number()
            with recorder.recording(inner, backward=False), adopt, differentiable_checkpoints():
                outputs, aux = function(copies)
            end = autograd.next_sequence_number()
            heard = range(first, end) if end - start == recorder.nodes_made else None
            inner.refuse_graphless(outputs)
        given = call, inputs, anchors, first, enabled, recorder, cutoffs, outputs, aux
        return Run(*given, heard, is_alone and not inner.ran)

    def continued(self, function: Traced, inputs: Sequence[Tensor]) -> "Run":
        """The run of a function that goes on from this one's results, in the same graph."""
        enabled, recorder = torch.is_grad_enabled(), self.recorder.successor()
        with grad_mode(True), recorder.recording(backward=False):
            outputs, aux = function(self.anchors)
        run = replace(self, inputs=inputs, enabled=enabled, recorder=recorder, heard=None)
        return replace(run, outputs=outputs, aux=aux, is_alone=False)

    @cached_property
    def results(self) -> list[Tensor]:
        return [
            *self.outputs,
            *(y for y in internals.flatten(self.aux)[0] if isinstance(y, Tensor)),
        ]

    @cached_property
    def nodes(self) -> list[Any]:
        return list(autograd.walk(self.results, self.first))

    @cached_property
    def custom(self) -> list[Any]:
        return list(filter(autograd.is_custom, self.nodes))

    @cached_property
    def tape(self) -> Tape:
        spelled = [node for node in self.nodes if fused.has_spelling(node.name())]
        roots = list(map(autograd.root_of, self.outputs))
        tape = Tape(self.anchors, self.outputs, self.custom, spelled, roots)
        if tape.checkpoints:
            with tracing.unseen():
                selftest.RECOMPUTATION.require(self.call)
        return tape

    @cached_property
    def trainable(self) -> bool:
        """Whether anything of the user's that requires grad lies behind the results."""
        return self.enabled and self._leads_to_theirs(self.results, self.nodes)

    def _leads_to_theirs(self, tensors: Sequence[Tensor], nodes: Sequence[Any]) -> bool:
        """`nodes` are those behind `tensors`."""
        ours = set(map(id, self.anchors))
        leaves = (node.variable for node in nodes if hasattr(node, "variable"))
        return (
            bool(self.tape.checkpoints)
            or any(x.requires_grad for x in self.inputs)
            or any(y.requires_grad and y.is_leaf for y in tensors)
            or any(autograd.sequence_number(node) < self.first for node in nodes)
            or any(id(leaf) not in ours for leaf in leaves)
        )

    def _matters(self, refusal: Refusal) -> bool:
        nodes = list(autograd.walk(refusal.sources, self.first))
        return self.trainable and self._leads_to_theirs(refusal.sources, nodes)

    @property
    def given_aux(self) -> Any:
        """`aux` as the user gets it: with a graph only if that leads to something of theirs."""
        return self.aux if self.trainable else internals.map_tensors(Tensor.detach, self.aux)

    def recording(self, recorder: Recorder | None = None, *, tested: bool = False) -> Recording:
        """By its own recorder, or by a successor of that. See `record_backward` for `tested`."""
        recorder = recorder or self.recorder
        recorder.ran_python = bool(self.custom)
        with_graph = self.trainable and recorder.keeps_slots
        with grad_mode(True), full_precision():
            try:
                return record_backward(recorder, self.tape, self.cutoffs, with_graph, tested=tested)
            except RuntimeError as error:
                if lacks_formula(error) and not isinstance(error, DerivantError):
                    raise self._no_formula(error) from error
                raise

    def linearization(self) -> Linearization:
        return self.recorded(self.recording(), self.recorder)

    def recorded(
        self, recording: Recording, recorder: Recorder, watch: StalenessCheck | None = None
    ) -> Linearization:
        connected = self.trainable and recording.untrainable is None
        derivative, slots = recording.derivative, self.as_slots(recording.slots, connected)
        stand_in = None if recording.obstacle else lambda: (derivative, slots)
        return self.linearization_of(
            derivative,
            slots,
            watch,
            obstacle=recording.obstacle,
            linear=not recorder.ran_python,
            pull=Pull(self.tape, connected, self.call, stand_in),
            extra_bytes=recording.extra_bytes,
            scratch_bytes=self.scratch_bytes(recorder.cotangent_bytes),
            refusals=self.refusals(recording),
            untrainable=recording.untrainable is not None,
        )

    def scratch_bytes(self, cotangent_bytes: int) -> int:
        """The graph of a backward pass saves its cotangents."""
        return cotangent_bytes if self.trainable else 0

    def refusals(self, recording: Recording) -> list[Refusal]:
        if recording.untrainable is not None:
            return [recording.untrainable]
        return list(filter(self._matters, [*recording.losses, *refusals_among(self.custom)]))

    def _no_formula(self, error: RuntimeError) -> BadStateError:
        message = first_line(error)
        lacking = without_derivative(self.outputs, self.first)
        culprits = (node for node, said in lacking if said == message)
        line = next(map(self.recorder.line_of_built_in, culprits), None)
        return BadStateError._at(
            self.call,
            f"f(x) cannot be differentiated{f' at {line}' if line else ''}: {message}",
            "write that operation in elementary PyTorch operations.",
        )

    def linearization_of(
        self,
        derivative: Derivative,
        held: Sequence[Any],
        watch: StalenessCheck | None = None,
        **fields: Any,
    ) -> Linearization:
        xp, connected = arrays_for(self.inputs), self.trainable and not fields.get("untrainable")
        slots = self.as_slots(held, connected)
        watch = watch or self.watch(slots, reads_all=bool(self.custom or fields.get("obstacle")))
        given = xp, self.outputs, self.given_aux, derivative, slots
        return TorchLinearization(
            *given, copied_bytes=watch.nbytes, watch=watch, connected=connected, **fields
        )

    def as_slots(self, held: Sequence[Any], connected: bool) -> list[Tensor]:
        arrays = as_arrays(arrays_for(self.inputs), held)
        return [x if connected else x.detach() for x in arrays]

    def watch(self, slots: Sequence[Tensor], *, reads_all: bool = False) -> StalenessCheck:
        """`slots` are what the derivative reads, or what those will be computed from."""
        # What f itself writes to, such as running statistics, will change again at its next call.
        read = [(tensor(), version) for tensor, version in self.recorder.read.values()]
        unchanged = [x for x, was in read if x is not None and internals.version(x) == was]
        # A checkpoint runs its part of `f` again, which reads what no slot shows.
        reads_all |= self.recorder.met_checkpoint
        exposed = self._exposed(unchanged, slots, reads_all=reads_all)
        if written := [x for x, was in read if x is not None and internals.version(x) != was]:
            exposed += self._exposed(written, slots, reads_all=False)
        return StalenessCheck([*unchanged, *self.inputs, *slots], exposed, self.call)

    def _exposed(
        self, read: Sequence[Tensor], slots: Sequence[Tensor], *, reads_all: bool
    ) -> list[Tensor]:
        """What the derivative may read, of the tensors from outside and the results."""
        if tracing.enclosing() is not None:
            return []  # a trace sees every write, and does not keep the operator
        with internals.no_function_modes():
            memory = {address(x) for slot in slots for x in internals.sparse_parts(slot)}
            outside = [
                x
                for x in read
                if id(x) not in self.recorder.updated
                and (x.grad_fn is None or autograd.sequence_number(x.grad_fn) < self.first)
            ]
            return [
                x
                for x in (*outside, *self.results)
                if reads_all or address(internals.sparse_parts(x)[-1]) in memory
            ]


def _anchor(x: Tensor, enabled: bool) -> Tensor:
    """What to differentiate with respect to: not `x` itself, which `f` may also close over."""
    if enabled and x.requires_grad:
        return x.view_as(x)
    return following.new_leaf(x.clone() if x.is_inference() else x)


def check_parameters_are_used(inputs: Sequence[Tensor], used: bool, call: str) -> None:
    if not used and any(isinstance(x, torch.nn.Parameter) for x in inputs):
        raise BadValueError._at(
            call,
            "x holds parameters, but f does not use its argument (what f closes over is constant)",
            "pass the module itself, and run the one that f is given:\n"
            "    dv.jacobian(lambda m: m(inputs), model)\n"
            "or run it on the parameters, with torch.func.functional_call.",
        )


def _refuse_transforms(call: str) -> None:
    transform = internals.active_transform()
    if transform is not None:
        raise BadStateError._at(
            call,
            f"PyTorch operators cannot be made or used under {transform}",
            "pass the whole batch with batched=True in place of vmap, and differentiate the "
            "result with .backward() or torch.autograd.grad. Under a torch.func transform, "
            "you can also wrap the function that makes this call in dv.simplify.",
        )
