"""Buffers as a memory report describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from derivant._ir.execution import Buffer, Execution, Op
from derivant._ir.lifetimes import span
from derivant._ir.specs import Shape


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
class Alive(Residual):
    """A buffer that exists at the peak. `op` and `call` are empty if it existed before the step.

    `kind` is "saved", "gradient", "optimiser state", "result" or "temporary".
    """

    kind: str


@dataclass(frozen=True)
class Input:
    """An argument, parameter or constant. `saved` says whether the backward pass reads it."""

    name: str
    bytes: int
    shape: Shape
    dtype: str
    saved: bool


def residuals_of(execution: Execution, saved: Sequence[Buffer]) -> tuple[Residual, ...]:
    labels = _labels_of_views(execution)
    return tuple(Residual(**_described(buffer, labels)) for buffer in _largest_first(saved))


def alive_at(execution: Execution, op: Op) -> tuple[Alive, ...]:
    labels, length = _labels_of_views(execution), len(execution.ops)
    counted = (buffer for buffer in execution.buffers if buffer.nbytes and not buffer.given)
    alive = [buffer for buffer in counted if buffer.born <= op.index < span(buffer, length).stop]
    return tuple(
        Alive(**_described(b, labels), kind=b.role or ("saved" if b.saved else "temporary"))
        for b in _largest_first(alive)
    )


def _largest_first(buffers: Sequence[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: -buffer.nbytes)


def _labels_of_views(execution: Execution) -> dict[Buffer, str]:
    return {y.buffer: y.label for op in execution.ops for y in op.outputs if y.label}


def _described(buffer: Buffer, labels: Mapping[Buffer, str]) -> dict[str, Any]:
    """The fields of a `Residual`."""
    assert buffer.value is not None
    value = buffer.original_value()
    op = value.maker
    file, line = (op.line if op else None) or (None, None)
    return {
        "bytes": buffer.nbytes,
        "op": op.name if op else "",
        "call": call_name(op) if op else "",
        "shape": buffer.value.spec.shape,
        "dtype": buffer.value.spec.dtype,
        "file": file,
        "line": line,
        "scope": op.region.scope if op else "",
        "label": value.label or labels.get(buffer),
    }


def call_name(op: Op) -> str:
    return op.region.name if op.region.kind == "op" else op.name
