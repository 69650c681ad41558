"""The function under check, in two forms.

A `CheckedFunction` maps flat lists of the framework's arrays. Its derivatives are more such
functions, which gives higher orders. A `Problem` runs one on real float64 vectors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from derivant._backends.check import CheckBackend, FlatFunction, Handler, Harness
from derivant._check.coordinates import Coordinates, Direction, dot
from derivant._check.differences import Precision, Vector
from derivant._check.findings import MalformedError, Mode, RunError, ShapeChangedError
from derivant._ir.specs import ROUNDED_FLOAT32, Array, Spec, epsilon, tiniest, wide_dtype
from derivant._util.randomness import Randomness
from derivant._util.source import Line

_MANY_OPERATIONS = 400
_NEARBY_SHIFTS = ((-4, 0), (4, 0), (-256, 1), (256, 1))
"""Each size in units of epsilon, and its seed. The long ones serve where f is nearly flat."""
NEARBY_POINTS = range(1, len(_NEARBY_SHIFTS) + 1)


@contextmanager
def _user_code() -> Iterator[None]:
    """Around a run of the user's code, or the reading of its results. It may raise anything."""
    try:
        yield
    except Exception as error:
        raise RunError(error) from error


class GivenRule(NamedTuple):
    """A rule that the user passed in place of the framework's."""

    function: FlatFunction
    name: str
    line: Line | None


@dataclass(frozen=True, eq=False)
class CheckedFunction:
    """`primal`, differentiated once for each mode of `nesting`, the innermost first.

    Each derivative takes the inputs of the one before, and then its cotangents or tangents.
    """

    backend: CheckBackend
    harness: Harness
    randomness: Randomness
    primal: FlatFunction
    inputs: Sequence[Array]
    input_names: Sequence[str]
    output_names: Sequence[str]
    output_specs: Sequence[Spec]
    rules: Mapping[Mode, GivenRule] = field(default_factory=dict)
    project: FlatFunction | None = None
    """Maps directions for all the inputs of `primal` onto the user's constraint."""
    reference: "CheckedFunction | None" = None
    parameters: range = range(0)
    """The positions of the inputs that f closes over, and is not given."""
    compiled: bool = True
    operations: int = 0
    """How many operations a run of `primal` dispatches from Python."""
    nesting: tuple[Mode, ...] = ()
    input_counts: tuple[int, ...] = ()
    """How many inputs there were before each derivative was taken."""

    @property
    def uses_given_rules(self) -> bool:
        """The user's rules serve for the first derivative. The framework differentiates them."""
        return bool(self.rules) and not self.nesting

    @property
    def is_long(self) -> bool:
        """Whether a run costs so much that the check has to do with few."""
        return self.operations > _MANY_OPERATIONS

    @property
    def primal_count(self) -> int:
        """How many inputs `primal` has."""
        return self.input_counts[0] if self.input_counts else len(self.inputs)

    @property
    def modes(self) -> tuple[Mode, ...]:
        if self.uses_given_rules:
            return tuple(mode for mode in Mode if mode in self.rules)
        return tuple(Mode)

    def title(self, mode: Mode) -> str:
        if not self.nesting:
            return f"{mode.value} mode"
        return " over ".join(inner.value for inner in (mode, *reversed(self.nesting)))

    def value(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if not self.nesting:
            return self.primal(inputs)
        count = self.input_counts[-1]
        inner = replace(
            self,
            inputs=self.inputs[:count],
            nesting=self.nesting[:-1],
            input_counts=self.input_counts[:-1],
        )
        return inner.derivative(self.nesting[-1], nested=True)(inputs)

    def pullback(self, inputs: Sequence[Array], *, nested: bool = False) -> FlatFunction:
        if self.uses_given_rules:
            return lambda cotangents: self.rules[Mode.REVERSE].function([*inputs, *cotangents])
        return self.backend.vjp(self.value, inputs, nested=nested)[1]

    def derivative(self, mode: Mode, *, nested: bool = False) -> FlatFunction:
        """A function of the inputs, and then of the cotangents or tangents."""
        count, over_forward = len(self.inputs), Mode.FORWARD in self.nesting
        if mode is Mode.REVERSE:
            return lambda xs: self.pullback(xs[:count], nested=nested)(xs[count:])
        if self.uses_given_rules:
            return self.rules[mode].function
        return lambda xs: self.backend.jvp(
            self.value, xs[:count], xs[count:], over_forward=over_forward
        )

    def differentiated(self, mode: Mode, seeds: Sequence[Array]) -> "CheckedFunction":
        if mode is Mode.REVERSE:
            added = [f"cotangent of {name}" for name in self.output_names]
            names = [f"gradient of {name}" for name in self.input_names]
            specs = list(map(self.backend.core.spec, self.inputs))
        else:
            added = [f"tangent of {name}" for name in self.input_names]
            names = [f"tangent of {name}" for name in self.output_names]
            specs = list(self.output_specs)
        return replace(
            self,
            inputs=[*self.inputs, *seeds],
            input_names=[*self.input_names, *added],
            output_names=names,
            output_specs=specs,
            reference=self.reference and self.reference.differentiated(mode, seeds),
            nesting=(*self.nesting, mode),
            input_counts=(*self.input_counts, len(self.inputs)),
        )

    def constrained(self) -> list[range]:
        """The groups of inputs that `project` governs: those of `primal`, and their tangents."""
        if self.project is None:
            return []
        groups = [range(self.primal_count)]
        for mode, count in zip(self.nesting, self.input_counts, strict=True):
            if mode is Mode.FORWARD:
                groups += [range(group.start + count, group.stop + count) for group in groups]
        return groups

    def intercepted(
        self, new_handler: Callable[[], Handler], *, only_cuts: bool
    ) -> "CheckedFunction":
        """With each run's operations left to a new handler."""

        def primal(inputs: Sequence[Array]) -> Sequence[Array]:
            return self.backend.intercept(self.primal, new_handler(), only_cuts)(inputs)

        return replace(self, primal=primal, compiled=False)

    def undifferentiated(self) -> "CheckedFunction":
        """Good for running `primal` only: the names and specs stay those of the derivative."""
        return replace(self, inputs=self.inputs[: self.primal_count], nesting=(), input_counts=())

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int = 0
    ) -> FlatFunction:
        """`program` with no side effects, and with the same random numbers in each run.

        All runs of the user's code after the survey go through this. Failures are `RunError`s.
        """
        with self.randomness.replay(), _user_code():  # tracing may draw numbers
            prepared = self.harness.prepare(program, specs, widening, self.compiled)

        def run(arrays: Sequence[Array]) -> Sequence[Array]:
            with self.randomness.replay(), _user_code():
                return prepared(arrays)

        return run


def power_of_two(values: Vector) -> Vector:
    """The nearest power of two below each value. Multiplying by such a number rounds nothing."""
    return np.ldexp(0.5, np.frexp(values)[1])


def signed_weights(rng: np.random.Generator, size: int, epsilon: float) -> Vector:
    """Random numbers of either sign, never near zero, and exact at the given precision."""
    levels = int(min(2.0**12, 1 / epsilon))
    draws = rng.integers(-levels, levels, size)
    return np.where(draws < 0, draws + 1 - levels, draws + levels) / levels


class Problem:
    """A function at the point `x`, where its value is `y`, in real coordinates.

    With a `widening` other than 0 it computes in float64, in that one of the harness's ways.
    A `shift` moves the point at which something is computed.
    """

    def __init__(self, function: CheckedFunction, widening: int = 0) -> None:
        self.function, self.widening = function, widening
        backend = self.backend = function.backend
        self.given_specs = list(map(backend.core.spec, function.inputs))
        """Those of the inputs as the user gave them."""
        specs = self.given_specs
        if widening:
            specs = [Spec(spec.shape, wide_dtype(spec.dtype)) for spec in specs]
        self.inputs = Coordinates(backend, function.input_names, specs, function.inputs)
        self.x = [self.inputs.read(leaf, array) for leaf, array in enumerate(function.inputs)]
        self.leaves = [leaf for leaf, size in enumerate(self.inputs.sizes) if size]
        """The positions of the inputs that are not empty."""
        self._arrays = list(function.inputs)
        if widening:
            self._arrays = [self.inputs.write(leaf, x) for leaf, x in enumerate(self.x)]
        self._input_devices = list(map(backend.device, self._arrays))

        self._value = self.prepare(function.value)
        self._derivatives: dict[Mode, FlatFunction] = {}
        results = self._value(self._arrays)
        self._output_devices = list(map(backend.device, results))
        like = [None if backend.device(y) is None else y for y in results]
        specs = list(map(backend.core.spec, results))
        self.outputs = Coordinates(backend, function.output_names, specs, like)
        self.y = self.read_outputs(results)

        dtypes = [spec.dtype for spec in (*self.inputs.specs, *self.outputs.specs)]
        # Products in float64 are not rounded. In float32, a step has to outlast their rounding.
        rounded = set() if widening else function.harness.dtypes & ROUNDED_FLOAT32
        self.precision = Precision(epsilon(*dtypes, *rounded), tiniest(*dtypes))
        given_dtypes = [spec.dtype for spec in (*self.given_specs, *function.output_specs)]
        inner_dtypes = function.harness.dtypes - ROUNDED_FLOAT32
        self.user_epsilon = epsilon(*given_dtypes, *rounded, *inner_dtypes)
        """The precision that the user's own derivative has."""

    def prepare(self, program: FlatFunction, *more: Spec) -> FlatFunction:
        """For a program that takes the inputs, and then arrays like `more`."""
        return self.function.prepare(program, [*self.given_specs, *more], self.widening)

    def arrays(self, shift: Direction | None = None, step: float = 1.0) -> list[Array]:
        arrays = list(self._arrays)
        for leaf, vector in (shift or {}).items():
            arrays[leaf] = self.inputs.write(leaf, self.x[leaf] + step * vector)
        return arrays

    def value(self, shift: Direction | None = None, step: float = 1.0) -> Vector:
        value = self.read_outputs(self._value(self.arrays(shift, step)))
        if len(value) != len(self.y):  # a single operation, such as `unique`, has no `ResultTree`
            raise RunError(ShapeChangedError("the result changes size near this point"))
        return value

    def read_outputs(self, results: Sequence[Array]) -> Vector:
        with _user_code():
            return self.outputs.join(results)

    def read_gradients(self, results: Sequence[Array]) -> list[Vector]:
        self._require_alike("gradient", results, self.inputs, self._input_devices)
        with _user_code():
            return [self.inputs.read(leaf, array, dual=True) for leaf, array in enumerate(results)]

    def _require_alike(
        self, noun: str, results: Sequence[Array], side: Coordinates, devices: Sequence[str | None]
    ) -> None:
        """Require one gradient or tangent like each array of `side`."""
        if len(results) != len(side.specs):
            message = f"there are {len(results)} {noun}s for {len(side.specs)} arrays"
            raise RunError(MalformedError("size", message))
        for result, name, spec, device in zip(
            results, side.names, side.specs, devices, strict=True
        ):
            if mismatch := _mismatch(self.backend, result, spec, device):
                kind, text = mismatch
                raise RunError(MalformedError(kind, f"the {noun} of {name} {text}", name))

    def _derivative(self, mode: Mode) -> FlatFunction:
        if mode not in self._derivatives:
            seeds = self.function.output_specs if mode is Mode.REVERSE else self.given_specs
            self._derivatives[mode] = self.prepare(self.function.derivative(mode), *seeds)
        return self._derivatives[mode]

    def vjp(self, cotangent: Vector, shift: Direction | None = None) -> list[Vector]:
        """The gradient in each input."""
        seeds = self.outputs.split(cotangent, dual=True)
        return self.read_gradients(self._derivative(Mode.REVERSE)([*self.arrays(shift), *seeds]))

    def jvp(self, direction: Direction, shift: Direction | None = None) -> Vector:
        results = self._derivative(Mode.FORWARD)([*self.arrays(shift), *self.tangents(direction)])
        self._require_alike("tangent", results, self.outputs, self._output_devices)
        return self.read_outputs(results)

    def tangents(self, direction: Direction) -> list[Array]:
        return [
            self.inputs.write(leaf, direction[leaf] if leaf in direction else np.zeros(size))
            for leaf, size in enumerate(self.inputs.sizes)
        ]

    def bilinear(
        self, mode: Mode, cotangent: Vector, direction: Direction, shift: Direction | None = None
    ) -> float:
        """⟨cotangent, J direction⟩, by the rule."""
        if mode is Mode.FORWARD:
            used = cotangent != 0
            return float(cotangent[used] @ self.jvp(direction, shift)[used])
        return dot(self.vjp(cotangent, shift), direction)

    @cached_property
    def _project(self) -> FlatFunction:
        assert self.function.project is not None
        specs = [self.given_specs[leaf] for leaf in self.function.constrained()[0]]
        return self.function.prepare(self.function.project, specs, self.widening)

    def projected(self, direction: Direction) -> Direction:
        """Onto the user's constraint, which may spread it to other inputs."""
        direction = dict(direction)
        for group in self.function.constrained():
            if direction.keys().isdisjoint(group):
                continue
            results = self._project(self.tangents(direction)[group.start : group.stop])
            for leaf, result in zip(group, results, strict=True):
                vector = self.inputs.read(leaf, result)
                if leaf in direction or vector.any():
                    direction[leaf] = vector
        return direction

    @cached_property
    def typical_sizes(self) -> list[float]:
        """The scale of each input: the median of its non-zero magnitudes."""
        scales = []
        for x in self.x:
            stride = (len(x) // 4096) | 1  # odd, so as to meet real and imaginary parts alike
            sample = np.abs(x[::stride])
            sample = sample[np.isfinite(sample) & (sample > 0)]
            scales.append(float(power_of_two(np.median(sample))) if len(sample) else 1.0)
        return scales

    def scales(self, leaf: int) -> Vector:
        """For each entry, a change that is large for it."""
        x = self.x[leaf]
        return power_of_two(
            np.fmax(np.where(np.isfinite(x), np.abs(x), 0), self.typical_sizes[leaf])
        )

    def random_cotangent(self, rng: np.random.Generator) -> Vector:
        return signed_weights(rng, self.outputs.size, self.user_epsilon)

    def random_direction(self, rng: np.random.Generator, *leaves: int) -> Direction:
        return self.projected(
            {
                leaf: self.scales(leaf) * signed_weights(rng, len(self.x[leaf]), self.user_epsilon)
                for leaf in leaves or self.leaves
            }
        )

    def differentiated(self, mode: Mode, rng: np.random.Generator) -> CheckedFunction:
        """The derivative as a function of its own, at random cotangents or tangents."""
        if mode is Mode.REVERSE:
            seeds = self.outputs.split(self.random_cotangent(rng))
        else:
            seeds = self.tangents(self.random_direction(rng))
        return self.function.differentiated(mode, seeds)

    def nearby(self, size: float, seed: int) -> Direction:
        """A shift of each entry by about `size` times itself, up or down."""
        rng = np.random.default_rng(seed)
        return self.projected(
            {
                leaf: size * np.where(np.isfinite(x), x, 0) * signed_weights(rng, len(x), 0.25)
                for leaf, x in enumerate(self.x)
            }
        )

    def shift_to(self, point: int) -> Direction:
        """Point 0 is the problem's own. At `NEARBY_POINTS`, values round differently."""
        if point == 0:
            return {}
        epsilons, seed = _NEARBY_SHIFTS[point - 1]
        return self.nearby(np.clip(epsilons * self.user_epsilon, -1 / 32, 1 / 32), seed)

    def representable(self, leaf: int, vector: Vector) -> Vector:
        """`vector`, rounded to the dtype of an input."""
        return self.inputs.read(leaf, self.inputs.write(leaf, vector))

    def changes_nearby(
        self, result: Vector, at: Callable[[Direction], Vector], size: float, count: int
    ) -> Iterator[Vector]:
        """How far `result` is from the same quantity `at` each of `count` nearby points."""
        for number in range(count):
            sign = -1 if number % 2 else 1
            try:
                moved = at(self.nearby(sign * size, seed=number // 2))
            except RunError:  # outside the domain
                moved = result
            yield np.nan_to_num(np.abs(moved - result), posinf=0)


def _mismatch(
    backend: CheckBackend, result: Array, wanted: Spec, device: str | None
) -> tuple[str, str] | None:
    """How `result` is unlike the array that it belongs to: the kind of finding, and in words."""
    if not backend.core.owns(result):
        return "dtype", f"is a {type(result).__name__}"
    spec = backend.core.spec(result)
    if spec.shape != wanted.shape:
        kind = "shape" if spec.size == wanted.size else "size"
        return kind, f"has shape {spec.shape}, not {wanted.shape}"
    if spec.dtype != wanted.dtype:
        return "dtype", f"has dtype {spec.dtype}, not {wanted.dtype}"
    if backend.device(result) != device:
        return "device", f"has device {backend.device(result)}, not {device}"
    return None


def widened(checked: CheckedFunction) -> Iterator[Problem]:
    """The function in float64, in each way that runs."""
    for widening in range(1, checked.harness.widenings + 1):
        try:
            problem = Problem(checked, widening)
        except (RunError, TypeError):  # f insists on its dtypes, or the device has no float64
            continue
        if np.isfinite(problem.y).all():
            yield problem


def widest(checked: CheckedFunction) -> Problem:
    return next(widened(checked), None) or Problem(checked)
