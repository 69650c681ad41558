"""The spectral norm: the choice of a search, and the one product that carries the gradient.

At the top singular vectors, σ = Re uᴴJv is stationary in both. So its first derivative is that of
J alone, with u and v held fixed. Its second would need their derivatives, and is refused.
"""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Shape, epsilon
from derivant._operators.matrix import Matrix, MemberCall, over_budget
from derivant._operators.plan import Plan, explain
from derivant._operators.products import product
from derivant._operators.spectral.lanczos import conjugate, normalised
from derivant._operators.spectral.search import (
    CALL,
    MOST_STEPS,
    DirectSearch,
    LanczosSearch,
    leaves_of,
)
from derivant._operators.structure import Structure
from derivant._operators.tasks import Kind, Task
from derivant._util.errors import BadStateError, BadTypeError, BadValueError
from derivant._util.text import counted

TOLERANCES = {"float32": 1e-5, "float64": 1e-10}
_FEW_ROWS = 32
"""Forming so many rows costs about as many passes as Lanczos takes."""
_MOST_ROWS = 2048
"""Of a matrix that is formed because a product costs as much. Its eigenproblem takes seconds."""
_USUAL_STEPS = 30
_QUANTITY = "spectral norm"


def spectral_norm(matrix: Matrix, seed: Array, tolerance: Any) -> Array:
    """One for each sample. Must be called inside a session."""
    structure, xp, layout = matrix.structure, matrix.xp, matrix.structure.layout
    tolerance = _checked(tolerance, structure)
    if layout.is_empty:
        return matrix.compute(Task(Kind.NORM), MemberCall(CALL))
    search = _search(structure, matrix.budget, tolerance)
    matrix.budget_note(search.needed_bytes)
    with xp.no_graph():
        vector = search(matrix.at(list(map(xp.stop_gradient, matrix.linearization.slots))), seed)

    transposed = not structure.forward
    leaves = leaves_of(structure, transposed, vector)
    image = product(matrix, transposed, leaves, MemberCall(CALL), differentiated=True)
    # A norm of `image` would have no derivative at zero. This has the subgradient 0.
    other = normalised(xp, xp.stop_gradient(image))[0]
    value = (conjugate(xp, other) * image).real.sum(1)
    # A mask may have dropped the NaN of a search that has failed.
    value = xp.cast(value + 0 * vector[:, 0].real, layout.real_dtype)
    return xp.differentiable_once(value, _second_derivative_error)


def _second_derivative_error() -> Exception:
    return BadStateError._at(
        CALL,
        "the result can be differentiated only once, because its singular vectors are held fixed",
        "for a second derivative, take the singular values of J.dense() with the framework.",
    )


def _checked(tolerance: Any, structure: Structure) -> float:
    if tolerance is None:
        return TOLERANCES[structure.layout.real_dtype]
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if not is_number or not (least := epsilon(structure.dtype)) <= float(tolerance) < 1:
        wanted = f"from {least:.2g}, the rounding of {structure.dtype}, " if is_number else ""
        raise (BadValueError if is_number else BadTypeError)._at(
            CALL, f"tolerance is {tolerance!r}", f"give a number {wanted}below 1, or leave it out."
        )
    return float(tolerance)


def _search(structure: Structure, budget: int, tolerance: float) -> DirectSearch | LanczosSearch:
    """The first that fits the budget."""
    searches = structure.remember(
        (_QUANTITY, budget, tolerance), partial(_searches, structure, budget, tolerance)
    )
    for search in searches:
        if search.needed_bytes <= budget:
            return search
    raise over_budget(CALL, _QUANTITY, budget, min(search.needed_bytes for search in searches))


def _searches(
    structure: Structure, budget: int, tolerance: float
) -> list[DirectSearch | LanczosSearch]:
    lanczos = LanczosSearch(structure, budget, tolerance)
    return [DirectSearch(structure, budget), lanczos] if _may_form(lanczos) else [lanczos]


def _may_form(search: LanczosSearch) -> bool:
    rows = search.shape[1]
    return rows <= _FEW_ROWS or (rows <= _MOST_ROWS and not search.passes)


def spectral_plan(matrix: Matrix, shape: Shape) -> Plan:
    structure, graph = matrix.structure, matrix.linearization.graph
    if structure.layout.is_empty:
        choice = matrix.choose(Task(Kind.NORM), MemberCall("J.plan"))
        return replace(explain(choice, shape, graph), quantity=_QUANTITY)
    search = _search(structure, matrix.budget, _checked(None, structure))
    samples, rows, columns = search.shape
    if isinstance(search, DirectSearch):
        rest = replace(matrix, budget=matrix.budget - search.held_bytes)
        plan = explain(rest.choose(search.task, MemberCall("J.plan")), shape, graph)
        return replace(
            plan,
            quantity=_QUANTITY,
            route="direct",
            method=f"the {rows} × {rows} Gram matrix of J, formed by {plan.route} ({plan.method})",
            flops=plan.flops + 2 * samples * rows**2 * columns,
            peak_bytes=plan.peak_bytes + search.held_bytes,
            budget=matrix.budget,
        )
    return _lanczos_plan(search, matrix, shape)


def _lanczos_plan(search: LanczosSearch, matrix: Matrix, shape: Shape) -> Plan:
    structure, (samples, rows, _) = matrix.structure, search.shape
    kept, short, long = search.restarts
    notes = [
        f"it stops at a residual of {search.tolerance:g}, which is tested every "
        f"{counted(short, 'step')}, and raises after {MOST_STEPS:,}",
        f"the work is that of {_USUAL_STEPS} steps",
    ]
    if search.passes:
        flops = 2 * samples * max(each.work.flops for each in search.passes.values())
        peak = search.held_bytes
    else:
        halved = replace(matrix, budget=matrix.budget // 2)
        by_rows = explain(halved.choose(search.task, MemberCall("J.plan")), shape, None)
        flops, peak = by_rows.flops, search.held_bytes + by_rows.peak_bytes
        lacking = structure.program(not structure.forward)
        assert isinstance(lacking, Reason)
        why = lacking.explain(matrix.linearization.graph)
        notes.append(f"each step goes through the whole matrix, because {why}")
    why_not_direct = f"the smaller side has {rows:,} entries"
    if _may_form(search):
        why_not_direct = "the matrix does not fit the budget"
    is_tested = bool(search.passes) and structure.discards
    return Plan(
        quantity=_QUANTITY,
        shape=shape,
        route="lanczos",
        method=f"at most {kept + long} vectors of {rows:,} entries, {kept} kept at a restart",
        flops=round(_USUAL_STEPS * flops),
        peak_bytes=peak,
        budget=matrix.budget,
        chunks=[],
        tested=["the result is finite"] if is_tested else [],
        fallback="the framework's own derivative" if is_tested else None,
        notes=notes,
        rejected=[("direct", why_not_direct)],
    )
