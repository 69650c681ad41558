"""Keeping 0 × ∞ out of derivatives that are finite.

In sqrt(relu(x)) at x < 0, reverse mode hands an infinite cotangent to `relu`, which drops it.
Forward mode multiplies a zero tangent by the infinite slope. So the two can differ wherever an
operation with an unbounded slope reads what another, or it itself, may have dropped.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from math import isfinite

from derivant._ir.functions import FUNCTIONS
from derivant._ir.operations import is_extreme
from derivant._ir.specs import is_complex, is_inexact
from derivant._ir.terms import (
    RESHAPES,
    Expression,
    NativeOp,
    Term,
    carries_tangents,
    described_term,
    in_order,
    number_in,
)
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.rewrites import LOCAL


class _Sign(IntEnum):
    """What is known of every entry of a term, from least to most."""

    ANY = 0
    NONNEGATIVE = 1
    EXPONENTIAL = 2
    """Positive unless it underflows, as the divisor of a softmax is."""
    POSITIVE = 3


_KEEP_ENTRIES = (*RESHAPES, "pick", "label", "alias")
_LINEAR = (*_KEEP_ENTRIES, "add", "sub", "neg", "where")
_DROPS = ("where", "max", "min", "sign")
_REGULAR_FROM = {
    "log1p": _Sign.NONNEGATIVE,
    **dict.fromkeys(("div", "power", "log"), _Sign.EXPONENTIAL),
    **dict.fromkeys(("sqrt", "rsqrt", "pow"), _Sign.POSITIVE),
}
"""The sign of its operand that keeps an operation clear of its singularity."""


def why_modes_may_differ(outputs: Sequence[Term], variables: Iterable[Term]) -> str | None:
    return _why(in_order(outputs), set(variables), set(), set())


def _why(
    terms: Sequence[Term], moving: set[Term], dropped: set[Term], extreme: set[Term]
) -> str | None:
    """It adds to the three sets, which start with what is known of the inputs."""
    signs: dict[Term, _Sign] = {}
    for term in terms:
        signs[term] = _sign(term, [signs[x] for x in term.args])
        if moving.isdisjoint(term.args) or not carries_tangents(term):
            continue
        moving.add(term)
        if term.op == "call" and not term.attr.forward:
            return f"{described_term(term)} has no forward mode"
        if term.op == "call" and term.attr.scan:
            if reason := _why_in_scan(term, moving, dropped, extreme):
                return reason
            continue
        if _is_singular_where_dropped(term, dropped, signs):
            name = described_term(term)
            return f"{name} may have an infinite slope at entries that reverse mode drops"
        # A mask may also fill in an infinity, or what becomes one, as in exp(where(m, x, 1e9)).
        if not extreme.isdisjoint(term.args):
            if not _only_carries(term, moving):
                return f"{described_term(term)} may overflow at entries that reverse mode drops"
            extreme.add(term)
        if _drops(term, moving):
            dropped.add(term)
            if _has_extreme_fill(term, moving):
                extreme.add(term)
        elif not dropped.isdisjoint(term.args):
            dropped.add(term)
            if any(_is_infinite(number_in(x)) for x in term.args):
                extreme.add(term)
    return None


def _why_in_scan(
    call: Term, moving: set[Term], dropped: set[Term], extreme: set[Term]
) -> str | None:
    """Goes through the body until nothing new is known of what it carries."""
    scan, body = call.attr.scan, call.attr.scan.body()
    pairs, terms = list(zip(call.args, body.inputs, strict=True)), body.terms
    inside = [{x for arg, x in pairs if arg in marked} for marked in (moving, dropped, extreme)]
    carry = list(zip(body.inputs[scan.fixed :], body.outputs[: scan.carried], strict=False))
    while True:
        before = sum(map(len, inside))
        if reason := _why(terms, *inside):
            return reason
        for x, y in carry:
            if (x in inside[0]) != (y in inside[0]):
                inside[1].add(x)  # in some steps it does not depend on the variables
            for marked in inside:
                if y in marked:
                    marked.add(x)
        if sum(map(len, inside)) == before:
            break
    for marked, found in zip((dropped, extreme), inside[1:], strict=True):
        if found:
            marked.add(call)
    return None


def _drops(term: Term, moving: set[Term]) -> bool:
    if term.op == "pow":
        return not number_in(term.args[1])  # x ** 0 does not depend on x
    if term.op != "call":
        return term.op in _DROPS
    # Stacking x with a fixed t leaves entries that do not depend on x. So does an empty sum.
    groups = [{term.args[i] in moving for i in group} for group in term.attr.linear]
    fills = term.attr.facts.moves and {True, False} in groups
    return term.attr.facts.drops or fills or not all(x.spec.size for x in term.args)


def _only_carries(term: Term, moving: set[Term]) -> bool:
    """Whether its derivatives are the same whatever the values of its moving operands."""
    if term.op == "call":
        return len(term.attr.linear) == 1 or term.attr.facts.flat
    if term.op == "div":
        return term.args[1] not in moving
    if term.op == "mul":
        return not moving.issuperset(term.args)
    return term.op in (*_LINEAR, *_DROPS)


def _is_infinite(number: complex | None) -> bool:
    return number is not None and not isfinite(abs(number))


def _has_extreme_fill(term: Term, moving: set[Term]) -> bool:
    """A scalar that is read at each call may hold anything."""
    operands = [x.args[0] if x.op == "broadcast" else x for x in term.args]
    operands = [x for x in operands if is_inexact(x.spec.dtype)]
    numbers = [x.attr for x in operands if x.op == "number"]
    if term.op == "call":
        numbers += [number for _, number in term.attr.settings]
    scalars = (x for x in operands if not x.spec.shape and x not in moving)
    is_mask = term.op != "call" or term.attr.facts.drops
    is_unknown = any(x.op == "constant" or (x.op == "input" and is_mask) for x in scalars)
    return is_unknown or any(map(is_extreme, numbers))


def has_bounded_slope(operation: Term) -> bool:
    if operation.op == "call":
        facts = operation.attr.facts
        is_real = not any(is_complex(x.spec.dtype) for x in operation.args)
        return facts.bounded or (facts.constant and is_real)
    if operation.op == "power":
        return operation.attr >= 0
    op = operation.op
    return op not in FUNCTIONS or (FUNCTIONS[op].total and op != "atan2")


def _is_singular_where_dropped(term: Term, dropped: set[Term], signs: dict[Term, _Sign]) -> bool:
    bounded = has_bounded_slope(term)
    if term.op == "call":
        return not bounded and (term.attr.facts.drops or not dropped.isdisjoint(term.args))
    operands = term.args[1:] if term.op == "div" else term.args
    if bounded or dropped.isdisjoint(operands):
        return False
    if term.op not in _REGULAR_FROM:
        return True
    x = operands[0]
    if x.op == "where" and dropped.isdisjoint(x.args):
        # The usual guard, sqrt(where(x > 0, x, 1)), drops entries only where it gives its number.
        numbers = [branch for branch in x.args[1:] if number_in(branch) is not None]
        if numbers and signs[numbers[0]] >= _REGULAR_FROM[term.op]:
            return False
    return signs[x] < _REGULAR_FROM[term.op]


def _sign(term: Term, signs: list[_Sign]) -> _Sign:
    """From the signs of its arguments."""
    if is_complex(term.spec.dtype):
        return _Sign.ANY
    match term.op:
        case "number" if 0 <= term.attr < float("inf"):
            return _Sign.POSITIVE if term.attr else _Sign.NONNEGATIVE
        case "exp":
            return _Sign.EXPONENTIAL
        case "abs" | "sqrt":
            return max(_Sign.NONNEGATIVE, signs[0])
        case "power" if term.attr % 2 == 0:
            return _Sign.NONNEGATIVE
        case "add" if min(signs) >= _Sign.NONNEGATIVE:
            return max(signs)
        case "max":
            return max(signs)
        case "mul":
            return min(signs)
        case "div" if signs[1] is _Sign.POSITIVE:
            return min(signs[0], _Sign.NONNEGATIVE)
        case "call" if (least := _least(term.attr)) is not None and least >= 0:
            return _Sign.POSITIVE if least else _Sign.NONNEGATIVE
        case "call" if term.attr.facts.sums and term.args[0].spec.size:
            return signs[0]
        case op if op in (*_KEEP_ENTRIES, "stop"):
            return signs[0]
    return _Sign.ANY


def _least(native: NativeOp) -> float | None:
    least = native.facts.least
    return None if least is None or native.call is None else least(native.call)


def with_guarded_powers(expression: Expression) -> Expression:
    """So that x ** k has all its derivatives at x = 0, for every whole k.

    Each derivative lowers k by one, and the frameworks go on to multiply 0 by 0 ** -1. Moving the
    base of 0 ** 0 to 1 changes neither its value nor its first derivatives.
    """
    builder, swaps = TermBuilder({}, exact=True, labels=True), {}
    for term in expression.terms:
        if term.op == "pow" and not any(map(number_in, term.args)):
            x, k = term.args
            zero, one = builder.number(0, x.spec.dtype), builder.number(1, x.spec.dtype)
            moved = builder.apply("where", builder.apply("eq", x, zero), one, x)
            swaps[term] = builder.apply(
                "pow", builder.apply("where", builder.apply("eq", k, zero), moved, x), k
            )
    if not swaps:
        return expression
    return TermBuilder(LOCAL, exact=True, labels=True).rebuild(expression, swaps)
