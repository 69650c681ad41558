"""What has to hold, of the values, for the forward Laplacian to equal nested reverse mode."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import CONTROL_FLOW, equations
from derivant._backends.jax.ops import bounds
from derivant._backends.jax.ops.primitive import Primitive
from derivant._backends.operators import Linearization
from derivant._ir.derivative import Derivative
from derivant._ir.graph import Node
from derivant._ir.specs import Array, epsilon
from derivant._linear.jets.expansion import primal_values


@dataclass(frozen=True, eq=False)
class _Strict(Primitive):
    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        return bounds.bind_strictly(self.primitive, self.params, inputs)


def _forward_graph(forward: Linearization) -> Derivative:
    assert forward.derivative is not None
    return forward.derivative


def _stays_in_bounds(forward: Linearization, node: Node, op: Primitive) -> bool:
    """Whether its indices are known now, and are in bounds."""
    derivative = _forward_graph(forward)
    graph, indices = derivative.graph, node.inputs[1]
    if indices not in derivative.slots:
        return indices in graph.zeros
    known = forward.arrays.known(forward.slots[derivative.slots.index(indices)])
    shapes = [graph.specs[value].shape for value in node.inputs]
    return known is not None and bool(bounds.in_bounds(op.name, op.params, shapes, known))


def _inner_equations(op: Primitive) -> list[Any]:
    """Those of a loop or a branch."""
    bodies = internals.bodies(op.params) if op.name in CONTROL_FLOW else []
    return [inner for body in bodies for eqn in body.eqns for inner in equations(eqn)]


def _needs_bounds(eqn: Any) -> bool:
    name = eqn.primitive.name
    return bounds.is_indexing(name) and bounds.needs_bounds(
        name, eqn.params, eqn.invars[0].aval.dtype
    )


def unchecked_indexing(forward: Linearization, trusted: Collection[Any]) -> list[Node]:
    """The nodes that need indices in bounds and may not have them, but for `trusted` operations."""
    graph, nodes = _forward_graph(forward).graph, []
    for node in graph.nodes:
        op = node.op
        if not isinstance(op, Primitive) or op in trusted:
            continue
        if bounds.needs_bounds(op.name, op.params, graph.specs[node.inputs[0]].dtype):
            if not _stays_in_bounds(forward, node, op):
                nodes.append(node)
        elif any(map(_needs_bounds, _inner_equations(op))):
            nodes.append(node)
    return nodes


def may_read_nan(forward: Linearization) -> bool:
    """Whether a gather may fill in NaN, which reverse mode drops with the index."""
    return any(
        (bounds.fills_with_nan(op.name, op.params) and not _stays_in_bounds(forward, node, op))
        or any(bounds.fills_with_nan(e.primitive.name, e.params) for e in _inner_equations(op))
        for node in _forward_graph(forward).graph.nodes
        if isinstance(op := node.op, Primitive)
    )


def ignores_out_of_bounds(
    forward: Linearization, unchecked: Sequence[Node], inputs: Sequence[Array]
) -> Array:
    """Whether f(x) stays as it is when these nodes give NaN out of bounds.

    It does for a padded list of neighbours whose padding is masked by `where`.
    """
    derivative = _forward_graph(forward)
    graph = derivative.graph
    strict = {node.op: _Strict(**vars(node.op)) for node in unchecked}
    nodes = [node._replace(op=strict.get(node.op, node.op)) for node in graph.nodes]
    wanted = [value for value in graph.outputs if value is not None]
    given = [lax.stop_gradient(x) for x in (*forward.slots, *inputs)]
    plain, tested = (
        primal_values(forward.arrays, version, wanted, given)
        for version in (derivative, replace(derivative, graph=replace(graph, nodes=nodes)))
    )
    # A comparison could swallow a NaN, so it is not enough that the result is finite.
    agree = [
        jnp.allclose(a, b, rtol=epsilon(str(a.dtype)) ** 0.5, atol=0)
        for a, b in zip(plain, tested, strict=True)
    ]
    return jnp.all(jnp.array(agree))
