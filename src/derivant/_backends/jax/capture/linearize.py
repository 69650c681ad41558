"""Running a JAX function once, and recording its derivative."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.arrays import arrays_for
from derivant._backends.jax.core.jaxprs import TRACED, equations, evaluate, open_up
from derivant._backends.jax.core.values import NEEDS_VALUES
from derivant._backends.jax.ops.bounds import with_exact_transposes
from derivant._backends.jax.ops.record import derivative_in, record
from derivant._backends.operators import Linearization, Traced
from derivant._ir.derivative import Derivative, Reason, extract_derivative
from derivant._ir.graph import Mark
from derivant._ir.specs import Array
from derivant._util.errors import BadStateError
from derivant._util.source import raised_at


class _JaxLinearization(Linearization):
    @contextmanager
    def session(
        self, call: str, vector: Sequence[Array] = ()
    ) -> Iterator[Callable[[Array], Array]]:
        """Names a backward pass that runs on the host, when a transform round our call meets it."""
        fix = "write that rule in JAX operations, or give it a derivative rule of its own."
        try:
            yield lambda result: result
        except NEEDS_VALUES as error:
            if self.graph is not None:
                raise
            problem = (
                f"the backward pass of f cannot be differentiated at {raised_at(error)}, or "
                "traced in any way, because it needs concrete values"
            )
            raise BadStateError._at(call, problem, fix) from error
        except ValueError as error:
            nodes = self.graph.nodes if self.graph else ()
            callback = next((node for node in nodes if Mark.ESCAPES in node.marks), None)
            if callback is None or "do not support JVP" not in str(error):
                raise
            problem = f"the backward pass of f cannot be differentiated at {callback.describe()}"
            raise BadStateError._at(call, problem, fix) from error


def linearize(
    function: Traced, inputs: Sequence[Array], call: str, *, verbatim: bool = False
) -> Linearization:
    """A `verbatim` recording keeps JAX's own derivatives, even those that are no transposes."""
    xp, arrays_only = arrays_for(inputs), ArraysOnly(function)
    outputs, push, arrays = jax.linearize(arrays_only, list(inputs), has_aux=True)
    aux = arrays_only.restored(arrays)
    transposed = jax.linear_transpose(push, list(inputs))

    def pull(cotangents: Sequence[Array]) -> Sequence[Array]:
        return transposed(list(cotangents))[0]

    try:
        derivative, slots, computed = _derivative(pull, outputs, verbatim)
        return _JaxLinearization(xp, outputs, aux, derivative, slots, extra_bytes=computed)
    except NEEDS_VALUES:

        def rows(stacked: Sequence[Array]) -> Sequence[Array]:
            gradients = [pull(cotangents) for cotangents in zip(*stacked, strict=True)]
            return [jnp.stack(parts) for parts in zip(*gradients, strict=True)]

        reason = Reason("a custom backward needs concrete values, so it cannot be recorded")
        return _JaxLinearization(xp, outputs, aux, None, (), obstacle=reason, pull=rows)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
    derivative, slots, computed = _derivative(partial(_with_custom_rules, push), inputs, verbatim)
    return _JaxLinearization(
        xp, outputs, aux, derivative, slots, linear=True, forward=True, extra_bytes=computed
    )


def _with_custom_rules(push: Callable[..., Any], tangents: Sequence[Array]) -> Sequence[Array]:
    """A `custom_vjp` has no forward mode, but the transpose of its backward pass is one."""

    def run(jaxpr: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        return evaluate(*internals.opened(jaxpr), inputs, step)

    def step(eqn: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        if (count := internals.residual_count(eqn)) is not None:
            fixed, moving = list(inputs[:count]), list(inputs[count:])
            pull = jax.linear_transpose(lambda ts: internals.bind_equation(eqn, fixed + ts), moving)
            like = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
            return jax.linear_transpose(pull, like)((moving,))[0]
        custom = any(internals.residual_count(inner) is not None for inner in equations(eqn))
        opened = open_up(eqn.primitive.name, eqn.params, inputs, run, TRACED) if custom else None
        return internals.bind_equation(eqn, inputs) if opened is None else opened

    jaxpr = jax.make_jaxpr(lambda *ts: push(list(ts)))(*tangents)
    inner = (each for eqn in internals.opened(jaxpr)[0].eqns for each in equations(eqn))
    custom = any(internals.residual_count(eqn) is not None for eqn in inner)
    return run(jaxpr, tangents) if custom else push(list(tangents))


class ArraysOnly:
    """A function whose auxiliary result may hold anything, in a form that JAX can transform."""

    def __init__(self, function: Traced) -> None:
        self._function = function
        self._tree: Any = None

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[int, Array]]:
        outputs, aux = self._function(inputs)
        leaves, self._tree = jax.tree.flatten(aux)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        self._others = [None if i in arrays else leaf for i, leaf in enumerate(leaves)]
        return list(outputs), arrays

    def restored(self, arrays: dict[int, Array]) -> Any:
        return self._tree.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(self._others))


def _derivative(
    linear: Callable[[Sequence[Array]], Sequence[Array]], like: Sequence[Array], verbatim: bool
) -> tuple[Derivative, list[Array], int]:
    """Also gives the bytes of the slots that are no residuals, as those of a checkpoint are not."""
    # A new function each time, because make_jaxpr caches on the function's identity.
    jaxpr = jax.make_jaxpr(lambda *seeds: linear(list(seeds)))(*like)
    graph, arrays = record(jaxpr if verbatim else with_exact_transposes(jaxpr))
    made = {v for node in graph.nodes if not node.op.facts.moves for v in node.outputs}
    computed = made.intersection(extract_derivative(graph)[1])
    return *derivative_in(graph, arrays), sum(graph.specs[value].nbytes for value in computed)
