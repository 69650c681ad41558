"""Cutting terms into what is computed once, and what is computed for a chunk of the points.

It works back from the outputs, so it needs no proof that the points are independent. A chunk gets
its own rows of data that comes by closure, and of anything that has to be computed whole.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from derivant._ir.specs import Spec
from derivant._ir.terms import FREE, RESHAPES, TUPLE, Expression, Term, in_order, operation_of
from derivant._symbolic.points import Strides, leading_stride, strides_behind, with_count

Rows: TypeAlias = tuple[Term, int | None]
"""A term with the stride of its points, or with `None` if a chunk needs all of it."""


def bytes_of(terms: Iterable[Term]) -> int:
    """Of all their results at once, which is the most that a backward pass could keep."""
    views = (*FREE, *RESHAPES)
    return sum(
        sum(y.nbytes for y in term.attr.specs) if term.op == "call" else term.spec.nbytes
        for term in terms
        if term.op not in views
    )


class ChunkedTerms:
    """Every output has the `count` points on its first axis."""

    def __init__(self, expression: Expression, count: int) -> None:
        self._expression, self._count = expression, count
        self._roots: list[Rows] = [(y, leading_stride(y)) for y in expression.outputs]
        cuts = self._walk(set())[1]
        # What is computed whole in any case is not computed again for each chunk.
        whole = set(in_order([*expression.effects, *(term for term, _ in cuts)]))
        self._inside, self.operands = self._walk(whole)
        self.outside = replace(expression, outputs=[term for term, _ in self.operands])
        """Gives the loop's operands."""

    def _walk(self, whole: set[Term]) -> tuple[dict[Rows, Strides], list[Rows]]:
        inside: dict[Rows, Strides] = {}
        cuts, pending, seen = [], list(self._roots), set(self._roots)
        while pending:
            term, stride = rows = pending.pop()
            strides = None
            if stride is not None and (term not in whole or term.op == "broadcast"):
                strides = self._strides(term, stride)
            if strides is None:
                if term.op != "number":
                    cuts.append(rows)
                continue
            inside[rows] = strides
            operands = operation_of(term).args
            pending += (
                fresh := [
                    x for x in dict.fromkeys(zip(operands, strides, strict=False)) if x not in seen
                ]
            )
            seen.update(fresh)
        return inside, sorted(cuts, key=lambda rows: (rows[0].id, rows[1] or 0))

    def _strides(self, term: Term, stride: int) -> Strides | None:
        strides = strides_behind(term, stride, self._count)
        if strides is None or term.op != "pick":
            return strides
        call = term.args[0]
        if call.attr.effect or None in strides[len(call.args) :]:
            return None
        return strides if self._resized(call, strides, 1) else None

    def spec(self, spec: Spec, stride: int | None, size: int) -> Spec:
        return spec if stride is None else with_count(spec, stride, self._count, size)

    def _resized(self, call: Term, strides: Strides, size: int) -> object:
        specs = zip([*(x.spec for x in call.args), *call.attr.specs], strides, strict=True)
        resized = [self.spec(spec, stride, size) for spec, stride in specs]
        return call.attr.resized(resized[: len(call.args)], resized[len(call.args) :])

    def body(self, size: int) -> Expression:
        """For that many points. Its inputs are their rows of the operands."""
        made = {
            rows: Term("input", (), self.spec(rows[0].spec, rows[1], size), position)
            for position, rows in enumerate(self.operands)
        }
        inputs, calls = list(made.values()), dict[tuple[Term, Sequence[int | None]], Term]()

        def operands(operation: Term, strides: Strides) -> list[Term]:
            pairs = zip(operation.args, strides, strict=False)
            return [x if x.op == "number" else made[x, stride] for x, stride in pairs]

        for rows in sorted(self._inside, key=lambda rows: rows[0].id):
            (term, stride), strides = rows, tuple(self._inside[rows])
            if term.op == "pick":
                call = term.args[0]
                if (call, strides) not in calls:
                    native = self._resized(call, strides, size)
                    calls[call, strides] = Term("call", operands(call, strides), TUPLE, native)
                args = [calls[call, strides]]
            else:
                args = operands(term, strides)
            made[rows] = Term(term.op, args, self.spec(term.spec, stride, size), term.attr)
        outputs = [made[rows] for rows in self._roots]
        return Expression(inputs, outputs, place=self._expression.place)
