"""Products of the Jacobian with a vector, in one pass wherever one pass is sound."""

from collections.abc import Callable, Sequence

from derivant._graph.program import Program
from derivant._graph.specs import Array, complex_dtype, is_complex, working_dtype
from derivant._operators.engine.passes import Pull
from derivant._operators.evaluate import compute_constants
from derivant._operators.matrix import Matrix, Request, runner
from derivant._operators.planner import choose
from derivant._operators.probes import all_of, is_finite
from derivant._operators.routes.loop import evaluated, linearity
from derivant._operators.structure import Structure
from derivant._operators.tasks import Kind, Task

_Product = Callable[[Sequence[Array], Pull], tuple[Array, Array]]


def product(
    matrix: Matrix,
    transposed: bool,
    leaves: Sequence[Array],
    request: Request,
    *,
    differentiated: bool = False,
) -> Array:
    """J or Jᵀ times the vector that has these leaves, as samples × entries.

    One that is to be `differentiated` at once avoids a guard, which would be a branch in its graph.
    """
    xp, structure = matrix.xp, matrix.structure
    sizes = structure.layout.sides(transposed)[1].sizes
    dtypes = [xp.spec(leaf).dtype for leaf in leaves]
    flat = [v.reshape((structure.layout.samples, n)) for v, n in zip(leaves, sizes, strict=True)]

    def of(parts: Sequence[Array]) -> Array:
        return _real_product(
            matrix,
            transposed,
            [xp.cast(v, structure.dtype) for v in parts],
            request,
            differentiated,
        )

    if not any(map(is_complex, dtypes)):
        return of(flat)
    flat = [xp.cast(v, complex_dtype(working_dtype(*dtypes))) for v in flat]
    return of([v.real for v in flat]) + 1j * of([v.imag for v in flat])


def _real_product(
    matrix: Matrix,
    transposed: bool,
    vector: Sequence[Array],
    request: Request,
    differentiated: bool,
) -> Array:
    structure, xp, pull = matrix.structure, matrix.xp, matrix.linearization.pull
    task = Task(Kind.PRODUCT, transposed)
    native = differentiated and structure.discards and transposed != structure.forward
    direct, guarded = structure.remember(
        (task, native), lambda: _direct(structure, transposed, native)
    )
    if direct is None:
        return matrix.compute(task, request, vector)
    arrays = [*matrix.linearization.slots, *vector]
    if not guarded:
        return direct(arrays, pull)[0]

    budget = matrix.budget

    def by_rows(arrays: Sequence[Array]) -> Array:
        recipe = choose(structure, task, budget, "loop").fallback
        return runner(recipe, pull, request)(arrays)[0]

    return xp.guarded(lambda arrays: direct(arrays, pull), by_rows, arrays)


def _direct(structure: Structure, transposed: bool, native: bool) -> tuple[_Product | None, bool]:
    """The product in one pass, if there is one, and whether its result has to be tested."""
    if structure.layout.is_empty:
        return None, False
    xp, layout, forward, count = (
        structure.xp,
        structure.layout,
        not transposed,
        structure.slot_count,
    )
    program = None if native else structure.program(forward)
    discards = structure.discards and not native
    ours = evaluated(structure, program, forward) if isinstance(program, Program) else None
    if ours is None and forward != structure.forward:
        return None, False
    sources, sinks = layout.sides(forward)
    units = list(dict.fromkeys(part.unit for part in sources.components))

    def run(arrays: Sequence[Array], pull: Pull) -> tuple[Array, Array]:
        slots, vector = arrays[:count], arrays[count:]
        # A complex output's real and imaginary parts each take the vector in turn.
        stacked = [
            xp.concatenate(
                [
                    xp.cast(vector[leaf], spec.dtype if ours is None else structure.dtype).reshape(
                        (1, *spec.shape)
                    )
                    if wanted == unit
                    else xp.full((1, *spec.shape), 0, spec.dtype)
                    for wanted in units
                ],
                0,
            )
            for leaf, unit, spec in sources.components
        ]
        if ours is None:
            results = structure.natively(slots, pull, stacked)
        else:
            results = ours.apply(compute_constants(xp, ours.uses, slots), None, stacked)
        leaves = [xp.full((), 0, layout.dtype)] * len(sinks.specs)
        for (leaf, unit, _), ys in zip(sinks.components, results, strict=True):
            for wanted, y in zip(units, ys, strict=True):
                flat = xp.cast(y, layout.dtype).reshape((layout.samples, sinks.sizes[leaf]))
                leaves[leaf] = leaves[leaf] + flat * (unit * wanted)
        result = xp.concatenate(leaves, 1)
        passed = [] if structure.linear else [linearity(structure).test(slots, pull)]
        passed += [is_finite(xp, result)] * discards
        return result, all_of(xp, passed)

    compiled = xp.compile(run) if structure.pure else run
    return compiled, discards or not structure.linear
