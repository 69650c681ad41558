"""Running a JAX function once, and recording its derivative."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from derivant._backends.jax import control_flow  # noqa: F401  (registers its rules)
from derivant._backends.jax.arrays import arrays_for
from derivant._backends.jax.record import annotated, record
from derivant._backends.protocol import Linearization
from derivant._graph.derivative import Derivative, Reason, extract_derivative
from derivant._graph.graph import Graph, needed
from derivant._graph.specs import Array

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def linearize(
    function: Callable[[Sequence[Array]], tuple[Sequence[Array], Any]],
    inputs: Sequence[Array],
    call: str,
) -> Linearization:
    xp = arrays_for(inputs)
    outputs, push, aux = _linearize(function, inputs)
    transposed = jax.linear_transpose(push, list(inputs))

    def pull(cotangents: Sequence[Array]) -> Sequence[Array]:
        return transposed(list(cotangents))[0]

    try:
        return Linearization(xp, outputs, aux, *_derivative(pull, outputs))
    except NEEDS_VALUES:

        def rows(stacked: Sequence[Array]) -> Sequence[Array]:
            gradients = [pull(cotangents) for cotangents in zip(*stacked, strict=True)]
            return [jnp.stack(parts) for parts in zip(*gradients, strict=True)]

        reason = Reason("a custom backward needs concrete values, so it cannot be recorded")
        return Linearization(xp, outputs, aux, None, (), obstacle=reason, pull=rows)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
    return Linearization(xp, outputs, aux, *_derivative(push, inputs), linear=True, forward=True)


def record_both(
    function: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array]
) -> Graph:
    def both(inputs: Sequence[Array], cotangents: Sequence[Array]) -> Any:
        outputs, pull = jax.vjp(lambda xs: list(function(xs)), inputs)
        return outputs, pull(cotangents)

    like = jax.eval_shape(lambda xs: list(function(xs)), list(inputs))
    return annotated(record(jax.make_jaxpr(both)(list(inputs), like))[0])


def _linearize(
    function: Callable[[Sequence[Array]], tuple[Sequence[Array], Any]], inputs: Sequence[Array]
) -> tuple[list[Array], Callable[..., Any], Any]:
    """`jax.linearize`, with an auxiliary result that may hold anything."""
    seen: list[Any] = []

    def arrays_only(leaves: Sequence[Array]) -> tuple[list[Array], dict[int, Array]]:
        outputs, aux = function(leaves)
        found, tree = jax.tree.flatten(aux)
        arrays = {i: leaf for i, leaf in enumerate(found) if isinstance(leaf, jax.Array)}
        seen[:] = [None if i in arrays else leaf for i, leaf in enumerate(found)], tree
        return list(outputs), arrays

    outputs, push, arrays = jax.linearize(arrays_only, list(inputs), has_aux=True)
    others, tree = seen
    return outputs, push, tree.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(others))


def _derivative(
    linear: Callable[[Sequence[Array]], Sequence[Array]], like: Sequence[Array]
) -> tuple[Derivative, list[Array]]:
    # A new function each time, because make_jaxpr caches on the function's identity.
    graph, known = record(jax.make_jaxpr(lambda *seeds: linear(list(seeds)))(*like))
    derivative, filled = extract_derivative(graph)
    nodes = [graph.nodes[position] for position in needed(graph.nodes, filled)]
    return derivative, replace(graph, nodes=nodes, outputs=tuple(filled)).run(known)
