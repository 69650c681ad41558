"""The array operations that the engine runs on, which each back end provides."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.devices import Device
from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape, Spec

T = TypeVar("T")
Tick = Callable[[], None]
"""Advances a progress bar."""
Tested = Callable[[Sequence[Array]], tuple[T, Array]]
"""Gives an array or a list of arrays, and whether that has passed its tests."""


class UnknownPositionsError(Exception):
    """The indices of a sparse matrix are traced."""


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

    def stored_positions(self, matrix: Any) -> tuple[Any, Any] | None:
        """The rows and columns, in NumPy, at which a sparse matrix or a batch stores entries.

        They may repeat, in any order. `None` if it is not a sparse matrix of this framework.

        Raises:
            UnknownPositionsError: If they depend on an argument of a compiled function.
        """

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """The ascending eigenvalues and the eigenvectors of finite matrices' lower triangles."""

    def any_nonzero(self, array: Array, axes: tuple[int, ...]) -> Array: ...

    def largest(self, array: Array, axis: int) -> Array: ...

    def orthonormal(self, matrices: Array) -> Array:
        """Orthonormal columns that span those of each tall matrix."""

    def inverse(self, matrices: Array) -> Array: ...

    def exp(self, array: Array) -> Array: ...

    def stop_gradient(self, array: Array) -> Array: ...

    def differentiable_once(self, array: Array, error: Callable[[], Exception]) -> Array:
        """`array`, whose second derivative raises `error()`."""

    def no_graph(self) -> AbstractContextManager[Any]:
        """For work on arrays whose gradients are stopped: a `Pull` then keeps no graph either."""

    def iterative(
        self, function: Callable[[Sequence[Array]], Array], arrays: Sequence[Array], *, pure: bool
    ) -> Array:
        """`function(arrays)`, whose steps depend on values. The gradients of `arrays` are stopped.

        A trace takes it for one operation, if it is `pure`: if it reads no other arrays.
        """

    def while_loop(self, proceeds: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
        """Apply `body` to a named tuple of arrays and integers for as long as it `proceeds`.

        Under `vmap`, it may go on until no element proceeds.
        """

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

    def chunk_loop(
        self,
        chunk_loop: ChunkLoop,
        operands: Sequence[Array],
        totals: Sequence[Array],
        tick: Tick | None,
    ) -> list[Array]:
        """Run a chunk loop. Differentiating it recomputes each chunk, unless they are `kept`."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def is_concrete(self, arrays: Sequence[Array]) -> bool:
        """Whether the values are known now, as they are not inside `jax.jit`."""

    def is_traced(self) -> bool:
        """Whether values are at hand, but what is done with them has to hold for others too."""

    def known(self, array: Array) -> Any | None:
        """The values in NumPy, unless they depend on an argument of a compiled function."""

    def at_once(self) -> AbstractContextManager[Any]:
        """Inside it, operations on known values give known values."""

    def within_budget(self, peak: float, budget: float, batch: int | None) -> None:
        """Tell a trace that may serve other batch sizes what a plan needs at this one."""

    def reveal(self, shape: Shape) -> None:
        """Tell such a trace that the user's code has been given a shape."""

    def guarded(
        self,
        fast: Tested[T],
        safe: Callable[[Sequence[Array]], T],
        arrays: Sequence[Array],
    ) -> T:
        """The result of `fast` where its test has passed, and otherwise that of `safe`."""

    def is_differentiated(self, arrays: Sequence[Array]) -> bool:
        """Whether an outer gradient is known to follow what is computed from these."""

    def can_defer_graph(self, arrays: Sequence[Array]) -> bool:
        """Whether `with_late_graph` may be called on these."""

    def with_late_graph(
        self, fast: Tested[T], differentiable: Tested[T], arrays: Sequence[Array]
    ) -> tuple[T, Array]:
        """`fast(arrays)`. Only if its result is differentiated does its equal run, for that."""

    def holds(self, condition: Array) -> bool:
        """The value of a concrete test."""

    def with_one_read(self, work: Callable[[], T]) -> T:
        """`work()`, whose `guarded`, `holds` and `require` wait for the device once, if all pass.

        Otherwise it is run again, so it must not call the user's function.
        """

    def assume_equal(self, arrays: Sequence[Array], values: Sequence[Any]) -> bool:
        """Whether `with_one_read` will see to it that the arrays have these NumPy values."""

    def require(self, size: Array, error: Callable[[float], Exception]) -> None:
        """Raise `error(size)` if `size` is positive; for traced values, when the program runs."""
