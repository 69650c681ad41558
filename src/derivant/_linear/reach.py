"""Which entries of its inputs a native step can read, whatever its constants hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from derivant._linear.constants import Constant

Pairs: TypeAlias = tuple[Any, Any]
"""Positions along an axis of the output, and the position in the input that each reads."""


class Window(NamedTuple):
    """Output `i` reads `i * stride + k * dilation - padding` of an input with `spread` gaps."""

    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    spread: int = 1

    def pairs(self, outputs: int, inputs: int) -> Pairs:
        out, k = np.indices((outputs, self.size)).reshape(2, -1)
        read, gap = np.divmod(out * self.stride + k * self.dilation - self.padding, self.spread)
        inside = (gap == 0) & (read >= 0) & (read < inputs)
        return out[inside], read[inside]


class Bins(NamedTuple):
    """Each output reads the equal shares of the input that overlap its own."""

    shares: int | None = None
    """How many shares there are. By default, one for each output."""

    def pairs(self, outputs: int, inputs: int) -> Pairs:
        count = self.shares or outputs
        share = np.arange(outputs) * count // outputs
        first, last = share * inputs // count, -(-(share + 1) * inputs // count)
        out, k = np.indices((outputs, (last - first).max())).reshape(2, -1)
        inside = first[out] + k < last[out]
        return out[inside], (first[out] + k)[inside]


class Backward(NamedTuple):
    """The transpose of a window or of bins."""

    of: Window | Bins

    def pairs(self, outputs: int, inputs: int) -> Pairs:
        return self.of.pairs(inputs, outputs)[::-1]


Span: TypeAlias = Window | Bins | Backward | None
"""`None` is an axis along which each entry reads only itself."""


class Separable(NamedTuple):
    """A step of one input, which reads a box: for each output axis, an input axis and a span."""

    axes: tuple[tuple[int, Span], ...]

    @staticmethod
    def trailing(rank: int, spans: list[Any]) -> Separable:
        return Separable(tuple(enumerate([None] * (rank - len(spans)) + spans)))


class Moves(NamedTuple):
    """An index map, perhaps adding up what it moves. Running it on numbered entries shows how."""


class Body(NamedTuple):
    """A nested program, and the positions of its sources and sinks among the body's own."""

    program: Any
    """A `Program`, whose steps have reaches in turn."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Trips:
    """What it takes to run the program of a scan's body, in place of the framework's scan."""

    count: int
    slots: tuple[Constant, ...]
    """The body's slots, as constants of the outer program. One that varies has an axis of trips."""
    recomputes: bool
    """Whether those hold much more than the scan's operands do, as under `checkpoint`."""
    run: Callable[..., tuple[list[Any], list[Any]]]
    """`run(trip, state, stacks, reverse)`, where `trip(state, slices)` gives `(state, results)`."""


class Nested(NamedTuple):
    """A scan, a loop, or a choice among several bodies."""

    bodies: tuple[Body, ...]
    inputs: tuple[int, ...]
    """For each input of the step, its position among a body's inputs. Likewise `outputs`."""
    outputs: tuple[int, ...]
    fixed: int
    """A body's inputs are `fixed` constants, `carried` states, and then slices of sequences."""
    carried: int = 0
    trips: int | None = 1
    """`None` if the values decide."""
    reverse: bool = False
    is_choice: bool = False
    opened: Trips | None = None


Reach: TypeAlias = Separable | Moves | Nested
