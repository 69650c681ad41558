"""Running derived terms within the memory budget, and on several devices."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from derivant._backends.arrays import Arrays
from derivant._backends.chunk_loop import ChunkLoop, Loop, Write
from derivant._backends.staging import Flat, StagingBackend
from derivant._ir.specs import Array, Spec
from derivant._ir.terms import Expression
from derivant._operators.matrix import over_budget
from derivant._operators.subject import Subject
from derivant._symbolic.chunks import ChunkedTerms, bytes_of


class Budgeted(NamedTuple):
    run: "Flat | ChunkedRun"
    peak: int
    """Bytes, on top of one gradient of f and the results."""
    chunk: int | None


def within_budget(
    subject: Subject,
    staging: StagingBackend,
    expression: Expression,
    free: int,
    like: Sequence[Array],
    *,
    compiles: bool,
) -> Budgeted:
    """`free` is what f itself keeps, in bytes."""
    count, workers = subject.batch or 1, subject.shared_xp.device.workers
    free += sum(y.spec.nbytes for y in expression.outputs)
    whole = max(0, bytes_of(expression.terms) - free)

    def program(terms: Expression) -> Flat:
        if compiles:
            return staging.compiled(terms, like, native=False)
        return staging.runner(terms, like)

    def at_once() -> Budgeted:
        run = program(expression)
        if not expression.effects:
            run = staging.thrifty(run)
            run = subject.xp.compile(run) if compiles else run
        return Budgeted(run, whole, None)

    if whole <= subject.budget and (workers == 1 or count < 2):
        return at_once()
    if count < 2:
        raise over_budget(subject.call, "derivatives", subject.budget, whole)
    terms = ChunkedTerms(expression, count)
    # A backward pass holds a cotangent for each operand.
    operands = sum(term.spec.nbytes for term, _ in terms.operands)
    fixed = max(0, bytes_of(terms.outside.terms) + operands - free)
    each = max(1, bytes_of(terms.body(1).terms))
    if fixed + each > subject.budget:
        if whole <= subject.budget:
            return at_once()
        raise over_budget(subject.call, "derivatives", subject.budget, min(whole, fixed + each))
    share = -(-count // workers)
    trips = -(-share // ((subject.budget - fixed) // each))
    chunk = -(-share // trips)
    specs = [y.spec for y in expression.outputs]
    run = ChunkedRun(staging, terms, program(terms.outside), Loop(count, chunk), specs)
    return Budgeted(run, fixed + chunk * each, chunk)


class ChunkedRun:
    def __init__(
        self,
        staging: StagingBackend,
        terms: ChunkedTerms,
        outside: Flat,
        loop: Loop,
        specs: Sequence[Spec],
    ) -> None:
        self._staging, self._terms, self._outside, self._specs = staging, terms, outside, specs
        self._bodies: dict[int, Flat] = {}
        reads = tuple(() if stride is None else ((1, 0),) for _, stride in terms.operands)
        writes = tuple(
            Write(i, (0,) * rank, (0, *[None] * (rank - 1)), (1,) * rank)
            for i, rank in enumerate(len(spec.shape) for spec in specs)
        )
        self._loop = ChunkLoop((loop,), reads, writes, self._body, split=0)
        self._looping: dict[Arrays, Flat] = {}

    def _body(self, sizes: tuple[int, ...], windows: Sequence[Array]) -> Sequence[Array]:
        (size,), terms = sizes, self._terms
        if size not in self._bodies:
            self._bodies[size] = self._staging.runner(terms.body(size), windows)
        pairs = zip(windows, terms.operands, strict=True)
        operands = [
            x.reshape(terms.spec(term.spec, stride, size).shape) for x, (term, stride) in pairs
        ]
        return self._bodies[size](*operands)

    def _run_loop(self, xp: Arrays, *operands: Array) -> Sequence[Array]:
        count = self._loop.loops[0].size
        pairs = zip(operands, self._terms.operands, strict=True)
        rows = [x if stride is None else x.reshape(-1, count, stride) for x, (_, stride) in pairs]
        totals = [xp.full(shape, 0, dtype) for shape, dtype in self._specs]
        return xp.chunk_loop(self._loop, rows, totals, None)

    def __call__(self, xp: Arrays, *arrays: Array) -> Sequence[Array]:
        if xp not in self._looping:
            self._looping = {xp: xp.compile(partial(self._run_loop, xp))}
        return self._looping[xp](*self._outside(*arrays))
