"""Checking a large Jacobian by signed random projections, one input at a time.

No weight of a projection is near zero, so a single wrong entry shows at its full size however
many entries there are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from derivant._check import evidence, locate
from derivant._check.differences import CLEARLY, Difference, Vector, rms
from derivant._check.findings import Fault, Mode
from derivant._check.gauge import Gauge, norm, restricted
from derivant._check.problem import Direction, power_of_two, signed
from derivant._check.rows import unit
from derivant._check.sensitivity import Bounds

_LOCATED = 3
"""How many faults are followed down to an entry."""
_ROWS_PER_GROUP, _MOST_GROUPS = 4096, 64


class _Probe(NamedTuple):
    leaf: int
    vector: Vector
    direction: Direction
    """`vector`, projected onto the constraint."""
    difference: Difference

    @property
    def is_thorough(self) -> bool:
        return self.difference.sides is not None


class Probes:
    def __init__(self, gauge: Gauge, modes: Sequence[Mode], rng: np.random.Generator) -> None:
        self._gauge, self._modes, self._rng = gauge, modes, rng
        self._budget = _LOCATED if gauge.options.explain else 0
        if Mode.REVERSE in modes:
            self._gradients = gauge.rules.pull(gauge.rules.random_cotangent(rng) / 2)

    def check(self, leaf: int) -> tuple[list[Fault], Bounds]:
        """The faults in one input, and how far off the rest can be."""
        gauge, x = self._gauge, self._gauge.values.x[leaf]
        norms = self._norms(leaf)
        errors = {mode: np.full(len(x), np.inf) for mode in self._modes}
        faults: dict[Mode | None, Fault] = {}

        def bounds() -> Bounds:
            rest = [errors[mode] for mode in self._modes if mode not in faults]
            return Bounds(np.max([np.zeros(len(x)), *rest], 0), norms)

        for number, vector in enumerate(self._vectors(leaf)):
            if faults.keys() >= set(self._modes):
                break
            if number >= 2 and bounds().sensitivity <= gauge.sharp:
                break
            probe = self._probe(leaf, vector, thorough=number >= 2)
            if None not in faults and (kink := self._kink(probe)):
                faults[None] = kink
                for error in errors.values():
                    error[x == 0] = 0  # the usual place of kinks, which proportional steps avoid
            for mode in self._modes:
                if mode not in faults:
                    found = self._test(mode, probe, None in faults, evenly=number == 1)
                    if isinstance(found, Fault):
                        faults[mode] = found
                    else:
                        errors[mode] = np.fmin(errors[mode], found / np.abs(vector))
        return [faults[key] for key in (*self._modes, None) if key in faults], bounds()

    def _norms(self, leaf: int) -> Vector:
        rules = self._gauge.rules
        if Mode.REVERSE in self._modes:
            return np.abs(self._gradients[leaf])
        vector = rules.typical[leaf] * signed(self._rng, len(rules.x[leaf]), rules.user_epsilon)
        return np.full(len(vector), norm(rules.push({leaf: vector})) / norm(vector))

    def _vectors(self, leaf: int) -> Iterator[Vector]:
        """Even steps; steps in proportion to each entry; and, for a harder look, two more."""
        values = self._gauge.values
        x, scales = np.nan_to_num(values.x[leaf], posinf=0, neginf=0), values.scales(leaf)

        def weights() -> Vector:
            return signed(self._rng, len(x), values.user_epsilon)

        yield scales * weights()
        yield (np.where(x == 0, 0, power_of_two(np.abs(x))) if x.any() else scales) * weights()
        yield scales * weights()
        # With many entries on the edge of the domain, only inward steps stay in it.
        middle = x.mean() if np.ptp(x) else 0
        yield np.where(x > middle, -scales, scales) * np.abs(weights())

    def _probe(self, leaf: int, vector: Vector, *, thorough: bool) -> _Probe:
        direction = self._gauge.values.projected({leaf: vector})
        return _Probe(leaf, vector, direction, self._gauge.along(direction, thorough=thorough))

    def _kink(self, probe: _Probe) -> Fault | None:
        kinks, gauge = probe.difference.kinks, self._gauge
        if not kinks.any():
            return None
        row = int(kinks.argmax())
        position = locate.kinked_column(gauge, probe.leaf, probe.vector, row)
        difference = gauge.along(gauge.column(probe.leaf, position)[0], thorough=True, rows=[row])
        if not difference.kinks[0]:
            return None
        return evidence.kinked_entry(gauge, self._modes[0], probe.leaf, position, row, difference)

    def _cotangent(self, probe: _Probe, usable: Vector, *, evenly: bool) -> Vector:
        """Rows weigh less the larger their error bars, so that none drowns the others."""
        rules, errors = self._gauge.rules, probe.difference.slope.error
        levels = np.where(usable, errors, np.inf)
        for leaf in range(len(rules.outputs.specs)):
            part = levels[rules.outputs.window(leaf)]
            moved = probe.difference.slope.value[rules.outputs.window(leaf)] != 0
            known = part[np.isfinite(part) & (moved | ~moved.any())]
            if len(known):
                np.fmax(part, np.median(known) if evenly else rms(known), out=part)
        least = max(levels.min(), levels[usable].max() * rules.precision.epsilon)
        weights = power_of_two(np.fmin(least / np.where(usable, levels, least), 1))
        return np.where(usable, weights, 0) * rules.random_cotangent(self._rng)

    def _test(self, mode: Mode, probe: _Probe, kinked: bool, *, evenly: bool) -> Fault | float:
        """A fault, or the most by which any row of J v can be off."""
        gauge, difference = self._gauge, probe.difference
        known = np.isfinite(difference.slope.error)
        usable = known & ~(difference.kinks & kinked)
        if not usable.any():
            return np.inf
        if mode is Mode.FORWARD:
            analytic = gauge.rules.push(probe.direction)
            gap, bar = gauge.compare(analytic, difference)
            bar += gauge.rounding(rms(analytic))
            bound = float((np.fmax(gap, CLEARLY * bar) + bar)[usable].max())
            excess = np.where(usable & (gap > CLEARLY * bar), gap / bar**0.5, 0)
            suspect = unit(len(gap), int(excess.argmax())) if excess.any() else None
        else:
            bound, suspect = self._pulled(probe, self._cotangent(probe, usable, evenly=evenly))
        if suspect is not None:
            found = self._follow(mode, probe, suspect)
            if found is None:
                thorough = self._probe(probe.leaf, probe.vector, thorough=True)
                return self._test(mode, thorough, kinked, evenly=evenly)
            if isinstance(found, Fault):
                return found
            bound = min(bound, found)
        return bound if known.all() else np.inf

    def _pulled(self, probe: _Probe, cotangent: Vector) -> tuple[float, Vector | None]:
        """Noise grows as the root of the number of rows, so a hard look takes them in groups."""
        groups = (
            min(len(cotangent) // _ROWS_PER_GROUP + 1, _MOST_GROUPS) if probe.is_thorough else 1
        )
        bound, suspect, worst = 0.0, None, CLEARLY
        for rows in np.array_split(np.flatnonzero(cotangent), groups):
            if not len(rows):
                continue
            part = locate.only(cotangent, rows)
            gap, bar = locate.projected_gap(self._gauge, part, probe.direction, probe.difference)
            bound = max(bound, (max(gap, CLEARLY * bar) + bar) / np.abs(part[rows]).min())
            if gap > worst * bar:
                suspect, worst = part, gap / bar
        return bound, suspect

    def _follow(self, mode: Mode, probe: _Probe, cotangent: Vector) -> Fault | float | None:
        """A fault; or a cap on the bound, if the suspicion is lifted; or `None`, to look harder."""
        gauge, leaf = self._gauge, probe.leaf
        if self._budget or gauge.options.atol or gauge.options.rtol:
            row = locate.wrong_row(gauge, cotangent, probe.direction, probe.difference)
            position = locate.wrong_column(gauge, mode, leaf, probe.vector, row, probe.is_thorough)
            direction = gauge.column(leaf, position)[0]
            difference = gauge.along(direction, thorough=True, rows=[row])
            reading = gauge.confirm(mode, unit(len(cotangent), row), direction, difference)
            if reading.wrong and not difference.jumps[0]:
                self._budget = max(self._budget - 1, 0)
                fault = evidence.wrong_entry(gauge, mode, leaf, position, row, reading)
                if self._budget == _LOCATED - 1:
                    picture = evidence.excerpt_around(gauge, mode, leaf, position, row)
                    fault = replace(fault, excerpt=picture)
                return fault
            if reading.tolerated:
                return reading.bound
        if not probe.is_thorough:
            return None
        # Many small errors can add up to a clear one.
        difference = restricted(probe.difference, np.flatnonzero(cotangent))
        reading = gauge.confirm(mode, cotangent, probe.direction, difference)
        if reading.wrong and not difference.kinks.any():
            return evidence.wrong_projection(gauge, mode, leaf, cotangent, probe.direction, reading)
        return np.inf
