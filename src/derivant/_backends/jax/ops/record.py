"""The recorder: any jaxpr, of a forward pass, a backward pass or both, as a `Graph`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import jax
import numpy as np

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import walk
from derivant._backends.jax.core.typed_axes import Types, untyped
from derivant._backends.jax.core.values import spec_of
from derivant._backends.jax.ops.primitive import Primitive
from derivant._ir.derivative import Derivative, derivative_of
from derivant._ir.graph import Graph, Mark, Node
from derivant._ir.operations import FIRST
from derivant._ir.specs import Array, Spec
from derivant._linear.rules import identity
from derivant._util.source import Line

_MARKS = {
    "custom_jvp_call": Mark.CUSTOM_RULE,
    "custom_vjp_call": Mark.CUSTOM_RULE,
    "stop_gradient": Mark.STOPS_GRADIENT,
    "pure_callback": Mark.ESCAPES,
    "io_callback": Mark.ESCAPES,
}


@dataclass(frozen=True, eq=False)
class _EquationSite:
    eqns: tuple[Any, ...]
    """The calls that enclose an equation, outermost first, and then the equation."""
    rule: str = ""

    @property
    def line(self) -> Line | None:
        line = internals.users_line(self.eqns[0])
        for call, inner in zip(self.eqns, self.eqns[1:], strict=False):
            if internals.is_frameworks_function(body := internals.called(call)):
                break
            line = internals.users_line(inner, body) or line
        return line

    @property
    def scope(self) -> str:
        names = (name for eqn in self.eqns for name in internals.scopes(eqn))
        return "/".join(name for name, _ in groupby(names))

    @property
    def layer(self) -> str:
        return self.scope.rpartition("/")[2]


@dataclass
class JaxprRecorder:
    specs: list[Spec] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    zeros: set[int] = field(default_factory=set)
    arrays: dict[int, Array] = field(default_factory=dict)

    def value(self, var: Any) -> int:
        self.specs.append(spec_of(var.aval))
        return len(self.specs) - 1

    def _given(self, var: Any, array: Array) -> int:
        value = self.value(var)
        if internals.is_literal(var) and var.aval.shape == ():
            array = np.asarray(array, var.aval.dtype)
            if self.specs[value].dtype == "float0" or array == 0:
                self.zeros.add(value)
        self.arrays[value] = array
        return value

    def inline(self, closed: Any, inputs: Sequence[int], calls: tuple[Any, ...]) -> list[int]:
        def step(eqn: Any, operands: list[int]) -> list[int]:
            if (body := internals.called(eqn)) is None:
                return self.node(eqn, tuple(operands), (*calls, eqn))
            return self.inline(body, operands, (*calls, eqn))

        return walk(closed, inputs, step, self._given)

    def node(self, eqn: Any, inputs: tuple[int, ...], path: tuple[Any, ...]) -> list[int]:
        name = eqn.primitive.name
        outputs = list(map(self.value, eqn.outvars))
        marks = _MARKS.get(name, Mark.NONE)
        marks |= Mark.EFFECT if eqn.effects else Mark.NONE
        varies = tuple(internals.varying_axes(var.aval) for var in eqn.invars)
        op = Primitive(eqn.primitive, eqn.params, Types.of(eqn), varies if any(varies) else ())
        self.nodes.append(Node(op, inputs, tuple(outputs), _EquationSite(path), marks))
        if _keeps_zeros(op) and inputs[0] in self.zeros:
            self.zeros.update(outputs)
        return outputs


def _keeps_zeros(op: Primitive) -> bool:
    """Whether it only converts or rearranges its one operand."""
    facts = op.facts
    rearranges = facts.moves and facts.linear_in is FIRST and not facts.drops
    return rearranges or facts.lowering is identity


def record(jaxpr: Any, zero_inputs: Sequence[int] = ()) -> tuple[Graph, dict[int, Array]]:
    """The graph of a jaxpr, with plain calls inlined, and the arrays that it closes over."""
    recorder = JaxprRecorder()
    inputs = tuple(map(recorder.value, internals.opened(jaxpr)[0].invars))
    recorder.zeros.update(inputs[position] for position in zero_inputs)
    outputs = tuple(recorder.inline(jaxpr, inputs, ()))
    graph = Graph(recorder.specs, recorder.nodes, inputs, outputs, frozenset(recorder.zeros))
    return graph, recorder.arrays


def derivative_in(graph: Graph, arrays: dict[int, Array]) -> tuple[Derivative, list[Array]]:
    return derivative_of(graph, {value: _owned(untyped(x)) for value, x in arrays.items()})


def _owned(array: Array) -> Array:
    """NumPy's arrays can be written to later, and on the CPU a JAX array may lie in one."""
    if not isinstance(array, jax.Array):
        return np.array(array) if np.ndim(array) else array
    if internals.is_tracer(array) or not internals.is_eager() or not array.ndim:
        return array
    is_on_host = all(device.platform == "cpu" for device in array.devices())
    return (
        jax.device_put(array, may_alias=False)
        if is_on_host and array.is_fully_addressable
        else array
    )
