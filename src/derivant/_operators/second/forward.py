"""The forward Laplacian of a traced function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from derivant._backends.operators import Linearization
from derivant._ir.specs import Array, complex_dtype, is_complex
from derivant._linear.jets.expansion import primal_values
from derivant._operators.layout import Layout, Side
from derivant._operators.matrix import Matrix, MemberCall, warn_of_fallback
from derivant._operators.planner import Choice
from derivant._operators.probes import is_finite
from derivant._operators.routes.laplacian import gradient_rows
from derivant._operators.structure import JetStructure, structure_of
from derivant._operators.tasks import Kind, Task


@dataclass(frozen=True)
class Forward:
    matrix: Matrix
    structure: JetStructure
    layout: Layout
    """Of f. In that of `structure`, each complex leaf is two real ones."""
    point: Sequence[Array]

    @staticmethod
    def of(graph: Linearization, layout: Layout, point: Sequence[Array], budget: int) -> "Forward":
        parts = Side(tuple(part.spec for part in layout.outputs.components), layout.outputs.batched)
        structure = structure_of(graph, replace(layout, outputs=parts), kind=JetStructure)
        assert isinstance(structure, JetStructure)
        return Forward(Matrix(graph, structure, budget), structure, layout, point)

    def task(self, *, gradient: bool, weighted: bool = False) -> Task:
        rows = gradient_rows(self.layout.inputs.size) if gradient else 0
        return Task(Kind.LAPLACIAN, width=rows, weighted=weighted)

    def choose(self, task: Task, request: MemberCall) -> Choice:
        return self.matrix.choose(task, request)

    def compute(
        self,
        task: Task,
        request: MemberCall,
        weights: Sequence[Array],
        safe: Callable[[Sequence[Array]], Array],
        others: Sequence[Array],
    ) -> Array:
        """Samples × rows × entries of f(x): the Laplacian, and then any gradient.

        `safe(others)` gives the same, and takes over if an infinite slope has met a zero.
        """
        xp, structure = self.matrix.xp, self.structure
        given = [*self.matrix.linearization.slots, *self.point, *weights]
        concrete = xp.is_concrete(given)

        def fast(arrays: Sequence[Array]) -> tuple[Array, Array]:
            result = self._run(task, request, arrays[: len(given)], len(weights))
            return result, is_finite(xp, result)

        def slow(arrays: Sequence[Array]) -> Array:
            if concrete:
                warn_of_fallback(structure, request, "nested", "laplacian", "the result is finite")
            return safe(arrays[len(given) :])

        if not structure.lowered.discards:
            return self._run(task, request, given, len(weights))
        return xp.guarded(fast, slow, [*given, *others])

    def _run(self, task: Task, request: MemberCall, given: Sequence[Array], extras: int) -> Array:
        xp, structure, layout = self.matrix.xp, self.structure, self.layout
        # This call's own graph, since a cached one would bring its own custom rules.
        forward, read, count = (
            self.matrix.linearization.derivative,
            structure.read,
            len(given) - extras,
        )
        assert forward is not None
        known = dict(zip(read, primal_values(xp, forward, read, given[:count]), strict=True))
        slots = [known.get(slot) for slot in range(structure.slot_count)]
        matrix = replace(self.matrix, linearization=replace(self.matrix.linearization, slots=slots))
        weights = [xp.cast(w, structure.lowered.program.dtype) for w in given[count:]]
        parts = matrix.compute(task, request, weights)[:, : 1 + layout.inputs.size]
        if not is_complex(layout.dtype):
            return parts
        parts = xp.cast(parts, complex_dtype(layout.real_dtype))
        leaves: list[Array] = [0] * len(layout.outputs.specs)
        for position, (leaf, unit, _) in enumerate(layout.outputs.components):
            leaves[leaf] = (
                leaves[leaf] + unit * parts[:, :, structure.layout.outputs.window(position)]
            )
        return xp.concatenate(leaves, 2)
