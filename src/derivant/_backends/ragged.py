"""The protocols by which `dv.ragged` sees a framework.

An item's signature is all of it but the entries of its arrays: structure, shapes, dtypes, devices
and other leaves. A bucket is a set of items that one compiled program serves. They are padded to
the shapes of its template, which is the trace of `f` at the largest size along each axis.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from derivant._backends.devices import Device
from derivant._ir.specs import Array, Shape


class CannotGroupError(Exception):
    """Says why items cannot be padded, traced or batched."""


class UserFunctionError(Exception):
    """A plain call of `f` raised an error. This one describes it, and has it as its `__cause__`."""


class CostPolynomial(NamedTuple):
    """A cost in terms of a trace's numbers: a weighted sum of products of some of them."""

    weights: Any
    slots: Any
    """The positions of the numbers in each product, one product after another."""
    starts: Any
    """Where each product starts in `slots`."""

    @classmethod
    def of(cls, terms: Sequence[tuple[float, Sequence[int]]]) -> "CostPolynomial":
        """From the weight and the slots of each term."""
        # `reduceat` needs at least one term, and a factor in each.
        terms = [(0.0, [0]), *((weight, slots) for weight, slots in terms if len(slots))]
        starts = np.cumsum([0, *(len(slots) for _, slots in terms[:-1])])
        slots = np.array([slot for _, slots in terms for slot in slots])
        return cls(np.array([weight for weight, _ in terms]), slots, starts)

    def __call__(self, numbers: Any) -> float:
        factors = numbers[self.slots].astype(float)
        return float(np.multiply.reduceat(factors, self.starts) @ self.weights)


@dataclass(eq=False)
class ItemTrace:
    """`f` traced at one signature, split into what may change with a size and what may not."""

    skeleton: Hashable
    """The operations and their wiring. Equal for traces that differ only in the next fields."""
    numbers: Any
    """An integer vector: the size of each axis of each value, and settings such as starts.

    A position in it is called a slot.
    """
    is_size: Any
    """For each slot."""
    values: list[Any]
    """Its literals, and the arrays that it closes over."""
    operations: int
    seconds: CostPolynomial
    nbytes: CostPolynomial
    batchable: bool
    holds_tracers: bool
    """If so, it must not outlive the call."""
    native: Any
    """What only the back end reads."""

    @cached_property
    def own_seconds(self) -> float:
        return self.seconds(self.numbers)

    @cached_property
    def own_nbytes(self) -> float:
        return self.nbytes(self.numbers)


class Variation(NamedTuple):
    """Which parts of a trace are arguments of a bucket's program. The rest are its template's."""

    columns: Any
    """For each slot, its place among the numbers that vary, or -1. Equal numbers share a place."""
    varying: tuple[bool, ...]
    """For each of the trace's values."""


class TraceDifference(NamedTuple):
    reason: str
    is_unmaskable: bool
    """Whether an operation changes with the size. Otherwise `f` branches on the size."""


class BucketProgram(Protocol):
    def verify(self) -> None:
        """Raise `CannotGroupError` unless padding is known to change nothing."""

    def __call__(
        self, shared: Sequence[Array], items: Sequence[Any], traces: Sequence[ItemTrace]
    ) -> list[Any]:
        """The result for each item. May raise `CannotGroupError`."""


class TracedFunction(Protocol):
    """`f`, in a framework that compiles for each shape."""

    key: Hashable
    """Equal for functions whose traces are the same. `prepare` sets it."""

    def prepare(self, signatures: Iterable[Any]) -> None:
        """Look at the state of `f` and of the items. May raise `CannotGroupError`."""

    @property
    def shared(self) -> Sequence[Array]:
        """The arrays in `f` that are arguments of its programs."""

    def planning(self) -> AbstractContextManager[None]:
        """Round all calls of `trace`, and before `shared` is read."""

    def trace(self, signature: Hashable, shapes: Sequence[Shape] | None = None) -> ItemTrace:
        """At a signature, with other shapes if they are given. May raise `CannotGroupError`."""

    def program(self, template: ItemTrace, variation: Variation, batch: int) -> BucketProgram: ...

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two values of traces are sure to be equal."""

    def difference(self, first: ItemTrace, second: ItemTrace) -> TraceDifference:
        """Why their skeletons differ."""


class CallProfile(NamedTuple):
    """One eager call."""

    result: Any
    operations: int
    flops: int
    nbytes: int
    obstacle: str
    """Why calls cannot be batched or reordered. Empty if they can."""


@runtime_checkable
class EagerFunction(Protocol):
    """`f`, in a framework that compiles nothing."""

    def profile(self, item: Any) -> CallProfile:
        """Call `f`, and count what it does. May raise `UserFunctionError`."""

    def batched(self, items: Sequence[Any]) -> list[Any]:
        """The results for items of one signature, by one call. May raise `CannotGroupError`."""

    def to_host(self, results: Any) -> Any:
        """A copy of a pytree on the host, made in one transfer."""

    def batch_tolerance(self, results: Any) -> float | None:
        """How far a batch may round differently. `None` if the results' dtypes tell that."""


class RaggedBackend(Protocol):
    def signature(self, item: Any) -> Hashable: ...

    def shapes(self, signature: Hashable) -> list[Shape]: ...

    def wrap(self, f: Callable[[Any], Any], device: Device) -> TracedFunction | EagerFunction: ...

    def thread_settings(self) -> Hashable:
        """Those that a worker must share. Raises `CannotGroupError` under a transform."""

    def using_settings(self, settings: Any) -> AbstractContextManager[Any]: ...

    def is_tracked(self, array: Array) -> bool:
        """Whether autodiff or a transform is following it, and would lose it in NumPy."""

    def is_on_host(self, array: Array) -> bool: ...

    def placer(self, like: Array) -> Callable[[Any], Array]:
        """A function that puts arrays, NumPy's too, where `like` is."""

    def svd(
        self, matrix: Array, dtype: str, rank: int | None, full: bool, signs: Any, device: Any
    ) -> tuple[Array, Array, Array] | None:
        """The framework's own, with `signs` applied. `None` if the matrix is not finite."""

    def use_cache(self, folder: Path, limit: int, *, writable: bool) -> None:
        """Point the imported framework's compile cache at `folder`, all of which is ours."""
