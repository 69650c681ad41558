"""The forward Laplacian of a traced function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from derivant._backends.operators import Trace
from derivant._ir.specs import Array, complex_dtype, is_complex
from derivant._linear.jets.expansion import primal_values
from derivant._operators.layout import Layout, Side
from derivant._operators.matrix import Matrix, MemberCall, warn_of_fallback
from derivant._operators.planner import Choice
from derivant._operators.probes import all_of, is_finite
from derivant._operators.routes.laplacian import gradient_rows
from derivant._operators.structure import JetStructure, structure_of
from derivant._operators.subject import Subject
from derivant._operators.tasks import Kind, Task

_FINITE = "the result is finite"


@dataclass(frozen=True)
class ForwardLaplacian:
    matrix: Matrix
    structure: JetStructure
    layout: Layout
    """Of f. In that of `structure`, each complex leaf is two real ones."""
    point: Sequence[Array]
    condition: Array | None
    """See `Trace.condition`."""

    @staticmethod
    def of(subject: Subject, trace: Trace) -> "ForwardLaplacian":
        assert trace.forward is not None
        graph, layout = subject.shared(trace.forward), subject.layout(subject.outputs)
        parts = Side(tuple(part.spec for part in layout.outputs.components), layout.outputs.batched)
        structure = structure_of(graph, replace(layout, outputs=parts), kind=JetStructure)
        assert isinstance(structure, JetStructure)
        matrix = Matrix(graph, structure, subject.budget)
        return ForwardLaplacian(matrix, structure, layout, subject.point, trace.condition)

    @property
    def claims(self) -> list[str]:
        """What is tested on each run.

        Any entry that is masked may hold an infinity. Testing for that is cheap, but under tracing
        it compiles the fallback too, so there it is done only where the graph shows a risk.
        """
        lowered, given = self.structure.lowered, [*self.matrix.linearization.slots, *self.point]
        if self.condition is not None:
            return [_FINITE, "no index out of bounds reaches it"]
        is_cheap = lowered.masks and self.matrix.xp.is_concrete(given)
        return [_FINITE] if lowered.discards or is_cheap else []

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

        `safe(others)` gives the same, and takes over if one of the `claims` is false, or if the
        framework lacks a derivative.
        """
        try:
            return self._tested(task, request, weights, safe, others)
        except RuntimeError as error:
            if not _lacks_derivative(error):
                raise
        # Hessians need only reverse mode. If that is missing too, they name the user's line.
        rows = safe(others)
        if self.matrix.xp.is_concrete(others):
            claim = "the framework can differentiate each operation twice"
            warn_of_fallback(self.structure, request, "nested", "laplacian", claim)
        return rows

    def _tested(
        self,
        task: Task,
        request: MemberCall,
        weights: Sequence[Array],
        safe: Callable[[Sequence[Array]], Array],
        others: Sequence[Array],
    ) -> Array:
        xp, structure = self.matrix.xp, self.structure
        given = [*self.matrix.linearization.slots, *self.point, *weights]
        if not self.claims:
            return self._run(task, request, given, len(weights))
        concrete, count = xp.is_concrete(given), len(given) + len(others)
        conditions = [] if self.condition is None else [xp.asarray(self.condition)]

        def fast(arrays: Sequence[Array]) -> tuple[Array, Array]:
            result = self._run(task, request, arrays[: len(given)], len(weights))
            return result, all_of(xp, [is_finite(xp, result), *arrays[count:]])

        def slow(arrays: Sequence[Array]) -> Array:
            if concrete:
                warn_of_fallback(structure, request, "nested", "laplacian", _FINITE)
            return safe(arrays[len(given) : count])

        return xp.guarded(fast, slow, [*given, *others, *conditions])

    def _run(self, task: Task, request: MemberCall, given: Sequence[Array], extras: int) -> Array:
        xp, structure, layout = self.matrix.xp, self.structure, self.layout
        # This call's own graph, since a cached one would bring its own custom rules.
        forward = self.matrix.linearization.derivative
        read, count = structure.read, len(given) - extras
        assert forward is not None
        known = dict(zip(read, primal_values(xp, forward, read, given[:count]), strict=True))
        slots = [known.get(slot) for slot in range(structure.slot_count)]
        matrix = self.matrix.at(slots)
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


def _lacks_derivative(error: RuntimeError) -> bool:
    return isinstance(error, NotImplementedError) or "is not implemented" in str(error)
