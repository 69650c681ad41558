"""A primitive with its parameters bound."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.convolution import channels_last
from derivant._backends.jax.core.keys import structure
from derivant._backends.jax.core.typed_axes import Types, varying
from derivant._backends.jax.core.values import spec_of
from derivant._backends.jax.ops.solvers import with_fixed_solvers
from derivant._backends.jax.ops.table import FACTS
from derivant._ir.operations import UNKNOWN, AnyCall, Call, Facts, Positional
from derivant._ir.specs import Array

_OPENED = Facts(drops=False)
"""Whatever such a function drops, the operations of its rule drop."""


@dataclass(frozen=True, eq=False)
class Primitive(Positional):
    primitive: Any
    params: dict[str, Any]
    types: Types | None = None
    varies: tuple[frozenset[Any], ...] = ()
    """Inside `shard_map`, the axes along which each operand varied."""
    opened: bool = False
    """For a function with a custom rule: whether the graph holds that rule too."""

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def facts(self) -> Facts:
        name = self.name
        if name == "custom_jvp_call" and internals.has_jaxs_rule(self.params):
            name = internals.rule_name(self.params)
        return FACTS.of(name, self) or (_OPENED if self.opened else UNKNOWN)

    def arguments(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        return self.params

    @property
    def key(self) -> Hashable:
        return (
            self.primitive,
            self.types,
            self.varies,
            structure(self.params, bodies_only=self.opened),
        )

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        if self.varies:
            inputs = tuple(map(varying, inputs, self.varies))
        if self.name == "custom_linear_solve":
            inputs = tuple(with_fixed_solvers(self.params, inputs))
        bind = internals.bind if self.types is None else self.types.bind
        if self.name == "conv_general_dilated" and not changes:
            return channels_last(self.params, inputs, bind)
        return bind(self.primitive, self.params | changes, inputs)


def call_of(eqn: Any) -> AnyCall:
    """An equation, with specs in the places of its variables."""
    inputs, outputs = ([spec_of(var.aval) for var in side] for side in (eqn.invars, eqn.outvars))
    return Call(Primitive(eqn.primitive, eqn.params), inputs, outputs)
