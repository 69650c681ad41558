"""The two routes to a derivative of any order, and the choice between them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from derivant._backends.staging import Flat, Orders, TraceOptions
from derivant._ir.specs import Array, is_inexact
from derivant._ir.terms import Expression, Term, called, number_in
from derivant._staging.pipeline import Simplifier
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.singularities import why_modes_may_differ, with_guarded_powers
from derivant._symbolic.taylor import Taylor, TermOrZero
from derivant._util.errors import BadStateError, DerivantError
from derivant._util.source import calling_line
from derivant._util.text import described

TAYLOR, NESTED = "Taylor mode", "reverse mode, simplified between orders"
_MOST_NESTED = 2
"""Above this order, reverse mode is not tried unless Taylor mode cannot be used."""


class _Unsuited(Exception):
    """Why Taylor mode may not give what nested reverse mode does."""


class _Pusher:
    """First derivatives that the framework supplies. Each kind of operation is traced once."""

    def __init__(self, simplifier: Simplifier, builder: TermBuilder, call: str) -> None:
        self._staging, self._like = simplifier.staging, simplifier.like
        self._builder, self._call = builder, call
        self._traces: dict[Hashable, Expression] = {}

    def __call__(self, operation: Term, tangents: Sequence[TermOrZero]) -> Sequence[TermOrZero]:
        builder, native = self._builder, operation.attr if operation.op == "call" else None
        if native and (native.effect or not native.forward):
            raise _Unsuited(f"`{native.name}` has no forward mode")
        moving = tuple(i for i, tangent in enumerate(tangents) if tangent)
        fixed = tuple(x if number_in(x) is not None else x.spec for x in operation.args)
        key = operation.op, native.key if native else operation.attr, fixed, moving
        if key not in self._traces:
            self._traces[key] = self._trace(operation, moving)
        trace = self._traces[key]
        given = [*operation.args, *filter(None, tangents)]
        results = builder.copy(trace.outputs, dict(zip(trace.inputs, given, strict=True)))
        half = len(results) // 2
        if native and native.custom:
            values = (
                builder.make("pick", [operation], spec, i) for i, spec in enumerate(native.specs)
            )
            if any(value is not result for value, result in zip(values, results, strict=False)):
                raise _Unsuited(f"the rule of `{native.name}` computes its value in another way")
        return [y if is_inexact(y.spec.dtype) else None for y in results[half:]]

    def _trace(self, operation: Term, moving: Sequence[int]) -> Expression:
        staging, count = self._staging, len(operation.args)
        inputs = [Term("input", (), x.spec, i) for i, x in enumerate(operation.args)]
        pairs = zip(operation.args, inputs, strict=True)
        args = [x if number_in(x) is not None else given for x, given in pairs]
        if operation.op == "call":
            outputs = called(operation.attr, args)[1]
        else:
            outputs = [Term(operation.op, args, operation.spec, operation.attr)]
        run = staging.runner(with_guarded_powers(Expression(inputs, outputs)), self._like)

        def pushed(*arrays: Array) -> Sequence[Array]:
            return staging.push(run, arrays[:count], dict(zip(moving, arrays[count:], strict=True)))

        try:
            specs = [x.spec for x in (*inputs, *(inputs[i] for i in moving))]
            examples = [staging.example(spec, self._like) for spec in specs]
            trace = staging.trace(pushed, examples, self._call, TraceOptions(smooth=True))
        except Exception as error:  # reverse mode will raise it again if it is f's own
            name = operation.attr.name if operation.op == "call" else operation.op
            raise _Unsuited(f"the forward mode of `{name}` cannot be traced") from error
        if trace.effects:
            raise _Unsuited("a derivative rule has effects")
        return trace


def _taylor(
    expression: Expression, orders: Orders, simplifier: Simplifier, call: str
) -> Expression:
    plain = simplifier.builder().rebuild(expression)
    for position, order in orders:
        if order and (reason := why_modes_may_differ(plain, plain.inputs[position])):
            raise _Unsuited(reason)
    for position, order in orders:
        builder = simplifier.builder()
        expression = builder.rebuild(expression)
        taylor = Taylor(builder, expression.inputs[position], _Pusher(simplifier, builder, call))
        expression = replace(expression, outputs=[taylor(y, order) for y in expression.outputs])
    return simplifier(expression)


def _nested(
    expression: Expression, orders: Orders, simplifier: Simplifier, call: str
) -> Expression:
    staging, like = simplifier.staging, simplifier.like
    positions = [position for position, order in orders for _ in range(order)]
    for done, position in enumerate(positions, 1):
        run = staging.runner(with_guarded_powers(expression), like)
        derivative = partial(_derivative, simplifier, run, position)
        try:
            traced = staging.trace(derivative, like, call, TraceOptions(smooth=True))
        except DerivantError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:  # how a framework lacks a rule
            place = f" at {line}" if (line := calling_line()) else ""
            problem = f"f cannot be differentiated to order {done}{place}"
            fix = "write that operation with others, or give it a custom rule."
            raise BadStateError._at(call, f"{problem}: {described(error)}", fix) from error
        expression = simplifier(traced, guards=done == len(positions))
    return expression


def _derivative(simplifier: Simplifier, run: Flat, position: int, *arrays: Array) -> Array:
    return simplifier.staging.derivative(run, arrays, position)


def differentiate(
    expression: Expression, orders: Orders, start: Simplifier, call: str
) -> tuple[Expression, Simplifier, str]:
    """The cheaper result, the simplifier that made it, and how."""
    fresh = partial(Simplifier, start.staging, start.like, start.exact, start.labels)
    taylor, nested = fresh(), fresh()
    try:
        best = _taylor(expression, orders, taylor, call)
    except _Unsuited as reason:
        return _nested(expression, orders, nested, call), nested, f"{NESTED}, because {reason}"
    if not start.labels and 0 < sum(order for _, order in orders) <= _MOST_NESTED:
        try:
            rival = _nested(expression, orders, nested, call)
        except DerivantError:  # Taylor mode has given the answer
            return best, taylor, TAYLOR
        if rival.cost < best.cost and rival.operations < best.operations:
            return rival, nested, NESTED
    return best, taylor, TAYLOR
