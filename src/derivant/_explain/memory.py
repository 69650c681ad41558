"""The report of `dv.memory`."""

from dataclasses import dataclass
from functools import cached_property

from derivant._backends.explain import Footprint
from derivant._explain.advice import Advice, advise
from derivant._explain.tables import memory_text
from derivant._ir.execution import NAMED, Buffer, Value
from derivant._ir.lifetimes import forward_peak, timeline
from derivant._ir.specs import Shape
from derivant._util.text import Printed

_MOST_COMPILED = 5_000
"""Printing compiles no more operations than this unasked."""


@dataclass(frozen=True)
class Residual:
    """A buffer that the backward pass needs, described by the operation that made it.

    `call` is the framework's function that ran `op`, such as "dropout".
    """

    bytes: int
    op: str
    call: str
    shape: Shape
    dtype: str
    file: str | None
    line: int | None
    scope: str
    label: str | None


@dataclass(frozen=True)
class Input:
    """An argument, parameter or constant. `saved` says whether the backward pass reads it."""

    name: str
    bytes: int
    shape: Shape
    dtype: str
    saved: bool


def made_as(buffer: Buffer) -> Value:
    """The value that an operation put in it, seen through branches and scans."""
    while buffer.source is not None and buffer.value and buffer.value.stands_for is None:
        inner = buffer.source.value
        if inner is None or inner.origin.maker is None:
            break
        buffer = buffer.source
    assert buffer.value is not None
    return buffer.value.origin


def ratio_of(footprint: Footprint) -> float:
    saved = sum(buffer.nbytes for buffer in footprint.execution.saved)
    return saved / max(forward_peak(footprint.plain), 1)


class Memory(Printed):
    """What reverse mode keeps. Arguments and parameters are listed, and counted nowhere.

    Attributes:
        saved_bytes: What is kept from the forward pass for the backward pass, each buffer once.
        forward_peak_bytes: The most that a plain evaluation needs between two operations.
        ratio: `saved_bytes` over `forward_peak_bytes`.
        residuals: The saved buffers, largest first.
        scopes: Saved bytes by scope, nested scopes included, largest first.
        inputs: The arguments, parameters and constants.
        timeline: The bytes that exist during each operation, forward and then backward.
        peak_bytes: The most of these. It includes the gradients.
        measured_peak_bytes: In PyTorch, the allocator's own peak in an eager run, or `None`.
    """

    def __init__(self, footprint: Footprint, title: str) -> None:
        self._footprint, self._title = footprint, title
        execution = footprint.execution
        labels = {y.buffer: y.label for op in execution.ops for y in op.outputs if y.label}
        residuals, scopes = [], dict[str, int]()
        for buffer in execution.saved:
            value = made_as(buffer)
            op, label = value.maker, value.label or labels.get(buffer)
            assert op is not None and buffer.value is not None
            (file, line), (shape, dtype) = op.line or (None, None), buffer.value.spec
            call, scope = op.region.name if op.region.kind == "op" else op.name, op.region.scope
            residuals.append(
                Residual(buffer.nbytes, op.name, call, shape, dtype, file, line, scope, label)
            )
            for path in {r.scope for r in op.region.lineage() if r.kind in NAMED}:
                scopes[path] = scopes.get(path, 0) + buffer.nbytes
        self.residuals = tuple(sorted(residuals, key=lambda residual: -residual.bytes))
        self.scopes = dict(sorted(scopes.items(), key=lambda item: (-item[1], item[0])))
        self.saved_bytes = sum(residual.bytes for residual in residuals)
        self.forward_peak_bytes = forward_peak(footprint.plain)
        self.ratio = self.saved_bytes / max(self.forward_peak_bytes, 1)
        self.inputs = tuple(
            Input(x.name or x.label or "constant", x.spec.nbytes, *x.spec, x.buffer.saved)
            for x in execution.inputs
        )
        self.timeline: tuple[int, ...] = tuple(timeline(execution).tolist())
        self.peak_bytes = max(self.timeline, default=0)
        self.measured_peak_bytes = footprint.measured

    @cached_property
    def compiled_peak_bytes(self) -> int | None:
        """In JAX, what XLA plans for the jitted value and gradient, or `None`. This compiles."""
        return self._footprint.compiled()

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """The scopes that are worth checkpointing, the largest saving first."""
        return advise(self._footprint.execution, prunes=self._footprint.prunes)

    def __repr__(self) -> str:
        execution = self._footprint.execution
        asked = "compiled_peak_bytes" in vars(self) or len(execution.ops) <= _MOST_COMPILED
        notes = list(execution.notes)
        if self._footprint.prunes and not asked:
            notes.append("Read compiled_peak_bytes to see XLA's plan too. That compiles.")
        compiled = self.compiled_peak_bytes if asked else None
        return memory_text(self, self._title, len(execution.forward), compiled, notes)
