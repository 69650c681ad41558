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
from derivant._util.source import Line
from derivant._util.text import printable

Phase = Literal["forward", "recompute", "backward"]
NAMED = ("scope", "module")
"""The kinds of region that make up a scope's path."""
_SHOWN = 4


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
    times: int = 1
    """The length of a scan, whose body is held once."""
    rule: str = ""
    """What the framework calls its derivative."""
    result: Value | None = None
    _children: dict[Hashable, Region] | None = None

    def new(self, kind: str, name: str, line: Line | None = None, joint: str = "/") -> Region:
        name, scope = printable(name), self.scope
        if kind in NAMED:
            scope = scope + joint + name if scope else name
        return Region(self, kind, name, line, scope)

    def child(self, instance: Hashable, kind: str, name: str, line: Line | None = None) -> Region:
        """Like `new`, but made once for each `instance`."""
        self._children = children = self._children or {}
        if instance not in children:
            children[instance] = self.new(kind, name, line)
        return children[instance]

    def lineage(self) -> Iterator[Region]:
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
    value: Value | None = None
    """The value that it was made for."""
    times: int = 1
    """How often the enclosing scans make it."""
    source: Buffer | None = None
    """What a scan stacks in it, or a branch returns through it."""
    loop: Region | None = None
    """The scan that carries it into each step."""


@dataclass(eq=False, slots=True)
class Value:
    spec: Spec
    buffer: Buffer
    maker: Op | None = None
    stands_for: Value | None = None
    """The value from which it came by no operation: a scan's slice or carry, or an unseen view."""
    name: str = ""
    """Of an argument or parameter."""
    label: str = ""
    numbers: str = ""
    adjoint: Value | None = None

    @property
    def origin(self) -> Value:
        value = self
        while value.stands_for is not None:
            value = value.stands_for
        return value


@dataclass(eq=False, slots=True)
class Op:
    index: int
    name: str
    region: Region
    line: Line | None
    phase: Phase
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    flops: int = 0
    """Over all steps of the enclosing scans."""
    merges: bool = False
    """Whether it only joins branches, and so holds none of its inputs."""


@dataclass(eq=False)
class Execution:
    root: Region = field(default_factory=Region)
    ops: list[Op] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    holds: list[tuple[Buffer, int]] = field(default_factory=list)
    """Buffers that control flow holds through an operation that does not read them."""
    notes: list[str] = field(default_factory=list)

    def value(self, spec: Spec, nbytes: int, maker: Op | None, *, given: bool = False) -> Value:
        """A value in a buffer of its own."""
        buffer = Buffer(nbytes, len(self.ops) if maker is None else maker.index, given=given)
        buffer.value = value = Value(spec, buffer, maker)
        self.buffers.append(buffer)
        if given:
            self.inputs.append(value)
        return value

    def op(
        self, name: str, region: Region, line: Line | None, phase: Phase, inputs: Sequence[Value]
    ) -> Op:
        self.ops.append(op := Op(len(self.ops), printable(name), region, line, phase, inputs))
        return op

    @property
    def forward(self) -> list[Op]:
        return [op for op in self.ops if op.phase == "forward"]

    @property
    def saved(self) -> list[Buffer]:
        """What the forward pass computes and keeps for the backward pass."""
        return [buffer for buffer in self.buffers if buffer.saved and not buffer.given]


def summary(array: Any) -> str:
    """A NumPy array's entries if they are few, and otherwise their range."""
    if array.size <= _SHOWN:
        text = ", ".join(f"{x:.4g}" for x in array.ravel().tolist())
        return f"[{text}]" if array.ndim else text
    sizes = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
    finite = sizes[np.isfinite(sizes)]
    parts = [f"{finite.min():.3g} to {finite.max():.3g}"] if finite.size else []
    if finite.size < sizes.size:
        parts.append(f"{sizes.size - finite.size:,} not finite")
    summary = ", ".join(parts)
    return f"modulus {summary}" if array.dtype.kind == "c" else summary
