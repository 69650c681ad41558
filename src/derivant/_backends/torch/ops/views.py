"""Reading and writing through views, as operations on the whole of a storage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from derivant._backends.torch.core.tensors import MemoryLayout
from derivant._backends.torch.ops.table import INDEX_MAP
from derivant._ir.operations import ALL, Positional
from derivant._ir.specs import Array, Shape, with_size
from derivant._linear.builder import Linear
from derivant._linear.rules import LinearCall


class Box(NamedTuple):
    """The part of a tensor that a view covers, once the tensor is reshaped to `frame`."""

    frame: Shape
    starts: tuple[int, ...]
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box(tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.starts, self.sizes, strict=True))

    @property
    def windows(self) -> list[tuple[int, int, int]]:
        return [
            (axis, a, n) for axis, (a, n) in enumerate(zip(self.starts, self.sizes, strict=True))
        ]


def box_of(view: MemoryLayout, base: MemoryLayout) -> Box | None:
    """Where `view` lies in `base`, if it is made by slicing, selecting or reshaping it."""
    if (view.dtype, view.flags) != (base.dtype, base.flags) or 0 in (*base.strides, *base.shape):
        return None
    box = _place(view, tuple(base.shape), base.strides, base.offset)
    if box is not None or not base.is_contiguous:
        return box
    # The view's own strides say how the storage was reshaped.
    strides = tuple(dict.fromkeys([*(stride for _, stride in view.steps), 1]))
    pairs = list(zip((prod(base.shape), *strides), strides, strict=False))
    if any(inner == 0 or outer % inner for outer, inner in pairs):
        return None
    return _place(view, tuple(outer // inner for outer, inner in pairs), strides, base.offset)


def _place(view: MemoryLayout, frame: Shape, strides: tuple[int, ...], offset: int) -> Box | None:
    starts, rest = [0] * len(frame), view.offset - offset
    for axis in sorted(range(len(frame)), key=lambda axis: -strides[axis]):
        if frame[axis] > 1:
            starts[axis], rest = divmod(rest, strides[axis])
    sizes, steps = [], view.steps
    for n, stride in zip(frame, strides, strict=True):
        sizes.append(steps.pop(0)[0] if n > 1 and steps and steps[0][1] == stride else 1)
    inside = all(0 <= a <= n - size for a, size, n in zip(starts, sizes, frame, strict=True))
    return Box(frame, tuple(starts), tuple(sizes)) if inside and not rest and not steps else None


def _read(call: LinearCall) -> Linear:
    builder, box = call.builder, call.op.box
    x = builder.reshape(call.x, box.frame)
    for axis, start, size in box.windows:
        x = builder.slice(x, axis, start, size)
    return builder.reshape(x, call.shape)


def _write(call: LinearCall) -> Linear:
    builder, box, (whole, part) = call.builder, call.op.box, call.inputs
    shape = box.frame
    whole = builder.reshape(whole, shape) if isinstance(whole, Linear) else whole
    # The result is the part, and the slabs of the old tensor that lie around it.
    pieces: list[tuple[Linear, Sequence[int]]] = []
    if isinstance(part, Linear):
        pieces.append((builder.reshape(part, box.sizes), box.starts))
    corner = (0,) * len(shape)
    for axis, start, size in box.windows:
        if isinstance(whole, Linear):
            for first, count in (0, start), (start + size, shape[axis] - start - size):
                if count:
                    slab = builder.slice(whole, axis, first, count)
                    pieces.append((slab, with_size(corner, axis, first)))
            whole, corner = (
                builder.slice(whole, axis, start, size),
                with_size(corner, axis, start),
            )
    placed = []
    for x, starts in pieces:
        for axis, start in enumerate(starts):
            x = builder.pad(x, axis, start, shape[axis] - start - x.shape[axis])
        placed.append(x)
    return builder.reshape(builder.add(*placed), call.shape)


@dataclass(frozen=True)
class ViewRead(Positional):
    """A view of a storage's whole tensor."""

    box: Box
    shape: Shape
    name = "view"
    facts = replace(INDEX_MAP, lowering=_read)

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        return [inputs[0].reshape(self.box.frame)[self.box.slices].reshape(self.shape)]


@dataclass(frozen=True)
class ViewWrite(Positional):
    """A storage's whole tensor, after its second input has been written to part of it."""

    box: Box
    name = "assignment"
    facts = replace(INDEX_MAP, linear_in=ALL, drops=True, lowering=_write)

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        whole = inputs[0].reshape(self.box.frame).clone()
        whole[self.box.slices] = inputs[1].reshape(self.box.sizes)
        return [whole.reshape(inputs[0].shape)]
