"""The protocols by which `dv.ragged` sees a framework."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from derivant._backends.devices import Device
from derivant._ir.specs import Array, Shape

Batched = Callable[[Sequence[Any]], list[Any]]
"""From some items to their results."""


class Unsuited(Exception):
    """Why items cannot be padded, traced or batched."""


class CostPolynomial(NamedTuple):
    """A cost in terms of a trace's numbers: a weighted sum of products of some of them."""

    weights: Any
    slots: Any
    starts: Any

    @classmethod
    def of(cls, terms: Sequence[tuple[float, Sequence[int]]]) -> "CostPolynomial":
        terms = [(0.0, [0]), *(term for term in terms if len(term[1]))]
        starts = np.cumsum([0, *(len(slots) for _, slots in terms[:-1])])
        slots = np.array([slot for _, slots in terms for slot in slots])
        return cls(np.array([weight for weight, _ in terms]), slots, starts)

    def __call__(self, numbers: Any) -> float:
        factors = numbers[self.slots].astype(float)
        return float(np.multiply.reduceat(factors, self.starts) @ self.weights)


@dataclass(eq=False)
class Sketch:
    """One trace of `f`, split into what may change with an item's size and what may not."""

    skeleton: Hashable
    """Equal for traces that differ only in `numbers` and `values`."""
    numbers: Any
    """An integer vector, of the size of each axis of each value, and of settings such as starts."""
    is_size: Any
    values: list[Any]
    """Its literals, and the arrays that it closes over."""
    operations: int
    seconds: CostPolynomial
    nbytes: CostPolynomial
    batchable: bool
    transient: bool
    """Whether it holds tracers, and so must not outlive the call."""
    native: Any

    @cached_property
    def own_seconds(self) -> float:
        return self.seconds(self.numbers)


class Variation(NamedTuple):
    """What a program is told for each item. All else is as in its template."""

    columns: Any
    """For each number, its place among those that vary, or -1. Equal numbers share a place."""
    varying: tuple[bool, ...]
    """For each value."""


class BucketProgram(Protocol):
    def verify(self) -> None:
        """Raise `Unsuited` unless padding is known to change nothing."""

    def __call__(
        self, shared: Sequence[Array], items: Sequence[Any], sketches: Sequence[Sketch]
    ) -> list[Any]: ...


class Tracing(Protocol):
    """`f`, in a framework that compiles for each shape."""

    @property
    def key(self) -> Hashable:
        """Equal for functions whose traces are the same."""

    @property
    def shared(self) -> Sequence[Array]:
        """The arrays in `f` that are arguments of its programs."""

    def sketch(self, signature: Hashable, shapes: Sequence[Shape] | None = None) -> Sketch:
        """For items of a signature, or with other shapes. May raise `Unsuited`."""

    def program(self, template: Sketch, layout: Variation, batch: int) -> BucketProgram: ...

    def same(self, first: Any, second: Any) -> bool:
        """Whether two of a sketch's values are sure to be equal."""

    def difference(self, first: Sketch, second: Sketch) -> tuple[str, bool]:
        """Why their skeletons differ, and whether an operation is at fault, not a branch."""


class CallProfile(NamedTuple):
    """One eager call."""

    result: Any
    operations: int
    flops: int
    nbytes: int
    obstacle: str
    """Why calls cannot be batched or reordered."""


@runtime_checkable
class Eager(Protocol):
    """`f`, in a framework that compiles nothing."""

    def survey(self, item: Any) -> CallProfile: ...

    def batched(self, items: Sequence[Any]) -> list[Any]:
        """For items of one signature. May raise anything."""

    def on_host(self, results: Any) -> tuple[Any, float | None]:
        """A copy in one read; and how far a batch may round differently, if dtypes do not say."""


class RaggedBackend(Protocol):
    def signature(self, item: Any) -> Hashable:
        """Equal for items that differ only in the entries of their arrays."""

    def shapes(self, signature: Hashable) -> list[Shape]: ...

    def subject(self, f: Callable[[Any], Any], device: Device) -> Tracing | Eager: ...

    def mode(self) -> Hashable:
        """This thread's settings, for a worker. Raises `Unsuited` under a transform."""

    def in_mode(self, mode: Any) -> AbstractContextManager[Any]: ...

    def is_followed(self, array: Array) -> bool:
        """Whether a derivative or a transform would lose track of it on the host."""

    def on_host(self, array: Array) -> bool: ...

    def to_numpy(self, array: Array) -> Any: ...

    def placer(self, like: Array) -> Callable[[Any], Array]:
        """Puts arrays, NumPy's too, where `like` is."""

    def svd(
        self, matrix: Array, dtype: str, rank: int | None, full: bool, signs: Any, device: Any
    ) -> tuple[Array, Array, Array] | None:
        """The framework's own, with `signs` applied. `None` if the matrix is not finite."""

    def use_cache(self, folder: Path, limit: int, *, writable: bool) -> None:
        """Point the imported framework's compile cache at `folder`, all of which is ours."""
