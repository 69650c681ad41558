"""Putting a wrong or kinked entry of the Jacobian into words and numbers."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from derivant._check.comparison import Comparator, Comparison
from derivant._check.coordinates import Direction, dot, range_around, unit_vector
from derivant._check.differences import SIGNIFICANCE, Difference, Vector
from derivant._check.findings import Excerpt, Fault, Finding, Mode
from derivant._check.problem import Problem

_EXCERPT_SIDE, _SMALL_EXCERPT_SIDE = 9, 3
_MANY_ENTRIES = 100_000
"""With more in an input, the runs for a full excerpt would be much of the whole check."""
_MOST_SEEDS = 2


def format_number(value: complex, beside: complex | None = None) -> str:
    """With enough digits to tell it from `beside`."""
    value += 0.0  # turns -0.0 into 0.0
    for digits in range(4, 17):
        if beside is None or f"{value:.{digits - 1}g}" != f"{beside:.{digits - 1}g}":
            break
    return f"{value:.{digits}g}".replace("j", "i")


def format_share(share: float) -> str:
    """A relative error, in per cent unless it is tiny."""
    if share >= 100:
        return "over 10,000%"
    if share >= 0.1:
        return f"{share:,.0%}"
    return f"{100 * share:.2g}%" if share >= 1e-4 else f"{share:.1g}"


def at_entry(problem: Problem, kind: str, leaf: int, position: int, row: int) -> Finding:
    """A finding whose message so far only names the derivative."""
    x, y = problem.inputs.place(leaf, position), problem.outputs.place_of(row)
    message = f"∂{y}/∂{x}"
    return Finding(
        kind, message, input=x.name, index=x.indices, output=y.name, output_index=y.indices
    )


def with_numbers(
    finding: Finding, analytic: complex, numeric: complex, error: float, source: str
) -> Finding:
    message = (
        f"{finding.message} is {format_number(analytic, numeric)}, "
        f"but {source} {format_number(numeric, analytic)} ± {error:.1g}"
    )
    return replace(finding, message=message, analytic=analytic, numeric=numeric, error=error)


def with_seeds(problem: Problem, fault: Fault) -> Fault:
    """Above the first order, a number holds the cotangents and tangents of inner derivatives."""
    finding, inputs = fault.finding, problem.inputs
    seeds = [leaf for leaf in problem.leaves if leaf >= problem.function.primal_count]
    if not seeds or (finding.numeric is None and finding.analytic is None):
        return fault
    phrases = [
        f"a {inputs.names[leaf]} that is {format_number(problem.x[leaf][0])}"
        if inputs.sizes[leaf] == 1
        else f"a random {inputs.names[leaf]}"
        for leaf in seeds[:_MOST_SEEDS]
    ]
    if len(seeds) > _MOST_SEEDS:
        phrases.append(f"{len(seeds) - _MOST_SEEDS} more")
    message = f"{finding.message}. Both are contracted with {' and '.join(phrases)}"
    return replace(fault, finding=replace(finding, message=message))


def wrong_entry(
    comparator: Comparator, mode: Mode, leaf: int, position: int, row: int, comparison: Comparison
) -> Fault:
    rules = comparator.rules
    direction, length = comparator.column(leaf, position)
    cotangent = unit_vector(rules.outputs.size, row)
    finding = at_entry(rules, "mismatch", leaf, position, row)
    analytic: complex = comparison.analytic / length
    numeric: complex = comparison.numeric / length
    place = rules.inputs.place(leaf, position)
    if place.imaginary is not None:
        # Show both parts together, as the framework's own gradient has them.
        other = comparator.column(leaf, position - 1 if place.imaginary else position + 1)
        difference = comparator.difference_along(other.direction, thorough=True, rows=[row])
        other_analytic = rules.bilinear(mode, cotangent, other.direction) / other.length
        other_numeric = difference.derivative.value[0] / other.length

        def both_parts(part: complex, other_part: complex) -> complex:
            real, imaginary = (other_part, part) if place.imaginary else (part, other_part)
            return complex(real, -imaginary if rules.backend.conjugates else imaginary)

        analytic, numeric = both_parts(analytic, other_analytic), both_parts(numeric, other_numeric)
        output, x = rules.outputs.place_of(row), place._replace(imaginary=None)
        finding = replace(finding, message=f"the gradient of {output} in {x}")
    error = comparison.error / length
    finding = with_numbers(finding, analytic, numeric, error, "differences give")
    finding = replace(finding, mode=rules.function.title(mode))
    return Fault(finding, mode, leaf, cotangent, direction)


def wrong_projection(
    comparator: Comparator,
    mode: Mode,
    leaf: int,
    cotangent: Vector,
    direction: Direction,
    comparison: Comparison,
) -> Fault:
    name = comparator.rules.inputs.names[leaf]
    finding = Finding(
        "mismatch",
        f"a random projection in {name}",
        comparator.rules.function.title(mode),
        input=name,
    )
    analytic, numeric, error = comparison.analytic, comparison.numeric, comparison.error
    finding = with_numbers(finding, analytic, numeric, error, "differences give")
    return Fault(finding, mode, leaf, cotangent, direction)


def kinked_entry(
    comparator: Comparator, mode: Mode, leaf: int, position: int, row: int, difference: Difference
) -> Fault:
    """`difference` is of that entry alone."""
    assert difference.sides is not None
    rules = comparator.rules
    direction, length = comparator.column(leaf, position)
    cotangent = unit_vector(rules.outputs.size, row)
    analytic = rules.bilinear(mode, cotangent, direction) / length
    if difference.jumps[0]:
        finding = at_entry(rules, "jump", leaf, position, row)
        message = f"{finding.message} does not exist: f jumps here"
    else:
        left, right = (
            float(side.value[0] / length) if abs(side.value[0]) > side.error[0] else 0.0
            for side in difference.sides
        )
        error = float(max(side.error[0] for side in difference.sides) / length)
        finding = at_entry(rules, "kink", leaf, position, row)
        finding = replace(finding, slopes=(left, right), numeric=(left + right) / 2, error=error)
        message = (
            f"{finding.message} is {format_number(left, right)} from the left "
            f"and {format_number(right, left)} from the right"
        )
    finding = replace(
        finding,
        message=f"{message}; the rule gives {format_number(analytic)}",
        analytic=analytic,
        hint="This need not be a bug. Check at a nearby point.",
    )
    return Fault(finding, mode, leaf, cotangent, direction)


def excerpt_around(
    comparator: Comparator, mode: Mode, leaf: int, position: int, row: int
) -> Excerpt:
    """For a Jacobian that was only projected: computes the entries near a wrong one."""
    rules = comparator.rules
    side = _SMALL_EXCERPT_SIDE if rules.inputs.sizes[leaf] > _MANY_ENTRIES else _EXCERPT_SIDE
    rows = range_around(row, rules.outputs.size, side)
    positions = range_around(position, rules.inputs.sizes[leaf], side)
    directions = [comparator.column(leaf, column).direction for column in positions]
    if mode is Mode.FORWARD:
        analytic = np.array([rules.jvp(direction)[rows] for direction in directions])
    else:
        gradients = (rules.vjp(unit_vector(rules.outputs.size, i)) for i in rows)
        analytic = np.array([[dot(g, direction) for direction in directions] for g in gradients]).T
    differences = [comparator.difference_along(direction, rows=rows) for direction in directions]
    return excerpt(comparator, leaf, rows, positions, analytic, differences)


def excerpt(
    comparator: Comparator,
    leaf: int,
    rows: Iterable[int],
    positions: range,
    analytic: Iterable[Vector],
    differences: Iterable[Difference],
) -> Excerpt:
    """From columns that are still scaled by the lengths of their directions."""
    by_rule, by_differences, wrong = [], [], []
    lengths = comparator.values.scales(leaf)[positions]
    for column, difference, length in zip(analytic, differences, lengths, strict=True):
        gap, bar = comparator.compare(column, difference)
        rounding = comparator.rules.user_epsilon * np.abs(column).max()
        by_rule.append(column / length)
        by_differences.append(difference.derivative.value / length)
        wrong.append(gap > SIGNIFICANCE * (bar + rounding))
    return Excerpt(
        [comparator.rules.outputs.place_of(row) for row in rows],
        [comparator.rules.inputs.place(leaf, position) for position in positions],
        analytic=np.column_stack(by_rule),
        numeric=np.column_stack(by_differences),
        wrong=np.column_stack(wrong),
    )
