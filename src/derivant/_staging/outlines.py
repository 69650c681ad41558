"""Keeping the work on a function that is traced anew at each call.

Two traces have one *outline* if they differ only in their floating numbers and the values of their
constants. A number that has been seen to change becomes an input, as each constant does.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from derivant._backends.staging import StagingBackend, TraceOptions
from derivant._ir.specs import Array, is_inexact
from derivant._ir.terms import Expression, Term
from derivant._util.cache import BoundedCache

T = TypeVar("T")


class _Kept(NamedTuple):
    numbers: Sequence[str]
    varying: frozenset[int]
    work: Any


def state_of(traced: Expression, options: TraceOptions) -> list[Array]:
    """The user's arrays behind its constants."""
    originals = {id(x): original for original, x in options.stand_ins.values()}
    constants = {id(x.attr): x.attr for x in traced.constants}
    return [originals.get(key, x) for key, x in constants.items()]


class KeptWork(Generic[T]):
    """By a key, and by those of some numbers that have never changed."""

    def __init__(self, capacity: int) -> None:
        self._kept = BoundedCache[Hashable, _Kept](capacity)

    def find(
        self,
        key: Hashable,
        numbers: Sequence[Any],
        make: Callable[[Collection[int]], tuple[T, bool]],
    ) -> tuple[T, Collection[int]]:
        """The work, and the positions of the numbers that it has to be given at each call.

        `make` gets those positions. It gives the work, and whether that may be kept.
        """
        known, values = self._kept.get(key), list(map(repr, numbers))
        varying: frozenset[int] = frozenset()
        if known is not None:
            pairs = enumerate(zip(values, known.numbers, strict=True))
            varying = known.varying | {i for i, (new, old) in pairs if new != old}
            if varying == known.varying:
                return known.work, varying
        work, may_keep = make(varying)
        if may_keep:
            self._kept.put(key, _Kept(values, varying, work))
        return work, varying


class Outlines(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._kept = KeptWork[T](capacity)

    def find(
        self,
        staging: StagingBackend,
        traced: Expression,
        state: Sequence[Array],
        like: Sequence[Array],
        settings: Hashable,
        make: Callable[[Expression, Sequence[Array]], tuple[T, bool]],
    ) -> tuple[T, list[Array]]:
        """The work, and the arrays of the state followed by those of the numbers that vary.

        `make` gets the trace with constants for those numbers, and the same arrays.
        """
        terms = traced.terms
        numbers = [x for x in terms if x.op == "number" and is_inexact(x.spec.dtype)]

        def scalars(varying: Collection[int]) -> dict[Term, Array]:
            lifted = (numbers[i] for i in sorted(varying))
            return {x: staging.scalar(x.attr, x.spec, like) for x in lifted}

        def with_constants(varying: Collection[int]) -> tuple[T, bool]:
            arrays = scalars(varying)
            swaps = {x: Term("constant", (), x.spec, array) for x, array in arrays.items()}
            return make(traced.substituted(swaps), [*state, *arrays.values()])

        key = _outline(terms, traced), settings
        work, varying = self._kept.find(key, [x.attr for x in numbers], with_constants)
        return work, [*state, *scalars(varying).values()]


def _outline(terms: Sequence[Term], traced: Expression) -> Hashable:
    positions = {term: i for i, term in enumerate(terms)}
    constants: dict[int, int] = {}

    def attribute(term: Term) -> Hashable:
        if term.op == "constant":
            return constants.setdefault(id(term.attr), len(constants))
        if term.op == "number" and is_inexact(term.spec.dtype):
            return None
        return term.attr.key if term.op == "call" else term.attr

    lines = tuple((x.op, x.spec, attribute(x), *map(positions.get, x.args)) for x in terms)
    return lines, tuple(map(positions.get, traced.outputs))
