"""Expanding one operation to second order by its facts."""

from collections.abc import Sequence
from dataclasses import dataclass

from derivant._ir.axes import Labels
from derivant._ir.operations import Call, LinearPart
from derivant._ir.specs import Array
from derivant._linear.builder import Linear, NotLinearError, Operand
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand
from derivant._linear.rules import LinearCall, lower_call


@dataclass(frozen=True)
class JetCall(Call[JetOperand, Constant]):
    builder: JetBuilder

    @property
    def result(self) -> Constant:
        return self.outputs[0]

    def entry_by_entry(self) -> Jet:
        """The first result of a real elementwise operation, differentiated by the framework."""
        op, facts = self.op, self.facts

        def function(*arrays: Array) -> Array:
            return op(*arrays)[0]

        name = facts.common or op.name
        return self.builder.function(name, function, self.inputs, self.result, flat=facts.flat)

    def opaque(self, *, flat: bool) -> list[Jet | None]:
        """Leave all its derivatives to the framework."""
        return self.builder.opaque(self.op, self.inputs, self.outputs, self._kept_axes(), flat=flat)

    def _kept_axes(self) -> Sequence[Labels] | None:
        """A linear operation may sum over a labelled axis, but its second derivative cannot."""
        if (axes := self.axes) is None:
            return None
        kept = {label for labels in axes[len(self.inputs) :] for label in labels}
        return [tuple(label if label in kept else None for label in labels) for labels in axes]


def expand_call(call: JetCall) -> Sequence[Jet | None]:
    """The jet of each result, or `None` for one that is constant.

    It sets the builder's `drops` and `unbounded` for this call.
    """
    builder, facts = call.builder, call.facts
    if facts.constant and (call.is_real or facts.common == "stop"):
        return [None] * len(call.outputs)
    varying = {i for i, x in enumerate(call.inputs) if isinstance(x, Jet)}
    for part in call.op.linear_parts(len(call.inputs)):
        if varying.issubset(part.inputs) and (jets := _linear(call, part)) is not None:
            # An index map leaves entries that do not depend on x, wherever it moves a constant.
            fills = facts.moves and (part.has_offset or len(varying) < len(part.inputs))
            builder.drops = facts.drops or fills
            return jets
    builder.drops, builder.unbounded = facts.drops, not facts.bounded
    if call.is_real and facts.expansion is not None:
        jets = facts.expansion(call)
        if isinstance(jets, Jet):
            return [jets if y is jets.value else None for y in call.outputs]
        if jets is not None:
            return jets
    if call.is_real and facts.elementwise and len(call.outputs) == 1:
        return [call.entry_by_entry()]
    return call.opaque(flat=facts.flat and (call.is_real or not facts.elementwise))


def _linear(call: JetCall, part: LinearPart) -> Sequence[Jet | None] | None:
    """Both derivatives go through the operation itself, without its offset."""
    specs = [y.spec for y in call.outputs]

    def apply(operands: Sequence[Operand]) -> Sequence[Linear | None]:
        linear = LinearCall(part.op, operands, specs, call.builder)
        return lower_call(linear, call.facts.tangent_lowering)

    try:
        return call.builder.linear(apply, call.inputs, part.inputs, call.outputs)
    except NotLinearError:
        return None
