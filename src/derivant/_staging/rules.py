"""What the jet pass asks of a framework. Each answer is traced once for operands of one kind."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from derivant._backends.arrays import Arrays
from derivant._backends.staging import Flat, StagingBackend, TraceOptions
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._ir.terms import Expression, Scan, Term, called, number_in
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.jets import Jets
from derivant._symbolic.seeds import ColumnSeeds
from derivant._symbolic.singularities import with_guarded_powers
from derivant._symbolic.streams import Streams


class Unsuited(Exception):
    """Why jets may not give what nested reverse mode does."""


class TracedRules:
    def __init__(
        self,
        staging: StagingBackend,
        xp: Arrays,
        like: Sequence[Array],
        builder: TermBuilder,
        call: str,
    ) -> None:
        self._staging, self._xp, self._like, self._call = staging, xp, like, call
        self.builder = builder
        self._traces: dict[Hashable, Expression] = {}

    def _traced(self, key: Hashable, name: str, function: Flat, args: Sequence[Term]) -> list[Term]:
        staging, specs = self._staging, tuple(x.spec for x in args)
        if (key, specs) not in self._traces:
            try:
                examples = [staging.example(spec, self._like) for spec in specs]
                trace = staging.trace(function, examples, self._call, TraceOptions(smooth=True))
            except Exception as error:  # reverse mode will raise it again if it is f's own
                raise Unsuited(f"the forward mode of `{name}` cannot be traced") from error
            if not all(effect.attr.facts.only_validates for effect in trace.effects):
                raise Unsuited("a derivative rule has effects")
            self._traces[key, specs] = trace
        trace = self._traces[key, specs]
        return self.builder.copy(trace.outputs, dict(zip(trace.inputs, args, strict=True)))

    def push(self, operation: Term, tangents: Sequence[Term | None]) -> Sequence[Term | None]:
        native = operation.attr if operation.op == "call" else None
        name = native.name if native else operation.op
        if native and (native.effect or not native.forward):
            raise Unsuited(f"`{name}` has no forward mode")
        moving = tuple(i for i, tangent in enumerate(tangents) if tangent)
        numbers = tuple(x if number_in(x) is not None else None for x in operation.args)
        key = operation.op, native.key if native else operation.attr, numbers, moving
        given = [*operation.args, *filter(None, tangents)]
        results = self._traced(key, name, partial(self._pushed, operation, moving), given)
        half = len(results) // 2
        if native and native.custom and results[:half] != self._results(operation):
            raise Unsuited(f"the rule of `{name}` computes its value in another way")
        return [y if is_inexact(y.spec.dtype) else None for y in results[half:]]

    def _results(self, call: Term) -> list[Term]:
        return [self.builder.make("pick", [call], y, i) for i, y in enumerate(call.attr.specs)]

    def _pushed(self, operation: Term, moving: Sequence[int], *arrays: Array) -> Sequence[Array]:
        inputs = [Term("input", (), x.spec, i) for i, x in enumerate(operation.args)]
        pairs = zip(operation.args, inputs, strict=True)
        args = [x if number_in(x) is not None else given for x, given in pairs]
        if operation.op == "call":
            outputs = called(operation.attr, args)[1]
        else:
            outputs = [Term(operation.op, args, operation.spec, operation.attr)]
        run = self._staging.runner(with_guarded_powers(Expression(inputs, outputs)), self._like)
        tangents = dict(zip(moving, arrays[len(inputs) :], strict=True))
        return self._staging.push(run, arrays[: len(inputs)], tangents)

    def applied(self, function: Callable[..., Any], *args: Term) -> Term:
        def run(*arrays: Array) -> list[Array]:
            return [self._xp.cast(function(*arrays), args[0].spec.dtype)]  # whatever autocast does

        return self._traced(function, "an operation", run, args)[0]

    def scanned(
        self, scan: Scan, body: Expression, fixed: int, carried: int, args: Sequence[Term]
    ) -> Sequence[Term]:
        step = self._staging.runner(body, self._like)
        return self._traced(body, "scan", lambda *xs: scan.run(step, fixed, carried, xs), args)

    def jets(self, variables: Sequence[Term], streams: Streams, *, batched: bool) -> Jets:
        """The entries of one point of the `variables`, in turn, are the columns."""
        seeds = ColumnSeeds(self.builder, self.positions, variables, streams, batched=batched)
        return Jets(self.builder, streams, seeds.of_variables(), self, seeds.reached)

    def reshaped(self, term: Term, *shape: int) -> Term:
        return self.builder.make("reshape", [term], Spec(shape, term.spec.dtype))

    def positions(self, count: int) -> Term:
        """The numbers up to `count`, in float32."""
        xp = self._xp
        return self._traced(count, "arange", lambda: [xp.cast(xp.arange(0, count), "float32")], [])[
            0
        ]

    def columns(self, term: Term, count: int) -> list[Term]:
        """Each entry of a point, as a vector over the `count` points on the first axis."""
        if term.spec.size == count:
            return [self.reshaped(term, count)]
        matrix = self.reshaped(term, count, term.spec.size // count)
        return self._traced("columns", "unstack", lambda a: list(a.T), [matrix])

    def joined(self, columns: Sequence[Term], spec: Spec) -> Term:
        """The inverse of `columns`."""
        if len(columns) == 1:
            return self.reshaped(columns[0], *spec.shape)

        def join(*vectors: Array) -> list[Array]:
            return [self._xp.concatenate([vector[:, None] for vector in vectors], 1)]

        return self.reshaped(self._traced("join", "stack", join, columns)[0], *spec.shape)
