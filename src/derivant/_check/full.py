"""Checking every entry of a small Jacobian."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from derivant._check import evidence
from derivant._check.differences import CLEARLY, Difference, Vector, rms
from derivant._check.findings import Fault, Mode
from derivant._check.gauge import Gauge, restricted
from derivant._check.rows import analytic_rows, combine, unit
from derivant._check.sensitivity import Bounds, yardsticks

_CONFIRMATIONS = 8
"""Per input. Any further suspects count against the sensitivity."""


class Full:
    def __init__(self, gauge: Gauge, modes: Sequence[Mode]) -> None:
        self._gauge, self._modes = gauge, modes
        self._size = size = gauge.rules.outputs.size
        if Mode.REVERSE in modes:
            self._blocks = combine(analytic_rows(gauge.rules.pull, size, range(size)))
        self._confirmations = 0

    def check(self, leaf: int) -> tuple[list[Fault], Bounds]:
        """The faults in one input, and how far off the rest can be."""
        gauge, positions = self._gauge, range(self._gauge.rules.inputs.sizes[leaf])
        directions, lengths = zip(*(gauge.column(leaf, j) for j in positions), strict=True)
        differences = [gauge.along(direction) for direction in directions]
        analytic = {
            mode: [
                gauge.rules.push(direction)
                if mode is Mode.FORWARD
                else sum(self._blocks[other] @ v for other, v in direction.items())
                for direction in directions
            ]
            for mode in self._modes
        }
        norms = np.array([rms(c) * self._size**0.5 for c in analytic[self._modes[0]]]) / lengths
        units = yardsticks(norms) * lengths
        faults: dict[Mode | None, Fault] = {}
        self._confirmations, bounds = 0, np.zeros(len(positions))
        for j in positions:
            columns = {mode: analytic[mode][j] for mode in self._modes if mode not in faults}
            if not any(v.any() for v in directions[j].values()):
                continue  # the constraint fixes this entry
            tests = [gauge.compare(column, differences[j]) for column in columns.values()]
            if any(
                (gap > CLEARLY * bar).any() or CLEARLY * bar.max() > gauge.sharp * units[j]
                for gap, bar in tests
            ):
                differences[j] = gauge.along(directions[j], thorough=True)
            kinks = differences[j].kinks
            if kinks.any() and None not in faults:
                row = int(kinks.argmax())
                kink = restricted(differences[j], [row])
                faults[None] = evidence.kinked_entry(gauge, self._modes[0], leaf, j, row, kink)
            for mode, column in columns.items():
                found = self._judge(mode, leaf, j, column, differences[j])
                if isinstance(found, Fault):
                    faults[mode] = found
                else:
                    bounds[j] = max(bounds[j], found / lengths[j])
        for mode in filter(faults.__contains__, self._modes):
            rows = range(self._size)
            picture = evidence.excerpt(gauge, leaf, rows, positions, analytic[mode], differences)
            faults[mode] = replace(faults[mode], excerpt=picture)
        return [faults[key] for key in (*self._modes, None) if key in faults], Bounds(bounds, norms)

    def _judge(
        self, mode: Mode, leaf: int, position: int, column: Vector, difference: Difference
    ) -> Fault | float:
        """A fault, or the most by which an entry of the column can be off."""
        gauge = self._gauge
        gap, bar = gauge.compare(column, difference)
        bounds = np.where(difference.kinks, 0, np.fmax(gap, CLEARLY * bar) + bar)
        suspects = np.flatnonzero((gap > CLEARLY * bar) & ~difference.jumps)
        for row in map(int, suspects[np.argsort(-gap[suspects] / bar[suspects] ** 0.5)]):
            if self._confirmations >= _CONFIRMATIONS and not (
                gauge.options.atol or gauge.options.rtol or gap[row] > 1e3 * bar[row]
            ):
                continue
            self._confirmations += 1
            direction = gauge.column(leaf, position)[0]
            cotangent = unit(self._size, row)
            reading = gauge.confirm(mode, cotangent, direction, restricted(difference, [row]))
            if reading.wrong:
                return evidence.wrong_entry(gauge, mode, leaf, position, row, reading)
            bounds[row] = reading.bound
        return float(bounds.max())
