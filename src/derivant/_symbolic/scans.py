"""Jets through a `scan`: one loop that carries all the streams."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from derivant._ir.terms import Expression, Scan, Term
from derivant._symbolic.builder import TermBuilder
from derivant._symbolic.streams import VALUE

Slots: TypeAlias = dict[tuple[int, int], Term]
"""By the position of an operand or a result, and a stream. What is missing is zero."""
StreamOf: TypeAlias = Callable[[Term, int], Term | None]
Scanned: TypeAlias = Callable[[Scan, Expression, int, int, Sequence[Term]], Sequence[Term]]
"""The same loop round another body, which has that many fixed and carried operands."""


def through_scan(
    builder: TermBuilder,
    call: Term,
    streams: Sequence[int],
    given: Slots,
    differentiated: Callable[[Mapping[Term, Mapping[int, Term]]], StreamOf],
    scanned: Scanned,
) -> Slots:
    """From the streams of its operands, to those of its results.

    `differentiated(seeds)` starts a pass through the body.
    """

    def zeros(like: Term) -> Term:
        return builder.fit(builder.number(0, like.spec.dtype), like.spec)

    scan: Scan = call.attr.scan
    body, carry = builder.rebuild(scan.body()), range(scan.fixed, scan.fixed + scan.carried)
    moving = scan.moving(body, {position for position, _ in given})
    operands = {(i, s): zeros(call.args[i]) for i in moving if i in carry for s in streams}
    operands |= given | {(position, VALUE): x for position, x in enumerate(call.args)}
    slots, inputs = sorted(operands), []
    seeds: dict[Term, dict[int, Term]] = {}
    for position, stream in slots:
        x = body.inputs[position]
        inputs.append(x if stream == VALUE else Term("input", (), x.spec))
        if stream != VALUE:
            seeds.setdefault(x, {})[stream] = inputs[-1]
    stream_of = differentiated(seeds)
    outputs: Slots = {}
    for position, stream in slots:
        if position in carry:
            y = body.outputs[position - scan.fixed]
            outputs[position - scan.fixed, stream] = stream_of(y, stream) or zeros(y)
    fixed, carried = sum(position < scan.fixed for position, _ in slots), len(outputs)
    for position in range(scan.carried, len(body.outputs)):
        for stream in streams:
            if (stacked := stream_of(body.outputs[position], stream)) is not None:
                outputs[position, stream] = stacked
    wider = Expression(inputs, list(outputs.values()))
    results = scanned(scan, wider, fixed, carried, [operands[slot] for slot in slots])
    return dict(zip(outputs, results, strict=True))
