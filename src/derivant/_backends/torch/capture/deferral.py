"""Knowing a derivative without its slots: by its signature, or by a recording that keeps none."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from derivant._backends.operators import Linearization, RecordingChangedError
from derivant._backends.torch.capture.backward import Recording, are_alike
from derivant._backends.torch.capture.cutoff import Gradients
from derivant._backends.torch.capture.deferred import DeferredSlots, LateRecording
from derivant._backends.torch.capture.linearize import (
    Run,
    TorchLinearization,
    check_parameters_are_used,
)
from derivant._backends.torch.capture.pulling import Pull
from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.capture.signature import Signature, signature_of
from derivant._backends.torch.capture.slot_program import SlotProgram, SlotTracer
from derivant._backends.torch.capture.staleness import StalenessCheck
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.core.arrays import arrays_for
from derivant._backends.torch.core.isolation import grad_mode
from derivant._backends.torch.core.precision import full_precision
from derivant._ir.derivative import Derivative
from derivant._ir.graph import Graph
from derivant._ir.specs import Array
from derivant._util.cache import BoundedCache
from derivant._util.errors import BadStateError


@dataclass(frozen=True, eq=False, kw_only=True)
class _DeferredLinearization(TorchLinearization):
    late: DeferredSlots
    """Its `slots`, unless a caller has replaced those."""

    has_lines: bool
    """Whether `derivative` is this run's own, and not a remembered one."""

    @property
    def deferred(self) -> bool:
        return self.late.pending

    def recorded(self) -> Linearization:
        if self.derives_slots and not self.late.is_mistaken:
            self.late.tensors()
            return self
        return replace(self.late.recorded(), arrays=self.arrays)

    @property
    def graph(self) -> Graph | None:
        if self.has_lines:
            return super().graph
        try:
            return self.late.expected().graph
        except BadStateError:
            return super().graph  # it is too late to record, but a plan can do without lines

    @contextmanager
    def session(
        self, call: str, vector: Sequence[Array] = ()
    ) -> Iterator[Callable[[Array], Array]]:
        if self.late.is_mistaken:
            raise RecordingChangedError
        with super().session(call, vector) as finish, self.late.session(call):
            yield finish


class _Expected(NamedTuple):
    """What is known of a backward pass without its slots."""

    derivative: Derivative
    linear: bool
    extra_bytes: int
    cotangent_bytes: int
    program: SlotProgram | None = None


_REMEMBERED: BoundedCache[Hashable, _Expected] = BoundedCache(128)
"""By signature, and by whether the recording had a graph."""


def cheapest_linearization(run: Run) -> Linearization:
    """Its slots are deferred, if the derivative can be known without them."""
    if run.is_alone and not (run.recorder.may_have_hooks or run.recorder.met_subclass):
        if run.recorder.met_checkpoint or run.tape.checkpoints:
            return _with_checkpoints(run)
        if (signature := _signature(run)) is not None:
            return _by_signature(run, signature)
    return _at_once(run)


def _signature(run: Run) -> Signature | None:
    if run.heard is None or run.custom or not selftest.SAVED_STATE.works():
        return None
    with grad_mode(True):
        return signature_of(run.recorder.calls, run.nodes, run.heard, run.anchors, run.outputs)


def _by_signature(run: Run, signature: Signature) -> Linearization:
    key = signature.key, run.trainable
    if (expected := _REMEMBERED.get(key)) is not None:
        return _deferred(run, expected, run.watch(signature.saved), key=key, saved=signature.saved)
    recorder = run.recorder.successor()
    tracer = recorder.tracer = SlotTracer(signature)
    recording = run.recording(recorder)
    if not recording.is_sound or recorder.ran_python or recorder.read_values:
        return _checked(run, recording, recorder)
    with grad_mode(run.trainable), full_precision():
        program = tracer.program(recording.held)
    sizes = recording.extra_bytes, recorder.cotangent_bytes
    _REMEMBERED.put(key, _Expected(recording.derivative.without_sites(), True, *sizes, program))
    linearization = _checked(run, recording, recorder)
    return replace(linearization, deferrable=True, derives_slots=program is not None)


def _with_checkpoints(run: Run) -> Linearization:
    """Slots would keep all that the checkpoints recompute, so this recording keeps none."""
    if len(run.custom) > len(run.tape.checkpoints):
        return _at_once(run)
    recorder = run.recorder.successor(keeps_slots=False)
    recording = run.recording(recorder, tested=True)
    met_theirs = recorder.ran_custom_rule or recorder.may_have_hooks
    if met_theirs or not recording.is_sound:
        return _at_once(run)
    sizes = recording.extra_bytes, recorder.cotangent_bytes
    expected = _Expected(recording.derivative, not recorder.ran_python, *sizes)
    return _deferred(run, expected, run.watch([], reads_all=True), gradients=recording.gradients)


def _at_once(run: Run) -> Linearization:
    recorder = run.recorder.successor()
    return _checked(run, run.recording(recorder), recorder)


def _checked(run: Run, recording: Recording, recorder: Recorder) -> Linearization:
    check_parameters_are_used(run.inputs, recording.reached, run.call)
    return run.recorded(recording, recorder)


def _deferred(
    run: Run,
    expected: _Expected,
    watch: StalenessCheck,
    *,
    key: Hashable = None,
    saved: Sequence[Tensor] = (),
    gradients: Gradients | None = None,
) -> Linearization:
    """`key` is where `expected` is remembered, and `saved` is what its program reads.

    `gradients` are what a recording must give.
    """
    derivative, theirs = expected.derivative, run.results if run.trainable else []

    def record() -> LateRecording:
        recorder = run.recorder.successor()
        with internals.without_hooks(theirs):  # any that they have now came later
            recording = run.recording(recorder, tested=gradients is not None)
        is_as_expected = recording.is_sound and recording.derivative.key == derivative.key
        if not is_as_expected:
            _REMEMBERED.discard(key)
        now = recording.gradients
        unchanged = None if gradients is None or now is None else are_alike(now, gradients)
        return LateRecording(run.recorded(recording, recorder, watch), is_as_expected, unchanged)

    derive = None if expected.program is None else partial(_derive, run, expected.program, saved)
    slots = DeferredSlots(len(derivative.slots), record, derive, saved, watch, run.call)
    if derive is None:
        slots.record_before_freeing(theirs)
    return _DeferredLinearization(
        *(arrays_for(run.inputs), run.outputs, run.given_aux, derivative, slots),
        linear=expected.linear,
        pull=Pull(run.tape, run.trainable, run.call, lambda: (derivative, slots.tensors())),
        connected=run.trainable,
        extra_bytes=expected.extra_bytes,
        scratch_bytes=run.scratch_bytes(expected.cotangent_bytes),
        copied_bytes=watch.nbytes,
        deferrable=True,
        derives_slots=derive is not None,
        watch=watch,
        late=slots,
        has_lines=key is None,
    )


def _derive(run: Run, program: SlotProgram, saved: Sequence[Tensor]) -> list[Tensor]:
    with grad_mode(run.trainable), full_precision():
        return run.as_slots(program.run(saved), run.trainable)
