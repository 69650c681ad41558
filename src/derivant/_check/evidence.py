"""Putting a wrong or kinked entry of the Jacobian into words and numbers."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from derivant._check.differences import CLEARLY, Difference, Vector
from derivant._check.findings import Excerpt, Fault, Finding, Mode, entry
from derivant._check.gauge import Gauge, Reading
from derivant._check.problem import Direction, Problem, dot
from derivant._check.rows import around, unit

_EXCERPT = 9


def number(value: complex, beside: complex | None = None) -> str:
    """With enough digits to tell it from `beside`."""
    value += 0.0
    for digits in range(4, 17):
        if beside is None or f"{value:.{digits - 1}g}" != f"{beside:.{digits - 1}g}":
            break
    return f"{value:.{digits}g}".replace("j", "i")


def at_entry(problem: Problem, kind: str, leaf: int, position: int, row: int) -> Finding:
    """A finding whose message so far only names the derivative."""
    x, y = problem.inputs.place(leaf, position), problem.outputs.place_of(row)
    message = f"∂{entry(y)}/∂{entry(x)}"
    return Finding(
        kind, message, input=x.name, index=x.indices, output=y.name, output_index=y.indices
    )


def with_numbers(
    finding: Finding, analytic: complex, numeric: complex, error: float, source: str
) -> Finding:
    message = (
        f"{finding.message} is {number(analytic, numeric)}, "
        f"but {source} {number(numeric, analytic)} ± {error:.1g}"
    )
    return replace(finding, message=message, analytic=analytic, numeric=numeric, error=error)


def wrong_entry(
    gauge: Gauge, mode: Mode, leaf: int, position: int, row: int, reading: Reading
) -> Fault:
    rules = gauge.rules
    direction, length = gauge.column(leaf, position)
    cotangent = unit(rules.outputs.size, row)
    finding = at_entry(rules, "mismatch", leaf, position, row)
    analytic: complex = reading.analytic / length
    numeric: complex = reading.numeric / length
    place = rules.inputs.place(leaf, position)
    if place.imaginary is not None:
        # Both parts together, as the framework's own gradient has them.
        other, other_length = gauge.column(leaf, position ^ 1)
        slope = gauge.along(other, thorough=True, rows=[row]).slope
        parts = [
            (analytic, numeric),
            (rules.pair(mode, cotangent, other) / other_length, slope.value[0] / other_length),
        ]
        real, imaginary = parts[::-1] if place.imaginary else parts
        sign = -1 if rules.calculus.conjugates else 1
        analytic, numeric = (complex(a, sign * b) for a, b in zip(real, imaginary, strict=True))
        output, x = entry(rules.outputs.place_of(row)), entry(place._replace(imaginary=None))
        finding = replace(finding, message=f"the gradient of {output} in {x}")
    finding = with_numbers(finding, analytic, numeric, reading.error / length, "differences give")
    finding = replace(finding, mode=rules.subject.title(mode))
    return Fault(finding, mode, leaf, cotangent, direction)


def wrong_projection(
    gauge: Gauge, mode: Mode, leaf: int, cotangent: Vector, direction: Direction, reading: Reading
) -> Fault:
    name = gauge.rules.inputs.names[leaf]
    finding = Finding(
        "mismatch", f"a random projection in {name}", gauge.rules.subject.title(mode), input=name
    )
    finding = with_numbers(finding, *reading[:3], "differences give")
    return Fault(finding, mode, leaf, cotangent, direction)


def kinked_entry(
    gauge: Gauge, mode: Mode, leaf: int, position: int, row: int, difference: Difference
) -> Fault:
    """`difference` is of that entry alone."""
    assert difference.sides is not None
    rules = gauge.rules
    direction, length = gauge.column(leaf, position)
    cotangent = unit(rules.outputs.size, row)
    analytic = rules.pair(mode, cotangent, direction) / length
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
            f"{finding.message} is {number(left, right)} from the left "
            f"and {number(right, left)} from the right"
        )
    finding = replace(
        finding,
        message=f"{message}; the rule gives {number(analytic)}",
        analytic=analytic,
        hint="This need not be a bug. Check at a nearby point.",
    )
    return Fault(finding, mode, leaf, cotangent, direction)


def excerpt_around(gauge: Gauge, mode: Mode, leaf: int, position: int, row: int) -> Excerpt:
    rules = gauge.rules
    rows = around(row, rules.outputs.size, _EXCERPT)
    positions = around(position, rules.inputs.sizes[leaf], _EXCERPT)
    directions = [gauge.column(leaf, column)[0] for column in positions]
    if mode is Mode.FORWARD:
        analytic = np.array([rules.push(direction)[rows] for direction in directions])
    else:
        gradients = (rules.pull(unit(rules.outputs.size, i)) for i in rows)
        analytic = np.array([[dot(g, direction) for direction in directions] for g in gradients]).T
    differences = [gauge.along(direction, rows=rows) for direction in directions]
    return excerpt(gauge, leaf, rows, positions, analytic, differences)


def excerpt(
    gauge: Gauge,
    leaf: int,
    rows: Iterable[int],
    positions: range,
    analytic: Iterable[Vector],
    differences: Iterable[Difference],
) -> Excerpt:
    """From columns that are still scaled by the lengths of their directions."""
    columns = []
    lengths = gauge.values.scales(leaf)[positions]
    for column, difference, length in zip(analytic, differences, lengths, strict=True):
        gap, bar = gauge.compare(column, difference)
        wrong = gap > CLEARLY * (bar + gauge.rules.user_epsilon * np.abs(column).max())
        columns.append((column / length, difference.slope.value / length, wrong))
    return Excerpt(
        [gauge.rules.outputs.place_of(row) for row in rows],
        [gauge.rules.inputs.place(leaf, position) for position in positions],
        *(np.stack(part, 1) for part in zip(*columns, strict=True)),
    )
