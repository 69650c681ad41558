"""What the checker needs of a framework: its own derivatives, and a view of each operation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeAlias

from derivant._backends.core import Core
from derivant._ir.specs import Array, Spec
from derivant._util.source import Line

FlatFunction: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
"""From floating arrays to floating arrays."""


class Role(Enum):
    """Where an operation's derivative comes from. The values are kinds of finding."""

    BUILT_IN = "built-in"
    CUSTOM = "rule"
    HOOK = "hook"
    CUT = "cut"


class InterceptedCall(NamedTuple):
    """An operation that is about to run."""

    name: str
    role: Role
    line: Line | None
    inputs: Sequence[Array]
    active: Sequence[bool]
    """Which inputs carry a derivative."""
    run: FlatFunction
    defined: Line | None = None
    """Where a custom rule or a hook was written."""


Handler: TypeAlias = Callable[[InterceptedCall], Sequence[Array]]
"""Runs a call once, and gives its floating results or others in their place."""


class NamedArray(NamedTuple):
    name: str
    array: Array


class Harness(Protocol):
    """Runs the user's function without side effects, and knows what it closes over.

    The properties describe the function once `survey` has run it.
    """

    @property
    def parameters(self) -> Sequence[NamedArray]:
        """The trainable arrays that it closes over, with their names."""

    @property
    def dtypes(self) -> set[str]:
        """Floating dtypes that derivatives pass through inside it."""

    @property
    def undifferentiable(self) -> set[int]:
        """The outputs that the operation which made them declares to have no derivative."""

    @property
    def untracked(self) -> set[int]:
        """The outputs that the framework holds to be constants, for whatever reason."""

    @property
    def connected(self) -> bool:
        """Whether some output is known to be computed from an input, if only as `0 * x`."""

    @property
    def has_cuts(self) -> bool:
        """Whether it cuts a gradient, in a framework that cannot widen all that follows a cut."""

    @property
    def operations(self) -> int:
        """How many operations a run dispatches from Python. A compiled program has none."""

    @property
    def notes(self) -> Sequence[str]:
        """Remarks for the report."""

    @property
    def widenings(self) -> int:
        """How many ways `prepare` has to run a program in float64."""

    def survey(self, function: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run `function` and learn what it reaches. Only what every survey saw is kept."""

    def resolve(self, target: Any) -> Sequence[NamedArray] | None:
        """The named arrays that an entry of `wrt` stands for, if it is a module or an array."""

    def bind(self, originals: Sequence[Any], arrays: Sequence[Array]) -> None:
        """For the rest of this run, closure uses of `originals` read `arrays`."""

    def stand_ins(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """What this run reads in place of each array, such as a parameter returned as it is."""

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int, compiled: bool
    ) -> FlatFunction:
        """`program`, written for `specs`, as a function with no side effects.

        With a `widening` other than 0 it takes float64 arrays, and computes in float64 as far as
        that way allows. It may then fail, or be another function: the caller has to compare.
        """


class CheckBackend(Protocol):
    core: Core
    has_transforms: bool
    """Whether it can differentiate, map and intercept a function. NumPy cannot."""
    conjugates: bool
    """Whether a complex gradient is ∂/∂x − i ∂/∂y, and not ∂/∂x + i ∂/∂y."""
    failure: type[Exception]
    """What the framework's own checker raises."""
    has_strides: bool
    """Whether a rule can be given arrays in any layout, and `None` for a cotangent."""
    differentiates_scalars: bool
    """Whether users expect a Python float beside arrays to be differentiated."""

    def checking(self, call: str) -> AbstractContextManager[Any]:
        """This thread's settings for the whole of a gradient check."""

    def device(self, array: Array) -> str | None: ...

    def from_host(self, values: Any, dtype: str | None = None, like: Array = None) -> Array:
        """An array on the device of `like`, and with its strides if the shapes agree."""

    def split(self, leaf: Array, *, masked: bool = True) -> tuple[Array, Callable[[Array], Any]]:
        """The dense values of an argument, and the way from such values to a fresh argument.

        Unless `masked`, the entries that a sparse array leaves out count as values too.
        """

    def copier(self, leaf: Any) -> Callable[[], Any]:
        """A function that gives a fresh copy of a constant argument, which f may overwrite."""

    def dense(self, array: Array) -> Array: ...

    def cast_like(self, values: Array, array: Array) -> Array:
        """`values` in the dtype of `array`, as a fresh constant."""

    def zeros_like(self, array: Array) -> Array: ...

    def harness(self, call: str, reachable: Mapping[str, Any]) -> Harness: ...

    def vjp(
        self, function: FlatFunction, inputs: Sequence[Array], *, nested: bool
    ) -> tuple[Sequence[Array], FlatFunction]:
        """The outputs and the pullback. If `nested`, the result will be differentiated."""

    def jvp(
        self,
        function: FlatFunction,
        inputs: Sequence[Array],
        tangents: Sequence[Array],
        *,
        over_forward: bool,
    ) -> Sequence[Array]:
        """The tangents of the outputs. If `over_forward`, `function` uses forward mode itself."""

    def vmap(self, function: FlatFunction) -> FlatFunction: ...

    def without_cotangent(self, array: Array) -> Array:
        """`array`, with a backward pass that gives it no cotangent at all."""

    def is_dense(self, array: Array) -> bool:
        """Whether it holds every entry, in the framework's usual way."""

    def copy(self, array: Array) -> Array:
        """A differentiable copy in the same layout."""

    def is_contiguous(self, array: Array) -> bool: ...

    def noncontiguous(self, array: Array, *, gaps: bool) -> Array:
        """The same values with their axes in reverse order in memory, where arrays have strides."""

    def with_finite_values(self, array: Array) -> Array:
        """`array`, with finite numbers in place of NaN and infinity."""

    def with_finite_gradient(self, array: Array) -> Array:
        """`array`, with a backward pass that zeroes NaN and infinity."""

    def intercept(self, function: FlatFunction, handler: Handler, only_cuts: bool) -> FlatFunction:
        """`function`, with each operation on floating arrays left to `handler`.

        With `only_cuts`, operations in other roles may run without it, which is faster.
        """

    def is_unsupported(self, error: Exception, *, forward: bool) -> bool:
        """Whether `error` says that a derivative does not exist, and not that it is broken."""

    def is_escape(self, error: Exception) -> bool:
        """Whether `error` comes of taking a differentiated value out of the framework."""


FINITE_SUBSTITUTE = 0.618
"""What replaces a value that is not finite: inside most domains, and on no usual kink."""
