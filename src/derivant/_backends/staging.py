"""The protocol by which `simplify` and `derivative` see a framework."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from derivant._ir.specs import Array, Spec
from derivant._ir.terms import Expression
from derivant._util.errors import BadStateError
from derivant._util.source import Line

Flat = Callable[..., Sequence[Array]]
"""Takes arrays, and gives a list of arrays."""
Orders = Sequence[tuple[int, int]]
"""Pairs of an input's position and an order, applied in turn."""
Guard = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""From one call's arguments and results, to results that refuse any derivative that is lost."""


def unguarded(arrays: Sequence[Array], results: Sequence[Array]) -> Sequence[Array]:
    return results


class UntraceableError(BadStateError):
    """What `f` does depends on more than the shapes of its arguments."""

    @classmethod
    def because(
        cls, call: str, what: str, line: Line | None, fix: str | None = None
    ) -> "UntraceableError":
        return cls._at(
            call,
            f"f cannot be traced once for all values: {what}" + (f" at {line}" if line else ""),
            fix or "use `where` for an `if`, and the framework's functions for math's or NumPy's.",
        )


class StagingBackend(Protocol):
    def is_array(self, leaf: Any) -> bool:
        """Whether an argument's leaf is traced. Any other is part of the signature."""

    def signature(self, arrays: Sequence[Array], *, shapes: bool = True) -> Hashable: ...

    def trace(
        self,
        function: Flat,
        arrays: Sequence[Array],
        call: str,
        reachable: Mapping[str, Any],
        *,
        smooth: bool = False,
    ) -> Expression:
        """This has no effects. If `smooth`, operations are chosen for their higher derivatives."""

    def guard(
        self,
        function: Flat,
        traced: Expression,
        like: Sequence[Array],
        orders: Orders,
        call: str,
        reachable: Mapping[str, Any],
    ) -> Guard:
        """Raises if the framework would silently lose a derivative that these orders need."""

    def runner(self, expression: Expression, like: Sequence[Array]) -> Flat:
        """The operations one by one, which can be traced again."""

    def compiled(self, expression: Expression, like: Sequence[Array], *, native: bool) -> Flat:
        """Its results share no memory. `native` asks for a compiler that is not the default."""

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

    def points(self, given: Sequence[Any]) -> list[Array]:
        """Numbers and arrays, as arrays. Python's numbers become floating."""

    def first(self, array: Array) -> Array:
        """A scalar like the entries of `array`, to trace with."""

    def pointwise(
        self, expression: Expression, like: Sequence[Array], count: int, call: str, *, native: bool
    ) -> Flat:
        """Compiled, and mapped over its first `count` inputs, which broadcast together."""
