"""Where a jet starts: the streams of the variables, and the entries that each column reaches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from itertools import accumulate

from derivant._ir.differential import order_of
from derivant._ir.functions import FUNCTIONS
from derivant._ir.specs import Spec, is_complex
from derivant._ir.terms import RESHAPES, Term, carries_tangents, in_order, number_in, operation_of
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.streams import Streams


class ColumnSeeds:
    """The entries of one point of the variables, in turn, are the columns."""

    def __init__(
        self,
        builder: TermBuilder,
        positions: Callable[[int], Term],
        variables: Sequence[Term],
        streams: Streams,
        *,
        batched: bool,
    ) -> None:
        """`positions(n)` gives the numbers up to n, in float32."""
        self._builder, self._positions, self._streams = builder, positions, streams
        self._points = {
            x: Spec((1, *x.spec.shape[1:]), x.spec.dtype) if batched else x.spec for x in variables
        }
        ends = list(accumulate((spec.size for spec in self._points.values()), initial=0))
        self._starts, self._count = dict(zip(variables, ends, strict=False)), ends[-1]
        self._reached: dict[frozenset[int], dict[Term, Term | None]] = {}

    def of_variables(self) -> dict[Term, dict[int, Term]]:
        seeds: dict[Term, dict[int, Term]] = {x: {} for x in self._points}
        for stream, form in enumerate(self._streams.forms):
            slopes = {index[0][0]: c for index, c in form.items() if order_of(index) == 1}
            for x in seeds:
                if self._own(x, slopes):
                    seeds[x][stream] = self._vector(x, slopes)
        return seeds

    def _own(self, x: Term, columns: Collection[int]) -> list[int]:
        start = self._starts[x]
        return [i for i in columns if start <= i < start + self._points[x].size]

    def _vector(self, x: Term, entries: Mapping[int, Fraction | int]) -> Term:
        builder, spec = self._builder, self._points[x]
        vector = builder.number(0, spec.dtype)
        for column in self._own(x, entries):
            value = builder.number(float(entries[column]), spec.dtype)
            if spec.size > 1:
                position = builder.number(column - self._starts[x], "float32")
                is_there = builder.apply("eq", self._positions(spec.size), position)
                value = builder.apply("where", is_there, value, vector)
            vector = value
        if vector.spec.shape:
            vector = builder.make("reshape", [vector], spec)
        return builder.fit(vector, x.spec)

    def reached(self, term: Term, stream: int) -> Term | None:
        """A mask of the entries that depend on the stream's columns. `None` if all of them may.

        Elsewhere the stream is zero, even where the slope is infinite. Reverse mode has that
        infinity only in other columns of the gradient.
        """
        columns = frozenset(i for index in self._streams.forms[stream] for i, _ in index)
        if len(columns) == self._count:
            return None
        if columns not in self._reached:
            ones = dict.fromkeys(columns, 1)
            self._reached[columns] = {x: self._vector(x, ones) for x in self._points}
        counts = self._reached[columns]
        for part in in_order([term], lambda part: part not in counts):
            if part not in counts and part.op != "call":
                counts[part] = self._paths(part, counts)
        if (count := counts[term]) is None:
            return None
        return self._builder.apply("ne", count, self._builder.number(0, count.spec.dtype))

    def _paths(self, term: Term, counts: Mapping[Term, Term | None]) -> Term | None:
        """For each entry, a number that is zero if no path leads to it from those columns."""
        builder, operation = self._builder, operation_of(term)
        operands = [counts[x] for x in operation.args] if carries_tangents(term) else []
        known = [x for x in operands if x is not None]
        if len(known) < len(operands):
            return None
        if all(number_in(x) == 0 for x in known):
            return _zeros(builder, term)
        if term.op in RESHAPES:
            return builder.make(term.op, known, term.spec, term.attr)
        native = operation.attr if term.op == "pick" else None
        is_elementwise = native and native.facts.elementwise and len(native.specs) == 1
        if is_elementwise or term.op in (*FUNCTIONS, "label", "alias"):
            parts = [_in_dtype(builder, x, term.spec.dtype) for x in known if number_in(x) != 0]
            return builder.fit(reduce(partial(builder.apply, "add"), parts), term.spec)
        if native is None or len(native.linear) != 1:
            return None
        dtypes = {term.spec.dtype, *(known[i].spec.dtype for i in native.linear[0])}
        if len(dtypes) > 1 and any(map(is_complex, dtypes)):
            return None  # a count has no imaginary part to move
        # No coefficient of these is negative, so paths never cancel.
        if not (native.facts.moves or native.facts.sums or native.facts.accumulates):
            return None
        args = [known[i] if i in native.linear[0] else x for i, x in enumerate(operation.args)]
        call = builder.make("call", args, operation.spec, native)
        return builder.make("pick", [call], term.spec, term.attr)


def _in_dtype(builder: TermBuilder, count: Term, dtype: str) -> Term:
    if count.spec.dtype == dtype:
        return count
    is_reached = builder.apply("ne", count, builder.number(0, count.spec.dtype))
    return builder.apply("where", is_reached, builder.number(1, dtype), builder.number(0, dtype))


def _zeros(builder: TermBuilder, like: Term) -> Term:
    return builder.fit(builder.number(0, like.spec.dtype), like.spec)
