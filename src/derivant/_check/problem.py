"""A subject in real coordinates, at its own precision or in float64."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from derivant._backends.check import FlatFunction
from derivant._check.coordinates import Coordinates
from derivant._check.differences import Precision, Vector
from derivant._check.findings import Mode
from derivant._check.rows import require_alike
from derivant._check.subject import Subject
from derivant._ir.specs import ROUNDED_FLOAT32, Array, Spec, epsilon, tiniest, wide_dtype

Direction: TypeAlias = dict[int, Vector]
"""A vector for some of the inputs. It is zero in the others."""


def power_of_two(values: Vector) -> Vector:
    """The nearest below. Multiplying by one rounds nothing."""
    return np.ldexp(0.5, np.frexp(values)[1])


def signed(rng: np.random.Generator, size: int, epsilon: float) -> Vector:
    """Random numbers of either sign, never near zero, and exact at the given precision."""
    levels = int(min(2.0**12, 1 / epsilon))
    draws = rng.integers(-levels, levels, size)
    return np.where(draws < 0, draws + 1 - levels, draws + levels) / levels


class Problem:
    def __init__(self, subject: Subject, widening: int = 0) -> None:
        self.subject, self.widening = subject, widening
        calculus = self.calculus = subject.calculus
        self.written = list(map(calculus.core.spec, subject.inputs))
        """The inputs as the user gave them."""
        specs = [Spec(s.shape, wide_dtype(s.dtype)) if widening else s for s in self.written]
        self.inputs = Coordinates(calculus, subject.input_names, specs, subject.inputs)
        self.x = [self.inputs.read(leaf, array) for leaf, array in enumerate(subject.inputs)]
        self._arrays = list(subject.inputs)
        if widening:
            self._arrays = [self.inputs.write(leaf, x) for leaf, x in enumerate(self.x)]
        self._value = self.prepare(subject.value)
        results = self._value(self._arrays)
        specs = list(map(calculus.core.spec, results))
        self.outputs = Coordinates(
            calculus,
            subject.output_names,
            specs,
            [None if calculus.device(y) is None else y for y in results],
        )
        self._devices = [list(map(calculus.device, side)) for side in (self._arrays, results)]
        self.y = self.outputs.join(results)
        self._derivatives: dict[Mode, FlatFunction] = {}

        dtypes = [spec.dtype for spec in (*self.inputs.specs, *self.outputs.specs)]
        # Products in float64 are not rounded. In float32, a step has to outlast their rounding.
        rounded = set() if self.widening else subject.setting.dtypes & ROUNDED_FLOAT32
        self.precision = Precision(epsilon(*dtypes, *rounded), tiniest(*dtypes))
        dtypes = [spec.dtype for spec in (*self.written, *subject.output_specs)]
        self.user_epsilon = epsilon(*dtypes, *rounded, *subject.setting.dtypes - ROUNDED_FLOAT32)
        """The precision that the user's own derivative has."""
        self.leaves = [leaf for leaf, size in enumerate(self.inputs.sizes) if size]

    def prepare(self, program: FlatFunction, *more: Spec) -> FlatFunction:
        """For a program that takes the inputs, and then arrays like `more`."""
        return self.subject.prepare(program, [*self.written, *more], self.widening)

    def arrays(self, shift: Direction | None = None, step: float = 1.0) -> list[Array]:
        arrays = list(self._arrays)
        for leaf, vector in (shift or {}).items():
            arrays[leaf] = self.inputs.write(leaf, self.x[leaf] + step * vector)
        return arrays

    def value(self, shift: Direction | None = None, step: float = 1.0) -> Vector:
        return self.outputs.join(self._value(self.arrays(shift, step)))

    def _derivative(self, mode: Mode) -> FlatFunction:
        if mode not in self._derivatives:
            seeds = self.subject.output_specs if mode is Mode.REVERSE else self.written
            self._derivatives[mode] = self.prepare(self.subject.derivative(mode), *seeds)
        return self._derivatives[mode]

    def pull(self, cotangent: Vector, shift: Direction | None = None) -> list[Vector]:
        seeds = self.outputs.split(cotangent, dual=True)
        return self.gradients(self._derivative(Mode.REVERSE)([*self.arrays(shift), *seeds]))

    def gradients(self, results: Sequence[Array]) -> list[Vector]:
        side = self.inputs
        require_alike(self.calculus, "gradient", results, side.names, side.specs, self._devices[0])
        return [side.read(leaf, array, dual=True) for leaf, array in enumerate(results)]

    def push(self, direction: Direction, shift: Direction | None = None) -> Vector:
        results = self._derivative(Mode.FORWARD)([*self.arrays(shift), *self.tangents(direction)])
        side = self.outputs
        require_alike(self.calculus, "tangent", results, side.names, side.specs, self._devices[1])
        return side.join(results)

    def tangents(self, direction: Direction) -> list[Array]:
        return [
            self.inputs.write(leaf, direction[leaf] if leaf in direction else np.zeros(size))
            for leaf, size in enumerate(self.inputs.sizes)
        ]

    def pair(
        self, mode: Mode, cotangent: Vector, direction: Direction, shift: Direction | None = None
    ) -> float:
        """⟨cotangent, J direction⟩, by the rule."""
        if mode is Mode.FORWARD:
            used = cotangent != 0
            return float(cotangent[used] @ self.push(direction, shift)[used])
        return dot(self.pull(cotangent, shift), direction)

    @cached_property
    def _project(self) -> FlatFunction:
        assert self.subject.project is not None
        specs = [self.written[leaf] for leaf in self.subject.constrained()[0]]
        return self.subject.prepare(self.subject.project, specs, self.widening)

    def projected(self, direction: Direction) -> Direction:
        for run in self.subject.constrained():
            if not direction.keys().isdisjoint(run):
                results = self._project(self.tangents(direction)[run.start : run.stop])
                found = {
                    leaf: self.inputs.read(leaf, v) for leaf, v in zip(run, results, strict=True)
                }
                direction = direction | {
                    leaf: v for leaf, v in found.items() if leaf in direction or v.any()
                }
        return direction

    @cached_property
    def typical(self) -> list[float]:
        """The scale of each input: the median of its non-zero magnitudes."""
        scales = []
        for x in self.x:
            sample = np.abs(x[:: len(x) // 4096 | 1])
            sample = sample[np.isfinite(sample) & (sample > 0)]
            scales.append(float(power_of_two(np.median(sample))) if len(sample) else 1.0)
        return scales

    def scales(self, leaf: int) -> Vector:
        """For each entry, a change that is large for it."""
        x = self.x[leaf]
        return power_of_two(np.fmax(np.where(np.isfinite(x), np.abs(x), 0), self.typical[leaf]))

    def random_cotangent(self, rng: np.random.Generator) -> Vector:
        return signed(rng, self.outputs.size, self.user_epsilon)

    def random_direction(self, rng: np.random.Generator, *leaves: int) -> Direction:
        return self.projected(
            {
                leaf: self.scales(leaf) * signed(rng, len(self.x[leaf]), self.user_epsilon)
                for leaf in leaves or self.leaves
            }
        )

    def differentiated(self, mode: Mode, rng: np.random.Generator) -> Subject:
        """The derivative as a subject of its own, at random cotangents or tangents."""
        if mode is Mode.REVERSE:
            seeds = self.outputs.split(self.random_cotangent(rng))
        else:
            seeds = self.tangents(self.random_direction(rng))
        return self.subject.differentiated(mode, seeds)

    def nearby(self, size: float, seed: int) -> Direction:
        """A shift of each entry by about `size` times itself, up or down."""
        rng = np.random.default_rng(seed)
        return self.projected(
            {
                leaf: size * np.where(np.isfinite(x), x, 0) * signed(rng, len(x), 0.25)
                for leaf, x in enumerate(self.x)
            }
        )

    def moves(
        self, result: Vector, at: Callable[[Direction], Vector], size: float, count: int
    ) -> Iterator[Vector]:
        """How far `result` is from the same thing `at` each of some nearby points."""
        for seed in range(count):
            try:
                moved = at(self.nearby(size * (-1) ** seed, seed // 2))
            except Exception:  # outside the domain
                moved = result
            yield np.nan_to_num(np.abs(moved - result), posinf=0)


def widened(subject: Subject) -> Iterator[Problem]:
    """The subject in float64, in each way that runs."""
    for widening in range(1, subject.setting.widenings + 1):
        try:
            problem = Problem(subject, widening)
        except Exception:
            continue
        if np.isfinite(problem.y).all():
            yield problem


def widest(subject: Subject) -> Problem:
    return next(widened(subject), None) or Problem(subject)


def dot(gradients: Sequence[Vector], direction: Direction) -> float:
    return float(sum(gradients[leaf] @ vector for leaf, vector in direction.items()))
