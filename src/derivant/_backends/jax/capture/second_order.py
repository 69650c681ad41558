"""Tracing a JAX function once, as a forward graph in which custom rules are opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from derivant._backends.jax.capture import conditions
from derivant._backends.jax.capture.linearize import ArraysOnly, linearize
from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.core.arrays import arrays_for
from derivant._backends.jax.core.jaxprs import CONTROL_FLOW, equations
from derivant._backends.jax.core.values import NEEDS_VALUES
from derivant._backends.jax.ops import solvers
from derivant._backends.jax.ops.primitive import Primitive
from derivant._backends.jax.ops.record import JaxprRecorder, derivative_in
from derivant._backends.operators import Linearization, Replay, Trace, Traced
from derivant._ir.graph import Graph, Mark, Node
from derivant._ir.operations import is_extreme
from derivant._ir.specs import Array, is_inexact
from derivant._linear.jets.expansion import RESULT, TANGENT
from derivant._util.source import raised_at

_RULE_DEPTH = 2
"""A rule that calls its own function is opened once more, for the slope of that call."""
_COLLECTIVES = ("pvary", "psum", "ppermute", "all_gather", "all_to_all", "reduce_scatter")


class _UnfaithfulError(Exception):
    """Forward mode, taken twice, might not give what reverse mode does."""


@dataclass
class _ForwardRecorder(JaxprRecorder):
    varying: set[int] = field(default_factory=set)
    depth: int = 0
    in_rules: dict[Any, bool] = field(default_factory=dict)
    """For each operation of an opened rule, whether JAX itself wrote that rule."""
    extreme: set[int] = field(default_factory=set)
    """Constants that are made of a literal such as -1e9, an infinity or NaN."""
    has_extreme_fill: bool = False

    def _given(self, var: Any, array: Array) -> int:
        value = super()._given(var, array)
        is_number = internals.is_literal(var) and is_inexact(self.specs[value].dtype)
        if is_number and not var.aval.shape and is_extreme(self.arrays[value]):
            self.extreme.add(value)
        return value

    def node(self, eqn: Any, inputs: tuple[int, ...], path: tuple[Any, ...]) -> list[int]:
        outputs = super().node(eqn, inputs, path)
        node, name = self.nodes[-1], eqn.primitive.name
        if name == "custom_jvp_call":
            assert isinstance(node.op, Primitive)
            self.nodes[-1] = node._replace(op=replace(node.op, opened=True))
        extreme = not self.extreme.isdisjoint(inputs)
        if self.varying.isdisjoint(inputs) or name == "stop_gradient":
            self.extreme.update(outputs if extreme else ())
            return outputs
        facts = node.op.facts
        if extreme and facts.linear_in and (facts.drops or facts.moves):
            self.has_extreme_fill = True
        if self.depth:
            rules = [call for call in path[:-1] if call.primitive.name == "custom_jvp_call"]
            self.in_rules[node.op] = internals.has_jaxs_rule(rules[-1].params)
        self.varying.update(value for value in outputs if is_inexact(self.specs[value].dtype))
        # A function of JAX's own for which we have a formula needs no rule.
        if name == "custom_jvp_call" and self.depth < _RULE_DEPTH and facts.expansion is None:
            return self._opened(eqn, inputs, outputs, path)
        if name.startswith(_COLLECTIVES):
            raise _UnfaithfulError(f"{node.describe()} spans devices")
        if name == "custom_linear_solve":
            if not solvers.is_lu(eqn.params):
                problem = f"forward and reverse mode may differ in the solver of {node.describe()}"
                raise _UnfaithfulError(problem)
        elif not self.depth and not all(map(_is_faithful, equations(eqn))):
            raise _UnfaithfulError(f"{node.describe()} has a custom rule or leaves JAX")
        return outputs

    def _opened(
        self, eqn: Any, inputs: tuple[int, ...], outputs: list[int], path: tuple[Any, ...]
    ) -> list[int]:
        node = self.nodes[-1]
        moving = [i for i, value in enumerate(inputs) if value in self.varying]
        rule = internals.rule_of(eqn, moving)
        if not self.depth and not (
            internals.has_jaxs_rule(eqn.params) or internals.repeats(rule, eqn)
        ):
            raise _UnfaithfulError(f"the rule of {node.describe()} computes its own value")
        # The value is the function's own. Its derivatives come from the rule alone.

        def marker(op: Any, var: Any, *operands: int) -> int:
            self.nodes.append(node._replace(op=op, inputs=operands, outputs=(self.value(var),)))
            self.varying.add(len(self.specs) - 1)
            return len(self.specs) - 1

        tangents = [marker(TANGENT, eqn.invars[i], inputs[i]) for i in moving]
        self.depth += 1
        slopes = self.inline(rule, [*inputs, *tangents], path)[len(outputs) :]
        self.depth -= 1
        return [
            marker(RESULT, var, y, slope) if y in self.varying else y
            for var, y, slope in zip(eqn.outvars, outputs, slopes, strict=True)
        ]


def _is_faithful(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name == "custom_jvp_call":
        return internals.has_jaxs_rule(eqn.params)
    if name == "custom_linear_solve":
        return solvers.is_lu(eqn.params)
    return not name.startswith(("custom_vjp", "custom_vmap", "pure_callback", "io_", "ffi_"))


@dataclass
class _NestedLinearizer:
    """Linearises. An inner backward pass is kept verbatim, so that JAX's own rules apply twice."""

    call: str
    is_running: bool = False

    def __call__(self, function: Traced, inputs: Sequence[Array]) -> Linearization:
        is_inner, self.is_running = self.is_running, True
        try:
            return linearize(function, inputs, self.call, verbatim=is_inner)
        finally:
            self.is_running = is_inner


def _condition(
    recorder: _ForwardRecorder,
    forward: Linearization,
    unchecked: Sequence[Node],
    inputs: Sequence[Array],
) -> Array | None:
    """See `Trace.condition`."""
    for node in unchecked:
        if node.op in recorder.in_rules:
            raise _UnfaithfulError(f"{node.describe()}, in a custom rule, may index out of bounds")
    if unchecked:
        condition = conditions.ignores_out_of_bounds(forward, unchecked, inputs)
        if not internals.is_tracer(condition) and not condition:
            raise _UnfaithfulError(
                f"f(x) depends on an index out of bounds, perhaps in {unchecked[0].describe()}, "
                "where JAX's forward and reverse modes differ"
            )
        return condition
    return np.True_ if recorder.has_extreme_fill or conditions.may_read_nan(forward) else None


def trace(function: Traced, inputs: Sequence[Array], call: str) -> Trace:
    linearized = _NestedLinearizer(call)
    selftest.JAXPRS.require(call)
    arrays = ArraysOnly(function)
    try:
        # A new function each time, because make_jaxpr caches on the function's identity.
        closed, like = jax.make_jaxpr(lambda *xs: arrays(xs), return_shape=True)(*inputs)
    except NEEDS_VALUES as error:
        line = raised_at(error)
        reason = "f needs concrete values" + (f" at {line}" if line else "")
        return Trace(lambda xs, closure: function(xs), linearized, obstacle=reason, ran=False)
    jaxpr, consts = internals.opened(closed)
    tree: Any = jax.tree.structure(like)

    def again(inputs: Sequence[Array], closure: Sequence[Array]) -> tuple[Sequence[Array], Any]:
        outputs, aux = tree.unflatten(internals.evaluate(jaxpr, closure, inputs))
        return outputs, arrays.restored(aux)

    def outputs_of(*given: Array) -> Sequence[Array]:
        return internals.evaluate(jaxpr, given[len(inputs) :], given[: len(inputs)])[: len(like[0])]

    replay, recorder = Replay(outputs_of, consts), _ForwardRecorder()
    sources = tuple(map(recorder.value, jaxpr.invars))
    recorder.varying.update(sources)
    try:
        results = tuple(recorder.inline(closed, sources, ())[: len(like[0])])
    except (_UnfaithfulError, *NEEDS_VALUES) as error:
        reason = str(error) if isinstance(error, _UnfaithfulError) else "a rule needs values"
        return Trace(lambda xs, closure: function(xs), linearized, obstacle=reason, replay=replay)
    outputs = tuple(value if value in recorder.varying else None for value in results)
    graph = Graph(recorder.specs, recorder.nodes, sources, outputs, frozenset(recorder.zeros))
    forward, slots = derivative_in(graph, recorder.arrays)
    linearization = Linearization(arrays_for(inputs), (), None, forward, slots, forward=True)
    trusted = {op for op, is_jaxs in recorder.in_rules.items() if is_jaxs}
    unchecked = conditions.unchecked_indexing(linearization, trusted)
    try:
        condition = _condition(recorder, linearization, unchecked, inputs)
    except _UnfaithfulError as error:
        return Trace(again, linearized, consts, obstacle=str(error), replay=replay)
    symmetric = not unchecked and not any(
        node.marks & (Mark.STOPS_GRADIENT | Mark.CUSTOM_RULE) or node.op.name in CONTROL_FLOW
        for node in forward.graph.nodes
    )
    return Trace(
        again,
        linearized,
        consts,
        linearization,
        symmetric=symmetric,
        condition=condition,
        replay=replay,
    )
