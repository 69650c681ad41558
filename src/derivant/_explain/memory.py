"""The report of `dv.memory`."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from derivant._backends.explain import Footprint
from derivant._explain import memory_text
from derivant._explain.advice import Advice, Adviser, CheckpointPlan
from derivant._explain.buffers import Alive, Input, Residual, alive_at, residuals_of
from derivant._ir.execution import NAMED, Buffer
from derivant._ir.lifetimes import forward_peak, saved_at_once, timeline
from derivant._util.text import Printed, counted, format_bytes

_MOST_OPS_TO_COMPILE = 5_000
"""Printing compiles no more operations than this unasked."""


def ratio_of(footprint: Footprint) -> float:
    saved = sum(buffer.nbytes for buffer in saved_at_once(footprint.execution))
    return saved / max(forward_peak(footprint.plain), 1)


class Memory(Printed):
    """What a gradient or a training step keeps. Arguments and parameters are counted nowhere.

    Attributes:
        is_step: Whether `f` is a whole step, which runs its own backward pass.
        saved_bytes: What is kept from the forward pass for the backward pass, each buffer once. Of
            several passes, it is that of the one which keeps most.
        forward_peak_bytes: The most that a plain evaluation needs between two operations.
        ratio: `saved_bytes` over `forward_peak_bytes`.
        optimiser_bytes: The optimiser's state.
        residuals: The saved buffers, largest first.
        scopes: Saved bytes by scope, nested scopes included, largest first.
        inputs: The arguments, parameters and constants.
        timeline: The bytes that exist during each operation, in order.
        peak_bytes: The most of these. It includes the gradients and the optimiser's state.
        at_peak: The buffers that make up `peak_bytes`, largest first.
        measured_peak_bytes: In PyTorch, the allocator's own peak in an eager run, or `None`.
    """

    def __init__(self, footprint: Footprint, title: str) -> None:
        self._footprint, self._title = footprint, title
        execution = footprint.execution
        saved = saved_at_once(execution)
        self.is_step = execution.is_step
        self.residuals: tuple[Residual, ...] = residuals_of(execution, saved)
        self.scopes = _by_scope(saved)
        self.saved_bytes = sum(buffer.nbytes for buffer in saved)
        self.forward_peak_bytes = forward_peak(footprint.plain)
        self.ratio = self.saved_bytes / max(self.forward_peak_bytes, 1)
        self.optimiser_bytes = sum(
            b.nbytes for b in execution.buffers if b.role == "optimiser state" and b.died is None
        )
        self.inputs = tuple(
            Input(x.name or x.label or "constant", x.spec.nbytes, *x.spec, x.buffer.saved)
            for x in execution.inputs
        )
        self.timeline: tuple[int, ...] = tuple(timeline(execution).tolist())
        self.peak_bytes = max(self.timeline, default=0)
        self._peak_op = (
            execution.ops[self.timeline.index(self.peak_bytes)] if self.timeline else None
        )
        self.at_peak: tuple[Alive, ...] = (
            alive_at(execution, self._peak_op) if self._peak_op else ()
        )
        self.measured_peak_bytes = footprint.measured

    @cached_property
    def compiled_peak_bytes(self) -> int | None:
        """In JAX, what XLA plans for the jitted step or gradient, or `None`. This compiles."""
        return self._footprint.compiled(())

    @cached_property
    def _adviser(self) -> Adviser:
        return Adviser(self._footprint)

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """The scopes that are worth checkpointing, the largest saving first."""
        return self._adviser.ranked("scope")

    @cached_property
    def line_advice(self) -> tuple[Advice, ...]:
        """The same for source lines, and for a cross-entropy that is worth computing in chunks."""
        return self._adviser.ranked("line", "chunks")

    @cached_property
    def plan(self) -> CheckpointPlan:
        """The scopes and lines to checkpoint together for the lowest peak, and that peak."""
        return self._adviser.plan()

    def __repr__(self) -> str:
        execution = self._footprint.execution
        notes, compiled, with_plan = list(execution.notes), None, None
        is_small = len(execution.ops) <= _MOST_OPS_TO_COMPILE
        if is_small or "compiled_peak_bytes" in vars(self):
            compiled = self.compiled_peak_bytes
        elif self._footprint.prunes:
            notes.append("Read compiled_peak_bytes to see XLA's plan too. That compiles.")
        if compiled is not None and any(each.chunks == 1 for each in self.plan.checkpoints):
            if is_small or "compiled_peak_bytes" in vars(self.plan):
                with_plan = self.plan.compiled_peak_bytes
            else:
                notes.append("Read plan.compiled_peak_bytes to see whether XLA's peak would fall.")
        subject = "one step of" if self.is_step else "the gradient of"
        advice = sorted((*self.advice, *self.line_advice), key=lambda each: -each.bytes)
        lines = [
            *memory_text.table(f"Memory of {subject} {self._title}", self._totals(compiled), " r"),
            memory_text.chart(execution, self.timeline),
            *memory_text.peak_table(self._peak_op, self.at_peak),
            *memory_text.saved_tables(self.residuals, self.scopes),
            *memory_text.advice_table(advice),
            *memory_text.plan_table(self.plan, self.peak_bytes, compiled, with_plan),
            *memory_text.library_loss_note([*self.plan.checkpoints, *advice]),
            *map(memory_text.paragraph, notes),
        ]
        return "\n".join(lines).lstrip("\n")

    def _totals(self, compiled: int | None) -> list[Sequence[str]]:
        buffers, arrays = counted(len(self.residuals), "buffer"), counted(len(self.inputs), "array")
        if len(self._footprint.execution.backward_starts) > 1 and self.is_step:
            buffers += ", for one backward pass"
        included = "gradients and optimiser state included"
        if not self.is_step:
            included = "forward and backward, gradients included"
        totals = [
            ("saved for backward", self.saved_bytes, f"in {buffers}"),
            ("forward peak", self.forward_peak_bytes, f"ratio {self.ratio:,.1f}"),
            ("optimiser state", self.optimiser_bytes if self.is_step else None, ""),
            ("peak, by the graph", self.peak_bytes, included),
            ("peak, measured", self.measured_peak_bytes, "by PyTorch's allocator"),
            ("peak, compiled", compiled, "as XLA plans it"),
            ("inputs", sum(x.bytes for x in self.inputs), f"in {arrays}, not counted above"),
        ]
        return [(name, format_bytes(size), note) for name, size, note in totals if size is not None]


def _by_scope(saved: Sequence[Buffer]) -> dict[str, int]:
    totals = Counter[str]()
    for buffer in saved:
        op = buffer.original_value().maker
        assert op is not None
        for path in {region.scope for region in op.region.lineage() if region.kind in NAMED}:
            totals[path] += buffer.nbytes
    return {path: totals[path] for path in sorted(totals, key=lambda path: (-totals[path], path))}
