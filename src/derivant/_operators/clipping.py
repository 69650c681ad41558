"""The sum of a Jacobian's rows, each first scaled down to a greatest norm.

That is Jᵀw, with weights w that come from the rows' norms. Where the rows are per-sample gradients
and the budget holds their cotangents, one backward pass serves both. Otherwise there are two.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

from derivant._backends.arrays import Arrays
from derivant._engine.evaluate import constants_by_sample
from derivant._engine.network import extent
from derivant._engine.passes import NumberedPass, Pass, PassWork
from derivant._engine.weighted import WeightedSum
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, is_complex
from derivant._linear.constants import Constant
from derivant._linear.program import Program
from derivant._linear.steps import Use
from derivant._operators.matrix import Matrix, MemberCall, warn_once
from derivant._operators.planner import Choice, in_one_piece
from derivant._operators.products import product
from derivant._operators.recipe import Recipe
from derivant._operators.routes import layers, offers
from derivant._operators.routes.subprograms import folded_subprograms
from derivant._operators.routes.traits import CONTRACT
from derivant._operators.structure import Structure
from derivant._operators.tasks import Kind, Task
from derivant._util.errors import BadTypeError, BadValueError

_ONE_PASS = Reason("the cotangents are kept, so one backward pass serves the norms and the sum")
_TWO_PASSES = Reason("the sum takes a second backward pass")


class ClippedSum(NamedTuple):
    value: Any
    """The sum of the clipped rows, shaped like x."""
    norms: Any
    """The norm of each row before it was clipped, shaped like f(x)."""


def clipped_sum(
    matrix: Matrix, transposed: bool, bound: Array, request: MemberCall
) -> tuple[list[Array], Array]:
    """Each leaf of the sum, and the norms, as samples × entries. Call it inside a session."""
    structure, xp = matrix.structure, matrix.xp
    task, (rows, columns) = Task(Kind.ROW_NORMS, transposed), structure.layout.sides(transposed)

    def twice(matrix: Matrix, arrays: Sequence[Array]) -> list[Array]:
        given = matrix.at(arrays[:-1])
        squares = given.compute(task, request)
        weights = _weights(xp, squares, arrays[-1])
        leaves = [weights[:, rows.window(leaf)] for leaf in range(len(rows.specs))]
        total = product(given, not transposed, leaves, request, natively=True)
        return [squares, *(total[:, columns.window(leaf)] for leaf in range(len(columns.specs)))]

    plan = _plan(matrix, transposed, request)
    arrays = [*matrix.linearization.slots, bound]
    if plan is None:
        squares, *leaves = twice(_with_room_for_the_sum(matrix), arrays)
    else:
        matrix.budget_note(plan.whole.cost.peak_bytes)
        once = plan.compiled
        if matrix.is_differentiated and not matrix.needs_graph_now:
            once = partial(xp.with_late_graph, once, plan.differentiable.compiled)
        concrete = xp.is_concrete(arrays)

        def safe(arrays: Sequence[Array]) -> list[Array]:
            if concrete:
                because = f"one could not show that {matrix.claims_of(plan.whole)}"
                warn_once(structure, f"{request.call} took two backward passes, because {because}")
            return twice(matrix, arrays)

        squares, *leaves = xp.guarded(once, safe, arrays)
    is_zero = squares == 0  # where the root has no derivative
    return leaves, xp.where(is_zero, 0, xp.where(is_zero, 1, squares) ** 0.5)


def choice_of(matrix: Matrix, transposed: bool, request: MemberCall) -> tuple[Choice, list[Reason]]:
    """That of the norms, and a note on the sum."""
    if (plan := _plan(matrix, transposed, request)) is None:
        task = Task(Kind.ROW_NORMS, transposed)
        return _with_room_for_the_sum(matrix).choose(task, request), [_TWO_PASSES]
    return Choice(matrix.structure, plan.task, matrix.budget, plan.whole, []), [_ONE_PASS]


def _with_room_for_the_sum(matrix: Matrix) -> Matrix:
    """XLA keeps every slot through the second pass, where a plain gradient fuses or frees it."""
    if not (matrix.xp.device.fuses and matrix.budget_is_given):
        return matrix
    return replace(matrix, reserved=matrix.structure.slot_bytes)


def read_bound(xp: Arrays, max_norm: Any, dtype: str, call: str) -> Array:
    """A number, or an array that holds one, as adaptive clipping has it."""
    fix = "give one positive number, such as 1.0."
    is_number = isinstance(max_norm, Real) and not isinstance(max_norm, bool)
    if not is_number and getattr(max_norm, "shape", None) != ():
        raise BadTypeError._at(call, f"max_norm is {max_norm!r}", fix)

    def error(size: float) -> Exception:
        return BadValueError._at(call, "max_norm is not positive", fix)

    if is_number:
        if not max_norm > 0:
            raise error(1)
        return xp.full((), float(max_norm), dtype)
    bound = xp.cast(xp.asarray(max_norm), dtype)
    xp.require(xp.cast(~(xp.stop_gradient(bound) > 0), dtype), error)
    return bound


def _weights(xp: Arrays, squares: Array, bound: Array) -> Array:
    """Rows within the bound stay exactly as they are."""
    bound = xp.cast(bound, xp.spec(squares).dtype)
    within = squares <= bound * bound
    return xp.where(within, 1, bound / xp.where(within, 1, squares) ** 0.5)


@dataclass(frozen=True)
class OnePass:
    structure: Structure
    task: Task
    layers: layers.Layers
    notes: Sequence[Reason]

    @cached_property
    def whole(self) -> Recipe:
        """The norms, with the backward pass, for the plan and the budget."""
        return in_one_piece(self.structure, self.task, offers.layered([self.layers], self.notes))

    @cached_property
    def differentiable(self) -> "OnePass":
        return replace(self, layers=replace(self.layers, replay=None))

    @cached_property
    def _norms(self) -> Recipe:
        """From the results of the backward pass, which it takes as extra slots."""
        structure, program = self.structure, self.layers.subprogram.program
        count = extent(self.layers.subprogram.samples)
        uses = tuple(
            Use(Constant((count, 1, program.size(value)), program.dtype, slot, view=True))
            for slot, value in enumerate(self.layers.frontier, structure.slot_count)
        )
        nothing = PassWork(0, 0, 0, 0, 0)
        given: NumberedPass = Pass(lambda pull, samples, which, kept: kept, uses, nothing, False)
        candidate = replace(self.whole.candidate, terms=self.layers.terms(given))
        return in_one_piece(structure, self.task, candidate)

    @cached_property
    def compiled(self) -> Any:
        return self.structure.xp.compile(self._run)

    def _run(self, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        """The squared norms and each leaf of the sum; and whether they have passed their tests."""
        *slots, bound = arrays
        xp, layout, subprogram = self.structure.xp, self.structure.layout, self.layers.subprogram
        backward, tail, count = self.layers.backward, self.layers.tail, extent(subprogram.samples)
        constants = constants_by_sample(xp, backward.uses, slots, count)
        kept = backward.run(None, count, xp.arange(0, 1), constants)
        del constants
        squares, passed = self._norms([*slots, *kept], None, None)

        seeds = [
            y.reshape((count, 1, *tail.shapes[value]))
            for y, value in zip(kept, tail.sources, strict=True)
        ]
        weights = xp.cast(_weights(xp, squares[0], bound), tail.dtype)
        sums = WeightedSum(xp, tail, set(self.layers.products), weights).total(seeds, slots)
        by_leaf = dict(zip(subprogram.sinks, sums, strict=True))
        leaves = [
            xp.full((1, size), 0, layout.dtype)
            if by_leaf.get(leaf) is None
            else xp.cast(by_leaf[leaf], layout.dtype).reshape((1, size))
            for leaf, size in enumerate(layout.inputs.sizes)
        ]
        return [squares, *leaves], passed


def _plan(matrix: Matrix, transposed: bool, request: MemberCall) -> OnePass | None:
    """The plan that keeps the cotangents, if it applies and fits."""
    if transposed or request.forced not in (None, CONTRACT):
        return None
    structure = matrix.structure
    plan = structure.remember("one pass", lambda: _one_pass(structure))
    if plan is None:
        return None
    if plan.whole.candidate.only_values and matrix.needs_graph_now:
        plan = plan.differentiable
    overhead = matrix.overhead(differentiated=matrix.needs_graph_now)
    needed = plan.whole.cost.peak_bytes + overhead.of_route(reads_slots=True)
    return plan if needed <= matrix.budget else None


def _one_pass(structure: Structure) -> OnePass | None:
    layout, task = structure.layout, Task(Kind.ROW_NORMS)
    is_shared = structure.xp.device.workers > 1
    if layout.batch is not None or layout.is_empty or is_complex(layout.dtype) or is_shared:
        return None
    if structure.forward or not isinstance(structure.program(False), Program):
        return None
    subprograms, notes = folded_subprograms(structure, task)
    subprograms = [
        each for each in subprograms if any(v is not None for v in each.program.sinks)
    ]  # not of unused weights
    if len(subprograms) != 1 or subprograms[0].folded != frozenset():
        return None
    (subprogram,) = subprograms
    if layout.outputs.size != extent(subprogram.samples) or structure.has_complex_values:
        return None
    chosen = layers.by_layers(subprogram, summed=True)
    return OnePass(structure, task, chosen.with_replay() or chosen, notes)
