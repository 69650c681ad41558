"""Unbiased estimates from random signs, with standard errors.

Each quantity is the sum, over any orthonormal basis v, of a reduction of v and its product Mv.
A sketch finds a few directions that M stretches most. These are summed exactly, and the probes
cover the rest. Given the sketch, the probes are independent, so their spread is an honest error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from derivant._backends.arrays import Arrays, Tick
from derivant._backends.chunk_loop import ChunkLoop, Loop, Write
from derivant._backends.devices import speeds
from derivant._engine.evaluate import compute_constants
from derivant._engine.passes import DensePass, Pull
from derivant._ir.specs import Array, Spec, complex_dtype, epsilon, is_complex, itemsize
from derivant._linear.program import Program
from derivant._operators.dense_passes import native_pass, whole_batch_pass
from derivant._operators.products import one_pass
from derivant._operators.structure import Structure
from derivant._operators.tasks import Kind

_SKETCH, _TRIAL, _PROBES = range(3)
"""Streams of random signs."""
_LEAST_RANK, _MOST_RANK, _MOST_SKETCHED = 2, 16, 2**24
_PROBES_PER_RANK = 6
_FEW_PROBES = _LEAST_RANK * _PROBES_PER_RANK
_LENIENCE = 2
"""A few trials measure a variance poorly, and deflation has more to gain than to lose."""
_COPIES, _SKETCH_COPIES = 2, 3


class Estimate(NamedTuple):
    value: Any
    stderr: Any
    """The standard error of `value`, shaped like it. It is a constant to an outer gradient."""


_ChunkBody = Callable[[Array, Sequence[Array]], Sequence[Array]]
"""From a chunk of the first operand, and the other operands, to pieces."""


def _sums(xp: Arrays, deviations: Array) -> list[Array]:
    return [deviations.sum(0), (abs(xp.stop_gradient(deviations)) ** 2).sum(0)]


@dataclass(frozen=True)
class Estimator:
    """Vectors are arrays of vectors × samples × entries. M is the derivative as recorded."""

    structure: Structure
    kind: Kind
    probes: int
    budget: int

    @cached_property
    def _derivative(self) -> DensePass:
        structure = self.structure
        program = structure.program(structure.forward)
        # A sketch needs the program anyway. A few products are fastest by the fused kernels.
        if isinstance(program, Program) and not structure.discards and self.probes >= _FEW_PROBES:
            return whole_batch_pass(structure, structure.forward)
        return native_pass(structure)

    @property
    def pure(self) -> bool:
        return self._derivative.pure

    @cached_property
    def rank(self) -> int:
        """It does not depend on the budget, so that results do not."""
        structure = self.structure
        sources, sinks = structure.layout.sides(structure.forward)
        room = _MOST_SKETCHED // (structure.layout.samples * max(sources.size, sinks.size))
        rank = min(self.probes // _PROBES_PER_RANK, _MOST_RANK, sources.size // 2, room)
        both_modes = isinstance(structure.program(not structure.forward), Program)
        return rank if rank >= _LEAST_RANK and both_modes and not structure.discards else 0

    def _bytes(self, chunk: int) -> float:
        """One product is left out: it is an ordinary gradient."""
        layout = self.structure.layout
        vector = layout.samples * (layout.outputs.size + layout.inputs.size)
        product = self._derivative.work.free_entries
        entries = _COPIES * ((chunk - 1) * product + chunk * vector)
        entries += _SKETCH_COPIES * self.rank * layout.samples * self._width
        real = self.structure.dtype
        return entries * itemsize(complex_dtype(real) if self._complex else real)

    @property
    def least_bytes(self) -> float:
        return self._bytes(1)

    @property
    def peak_bytes(self) -> float:
        return self._bytes(self.probes if self._kept else self.chunk)

    @property
    def _kept(self) -> bool:
        """Whether an outer gradient can keep every product, and so recomputes none."""
        return self._bytes(self.probes + 2 * self.rank) <= self.budget

    @cached_property
    def chunk(self) -> int:
        cache = speeds(self.structure.xp.device).cache / itemsize(self.structure.dtype)
        largest = self.structure.layout.samples * self._derivative.work.largest
        chunk = max(1, min(self.probes, int(cache // largest)))
        while chunk > 1 and self._bytes(chunk) > self.budget:
            chunk //= 2
        return chunk

    @property
    def trips(self) -> int:
        return -(-self.probes // self.chunk)

    @property
    def seconds(self) -> float:
        flops = self.probes * self.structure.layout.samples * self._derivative.work.flops
        return flops / speeds(self.structure.xp.device).flops

    @property
    def _complex(self) -> bool:
        return is_complex(self.structure.layout.dtype)

    @property
    def _width(self) -> int:
        return self.structure.layout.sides(self.structure.forward)[0].size

    @property
    def _result(self) -> Spec:
        """Of one vector's term."""
        real = self.structure.dtype
        dtype = complex_dtype(real) if self._complex and self.kind is not Kind.NORM else real
        length = self._width if self.kind is Kind.DIAGONAL else 1
        return Spec((self.structure.layout.samples, length), dtype)

    def __call__(
        self, slots: Sequence[Array], seed: Array, pull: Pull, tick: Tick | None
    ) -> tuple[Array, Array]:
        """The value and its standard error, as samples × entries."""
        xp, real = self.structure.xp, self.structure.dtype
        constants = compute_constants(xp, self._derivative.uses, slots)
        exact, bases = 0, []
        if self.rank:
            exact, basis = self._deflation(slots, constants, seed, pull)
            bases = [basis]

        def terms(draws: Array, operands: Sequence[Array]) -> Array:
            return self._terms(_PROBES, pull, draws, operands)

        def sums(draws: Array, operands: Sequence[Array]) -> list[Array]:
            return _sums(xp, terms(draws, operands[1:]) - operands[0])

        draws, operands = xp.draws(self.probes), [seed, *constants, *bases]
        # Squares are taken about the first probe's term, so that they do not cancel.
        if self._kept and self.probes < _FEW_PROBES:
            stacked = Spec((self.probes, *self._result.shape), self._result.dtype)
            (each,) = self._chunk_loop(
                lambda *args: [terms(*args)], draws, operands, [stacked], tick
            )
            first = xp.stop_gradient(xp.where(abs(each[0]) < inf, each[0], 0))
            total, squares = _sums(xp, each - first)
        else:
            first = terms(xp.draws(1), list(map(xp.stop_gradient, operands)))[0]
            first = xp.stop_gradient(xp.where(abs(first) < inf, first, 0))
            specs = [self._result, self._result._replace(dtype=real)]
            total, squares = self._chunk_loop(sums, draws, [first, *operands], specs, tick)
        value = exact + first + total / self.probes
        if self.probes == 1:
            return value, xp.full(self._result.shape, float("nan"), real)
        spread = abs(squares - abs(xp.stop_gradient(total)) ** 2 / self.probes) / (self.probes - 1)
        rounding = epsilon(real) * abs(xp.stop_gradient(value))
        return value, (spread / self.probes) ** 0.5 + rounding

    def _deflation(
        self, slots: Sequence[Array], constants: Sequence[Array], seed: Array, pull: Pull
    ) -> tuple[Array, Array]:
        """The exact part, and its basis. Both are zero for a sample that gains nothing by it."""
        structure, xp, real = self.structure, self.structure.xp, self.structure.dtype
        samples, forward = structure.layout.samples, not structure.forward
        other = whole_batch_pass(structure, forward)
        height = structure.layout.sides(forward)[0].size

        def sketched(draws: Array, operands: Sequence[Array]) -> list[Array]:
            u = self._signs(operands[0], _SKETCH, draws, height)
            y = self._times(other, forward, operands[1:], None, u)
            return [y.real + y.imag if self._complex else y, self._term(u, y)]

        fixed = compute_constants(xp, other.uses, list(map(xp.stop_gradient, slots)))
        specs = [Spec((self.rank, samples, self._width), real)]
        specs.append(Spec((self.rank, *self._result.shape), self._result.dtype))
        sketch, pilots = self._chunk_loop(
            sketched, xp.draws(self.rank), [seed, *fixed], specs, None
        )
        sketch = xp.where(abs(sketch) < inf, sketch, 0)
        basis = xp.permute(xp.orthonormal(xp.permute(sketch, (1, 2, 0))), (2, 0, 1))

        def along(vectors: Array, operands: Sequence[Array]) -> list[Array]:
            return [self._term(vectors, self._product(operands, pull, vectors)).sum(0)]

        def tried(draws: Array, operands: Sequence[Array]) -> list[Array]:
            return [self._terms(_TRIAL, pull, draws, operands)]

        (exact,) = self._chunk_loop(along, basis, constants, [self._result], None)
        fixed = [seed, *map(xp.stop_gradient, constants), basis]
        (trials,) = self._chunk_loop(tried, xp.draws(self.rank), fixed, specs[1:], None)
        # Signs see a diagonal without noise, and projecting them gives that up.
        plain, deflated = ((abs(t - t.mean(0)) ** 2).sum(0).sum(1) for t in (pilots, trials))
        helps = (deflated < _LENIENCE * plain)[:, None]
        return xp.where(helps, exact, 0), xp.where(helps, basis, 0)

    def _terms(self, stream: int, pull: Pull, draws: Array, operands: Sequence[Array]) -> Array:
        """`operands` are the seed, the derivative's constants, and any basis to leave out."""
        xp, (seed, *rest), count = self.structure.xp, operands, len(self._derivative.uses)
        v = probe = self._signs(seed, stream, draws, self._width)
        for basis in rest[count:]:
            along = xp.einsum([(v, tuple("kbn")), (basis, tuple("rbn"))], tuple("kbr"))
            probe = v - xp.einsum([(along, tuple("kbr")), (basis, tuple("rbn"))], tuple("kbn"))
        return self._term(v, self._product(rest[:count], pull, probe))

    def _signs(self, seed: Array, stream: int, draws: Array, size: int) -> Array:
        spec = Spec((self.structure.layout.samples, size), self.structure.dtype)
        return self.structure.xp.signs(seed, stream, draws, spec)

    def _product(self, constants: Sequence[Array], pull: Pull, v: Array) -> Array:
        return self._times(self._derivative, self.structure.forward, constants, pull, v)

    def _times(
        self,
        derivative: DensePass,
        forward: bool,
        constants: Sequence[Array],
        pull: Pull,
        v: Array,
    ) -> Array:
        side = self.structure.layout.sides(forward)[0]
        leaves = [v[:, :, side.window(leaf)] for leaf in range(len(side.specs))]
        return one_pass(self.structure, derivative, forward, constants, pull, leaves)

    def _term(self, v: Array, y: Array) -> Array:
        if self.kind is Kind.NORM:
            return (y.real**2 + y.imag**2 if self._complex else y * y).sum(2)[:, :, None]
        return v * y if self.kind is Kind.DIAGONAL else (v * y).sum(2)[:, :, None]

    def _chunk_loop(
        self,
        body: _ChunkBody,
        looped: Array,
        operands: Sequence[Array],
        specs: Sequence[Spec],
        tick: Tick | None,
    ) -> list[Array]:
        """Totals of rank 3 get a row for each of `looped`, and the others are sums."""
        xp, count = self.structure.xp, len(looped)
        writes = [
            Write(i, (0,) * len(shape), (0, None, None), (1, 0, 0))
            if len(shape) == 3
            else Write(i, (0,) * len(shape), (None,) * len(shape), (0,) * len(shape))
            for i, (shape, _) in enumerate(specs)
        ]
        chunk_loop = ChunkLoop(
            (Loop(count, min(count, self.chunk)),),
            (((0, 0),), *((),) * len(operands)),
            tuple(writes),
            lambda sizes, given: body(given[0], given[1:]),
            self.pure,
            kept=self._kept,
        )
        totals = [xp.full(shape, 0, dtype) for shape, dtype in specs]
        return xp.chunk_loop(chunk_loop, [looped, *operands], totals, tick)
