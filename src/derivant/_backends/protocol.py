"""What a back end provides. Everything above this file is written once, for every framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from derivant._backends.border import Border
from derivant._backends.sweep import Sweep
from derivant._backends.team import Team
from derivant._graph.derivative import Derivative, Reason
from derivant._graph.graph import Graph
from derivant._graph.specs import Array, Shape, Spec
from derivant._graph.steps import Labels

T = TypeVar("T")
Tick = Callable[[], None]
Traced = Callable[[Sequence[Array]], tuple[Sequence[Array], Any]]
"""From real arrays to real arrays and anything else."""


class Device(NamedTuple):
    kind: str
    """"cpu", or the platform of an accelerator."""
    name: str
    memory: int | None
    """Bytes, for a device with memory of its own."""
    fuses: bool
    """Whether a compiler fuses neighbouring operations."""
    workers: int = 1
    """How many like it share a chunk loop."""


class Tree(Protocol):
    """The structure of a pytree."""

    def unflatten(self, leaves: Any, /) -> Any: ...

    def flatten_up_to(self, tree: Any, /) -> list[Any]: ...


class Arrays(Protocol):
    """Array operations on one device. Arithmetic, comparisons and `reshape` are the arrays' own."""

    @property
    def device(self) -> Device: ...

    def spec(self, array: Array) -> Spec: ...

    def asarray(self, value: Any) -> Array: ...

    def full(self, shape: Shape, value: complex, dtype: str) -> Array: ...

    def arange(self, start: int, stop: int) -> Array: ...

    def draws(self, count: int) -> Array:
        """The numbers up to `count`, kept where `signs` reads them."""

    def noise(self, spec: Spec, seed: int) -> Array:
        """Standard normal values, drawn without touching the framework's random state."""

    def seed(self, seed: Any) -> Array | None:
        """The state of `signs`, from an integer or the framework's own source; or else `None`."""

    def signs(self, seed: Array, stream: int, draws: Array, spec: Spec) -> Array:
        """For each number in `draws`, an array of random ±1 that depends on nothing else."""

    def cast(self, array: Array, dtype: str) -> Array: ...

    def permute(self, array: Array, order: Sequence[int]) -> Array: ...

    def broadcast(self, array: Array, shape: Shape) -> Array: ...

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array: ...

    def where(self, condition: Array, yes: Array, no: Array) -> Array: ...

    def einsum(self, operands: Sequence[tuple[Array, Labels]], result: Labels) -> Array:
        """An einsum of one or two labelled arrays."""

    def product_epsilon(self, dtype: str, *, native: bool) -> float:
        """The rounding of the factors in `einsum`, which for float32 may be that of TF32.

        If `native`, the coarsest in any kernel of the framework, such as a convolution.
        """

    def add_at(self, total: Array, starts: Sequence[Any], piece: Array) -> Array:
        """`total` with `piece` added at `starts`. May reuse the memory of `total`."""

    def take(self, array: Array, index: Any, axis: int) -> Array:
        """Entries along an axis, at the positions in a NumPy vector."""

    def put(self, array: Array, index: Any, axis: int, size: int) -> Array:
        """The transpose of `take`: entries added up at `index`, along an axis of length `size`."""

    def sparse(self, values: Array, rows: Any, columns: Any, shape: Shape) -> Any:
        """A sparse matrix, or a batch of them with one pattern, which is sorted and in NumPy."""

    def orthonormal(self, matrices: Array) -> Array:
        """Orthonormal columns that span those of each tall matrix."""

    def inverse(self, matrices: Array) -> Array: ...

    def exp(self, array: Array) -> Array: ...

    def stop_gradient(self, array: Array) -> Array: ...

    def vmap(
        self, function: Callable[..., Sequence[Array]], mapped: Sequence[bool]
    ) -> Callable[..., Sequence[Array]]:
        """Map over the first axis of the arguments that `mapped` marks."""

    def each(self, function: Callable[..., Sequence[Array]], *stacked: Array) -> Sequence[Array]:
        """Like `vmap` over every argument, but one element at a time."""

    def adjoint(
        self,
        function: Callable[..., Sequence[Array]],
        zeros: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        """Apply the transpose of a linear function, whose arguments look like `zeros`."""

    def push(
        self,
        function: Callable[..., Sequence[Array]],
        point: Sequence[Array],
        tangents: Sequence[Array],
    ) -> Sequence[Array]:
        """The derivative of a function of the framework's own operations, along `tangents`."""

    def slope(self, function: Callable[..., Array], args: Sequence[Array], position: int) -> Array:
        """The derivative of an elementwise function in one of its arguments, all of one shape."""

    def sweep(
        self, sweep: Sweep, operands: Sequence[Array], totals: Sequence[Array], tick: Tick | None
    ) -> list[Array]:
        """Run a chunk loop. Differentiating it recomputes each chunk in place of keeping it."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def is_concrete(self, arrays: Sequence[Array]) -> bool:
        """Whether the values are known now, as they are not inside `jax.jit`."""

    def known(self, array: Array) -> Any | None:
        """The values in NumPy, unless they depend on an argument of a compiled function."""

    def at_once(self) -> AbstractContextManager[Any]:
        """Inside it, operations on known values give known values."""

    def guarded(
        self,
        fast: Callable[[Sequence[Array]], tuple[Array, Array]],
        safe: Callable[[Sequence[Array]], Array],
        arrays: Sequence[Array],
    ) -> Array:
        """The first result of `fast` where its second is true, and otherwise that of `safe`."""

    def holds(self, condition: Array) -> bool:
        """The value of a concrete test."""

    def with_one_read(self, work: Callable[[], T]) -> T:
        """`work()`, whose `guarded`, `holds` and `require` wait for the device once, if all pass.

        Otherwise it is run again, so it must not call the user's function.
        """

    def assume_equal(self, arrays: Sequence[Array], values: Sequence[Any]) -> bool:
        """Whether `with_one_read` will see to it that the arrays have these NumPy values."""

    def require(self, condition: Array, error: Exception) -> None:
        """Raise `error` unless `condition` holds; for traced values, when the program runs."""


@dataclass(frozen=True, eq=False)
class Linearization:
    """A function's outputs at one point, and its derivative there as the framework defines it."""

    arrays: Arrays
    outputs: Sequence[Array]
    aux: Any
    derivative: Derivative | None
    slots: Sequence[Array]
    """The live arrays that `derivative` reads."""
    obstacle: Reason | None = None
    """Why `derivative` must not be run in place of the framework's own backward pass."""
    linear: bool = False
    """Whether the backward pass is linear by construction, whatever the recording shows."""
    forward: bool = False
    """Whether `derivative` maps input tangents to outputs, for want of a reverse mode."""
    pull: Callable[[Sequence[Array]], Sequence[Array]] | None = None
    """The framework's backward pass on stacked cotangents, where `derivative` cannot serve."""

    @property
    def graph(self) -> Graph | None:
        return None if self.derivative is None else self.derivative.graph

    def session(
        self, call: str, vector: Sequence[Array] = ()
    ) -> AbstractContextManager[Callable[[Array], Array]]:
        """Check that the point still stands, and set up the framework for a computation.

        `vector` is what else the computation reads. Gives the function that each result must
        pass through.
        """
        return nullcontext(lambda result: result)


class Trace(NamedTuple):
    """One run of a function, from which second derivatives can be had in two ways."""

    again: Callable[[Sequence[Array], Sequence[Array]], tuple[Sequence[Array], Any]]
    """`again(inputs, closure)` stands in for the function, at the same point."""
    linearize: Callable[[Traced, Sequence[Array]], Linearization]
    """For functions that call `again`, or this."""
    closure: Sequence[Array] = ()
    """The arrays that a traced function closes over."""
    forward: Linearization | None = None
    """Its `derivative` is the forward graph of all that depends on the inputs."""
    obstacle: str = ""
    """Why there is no forward graph that determines the derivatives."""
    symmetric: bool = False
    """Whether it stops no gradient and has no custom rule, so that its Hessian is symmetric."""
    ran: bool = True
    """Whether the function has run to its end."""
    condition: Array | None = None
    """If given, `forward` counts only where this is true and its result is finite."""


class Backend(Protocol):
    """A framework."""

    name: str

    def owns(self, leaf: Any) -> bool: ...

    def flatten(self, tree: Any) -> tuple[list[Any], Tree]: ...

    def paths(self, tree: Any) -> list[str]:
        """The key path of each leaf, such as `['w'][0]`."""

    def arrays(self, leaves: Sequence[Any], team: Any = None) -> Arrays:
        """Operations on the device of `leaves`, whose chunk loops `team` shares."""

    def border(self, point: Sequence[Array], batch: int | None, call: str) -> Border: ...

    def team(self, devices: Any, leaves: Sequence[Any], call: str) -> Team:
        """`leaves` are those of x, from whose device messages are sent."""

    def linearize(
        self, function: Traced, inputs: Sequence[Array], call: str
    ) -> Callable[[], Linearization]:
        """Run `function` once. The result records its derivative, and may be called again."""

    def trace(self, function: Traced, inputs: Sequence[Array], call: str) -> Trace: ...

    def wait(self, leaves: Sequence[Array]) -> None:
        """Return once the work that was launched for `leaves` is done."""

    def to_numpy(self, array: Array) -> Any: ...

    def compile_counter(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function that says how many compiles there have been so far."""

    def checking(self, call: str) -> AbstractContextManager[Any]:
        """This thread's settings for the whole of a gradient check."""

    def environment(self) -> dict[str, Any]:
        """Versions and thread counts, for benchmark records."""
