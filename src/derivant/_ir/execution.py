"""What one evaluation did, forward and backward: its operations, values, buffers and regions.

A `Graph` is made to be run again. An `Execution` is made to be looked at: it holds no arrays, and
it knows which values share memory and how long that memory is held.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from derivant._ir.specs import Spec
from derivant._util.source import LibraryFrame, Line
from derivant._util.text import printable

Phase = Literal["forward", "recompute", "backward", "update"]
"""Only a training step has an update: its optimiser, and all that follows its last backward."""
BACKWARD = ("recompute", "backward")
"""The phases of a backward pass."""
Role = Literal["", "gradient", "optimiser state", "result"]
NAMED = ("scope", "module")
"""The kinds of region that make up a scope's path."""
_MOST_ENTRIES_SHOWN = 4


@dataclass(eq=False, slots=True)
class Region:
    """One call of something. Its forward operations and their backward ones share the region.

    The kind "op" is a call of a framework's function. Others are "scope", "module", "custom",
    "scan", "while", "cond", "branch", "checkpoint", "recompute", "jit" and "fusion".
    """

    parent: Region | None = None
    kind: str = "root"
    name: str = ""
    line: Line | None = None
    scope: str = ""
    """The path of the scopes and modules around it, itself included."""
    times: int = 1
    """The length of a scan, whose body is held once."""
    rule: str = ""
    """The framework's name for its derivative. For a module, the name of its class."""
    frames: tuple[LibraryFrame, ...] = ()
    """The library's calls that lead from the user's line to it."""
    lines: tuple[Line, ...] = ()
    """The user's lines that are running when it starts, outermost first, from inside `f` on."""
    is_differentiated: bool = True
    """False for a step's own loop, which has whole backward passes in its body."""
    result: Value | None = None
    _children: dict[Hashable, Region] | None = None

    def new(self, kind: str, name: str, line: Line | None = None, joint: str = "/") -> Region:
        """A region inside this one. `joint` comes before its name in the path of scopes."""
        name, scope = printable(name), self.scope
        if kind in NAMED:
            scope = scope + joint + name if scope else name
        return Region(self, kind, name, line, scope)

    def child(
        self, instance: Hashable, kind: str, name: str, line: Line | None = None, joint: str = "/"
    ) -> Region:
        """Like `new`, but made once for each `instance`."""
        if self._children is None:
            self._children = {}
        if instance not in self._children:
            self._children[instance] = self.new(kind, name, line, joint)
        return self._children[instance]

    def lineage(self) -> Iterator[Region]:
        """This region and those around it, innermost first."""
        region: Region | None = self
        while region is not None:
            yield region
            region = region.parent


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory, which several values may share. It exists during operations `born` to `died` - 1."""

    nbytes: int
    born: int
    died: int | None = None
    """`None` if it outlives the evaluation."""
    given: bool = False
    """An argument, parameter or constant, which exists anyway."""
    saved: bool = False
    """Whether it is kept from the forward pass for the backward pass."""
    value: Value | None = None
    """The value that it was made for."""
    times: int = 1
    """How often the enclosing scans make it."""
    source: Buffer | None = None
    """The buffer that a scan stacks into this one, or that a branch returns through it."""
    loop: Region | None = None
    """The loop whose carry it holds."""
    role: Role = ""
    """A buffer with a role is counted even if it existed before. It is then born at 0."""

    def original_value(self) -> Value:
        """The value that an operation put in it, seen through branches and scans."""
        buffer = self
        while buffer.source is not None and buffer.value and buffer.value.stands_for is None:
            inner = buffer.source.value
            if inner is None or inner.origin.maker is None:
                break
            buffer = buffer.source
        assert buffer.value is not None
        return buffer.value.origin


@dataclass(eq=False, slots=True)
class Value:
    spec: Spec
    buffer: Buffer
    maker: Op | None = None
    stands_for: Value | None = None
    """What it is a slice, a carry or a view of, where no recorded operation made it."""
    name: str = ""
    """The name of the argument or parameter that it is."""
    label: str = ""
    """The names that `dv.label` gave it."""
    numbers: str = ""
    """A `summary` of its entries, if those were asked for."""
    adjoint: Value | None = None

    def add_label(self, name: str) -> None:
        """Labels a value that may have a label already."""
        if not self.label:
            self.label = name
        elif f", {name}, " not in f", {self.label}, ":
            self.label += f", {name}"

    @property
    def origin(self) -> Value:
        """The end of the chain of `stands_for`."""
        value = self
        while value.stands_for is not None:
            value = value.stands_for
        return value


@dataclass(eq=False, slots=True)
class Op:
    """One operation. `index` is its position in `Execution.ops`."""

    index: int
    name: str
    region: Region
    line: Line | None
    phase: Phase
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    flops: int = 0
    """Summed over all steps of the enclosing scans."""
    normalised: int = 0
    """For PyTorch's `_log_softmax`, the length of the axis that it works along."""
    merges: bool = False
    """Whether it only joins branches, and so holds none of its inputs."""


@dataclass(eq=False)
class Execution:
    root: Region = field(default_factory=Region)
    ops: list[Op] = field(default_factory=list)
    """In order. All the forward operations come first, unless it is a step."""
    buffers: list[Buffer] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    holds: list[tuple[Buffer, int]] = field(default_factory=list)
    """Buffers that control flow keeps alive, each with the index of an operation to last until."""
    notes: list[str] = field(default_factory=list)
    is_step: bool = False
    """Whether it is a training step, which runs any number of backward passes itself."""

    def value(self, spec: Spec, nbytes: int, maker: Op | None, *, given: bool = False) -> Value:
        """A value in a buffer of its own."""
        born = len(self.ops) if maker is None else maker.index
        buffer = Buffer(nbytes, born, given=given)
        value = Value(spec, buffer, maker)
        buffer.value = value
        self.buffers.append(buffer)
        if given:
            self.inputs.append(value)
        return value

    def op(
        self, name: str, region: Region, line: Line | None, phase: Phase, inputs: Sequence[Value]
    ) -> Op:
        op = Op(len(self.ops), printable(name), region, line, phase, inputs)
        self.ops.append(op)
        return op

    @property
    def forward(self) -> list[Op]:
        return [op for op in self.ops if op.phase == "forward"]

    @property
    def backward_starts(self) -> list[int]:
        """The index of the first operation of each backward pass."""
        pairs = zip([None, *self.ops], self.ops, strict=False)
        return [
            op.index
            for before, op in pairs
            if op.phase in BACKWARD and (before is None or before.phase not in BACKWARD)
        ]

    @property
    def saved(self) -> list[Buffer]:
        """What the forward pass computes and keeps for the backward pass."""
        return [buffer for buffer in self.buffers if buffer.saved and not buffer.given]

    @property
    def saved_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.saved)


def summary(array: Any) -> str:
    """A NumPy array's entries if they are few, and otherwise their range."""
    if array.size <= _MOST_ENTRIES_SHOWN:
        text = ", ".join(f"{x:.4g}" for x in array.ravel().tolist())
        return f"[{text}]" if array.ndim else text
    is_complex = array.dtype.kind == "c"
    reals = np.abs(array) if is_complex else array.astype(np.float64)
    finite = reals[np.isfinite(reals)]
    parts = []
    if finite.size:
        parts.append(f"{finite.min():.3g} to {finite.max():.3g}")
    if finite.size < reals.size:
        parts.append(f"{reals.size - finite.size:,} not finite")
    text = ", ".join(parts)
    return f"modulus {text}" if is_complex else text
