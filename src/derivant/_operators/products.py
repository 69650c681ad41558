"""Products of the Jacobian with a vector, in one pass wherever one pass is sound."""

from collections.abc import Callable, Sequence

from derivant._engine.evaluate import compute_constants
from derivant._engine.passes import DensePass, Pull
from derivant._ir.specs import Array, complex_dtype, is_complex, working_dtype
from derivant._linear.program import Program
from derivant._operators.dense_passes import native_pass, whole_batch_pass
from derivant._operators.matrix import Matrix, MemberCall, runner
from derivant._operators.planner import choose
from derivant._operators.probes import all_of, is_finite
from derivant._operators.routes import loop
from derivant._operators.routes.traits import LOOP
from derivant._operators.structure import Structure
from derivant._operators.tasks import Kind, Task

_Product = Callable[[Sequence[Array], Pull], tuple[Array, Array]]


def product(
    matrix: Matrix,
    transposed: bool,
    leaves: Sequence[Array],
    request: MemberCall,
    *,
    differentiated: bool = False,
    natively: bool = False,
) -> Array:
    """J or Jᵀ times the vector that has these leaves, as samples × entries.

    One that is to be `differentiated` at once avoids a guard, which would be a branch in its graph.
    One that is taken `natively` has the speed and the memory of an ordinary gradient, if it is one.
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
            natively or (differentiated and structure.discards),
        )

    if not any(map(is_complex, dtypes)):
        return of(flat)
    flat = [xp.cast(v, complex_dtype(working_dtype(*dtypes))) for v in flat]
    return of([v.real for v in flat]) + 1j * of([v.imag for v in flat])


def _real_product(
    matrix: Matrix,
    transposed: bool,
    vector: Sequence[Array],
    request: MemberCall,
    natively: bool,
) -> Array:
    structure, xp, pull = matrix.structure, matrix.xp, matrix.linearization.pull
    task = Task(Kind.PRODUCT, transposed)
    native = natively and transposed != structure.forward
    direct, guarded = structure.remember(
        (task, native), lambda: _direct(structure, transposed, native)
    )
    if direct is None:
        return matrix.compute(task, request, vector)
    is_native = native or not isinstance(structure.program(not transposed), Program)
    arrays = [*matrix.slots(native=is_native), *vector]
    if not guarded:
        return direct(arrays, pull)[0]

    budget = matrix.budget

    def by_rows(arrays: Sequence[Array]) -> Array:
        recipe = choose(structure, task, budget, LOOP).fallback
        return runner(recipe, pull, request)(arrays)[0]

    return xp.guarded(lambda arrays: direct(arrays, pull), by_rows, arrays)


def _direct(structure: Structure, transposed: bool, native: bool) -> tuple[_Product | None, bool]:
    """The product in one pass, if there is one, and whether its result has to be tested."""
    if structure.layout.is_empty:
        return None, False
    xp, forward, count = structure.xp, not transposed, structure.slot_count
    discards = structure.discards and not native
    if not native and isinstance(structure.program(forward), Program):
        derivative = whole_batch_pass(structure, forward)
    elif forward == structure.forward:
        derivative = native_pass(structure)
    else:
        return None, False

    def run(arrays: Sequence[Array], pull: Pull) -> tuple[Array, Array]:
        slots, vector = arrays[:count], [leaf[None] for leaf in arrays[count:]]
        constants = compute_constants(xp, derivative.uses, slots)
        result = one_pass(structure, derivative, forward, constants, pull, vector)[0]
        result = xp.cast(result, structure.layout.dtype)
        passed = [] if structure.linear else [loop.linearity(structure).test(slots, pull)]
        if discards:
            passed.append(is_finite(xp, result))
        return result, all_of(xp, passed)

    return xp.compile(run) if structure.pure else run, discards or not structure.linear


def one_pass(
    structure: Structure,
    derivative: DensePass,
    forward: bool,
    constants: Sequence[Array],
    pull: Pull,
    vectors: Sequence[Array],
) -> Array:
    """J or Jᵀ times real vectors, whose leaves are vectors × samples × entries, as is the result.

    A complex output's real and imaginary parts each take them in turn.
    """
    xp, (sources, sinks) = structure.xp, structure.layout.sides(forward)
    parts: list[list[Array]] = [[] for _ in sinks.specs]
    for wanted in dict.fromkeys(part.unit for part in sources.components):
        seeds = [
            vectors[leaf] if unit == wanted else xp.full(tuple(vectors[leaf].shape), 0, spec.dtype)
            for leaf, unit, spec in sources.components
        ]
        samples_first = [xp.permute(seed, (1, 0, 2)) for seed in seeds]
        results = derivative.run(pull, structure.layout.samples, samples_first, constants)
        for (leaf, unit, _), y in zip(sinks.components, results, strict=True):
            flat = xp.permute(y, (1, 0, 2))
            parts[leaf].append(flat if unit * wanted == 1 else flat * (unit * wanted))
    # Always a new array, since a pass may give back its own seed.
    return xp.concatenate([sum(some[1:], some[0]) for some in parts], 2)
