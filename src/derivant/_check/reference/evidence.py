"""Putting a gap between f and the reference into words and numbers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from derivant._check import evidence
from derivant._check.bisection import bisect
from derivant._check.coordinates import Direction, unit_vector
from derivant._check.differences import Vector
from derivant._check.evidence import format_number, format_share
from derivant._check.findings import Fault, Finding, Mode
from derivant._check.problem import Problem
from derivant._check.reference.allowance import FourWays, Judgement
from derivant._check.reference.sides import Sides

_NOISE_HINT = (
    "The error is scattered as rounding is, but larger than the reference's. "
    "Keep sums and intermediate values in a wider dtype."
)


class JudgedProduct(NamedTuple):
    """The VJP or JVP of one input, by f and by the reference."""

    mode: Mode
    leaf: int
    seed: Vector
    """The cotangent or the tangent."""
    results: FourWays
    judgement: Judgement


def wrong_value(problem: Problem, leaf: int, results: FourWays, judgement: Judgement) -> Fault:
    assert judgement.excess is not None
    position = judgement.excess.position
    place = problem.outputs.place(leaf, position)
    value, expected = results.checked[position], results.exact[position]
    message = (
        f"{place} is {format_number(value, expected)}, "
        f"but the reference gives {format_number(expected, value)}"
    )
    if len(results.exact) > 1 and judgement.excess.limit != "entry":
        message = f"{_off_by(place.name, judgement)}: {message}"
    return Fault(Finding("value", message, output=place.name, output_index=place.indices))


def wrong_derivative(sides: Sides, product: JudgedProduct) -> Fault:
    """It quotes an entry of the Jacobian, or else of the product, if one is clearly wrong."""
    mode, leaf, seed, results, judgement = product
    assert judgement.excess is not None
    limit, position, error_bar = judgement.excess
    name = sides.checked.inputs.names[leaf]
    whole = f"{'gradient' if mode is Mode.REVERSE else 'tangent'} of {name}"
    off_by = _off_by(f"the {whole}", judgement)

    in_jacobian = _wrong_entry(sides, mode, leaf, seed, position)
    fault = in_jacobian or _wrong_product(sides, mode, leaf, seed, position)
    finding = fault.finding
    if in_jacobian is None:
        analytic, numeric = float(results.checked[position]), float(results.exact[position])
        finding = evidence.with_numbers(
            finding, analytic, numeric, error_bar, "the reference gives"
        )
    if in_jacobian is None and abs(analytic - numeric) <= 2 * error_bar:
        finding = Finding("mismatch", off_by, input=name)
    elif limit != "entry":
        finding = replace(finding, message=f"{off_by}: {finding.message}")

    hint = None
    if abs(judgement.factor - 1) > judgement.error / 2 and limit == "factor":
        factor = format_number(judgement.factor, 1)
        hint = f"On average, the {whole} is {factor} times the reference's."
    elif in_jacobian is None and judgement.error < 0.5:
        hint = _NOISE_HINT
    finding = replace(finding, mode=sides.checked.function.title(mode), hint=hint)
    return replace(fault, finding=finding, relative_error=judgement.error)


def _off_by(subject: str, judgement: Judgement) -> str:
    text = f"{subject} is off by {format_share(judgement.error)}"
    if judgement.reference_error is not None:
        text += f", and the reference's own by {format_share(judgement.reference_error)}"
    return text


def _wrong_entry(sides: Sides, mode: Mode, leaf: int, seed: Vector, known: int) -> Fault | None:
    """A wrong VJP shows the column, and a wrong JVP the row. Bisecting the seed gives the other.

    `None` if that entry is within its rounding error, as when only long sums go wrong.
    """
    problem = sides.checked
    row_count, column_count = problem.outputs.size, problem.inputs.sizes[leaf]

    def product(side: Problem, shift: Direction, part: Vector) -> Vector:
        if mode is Mode.FORWARD:
            return sides.tangent(side, sides.exact.projected({leaf: part}), shift)[[known]]
        direction = sides.exact.projected({leaf: unit_vector(column_count, known)})
        return np.array([side.bilinear(mode, part, direction, shift)])

    def gap_in(part: Vector) -> float:
        return abs(product(problem, {}, part) - product(sides.exact, {}, part)).item()

    other = bisect(seed, lambda first, second: gap_in(first) >= gap_in(second))
    entry = sides.results(product, unit_vector(len(seed), other), 0)
    analytic, numeric = entry.checked.item(), entry.exact.item()
    rounding = sides.rounding.epsilon / 2 * abs(numeric) + sides.rounding.tiniest
    error = max(abs(entry.reference_gap.item()), abs(entry.movement.item()), rounding)
    if not abs(analytic - numeric) > 4 * error:
        return None
    row, position = (other, known) if mode is Mode.REVERSE else (known, other)
    finding = evidence.at_entry(problem, "mismatch", leaf, position, row)
    finding = evidence.with_numbers(finding, analytic, numeric, error, "the reference gives")
    tangent = unit_vector(column_count, position, problem.typical_sizes[leaf])
    return Fault(
        finding, mode, leaf, unit_vector(row_count, row), problem.projected({leaf: tangent})
    )


def _wrong_product(sides: Sides, mode: Mode, leaf: int, seed: Vector, known: int) -> Fault:
    """One entry of a VJP or a JVP. The message so far only names it."""
    problem = sides.checked
    if mode is Mode.REVERSE:
        place = problem.inputs.place(leaf, known)
        message = f"for a random cotangent, the gradient of {place}"
        finding = Finding("mismatch", message, input=place.name, index=place.indices)
        cotangent = seed
        vector = unit_vector(problem.inputs.sizes[leaf], known, problem.typical_sizes[leaf])
    else:
        name, place = problem.inputs.names[leaf], problem.outputs.place_of(known)
        message = f"along a random direction of {name}, the tangent of {place}"
        finding = Finding(
            "mismatch", message, input=name, output=place.name, output_index=place.indices
        )
        cotangent, vector = unit_vector(problem.outputs.size, known), seed
    return Fault(finding, mode, leaf, cotangent, problem.projected({leaf: vector}))
