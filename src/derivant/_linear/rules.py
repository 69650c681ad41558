"""Lowering one operation by its facts, and the lowerings that both frameworks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

from derivant._ir.operations import Call
from derivant._ir.specs import Array, Shape, Spec, is_inexact
from derivant._linear.builder import Linear, NotLinearError, Operand, ProgramBuilder, require_linear
from derivant._linear.reach import Moves

Resize: TypeAlias = Callable[[Sequence[Array], Shape], dict[str, Any]]
"""From a chunk's operands and its result's shape, to the arguments that hold such sizes."""
Lowering: TypeAlias = Callable[["LinearCall"], Linear | Sequence[Linear | None]]


@dataclass(frozen=True)
class LinearCall(Call[Operand, Spec]):
    builder: ProgramBuilder

    @property
    def x(self) -> Linear:
        """The first operand that depends on the cotangent."""
        return next(x for x in self.inputs if isinstance(x, Linear))

    def axis(self, name: str = "dim", rank: int | None = None) -> int:
        """The argument `name`, counted from the front of `x`, or of an array of that `rank`."""
        return self[name] % max(1, len(self.x.shape) if rank is None else rank)

    def native(self, resize: Resize | None = None, **traits: Any) -> list[Linear]:
        """Leave the operation to the framework. `traits` are those of a `Native` step."""
        op = self.op

        def function(arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
            return op(*arrays, **resize(arrays, shapes[0])) if resize else op(*arrays)

        defaults: dict[str, Any] = {"axes": self.axes}
        if self.facts.moves:
            defaults["reach"] = Moves()
        if self.facts.multiply_adds is not None:
            defaults["work"] = self.flops / max(1, prod(self.x.shape) + prod(self.shape))
        return self.builder.native(function, self.inputs, self.outputs, **defaults | traits)


def lower_call(call: LinearCall, lowering: Lowering | None = None) -> Sequence[Linear | None]:
    """Spell an operation as linear steps, or raise `NotLinearError`.

    One that has a lowering but no `linear_in`, such as a loop, has to show its own linearity.
    """
    facts = call.facts
    lowering = lowering or facts.lowering
    if facts.linear_in or lowering is None:
        parts = call.op.linear_parts(len(call.inputs))
        require_linear(call.inputs, [part.inputs for part in parts if not part.has_offset])
        if not is_inexact(call.outputs[0].dtype):
            raise NotLinearError
    if lowering is None or (facts.real_only and not call.is_real):
        return call.native()
    results = lowering(call)
    return [results] if isinstance(results, Linear) else results


def identity(call: LinearCall) -> Linear:
    return call.x


def negate(call: LinearCall) -> Linear:
    return call.builder.times(call.x, -1)


def weighted_sum(call: LinearCall, terms: Sequence[tuple[Any, float]]) -> Linear:
    """Of operands and their factors. Those that are not `Linear` have been shown to be zero."""
    builder = call.builder
    varying = ((x, factor) for x, factor in terms if isinstance(x, Linear))
    return builder.add(
        *(builder.times(builder.broadcast(x, call.shape), factor) for x, factor in varying)
    )
