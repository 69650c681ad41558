"""A planned computation: its jobs in order, and the tests that its result has to pass."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

from derivant._backends.arrays import Tick
from derivant._engine.cost import Cost
from derivant._engine.execute import Executable
from derivant._engine.jobs import Chunking
from derivant._engine.passes import Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Spec, complex_dtype, epsilon, is_complex, is_inexact
from derivant._operators.probes import all_of, is_finite
from derivant._operators.quantities import GRAMS, MAGNITUDE, RESULT, result_spec
from derivant._operators.structure import Structure
from derivant._operators.tasks import Assembly, Candidate, Kind, Task

_DIGITS_KEPT = 0.6
"""The share of its digits that a Gram form must keep, for its result to be accepted."""
_COARSE_ROUNDINGS = 4
"""Where products are rounded to TF32, there are no digits to spare: it may lose two bits."""
_NEGLIGIBLE = {"float32": 1e-30, "float64": 1e-290}
_CENTRING_COPIES = 4


def _can_overflow(structure: Structure, candidate: Candidate) -> bool:
    native = candidate.native or candidate.route.native
    return candidate.is_expanded or (structure.discards and not native)


def _reads_slots(structure: Structure, candidate: Candidate) -> bool:
    return structure.pure or not candidate.route.native or bool(candidate.checks)


class Recipe:
    def __init__(
        self,
        structure: Structure,
        task: Task,
        candidate: Candidate,
        chunkings: Sequence[Chunking],
    ) -> None:
        self.structure, self.task = structure, task
        self.candidate, self.chunkings = candidate, chunkings
        self._expanded = candidate.is_expanded
        summands = (summand for chunking in chunkings for summand in chunking.job.summands)
        self._can_cancel = any(summand.total == MAGNITUDE for summand in summands)
        self._can_overflow = _can_overflow(structure, candidate)
        start = Cost(peak_bytes=reserved_bytes(structure, task, candidate))
        self.cost = reduce(Cost.plus, (chunking.cost for chunking in chunkings), start)
        self.pure = all(chunking.job.pure for chunking in chunkings)

    @property
    def claims(self) -> list[Reason]:
        """What is tested on each run. If a test fails, the result is computed another way."""
        claims = [check.claim for check in self.candidate.checks]
        if self._can_overflow:
            claims.append(Reason("the result is finite"))
        if self._can_cancel:
            claims.append(Reason("its Gram forms have not cancelled"))
        return claims

    @property
    def reads_slots(self) -> bool:
        return _reads_slots(self.structure, self.candidate)

    @cached_property
    def _executables(self) -> list[Executable]:
        return [Executable(self.structure.xp, chunking) for chunking in self.chunkings]

    @property
    def trips(self) -> int:
        return sum(executable.trips for executable in self._executables)

    @cached_property
    def _compiled(self) -> Callable[[Sequence[Array]], tuple[Array, Array]]:
        return self.structure.xp.compile(lambda slots: self._run(slots, None, None))

    def __call__(
        self, slots: Sequence[Array], pull: Pull, tick: Tick | None
    ) -> tuple[Array, Array]:
        """The result, and whether it has passed its tests."""
        return self._compiled(slots) if self.pure and tick is None else self._run(slots, pull, tick)

    def _run(self, slots: Sequence[Array], pull: Pull, tick: Tick | None) -> tuple[Array, Array]:
        xp, real, kind = self.structure.xp, self.structure.dtype, self.task.kind
        shape, dtype = result_spec(self.structure.layout, self.task)
        assembly = self.candidate.assembly or Assembly(())
        total = assembly.total or Spec(shape, complex_dtype(real) if is_complex(dtype) else real)
        totals = [xp.full(total.shape, 0, total.dtype)]
        if self._can_cancel:
            totals.append(xp.full(shape[:2], 0, real))
        for executable in self._executables:
            totals = executable(slots, pull, totals, tick)
        result = assembly.finish(totals[RESULT])
        if kind is Kind.CENTRED_GRAM and self._expanded:
            result = result - result.mean(1)[:, None]
            result = result - result.mean(2)[:, :, None]

        passed = [check.test(slots, pull) for check in self.candidate.checks]
        if self._can_overflow:
            passed.append(is_finite(xp, result))
        if self._can_overflow and self.structure.discards and self.structure.has_complex_values:
            # In the result's own gradient, a complex product would spread 0 × ∞ to the kept part.
            passed += [is_finite(xp, slot) for slot in slots if is_inexact(xp.spec(slot).dtype)]
        if self._can_cancel:
            # The rounding error of a Gram form is about epsilon times the magnitude.
            squares, magnitude = xp.stop_gradient(result), xp.stop_gradient(totals[MAGNITUDE])
            if kind in GRAMS:
                squares = xp.einsum([(squares, (0, 1, 1))], (0, 1)).real
            rounding = xp.product_epsilon(real, native=False)
            allowed = max(epsilon(real) ** _DIGITS_KEPT, _COARSE_ROUNDINGS * rounding)
            least = magnitude * (rounding / allowed) - _NEGLIGIBLE[real]
            passed.append(((squares >= least) & (squares >= 0)).all())
        return xp.cast(result, dtype), all_of(xp, passed)


def reserved_bytes(structure: Structure, task: Task, candidate: Candidate) -> int:
    """The working memory that a candidate needs outside its jobs."""
    copies = _CENTRING_COPIES if task.kind is Kind.CENTRED_GRAM and candidate.is_expanded else 0
    if structure.xp.device.fuses and (candidate.checks or _can_overflow(structure, candidate)):
        copies += 1  # a compiled branch copies the result that it lets through
    assembly = candidate.assembly or Assembly(())
    stored = 0 if assembly.total is None else 2 * assembly.total.nbytes + assembly.scratch
    stored += task.overhead.of_route(reads_slots=_reads_slots(structure, candidate))
    return stored + copies * result_spec(structure.layout, task).nbytes
