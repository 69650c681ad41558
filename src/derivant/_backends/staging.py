"""The protocol by which `simplify` and `derivative` see a framework."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol

from derivant._ir.differential import Differential
from derivant._ir.specs import Array, Spec
from derivant._ir.terms import Expression
from derivant._util.errors import BadStateError
from derivant._util.source import Line
from derivant._util.state.watch import Watch

Flat = Callable[..., Sequence[Array]]
"""Takes arrays, and gives a list of arrays."""
Orders = Sequence[tuple[int, int]]
"""Pairs of an input's position and an order, applied in turn."""
Guard = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""From one call's arguments and results, to results that refuse any derivative that is lost."""
_UNCOMPILED_CALLS = 3
Applies = Callable[[Sequence[Array]], bool]


def unguarded(arrays: Sequence[Array], results: Sequence[Array]) -> Sequence[Array]:
    return results


def compiled_later(uncompiled: Flat, compiled: Flat) -> Flat:
    """For a size that may never come again. A first call of `compiled` takes seconds."""
    calls = itertools.count()
    return lambda *arrays: (compiled if next(calls) >= _UNCOMPILED_CALLS else uncompiled)(*arrays)


class UntraceableError(BadStateError):
    """What `f` does depends on more than the shapes of its arguments."""

    why = ""

    @classmethod
    def because(
        cls, call: str, what: str, line: Line | None, fix: str | None = None
    ) -> "UntraceableError":
        why = f"{what} at {line}" if line else what
        error = cls._at(
            call,
            f"f cannot be traced once for all values: {why}",
            fix or "use `where` for an `if`, and the framework's functions for math's or NumPy's.",
        )
        error.why = why
        return error


class Caution(IntEnum):
    """How a trace treats a fast route whose result is tested."""

    TRUSTING = 0
    """It takes every one."""
    TESTING = 1
    """It takes those that pass now."""
    SAFE = 2
    """It takes none."""


class AssumptionFailedError(Exception):
    """A test that the trace took to pass has failed. Nothing has been stored."""

    def __init__(self, same_draws: Callable[[], AbstractContextManager[Any]]) -> None:
        """Within `same_draws()`, another attempt draws the random numbers that this one did."""
        super().__init__()
        self.same_draws = same_draws


class SizeWatcher(Protocol):
    follows: bool
    """Whether `f` is given stand-ins for sizes. Its trace then counts only if it generalises."""

    def clear(self) -> None:
        """Before `f` is traced again."""

    def installed(self, scopes: Sequence[dict[str, Any]]) -> AbstractContextManager[None]:
        """`scopes` are the globals of the code that may call `len`."""


class SizeStudy(Protocol):
    """Traces that differ only in the sizes of their inputs."""

    def observer(self, arrays: Sequence[Array], *, follows: bool) -> SizeWatcher:
        """For the next trace."""

    def generalised(
        self,
        observer: Any,
        expression: Expression,
        arrays: Sequence[Array],
        identity: Hashable,
        *,
        native: bool,
    ) -> tuple[Applies, Flat] | None:
        """Adds a trace. Those of one `identity` may give a program for many sizes, and a test."""


@dataclass
class TraceOptions:
    """How a function is to be traced. The default suits one of our own."""

    reached: Mapping[str, Any] = field(default_factory=dict)
    """What it is known to reach, by name."""
    watch: Watch | None = None
    smooth: bool = False
    """Whether to choose operations for their higher derivatives."""
    caution: Caution = Caution.TRUSTING
    mirrors_modes: bool = False
    """Whether to run it in the modes of the call, and not in those that serve every call."""
    keeps_effects: bool = False
    """Whether what it assigns to a module stays."""
    line: Callable[[], Line | None] | None = None
    """Gives the user's line behind the present operation, where the stack does not show it."""
    notes_requests: bool = False
    """Whether to note the derivatives that it asks for. Its terms then have aliases."""
    in_transform: bool = False
    sizes: Any = None
    """From `SizeStudy.observer`."""
    stand_ins: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    """By identity, arrays of its state, each with the one that the trace holds in its place."""

    def held_for(self, array: Array) -> Array:
        return self.stand_ins.get(id(array), (array, array))[1]


class StagingBackend(Protocol):
    mode_names: frozenset[str]
    """The names by which code can ask for what `modes` gives."""

    def is_array(self, leaf: Any) -> bool:
        """Whether an argument's leaf is traced. Any other is part of the state."""

    def flatten(self, tree: Any) -> tuple[list[Any], Any]:
        """With a structure that rebuilds it as it was, down to the order of keys."""

    def static_parts(self, tree: Any) -> list[Any]:
        """What the structure of a pytree holds beside its leaves."""

    def signature(
        self, arrays: Sequence[Array], points: int, state: Sequence[Array]
    ) -> tuple[Hashable, Hashable]:
        """All that a trace depends on but sizes; and the sizes, except of the first `points`."""

    def modes(self, arrays: Sequence[Array]) -> Hashable:
        """The settings that matter only if `f` asks for them. `None` if they are the usual ones."""

    def in_transform(self) -> bool:
        """Whether arrays in the state may need stand-ins."""

    def is_tracing(self) -> bool:
        """Whether a trace of ours is being made, which can follow `f` itself."""

    def anchors(self, arrays: Sequence[Array]) -> list[Array]:
        """Equal arrays that nothing else reads, to differentiate in."""

    def note_operators(
        self,
        outputs: Sequence[Array],
        variables: Sequence[Array],
        results: Sequence[Array],
        operators: Sequence[Differential],
    ) -> None:
        """Tells the trace that is being made of a `DerivativeRequest`."""

    def size_study(self) -> SizeStudy | None:
        """`None` if each shape needs a program of its own in any case."""

    def trace(
        self, function: Flat, arrays: Sequence[Array], call: str, options: TraceOptions
    ) -> Expression:
        """This has no effects in the framework. It pins on `options.watch` what it has frozen."""

    def guard(
        self,
        function: Flat,
        traced: Expression,
        like: Sequence[Array],
        orders: Orders,
        call: str,
        options: TraceOptions,
    ) -> Guard:
        """Raises if the framework would silently lose a derivative that these orders need."""

    def untraced(self, function: Flat, arrays: Sequence[Array], count: int, orders: Orders) -> Any:
        """The derivative at the first `count` arrays' entries, untraced; or `NotImplemented`."""

    def scalar(self, value: Any, spec: Spec, like: Sequence[Array]) -> Array: ...

    def runner(self, expression: Expression, like: Sequence[Array]) -> Flat:
        """The operations one by one, which can be traced again."""

    def compiled(self, expression: Expression, like: Sequence[Array], *, native: bool) -> Flat:
        """Its results share no memory. `native` asks for a compiler that is not the default."""

    def thrifty(self, function: Flat) -> Flat:
        """Its backward pass repeats the elementwise work, if that is faster than keeping it."""

    def evaluate(self, expression: Expression, like: Sequence[Array]) -> Sequence[Array]:
        """Concrete results of an expression that has no inputs."""

    def example(self, spec: Spec, like: Sequence[Array]) -> Array:
        """Something to trace with."""

    def push(
        self, function: Flat, arrays: Sequence[Array], tangents: Mapping[int, Array]
    ) -> Sequence[Array]:
        """The results, and then their tangents."""

    def derivative(self, function: Flat, arrays: Sequence[Array], position: int) -> Sequence[Array]:
        """The derivative of each result in one scalar argument, by reverse mode."""

    def gradients(
        self, function: Flat, arrays: Sequence[Array], variables: int, kept: int
    ) -> tuple[Sequence[Array], Sequence[Sequence[Array]]]:
        """The first `kept` results; and for each other, its sum's gradient in the first arrays."""

    def points(self, given: Sequence[Any]) -> list[Array]:
        """Numbers and arrays, as arrays. Python's numbers become floating."""

    def first(self, array: Array) -> Array:
        """A scalar like the entries of `array`, to trace with."""

    def pointwise(
        self, expression: Expression, like: Sequence[Array], count: int, call: str, *, native: bool
    ) -> Flat:
        """Compiled, and mapped over its first `count` inputs, which broadcast together."""
