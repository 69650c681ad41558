"""The two ways to a top singular vector: from the whole matrix, or by Lanczos on its products.

Both work on the Gram matrix of the smaller side. Both give the vector on the side from which the
recorded derivative starts, so that one pass of it then gives the singular value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from derivant._backends.operators import Linearization
from derivant._engine.evaluate import compute_constants
from derivant._engine.passes import DensePass, Pull
from derivant._ir.specs import Array, Spec, complex_dtype, is_complex, itemsize
from derivant._linear.program import Program
from derivant._operators.dense_passes import whole_batch_pass
from derivant._operators.matrix import Matrix, MemberCall
from derivant._operators.planner import choose, least_budget
from derivant._operators.probes import is_finite
from derivant._operators.products import one_pass, product
from derivant._operators.spectral.lanczos import (
    Lanczos,
    Stage,
    conjugate,
    normalised,
    top_eigenpairs,
)
from derivant._operators.structure import Structure
from derivant._operators.tasks import Kind, Task
from derivant._util.errors import BadStateError

CALL = "J.spectral_norm"
MOST_STEPS = 10_000
_SHORT_CYCLES = 24
_MATRIX_COPIES, _GRAM_COPIES = 3, 5
_LONG_VECTORS, _SHORT_VECTORS = 4, 6
"""Held beside the basis, on the larger and the smaller side."""

_Times = Callable[[bool, Array], Array]
"""`times(transposed, vectors)` is J or Jᵀ times samples × entries."""


class Restarts(NamedTuple):
    """Short cycles stop soon after they converge. Long ones resolve values that are clustered."""

    kept: int
    short: int
    long: int


_RESTARTS = (Restarts(6, 6, 58), Restarts(6, 6, 26), Restarts(6, 6, 6), Restarts(2, 3, 3))
"""From the best to the smallest."""


def _entry_dtype(structure: Structure) -> str:
    return complex_dtype(structure.dtype) if is_complex(structure.layout.dtype) else structure.dtype


def leaves_of(structure: Structure, transposed: bool, vectors: Array) -> list[Array]:
    """Of vectors that J, or Jᵀ, is to multiply. Their entries are on the last axis."""
    side = structure.layout.sides(transposed)[1]
    return [vectors[..., side.window(leaf)] for leaf in range(len(side.specs))]


@dataclass(frozen=True)
class _Search:
    """M is J or Jᵀ, whichever has fewer rows. A search holds no array, so that it can be kept."""

    structure: Structure
    budget: int

    @property
    def transposed(self) -> bool:
        return self.structure.layout.inputs.size < self.structure.layout.outputs.size

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, columns = self.structure.layout.sides(self.transposed)
        return self.structure.layout.samples, rows.size, columns.size

    @property
    def _starts_from_rows(self) -> bool:
        """Whether the recorded derivative multiplies by Mᵀ."""
        return self.transposed == self.structure.forward

    def _bytes(self, entries: int) -> int:
        return self.shape[0] * entries * itemsize(_entry_dtype(self.structure))

    def _needed_by(self, task: Task, budget: int) -> float:
        """At most `budget` if the task fits it, and otherwise the least that would do."""
        choice = choose(self.structure, task, max(budget, 0), None)
        assert choice.recipe is not None
        return choice.recipe.cost.peak_bytes if choice.fits else least_budget(choice.recipe)


class DirectSearch(_Search):
    @property
    def task(self) -> Task:
        return Task(Kind.DENSE, self.transposed)

    @property
    def held_bytes(self) -> int:
        _, rows, columns = self.shape
        return self._bytes(rows * (_MATRIX_COPIES * columns + _GRAM_COPIES * rows))

    @property
    def needed_bytes(self) -> float:
        return self.held_bytes + self._needed_by(self.task, self.budget - self.held_bytes)

    def __call__(self, matrix: Matrix, seed: Array) -> Array:
        matrix = replace(matrix, budget=self.budget - self.held_bytes)
        return self._compiled(matrix.compute(self.task, MemberCall(CALL)))

    @cached_property
    def _compiled(self) -> Callable[[Array], Array]:
        return self.structure.xp.compile(self._top_vector)

    def _top_vector(self, dense: Array) -> Array:
        xp = self.structure.xp
        peak = xp.largest(xp.largest(abs(dense), 2), 1)
        dense = dense / xp.where(peak == 0, 1, peak)[:, None, None]
        gram = xp.einsum(
            [(dense, tuple("bin")), (conjugate(xp, dense), tuple("bjn"))], tuple("bij")
        )
        vector = conjugate(xp, top_eigenpairs(xp, gram, 1)[1][:, :, 0])
        if self._starts_from_rows:
            return vector
        image = xp.einsum([(vector, tuple("bi")), (dense, tuple("bin"))], tuple("bn"))
        return conjugate(xp, normalised(xp, image)[0])


@dataclass(frozen=True)
class LanczosSearch(_Search):
    tolerance: float

    def _bytes_for(self, restarts: Restarts) -> int:
        """A product is left out: it is an ordinary gradient."""
        _, rows, columns = self.shape
        size = restarts.kept + restarts.long
        vectors = size + 3 * restarts.kept + _SHORT_VECTORS
        return self._bytes(vectors * rows + _LONG_VECTORS * columns + _GRAM_COPIES * size**2)

    @property
    def _useful(self) -> list[Restarts]:
        """Long cycles have nothing to add once the basis is as large as the space."""
        return [r for r in _RESTARTS if r.long == r.short or r.kept + r.long <= self.shape[1]]

    @cached_property
    def restarts(self) -> Restarts:
        """Products that go through the whole matrix get half of the budget."""
        room = self.budget if self.passes else self.budget // 2
        return next((r for r in self._useful if self._bytes_for(r) <= room), _RESTARTS[-1])

    @property
    def held_bytes(self) -> int:
        return self._bytes_for(self.restarts)

    @property
    def task(self) -> Task:
        """The product in the mode that was not recorded."""
        return Task(Kind.PRODUCT, self.structure.forward)

    @property
    def needed_bytes(self) -> float:
        if self.passes:
            return self.held_bytes
        return 2 * max(self.held_bytes, self._needed_by(self.task, self.budget // 2))

    @cached_property
    def passes(self) -> dict[bool, DensePass]:
        """By whether it is in forward mode. Empty unless each mode that is needed has a program."""
        structure = self.structure
        modes = [structure.forward] if structure.symmetric else [True, False]
        if not all(isinstance(structure.program(forward), Program) for forward in modes):
            return {}
        return {forward: whole_batch_pass(structure, forward) for forward in modes}

    def __call__(self, matrix: Matrix, seed: Array) -> Array:
        xp, arrays = self.structure.xp, [seed, *matrix.linearization.slots]
        pull = matrix.linearization.pull

        def fast(arrays: Sequence[Array]) -> tuple[Array, Array]:
            result = xp.iterative(self._compiled, arrays, pure=True)
            return result, is_finite(xp, result)

        def safe(arrays: Sequence[Array]) -> Array:
            return xp.iterative(partial(self._by_products, pull), arrays, pure=self.structure.pure)

        if not self.passes:
            result = safe(arrays)
        else:
            result = xp.guarded(fast, safe, arrays) if self.structure.discards else fast(arrays)[0]
        vector, residual = result[:, :-1], result[:, -1].real
        unconverged = residual > self.tolerance
        xp.require(xp.where(unconverged, residual, 0).max(), self._failure)
        # Under `jit` the error may arrive after the result has been used.
        return xp.where(unconverged[:, None], float("nan"), vector)

    def _failure(self, residual: float) -> Exception:
        fix = f"pass tolerance={2 * residual:.1g}, which bounds the relative error"
        if self.restarts != self._useful[0]:
            fix += ", or a larger memory="
        return BadStateError._at(
            CALL,
            f"Lanczos has not converged in {MOST_STEPS:,} steps, as the top singular values are "
            f"clustered: the residual is {residual:.2g}, and the tolerance {self.tolerance:.2g}",
            f"{fix}.",
        )

    @cached_property
    def _compiled(self) -> Callable[[Sequence[Array]], Array]:
        return self.structure.xp.compile(self._by_programs)

    def _by_programs(self, arrays: Sequence[Array]) -> Array:
        """Constants are computed once, and no product is tested: only the result is."""
        structure, xp, (seed, *slots) = self.structure, self.structure.xp, arrays
        constants = {mode: compute_constants(xp, p.uses, slots) for mode, p in self.passes.items()}

        def times(transposed: bool, vectors: Array) -> Array:
            forward = structure.forward if structure.symmetric else not transposed
            is_real = not is_complex(xp.spec(vectors).dtype)
            parts = vectors[None]
            if not is_real:
                parts = xp.concatenate([parts.real, parts.imag], 0)
            leaves = leaves_of(structure, not forward, parts)
            y = one_pass(structure, self.passes[forward], forward, constants[forward], None, leaves)
            return y[0] if is_real else y[0] + 1j * y[1]

        _, short, long = self.restarts
        stages = [Stage(short, MOST_STEPS // short)]
        if long > short:
            rest = MOST_STEPS - short * _SHORT_CYCLES
            stages = [Stage(short, _SHORT_CYCLES), Stage(long, rest // long)]
        return self._iterate(times, seed, stages, traceable=True)

    def _by_products(self, pull: Pull, arrays: Sequence[Array]) -> Array:
        """With the products that `J @ v` gives, which are right for any backward pass."""
        structure, (seed, *slots) = self.structure, arrays
        # A traced branch outlives the call, so it must not hold the call's own linearization.
        linearization = Linearization(
            structure.xp, (), None, structure.derivative, slots, pull=pull
        )
        matrix = Matrix(linearization, structure, self.budget // 2)

        def times(transposed: bool, vectors: Array) -> Array:
            leaves = leaves_of(structure, transposed, vectors)
            return product(matrix, transposed, leaves, MemberCall(CALL, progress=False))

        short = self.restarts.short
        stages = [Stage(short, MOST_STEPS // short)]
        return self._iterate(times, seed, stages, traceable=structure.pure)

    def _iterate(
        self, times: _Times, seed: Array, stages: Sequence[Stage], *, traceable: bool
    ) -> Array:
        """The vector, with its residual as one more entry."""
        xp, real, dtype = self.structure.xp, self.structure.dtype, _entry_dtype(self.structure)
        samples, rows, columns = self.shape

        def forth(vectors: Array) -> Array:
            return xp.cast(times(self.transposed, vectors), dtype)

        def back(vectors: Array) -> Array:
            image = times(not self.transposed, conjugate(xp, vectors))
            return conjugate(xp, xp.cast(image, dtype))

        # Signs alone are orthogonal to a vector such as (1, -1) half of the time.
        signs = xp.signs(seed, 0, xp.draws(1), Spec((samples, columns), real))[0]
        noise = xp.noise(Spec((columns,), real), 0) / columns**0.5
        start, length = normalised(xp, forth(signs * noise))
        # About the root mean square of the singular values. Their own squares could overflow.
        scale = xp.where(length == 0, 1, length * (columns / rows) ** 0.5)[:, None]
        lanczos = Lanczos(
            xp,
            lambda vectors: forth(back(vectors) / scale) / scale,
            self.restarts.kept,
            self.tolerance,
            traceable,
        )
        vector, residual = lanczos(start, stages)
        vector = conjugate(xp, vector) if self._starts_from_rows else back(vector)
        return xp.concatenate([normalised(xp, vector)[0], xp.cast(residual[:, None], dtype)], 1)
