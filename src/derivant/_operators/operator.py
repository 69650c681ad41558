"""The operator that `dv.jacobian` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast

from derivant._backends.compiler import outside_compiler
from derivant._backends.operators import RecordingChangedError
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, complex_dtype, is_complex
from derivant._operators import clipping, exports
from derivant._operators.clipping import ClippedSum
from derivant._operators.estimate import Estimate
from derivant._operators.given_pattern import read_pattern
from derivant._operators.layout import Side
from derivant._operators.matrix import Matrix, MemberCall
from derivant._operators.pattern import GivenPattern
from derivant._operators.plan import Plan, explain
from derivant._operators.products import product
from derivant._operators.spectral.norm import spectral_norm, spectral_plan
from derivant._operators.tasks import Kind, Task
from derivant._operators.trees import Leaves, nested
from derivant._util.arguments import require_flags
from derivant._util.errors import BadValueError
from derivant._util.progress import progress_bar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Per = Literal["input", "output"] | None

_NORMS = {None: Kind.NORM, "input": Kind.COLUMN_NORMS, "output": Kind.ROW_NORMS}
_QUANTITIES = {
    "squared_norm": Kind.NORM,
    "trace": Kind.TRACE,
    "diagonal": Kind.DIAGONAL,
    "gram": Kind.GRAM,
    "clipped_sum": Kind.ROW_NORMS,
    "dense": Kind.DENSE,
    "blocks": Kind.DENSE,
    "columns": Kind.COLUMNS,
    "sparse": Kind.SPARSE,
}
_PLANNED: dict[str, Kind | None] = {**_QUANTITIES, "spectral_norm": None}
"""The spectral norm is no task of the planner."""
_ESTIMATED = {name: _QUANTITIES[name] for name in ("squared_norm", "trace", "diagonal")}


def member(method: F) -> F:
    """For a member that takes or gives arrays."""

    @wraps(method)
    def call(self: "Jacobian", *args: Any, **kwargs: Any) -> Any:
        def run(xs: Any, named: Any) -> Any:
            return self._matrix.xp.with_one_read(
                lambda: self._on_true_structure(lambda J: method(J, *xs, **named))
            )

        return self._matrix.sharding_adapter.ours(run, args, kwargs)

    return cast(F, outside_compiler(call))


@dataclass(frozen=True, eq=False, repr=False)
class Jacobian:
    """An m × n matrix over the flattened leaves of f(x) and x, or a batch of such matrices.

    Where a quantity takes them, `route=` forces a route, and `progress=` shows or hides a progress
    bar. For `J.T` and `J.H`, read "f(x)" for "x" and the reverse.
    """

    _matrix: Matrix
    _rows: Leaves
    _columns: Leaves
    value: Any
    """f(x)."""
    aux: Any
    """The second result of `f` if `has_aux` was given, and otherwise `None`."""
    _transposed: bool = False
    _conjugated: bool = False

    __array_ufunc__ = None

    @property
    @outside_compiler
    def shape(self) -> tuple[int, ...]:
        """`(m, n)`, or `(B, m, n)` for a batch."""
        self._matrix.xp.reveal(self._shape)
        return self._shape

    @property
    def _shape(self) -> tuple[int, ...]:
        batch = self._matrix.structure.layout.batch
        m, n = (side.size for side in self._sides)
        return (m, n) if batch is None else (batch, m, n)

    @property
    @outside_compiler
    def T(self) -> "Jacobian":
        """The transpose, as an operator."""
        return replace(
            self, _rows=self._columns, _columns=self._rows, _transposed=not self._transposed
        )

    @property
    @outside_compiler
    def H(self) -> "Jacobian":
        """The conjugate transpose, as an operator."""
        return replace(self.T, _conjugated=not self._conjugated)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of shape {self._shape}, {self._matrix.structure.layout.dtype}>"
        )

    @member
    def __matmul__(self, vector: Any) -> Any:
        """The product with a vector shaped like x. It is shaped like f(x)."""
        request, xp = MemberCall("J.T @ u" if self._transposed else "J @ v"), self._matrix.xp
        leaves = self._columns.read(xp, vector, request.call)
        with self._matrix.linearization.session(request.call, leaves) as finish:
            result = product(self._matrix, self._transposed, list(map(self._conj, leaves)), request)
            result = finish(self._conj(result))
        return self._rows.split(result, self._sides[0])

    @member
    def squared_norm(
        self, *, per: Per = None, route: str | None = None, progress: bool | None = None
    ) -> Any:
        """The squared Frobenius norm.

        With `per="input"`, that of each column, shaped like x. With `per="output"`, that of each
        row, shaped like f(x).
        """
        request = MemberCall("J.squared_norm", route, progress)
        result = self._compute(_look_up(_NORMS, per, "per", request), request)
        if per is None:
            return self._unbatched(result)
        rows, columns = self._sides
        if per == "input":
            return self._columns.split(result, columns)
        return self._rows.split(result, rows)

    @member
    def spectral_norm(self, *, seed: Any = 0, tolerance: float | None = None) -> Array:
        """The largest singular value. It can be differentiated once.

        Args:
            seed: Of the starting vector: an integer, a JAX key or a `torch.Generator`.
            tolerance: Lanczos stops when every sample's relative residual is below this. By
                default 1e-5, or 1e-10 in float64.
        """
        call, matrix = "J.spectral_norm", self._matrix
        with matrix.linearization.session(call) as finish:
            state = exports.random_state(matrix.xp, seed, call)
            return self._unbatched(finish(spectral_norm(matrix, state, tolerance)))

    @member
    def trace(self, *, route: str | None = None, progress: bool | None = None) -> Array:
        """The trace of a square Jacobian."""
        return self._unbatched(self._compute(Kind.TRACE, MemberCall("J.trace", route, progress)))

    @member
    def diagonal(self, *, route: str | None = None, progress: bool | None = None) -> Any:
        """The diagonal of a square Jacobian, shaped like x."""
        result = self._compute(Kind.DIAGONAL, MemberCall("J.diagonal", route, progress))
        return self._columns.split(result, self._sides[1])

    @member
    def gram(
        self, *, center: bool = False, route: str | None = None, progress: bool | None = None
    ) -> Array:
        """J Jᴴ: for parameters, the tangent kernel. `center` first subtracts the mean row."""
        require_flags("J.gram", center=center)
        kind = Kind.CENTRED_GRAM if center else Kind.GRAM
        return self._unbatched(self._compute(kind, MemberCall("J.gram", route, progress)))

    @member
    def clipped_sum(
        self, max_norm: Any, *, route: str | None = None, progress: bool | None = None
    ) -> ClippedSum:
        """The sum of the rows, each first scaled to a norm of at most `max_norm`, and their norms.

        For per-sample losses and parameters, that is the sum of the clipped per-sample gradients.
        """
        request, matrix = MemberCall("J.clipped_sum", route, progress), self._matrix
        if [spec.shape for spec in self._rows.specs] == [()]:
            raise BadValueError._at(
                request.call,
                f"{self._rows.name} is a single number, so the whole batch would be clipped as one",
                'return a loss for each sample, as with reduction="none".',
            )
        bound = clipping.read_bound(matrix.xp, max_norm, matrix.structure.dtype, request.call)
        with matrix.linearization.session(request.call, [bound]) as finish:
            leaves, norms = clipping.clipped_sum(matrix, self._transposed, bound, request)
            leaves, norms = [finish(self._conj(leaf)) for leaf in leaves], finish(norms)
        specs = zip(leaves, self._columns.specs, strict=True)
        value = self._columns.build([leaf.reshape(spec.shape) for leaf, spec in specs])
        return ClippedSum(value, self._rows.split(norms, self._sides[0]))

    @member
    def dense(self, *, route: str | None = None, progress: bool | None = None) -> Array:
        """The matrix."""
        return self._unbatched(self._compute(Kind.DENSE, MemberCall("J.dense", route, progress)))

    @member
    def blocks(self, *, route: str | None = None, progress: bool | None = None) -> Any:
        """The matrix in the nested layout of `jax.jacobian` and `torch.func.jacrev`."""
        dense = self._compute(Kind.DENSE, MemberCall("J.blocks", route, progress))
        return nested(dense, self._rows, self._columns, *self._sides)

    @member
    def sparse(
        self, *, pattern: Any = None, route: str | None = None, progress: bool | None = None
    ) -> Any:
        """The matrix as a JAX BCOO array or a PyTorch COO tensor. It may store some zeros.

        Args:
            pattern: A sparse matrix of the framework or of SciPy, such as an earlier result. The
                entries that it stores are computed, and it is an error if there are others.
        """
        request, matrix = MemberCall("J.sparse", route, progress), self._matrix
        with matrix.linearization.session(request.call) as finish:
            given = self._given(pattern, request)
            values, entries = exports.sparse_entries(matrix, self._transposed, request, given)
            values = finish(self._conj(values))
        return matrix.xp.sparse(self._unbatched(values), *entries, self._shape)

    @member
    def estimate(
        self, quantity: str, *, probes: int = 32, seed: Any, progress: bool | None = None
    ) -> Estimate:
        """An unbiased estimate of "squared_norm", "trace" or "diagonal", with its standard error.

        Args:
            probes: How many random vectors are averaged, up to a million. With one, the standard
                error is NaN.
            seed: An integer, a JAX key or a `torch.Generator`.
        """
        request, matrix = MemberCall("J.estimate", None, progress), self._matrix
        kind = self._task(_look_up(_ESTIMATED, quantity, "quantity", request), request).kind
        with matrix.linearization.session(request.call) as finish:
            value, stderr = exports.estimate(matrix, kind, probes, seed, request)
            parts = finish(self._conj(value)), stderr
        if kind is Kind.DIAGONAL:
            return Estimate(*(self._columns.split(part, self._sides[1]) for part in parts))
        return Estimate(*(self._unbatched(part[:, 0]) for part in parts))

    @outside_compiler
    def as_linear_operator(self) -> Any:
        """A SciPy `LinearOperator` on flat NumPy vectors. A batch is block diagonal."""
        call = "J.as_linear_operator"
        return exports.linear_operator(self._recorded(), self._transposed, self._conjugated, call)

    @member
    def columns(
        self, *, route: str | None = None, progress: bool | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Iterate over `(where, block)`, with `block` equal to `J.dense()[..., where]`."""
        require_flags("J.columns", allow_none=True, progress=progress)
        request, matrix = MemberCall("J.columns", route, False), self._recorded()
        tasks = list(matrix.column_tasks(self._transposed, request))
        recipes = [matrix.choose(task, request).recipe for _, task in tasks]
        seconds = sum(recipe.cost.seconds for recipe in recipes if recipe)

        def block(start: int, task: Task) -> Array:
            with matrix.linearization.session(request.call) as finish:
                which = matrix.xp.arange(start, start + task.width)
                return finish(self._unbatched(self._conj(matrix.compute(task, request, [which]))))

        def iterate() -> Iterator[tuple[slice, Array]]:
            wanted = progress if matrix.xp.is_concrete(matrix.linearization.slots) else False
            with progress_bar(wanted, request.call, len(tasks), seconds) as tick:
                for start, task in tasks:
                    first = self._sides[1].window(task.leaf).start + start
                    yield (
                        slice(first, first + task.width),
                        matrix.sharding_adapter.ours(
                            partial(matrix.xp.with_one_read, partial(block, start, task))
                        ),
                    )
                    if tick is not None:
                        tick()

        return iter(partial(outside_compiler(next), iterate(), None), None)

    @member
    def plan(
        self,
        quantity: str = "squared_norm",
        *,
        per: Per = None,
        center: bool = False,
        pattern: Any = None,
        route: str | None = None,
    ) -> Plan:
        """How the member named `quantity` would be computed, and why. Print it."""
        request = MemberCall("J.plan", route)
        require_flags(request.call, center=center)
        kind = _look_up(_PLANNED, quantity, "quantity", request)
        misplaced = {
            "center": center and kind is not Kind.GRAM,
            "per": per is not None and kind is not Kind.NORM,
            "pattern": pattern is not None and kind is not Kind.SPARSE,
            "route": route is not None and kind is None,
        }
        for option in filter(misplaced.get, misplaced):
            problem = f"{quantity} does not take {option}="
            raise BadValueError._at(request.call, problem, "leave that option out.")
        if kind is None:
            return spectral_plan(self._matrix, self._shape)
        if per:
            kind = _look_up(_NORMS, per, "per", request)
        elif center:
            kind = Kind.CENTRED_GRAM
        task = self._task(kind, request)
        if kind is Kind.COLUMNS:
            _, task = next(self._matrix.column_tasks(self._transposed, request), (0, task))
        notes = []
        if kind is Kind.SPARSE:
            task, used = exports.sparse_task(self._matrix, request, self._given(pattern, request))
            lost = used if isinstance(used, Reason) else used.lost
            notes = [lost] if lost and task.kind is Kind.DENSE and route is None else []
        if quantity == "clipped_sum":
            choice, notes = clipping.choice_of(self._matrix, self._transposed, request)
            plan = explain(choice, self._shape, self._matrix.linearization.graph, notes)
            return replace(plan, quantity="clipped sum")
        choice = self._matrix.choose(task, request)
        return explain(choice, self._shape, self._matrix.linearization.graph, notes)

    def _on_true_structure(self, use: Callable[["Jacobian"], Any]) -> Any:
        try:
            return use(self)
        except RecordingChangedError:
            return use(replace(self, _matrix=self._matrix.as_recorded("dv.jacobian")))

    def _recorded(self) -> Matrix:
        """For a member whose work goes on after it has returned, and so cannot start again."""
        matrix = self._matrix
        is_final = matrix.linearization.recorded() is matrix.linearization
        return matrix if is_final else matrix.as_recorded("dv.jacobian")

    @property
    def _sides(self) -> tuple[Side, Side]:
        return self._matrix.structure.layout.sides(self._transposed)

    def _task(self, kind: Kind, request: MemberCall) -> Task:
        m, n = self._shape[-2:]
        if kind in (Kind.TRACE, Kind.DIAGONAL) and m != n:
            raise BadValueError._at(
                request.call,
                f"a {kind.value} needs a square Jacobian, but this one is {m:,} × {n:,}",
                "make f return as many entries as it takes; for tr(JᴴJ), use J.squared_norm().",
            )
        return Task(kind, self._transposed)

    def _given(self, pattern: Any, request: MemberCall) -> GivenPattern | None:
        if pattern is None:
            return None
        return read_pattern(self._matrix, self._transposed, pattern, request.call)

    def _compute(self, kind: Kind, request: MemberCall) -> Array:
        task = self._task(kind, request)
        with self._matrix.linearization.session(request.call) as finish:
            extras = []
            if kind is Kind.CENTRED_GRAM:
                self._matrix.choose(task, request)  # so that an error comes before any work
                extras = self._mean_row(request)
            return finish(self._conj(self._matrix.compute(task, request, extras)))

    def _mean_row(self, request: MemberCall) -> list[Array]:
        """The real and imaginary parts of each leaf of the mean row."""
        xp, dtype, (rows, columns) = self._matrix.xp, self._matrix.structure.dtype, self._sides
        weights = [xp.full(spec.shape, 1 / max(1, rows.size), dtype) for spec in rows.specs]
        mean = product(self._matrix, not self._transposed, weights, MemberCall(request.call))
        mean = xp.cast(mean, complex_dtype(dtype))
        windows = map(columns.window, range(len(columns.specs)))
        return [part[:, window] for window in windows for part in (mean.real, mean.imag)]

    def _conj(self, array: Array) -> Array:
        if self._conjugated and is_complex(self._matrix.xp.spec(array).dtype):
            return array.real - 1j * array.imag
        return array

    def _unbatched(self, result: Array) -> Array:
        return result if len(self._shape) == 3 else result[0]


def _look_up(table: dict[Any, T], name: object, option: str, request: MemberCall) -> T:
    if not (name is None or isinstance(name, str)) or name not in table:
        choices = ", ".join(map(repr, table))
        raise BadValueError._at(
            request.call, f"unknown {option} {name!r}", f"use one of {choices}."
        )
    return table[name]
