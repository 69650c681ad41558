"""Checking a large Jacobian by signed random projections, one input at a time.

No weight of a projection is near zero, so a single wrong entry shows at its full size however
many entries there are. Bisection then follows a wrong or kinked projection down to one entry.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from derivant._check import evidence
from derivant._check.bisection import kinked_column, masked, projected_gap, wrong_column, wrong_row
from derivant._check.comparison import Bounds, Comparator
from derivant._check.coordinates import Direction, unit_vector
from derivant._check.differences import SIGNIFICANCE, Difference, Vector, norm, rms
from derivant._check.findings import Fault, Mode
from derivant._check.problem import power_of_two, signed_weights

_MOST_LOCATED = 3
"""How many faults are followed down to an entry."""
_ROWS_PER_GROUP, _MOST_GROUPS = 4096, 64


class _Probe(NamedTuple):
    """A random tangent of one input, and the directional derivative along it by differences."""

    leaf: int
    vector: Vector
    direction: Direction
    """`vector`, projected onto the constraint."""
    difference: Difference

    @property
    def is_thorough(self) -> bool:
        return self.difference.sides is not None


class ProjectionCheck:
    def __init__(
        self, comparator: Comparator, modes: Sequence[Mode], rng: np.random.Generator
    ) -> None:
        self._comparator, self._modes, self._rng = comparator, modes, rng
        self._left_to_locate = _MOST_LOCATED if comparator.options.explain else 0
        self._is_long = comparator.rules.function.is_long
        if self._is_long:
            self._left_to_locate = min(self._left_to_locate, 1)
        if Mode.REVERSE in modes:
            self._gradients = comparator.rules.vjp(comparator.rules.random_cotangent(rng) / 2)

    def check(self, leaf: int) -> tuple[list[Fault], Bounds]:
        """The first fault of each mode in one input, its first kink, and bounds for the rest."""
        x, norms = self._comparator.values.x[leaf], self._norms(leaf)
        errors = {mode: np.full(len(x), np.inf) for mode in self._modes}
        faults: dict[Mode, Fault] = {}
        kink: Fault | None = None

        def bounds() -> Bounds:
            rest = [errors[mode] for mode in self._modes if mode not in faults]
            return Bounds(np.max([np.zeros(len(x)), *rest], 0), norms)

        for number, vector in enumerate(self._vectors(leaf)):
            is_proportional, thorough = number == 1, number >= 2
            if len(faults) == len(self._modes):
                break
            if thorough and bounds().sensitivity <= self._comparator.target_sensitivity:
                break
            probe = self._probe(leaf, vector, thorough=thorough)
            if kink is None:
                kink = self._kink(probe)
                if kink:
                    for error in errors.values():
                        error[x == 0] = 0  # where kinks usually are. Proportional steps avoid them
            for mode in self._modes:
                if mode in faults:
                    continue
                fault_or_bound = self._test(mode, probe, kink is not None, evenly=is_proportional)
                if isinstance(fault_or_bound, Fault):
                    faults[mode] = fault_or_bound
                else:
                    errors[mode] = np.fmin(errors[mode], fault_or_bound / np.abs(vector))
        reported = [faults[mode] for mode in self._modes if mode in faults]
        if kink:
            reported.append(kink)
        return reported, bounds()

    def _norms(self, leaf: int) -> Vector:
        """Estimates of the norms of the input's columns."""
        rules = self._comparator.rules
        if Mode.REVERSE in self._modes:
            return np.abs(self._gradients[leaf])
        vector = rules.typical_sizes[leaf] * signed_weights(
            self._rng, len(rules.x[leaf]), rules.user_epsilon
        )
        return np.full(len(vector), norm(rules.jvp({leaf: vector})) / norm(vector))

    def _vectors(self, leaf: int) -> Iterator[Vector]:
        """Even steps; steps in proportion to each entry; and two more for thorough probes."""
        values = self._comparator.values
        x, scales = np.nan_to_num(values.x[leaf], posinf=0, neginf=0), values.scales(leaf)

        def weights() -> Vector:
            return signed_weights(self._rng, len(x), values.user_epsilon)

        yield scales * weights()
        proportional = np.where(x == 0, 0, power_of_two(np.abs(x))) if x.any() else scales
        yield proportional * weights()
        yield scales * weights()
        # With many entries on the edge of the domain, only inward steps stay in it.
        middle = x.mean() if np.ptp(x) else 0
        yield np.where(x > middle, -scales, scales) * np.abs(weights())

    def _probe(self, leaf: int, vector: Vector, *, thorough: bool) -> _Probe:
        direction = self._comparator.values.projected({leaf: vector})
        return _Probe(
            leaf, vector, direction, self._comparator.difference_along(direction, thorough=thorough)
        )

    def _kink(self, probe: _Probe) -> Fault | None:
        kinks, comparator = probe.difference.kinks, self._comparator
        if not kinks.any():
            return None
        row = int(kinks.argmax())
        position = kinked_column(comparator, probe.leaf, probe.vector, row)
        direction = comparator.column(probe.leaf, position).direction
        difference = comparator.difference_along(direction, thorough=True, rows=[row])
        if not difference.kinks[0]:
            return None
        return evidence.kinked_entry(
            comparator, self._modes[0], probe.leaf, position, row, difference
        )

    def _cotangent(self, probe: _Probe, usable: Vector, *, evenly: bool) -> Vector:
        """Rows weigh less the larger their error bars, so that none drowns the others."""
        rules, derivative = self._comparator.rules, probe.difference.derivative
        errors = np.where(usable, derivative.error, np.inf)
        # Within each output, rows whose error is below the typical one all weigh the same.
        for leaf in range(len(rules.outputs.specs)):
            window = rules.outputs.window(leaf)
            counted_rows = np.isfinite(errors[window])
            moved = derivative.value[window] != 0
            if moved.any():
                counted_rows &= moved
            if counted_rows.any():
                known = errors[window][counted_rows]
                errors[window] = np.fmax(errors[window], np.median(known) if evenly else rms(known))
        least = max(errors.min(), errors[usable].max() * rules.precision.epsilon)
        weights = power_of_two(np.fmin(least / np.where(usable, errors, least), 1))
        return np.where(usable, weights, 0) * rules.random_cotangent(self._rng)

    def _test(self, mode: Mode, probe: _Probe, kinked: bool, *, evenly: bool) -> Fault | float:
        """A fault, or the most by which any row of J v can be off."""
        difference = probe.difference
        known = np.isfinite(difference.derivative.error)
        usable = known & ~difference.kinks if kinked else known
        if not usable.any():
            return np.inf
        if mode is Mode.FORWARD:
            bound, suspect = self._test_jvp(probe, usable)
        else:
            bound, suspect = self._test_vjp(probe, self._cotangent(probe, usable, evenly=evenly))
        if suspect is not None:
            fault_or_bound = self._locate(mode, probe, suspect)
            if fault_or_bound is None:
                if not probe.is_thorough:
                    thorough = self._probe(probe.leaf, probe.vector, thorough=True)
                    return self._test(mode, thorough, kinked, evenly=evenly)
                fault_or_bound = self._wrong_projection(mode, probe, suspect) or np.inf
            if isinstance(fault_or_bound, Fault):
                return fault_or_bound
            bound = min(bound, fault_or_bound)
        return bound if known.all() else np.inf

    def _test_jvp(self, probe: _Probe, usable: Vector) -> tuple[float, Vector | None]:
        """A bound on the error of any row, and a cotangent that picks a suspect row, if any."""
        comparator = self._comparator
        analytic = comparator.rules.jvp(probe.direction)
        gap, bar = comparator.compare(analytic, probe.difference)
        bar += comparator.rounding(rms(analytic))
        bound = float((np.fmax(gap, SIGNIFICANCE * bar) + bar)[usable].max())
        excess = np.where(usable & (gap > SIGNIFICANCE * bar), gap / bar**0.5, 0)
        suspect = unit_vector(len(gap), int(excess.argmax())) if excess.any() else None
        return bound, suspect

    def _test_vjp(self, probe: _Probe, cotangent: Vector) -> tuple[float, Vector | None]:
        """A bound on the error of any row, and the part of `cotangent` that is suspect, if any."""
        groups = 1
        if probe.is_thorough:  # noise grows as the root of the number of rows in a projection
            groups = min(len(cotangent) // _ROWS_PER_GROUP + 1, _MOST_GROUPS)
        bound, suspect, worst = 0.0, None, SIGNIFICANCE
        for rows in np.array_split(np.flatnonzero(cotangent), groups):
            if not len(rows):
                continue
            part = masked(cotangent, rows)
            gradients = self._comparator.rules.vjp(part)
            gap, bar = projected_gap(
                self._comparator, part, gradients, probe.direction, probe.difference
            )
            bound = max(bound, (max(gap, SIGNIFICANCE * bar) + bar) / np.abs(part[rows]).min())
            if gap > worst * bar:
                suspect, worst = part, gap / bar
        return bound, suspect

    def _locate(self, mode: Mode, probe: _Probe, cotangent: Vector) -> Fault | float | None:
        """The wrong entry behind a suspect projection, or its bound if the user tolerates it."""
        comparator, leaf = self._comparator, probe.leaf
        if not (self._left_to_locate or comparator.options.atol or comparator.options.rtol):
            return None
        row = wrong_row(comparator, cotangent, probe.direction, probe.difference)
        position = wrong_column(comparator, mode, leaf, probe.vector, row, probe.is_thorough)
        direction = comparator.column(leaf, position).direction
        difference = comparator.difference_along(direction, thorough=True, rows=[row])
        comparison = comparator.confirm(
            mode, unit_vector(len(cotangent), row), direction, difference
        )
        if not comparison.wrong or difference.jumps[0]:
            if self._is_long:  # a search takes hundreds of runs, so there is no second one
                self._left_to_locate = 0
            return comparison.bound if comparison.tolerated else None
        fault = evidence.wrong_entry(comparator, mode, leaf, position, row, comparison)
        if self._left_to_locate == _MOST_LOCATED:  # a report shows only the first heat map
            excerpt = evidence.excerpt_around(comparator, mode, leaf, position, row)
            fault = replace(fault, excerpt=excerpt)
        self._left_to_locate = max(self._left_to_locate - 1, 0)
        return fault

    def _wrong_projection(self, mode: Mode, probe: _Probe, cotangent: Vector) -> Fault | None:
        """Many small errors can add up to a clear one, though no single entry shows it."""
        comparator, direction = self._comparator, probe.direction
        difference = probe.difference.restricted(np.flatnonzero(cotangent))
        comparison = comparator.confirm(mode, cotangent, direction, difference)
        if not comparison.wrong or difference.kinks.any():
            return None
        return evidence.wrong_projection(
            comparator, mode, probe.leaf, cotangent, direction, comparison
        )
