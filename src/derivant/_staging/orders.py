"""The two routes to a derivative of any order, and the choice between them."""

from dataclasses import replace
from functools import partial

from derivant._backends.arrays import Arrays
from derivant._backends.staging import Flat, Orders, TraceOptions
from derivant._ir.differential import MOST_ORDER, D
from derivant._ir.specs import Array
from derivant._ir.terms import Expression
from derivant._staging.pipeline import Simplifier
from derivant._staging.rules import TracedRules, Unsuited
from derivant._symbolic.singularities import why_modes_may_differ, with_guarded_powers
from derivant._symbolic.streams import Streams
from derivant._util.errors import BadStateError, BadValueError, DerivantError
from derivant._util.source import calling_line
from derivant._util.text import described

TAYLOR, NESTED = "Taylor mode", "reverse mode, simplified between orders"
_MOST_NESTED = 2
"""Above this order, reverse mode is not tried unless Taylor mode cannot be used."""
_MOST_EXPONENTIAL = 10
"""The highest order by reverse mode, whose cost about doubles with each."""


def require_nestable(call: str, orders: Orders, why: str) -> None:
    if (order := sum(order for _, order in orders)) > _MOST_EXPONENTIAL:
        raise BadValueError._at(
            call,
            f"the order is {order}, and the limit is {_MOST_EXPONENTIAL} in nested reverse mode, "
            f"which is needed because {why}",
            "ask for a lower derivative, or write f without that, for orders up to "
            f"{MOST_ORDER} in Taylor mode.",
        )


def _taylor(
    expression: Expression, orders: Orders, simplifier: Simplifier, xp: Arrays, call: str
) -> Expression:
    """One jet pass for each argument in turn, since a surrogate rule's need not commute."""
    plain = simplifier.builder().rebuild(expression)
    for position, order in orders:
        if order and (reason := why_modes_may_differ(plain.outputs, [plain.inputs[position]])):
            raise Unsuited(reason)
    for position, order in orders:
        builder, operator = simplifier.builder(), D(0) ** order
        expression = builder.rebuild(expression)
        rules = TracedRules(simplifier.staging, xp, simplifier.like, builder, call)
        jets = rules.jets([expression.inputs[position]], Streams([operator]), batched=False)
        outputs = [jets.derivative(y, operator) for y in expression.outputs]
        expression = replace(expression, outputs=outputs)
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
    expression: Expression, orders: Orders, start: Simplifier, xp: Arrays, call: str
) -> tuple[Expression, Simplifier, str]:
    """The cheaper result, the simplifier that made it, and how."""
    fresh = partial(Simplifier, start.staging, start.like, start.exact, start.labels)
    taylor, nested = fresh(), fresh()
    try:
        best = _taylor(expression, orders, taylor, xp, call)
    except Unsuited as reason:
        require_nestable(call, orders, str(reason))
        return _nested(expression, orders, nested, call), nested, f"{NESTED}, because {reason}"
    if not start.labels and 0 < sum(order for _, order in orders) <= _MOST_NESTED:
        try:
            rival = _nested(expression, orders, nested, call)
        except DerivantError:  # Taylor mode has given the answer
            return best, taylor, TAYLOR
        if rival.cost < best.cost and rival.operations < best.operations:
            return rival, nested, NESTED
    return best, taylor, TAYLOR
