"""Expanding one operation to second order by its facts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from derivant._ir.axes import Labels
from derivant._ir.operations import Call, Facts, LinearPart
from derivant._ir.specs import Array, is_complex
from derivant._linear.builder import Linear, NotLinearError, Operand
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand
from derivant._linear.rules import LinearCall, lower_call

_HOLOMORPHIC = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logistic"}
    | {"div", "reciprocal", "pow", "power", "sqrt", "rsqrt", "rsub", "addcmul", "one_minus_square"}
    | {"sin", "cos", "tan", "sinh", "cosh", "tanh"}
    | {"asin", "acos", "atan", "asinh", "acosh", "atanh"}
)
"""The elementwise functions that have one complex slope for each operand, as `abs` has not."""


@dataclass(frozen=True)
class JetCall(Call[JetOperand, Constant]):
    builder: JetBuilder

    @property
    def result(self) -> Constant:
        return self.outputs[0]

    @property
    def name(self) -> str:
        """The name that both frameworks share, if there is one."""
        return self.facts.common or self.op.name

    def entry_by_entry(self) -> Jet:
        """The first result of an elementwise operation, by the framework's own slopes."""
        op, facts = self.op, self.facts

        def function(*arrays: Array) -> Array:
            return op(*arrays)[0]

        return self.builder.function(self.name, function, self.inputs, self.result, flat=facts.flat)

    def opaque(self, *, flat: bool) -> list[Jet | None]:
        """Leave all its derivatives to the framework."""
        return self.builder.opaque(self.op, self.inputs, self.outputs, self._kept_axes(), flat=flat)

    def _kept_axes(self) -> Sequence[Labels] | None:
        """A linear operation may sum over a labelled axis, but its second derivative cannot."""
        if (axes := self.axes) is None:
            return None
        kept = {label for labels in axes[len(self.inputs) :] for label in labels}
        return [tuple(label if label in kept else None for label in labels) for labels in axes]


@dataclass(frozen=True)
class AlsoComplex:
    """Marks an expansion that holds for complex operands too. Others are given only real ones."""

    expansion: Callable[[JetCall], Jet | Sequence[Jet | None] | None]

    def __call__(self, call: JetCall) -> Jet | Sequence[Jet | None] | None:
        return self.expansion(call)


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
    if facts.expansion is not None and (call.is_real or isinstance(facts.expansion, AlsoComplex)):
        jets = facts.expansion(call)
        if isinstance(jets, Jet):
            return [jets if y is jets.value else None for y in call.outputs]
        if jets is not None:
            return jets
    if facts.elementwise and len(call.outputs) == 1 and (call.is_real or call.name in _HOLOMORPHIC):
        return [call.entry_by_entry()]
    return call.opaque(flat=facts.flat and (call.is_real or not facts.elementwise))


def _linear(call: JetCall, part: LinearPart) -> Sequence[Jet | None] | None:
    """Both derivatives go through the operation itself, without its offset."""
    builder, facts, specs = call.builder, call.facts, [y.spec for y in call.outputs]

    def apply(operands: Sequence[Operand]) -> Sequence[Linear | None]:
        if facts.lowering and is_complex(call.result.dtype) and _takes_complex_weights(facts):
            operands = [builder.as_complex(x) if isinstance(x, Linear) else x for x in operands]
            results = facts.lowering(LinearCall(part.op, operands, specs, builder))
            return [results] if isinstance(results, Linear) else results
        return lower_call(LinearCall(part.op, operands, specs, builder), facts.tangent_lowering)

    try:
        return builder.linear(apply, call.inputs, part.inputs, call.outputs)
    except NotLinearError:
        return None


def _takes_complex_weights(facts: Facts) -> bool:
    """Whether its lowering is `real_only` for no other reason than that it has a weight."""
    return facts.real_only and (facts.elementwise or isinstance(facts.expansion, AlsoComplex))
