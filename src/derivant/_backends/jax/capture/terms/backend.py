"""JAX, for `simplify` and `derivative`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.jax.capture.terms.lift import lift
from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.typed_axes import type_of
from derivant._backends.jax.core.values import ARRAYS, NEEDS_VALUES
from derivant._backends.staging import Flat, Guard, StagingBackend, UntraceableError, unguarded
from derivant._ir.specs import Array, Spec, is_complex, is_inexact
from derivant._ir.terms import Expression, Term
from derivant._util.source import raised_at


def _operation(term: Term, *xs: Any) -> Any:
    op, (shape, dtype), attr = term.op, term.spec, term.attr
    match op:
        case "number":
            return np.asarray(attr).astype(jnp.dtype(dtype))[()]
        case "call":
            return attr.run(*xs)
        case "pick":
            return xs[0][attr]
        case "label":
            return xs[0]
        case "stop":
            return lax.stop_gradient(xs[0])
        case "power":
            return lax.integer_pow(xs[0], attr)
        case "reshape":
            return lax.reshape(xs[0], shape)
        case "transpose":
            return lax.transpose(xs[0], attr)
        case "broadcast":
            return lax.broadcast_in_dim(
                xs[0], shape, range(len(shape) - np.ndim(xs[0]), len(shape))
            )
        case "where" if any(type_of(jax.typeof(x)) for x in xs):
            return jnp.where(*xs)  # which makes their shardings agree
        case "where":
            which = xs[0] if not np.ndim(xs[0]) else jnp.broadcast_to(xs[0], shape)
            return lax.select(which, *(jnp.broadcast_to(x, shape) for x in xs[1:]))
        case "saturate":
            return lax.clamp(jnp.finfo(dtype).min, xs[0], jnp.finfo(dtype).max)
    rank = len(shape)
    xs = tuple(x if np.ndim(x) in (0, rank) else lax.broadcast_to_rank(x, rank) for x in xs)
    return getattr(lax, op)(*xs)


def _run(expression: Expression, constants: Sequence[Array], *arrays: Array) -> list[Array]:
    values: dict[Term, Any] = dict(zip(expression.inputs, arrays, strict=True))
    given = iter(constants)
    for term in expression.terms:
        if term.op == "constant":
            values[term] = next(given)
        elif term.op != "input":
            values[term] = _operation(term, *map(values.__getitem__, term.args))
    return [jnp.asarray(values[term]) for term in expression.outputs]


def _constants(expression: Expression) -> list[Array]:
    constants = [term.attr for term in expression.terms if term.op == "constant"]
    with jax.ensure_compile_time_eval():
        return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in constants]


def _mapped(expression: Expression, count: int, constants: Any, *arrays: Array) -> list[Array]:
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays[:count]))
    run = partial(_run, expression, constants)
    if not shape:
        return run(*arrays)
    axes = [0 if i < count and x.ndim else None for i, x in enumerate(map(jnp.asarray, arrays))]
    flat = [
        x if axis is None else jnp.broadcast_to(x, shape).reshape(prod(shape))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return [y.reshape(*shape, *y.shape[1:]) for y in jax.vmap(run, axes)(*flat)]


class _JaxStaging:
    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, ARRAYS)

    def signature(self, arrays: Sequence[Array], *, shapes: bool = True) -> Hashable:
        avals = [jax.typeof(x) for x in arrays]
        return *(
            (a.shape if shapes else (), a.dtype, a.weak_type) for a in avals
        ), jax.enable_x64.value

    def trace(
        self,
        function: Flat,
        arrays: Sequence[Array],
        call: str,
        reachable: Mapping[str, Any],
        *,
        smooth: bool = False,
    ) -> Expression:
        selftest.JAXPRS.require(call)
        try:
            closed = jax.make_jaxpr(lambda *xs: list(function(*xs)))(*arrays)
        except NEEDS_VALUES as error:
            raise UntraceableError.because(call, "Python reads a value", raised_at(error)) from None
        expression = lift(closed, smooth=smooth)
        if any(internals.is_tracer(t.attr) for t in expression.terms if t.op == "constant"):
            return replace(expression, is_current=lambda: False)
        return expression

    def guard(self, *_: Any, **__: Any) -> Guard:
        """JAX raises by itself where it lacks a derivative."""
        return unguarded

    def runner(self, expression: Expression, like: Sequence[Array]) -> Flat:
        return partial(_run, expression, _constants(expression))

    def compiled(self, expression: Expression, like: Sequence[Array], *, native: bool) -> Flat:
        def simplified(constants: Sequence[Array], *arrays: Array) -> list[Array]:
            return _run(expression, constants, *arrays)

        return partial(jax.jit(simplified), _constants(expression))

    def evaluate(self, expression: Expression, like: Sequence[Array]) -> Sequence[Array]:
        with internals.eagerly():
            return self.compiled(expression, like, native=False)()

    def example(self, spec: Spec, like: Sequence[Array]) -> Array:
        if spec.dtype.startswith("key<"):
            return jax.ShapeDtypeStruct(spec.shape, jax.eval_shape(jax.random.key, 0).dtype)
        return jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype))

    def push(
        self, function: Flat, arrays: Sequence[Array], tangents: Mapping[int, Array]
    ) -> Sequence[Array]:
        def moved(given: dict[int, Array]) -> list[Array]:
            return list(function(*(given.get(i, x) for i, x in enumerate(arrays))))

        results, slopes = jax.jvp(moved, [{i: arrays[i] for i in tangents}], [dict(tangents)])
        pairs = zip(results, slopes, strict=True)
        return [*results, *(t if is_inexact(str(y.dtype)) else y for y, t in pairs)]

    def derivative(self, function: Flat, arrays: Sequence[Array], position: int) -> Sequence[Array]:
        def parts(x: Array) -> list[list[Array]]:
            results = function(*arrays[:position], x, *arrays[position + 1 :])
            return [[y.real, y.imag] if is_complex(str(y.dtype)) else [y] for y in results]

        x = arrays[position]
        try:
            values, pull = jax.vjp(parts, x)
            leaves, tree = CORE.flatten(values)
            single = len(leaves) == 1 and not leaves[0].shape
            if single:
                derivatives = tree.unflatten(pull(tree.unflatten([jnp.ones_like(leaves[0])])))
            else:
                derivatives = jax.jacrev(parts)(x)
        except ValueError as error:
            if "while_loop" not in str(error):
                raise
            values, derivatives = jax.jvp(parts, [x], [jnp.ones_like(x)])
        derivatives = jax.tree.map(lambda slope, y: slope.astype(y.dtype), derivatives, values)
        return [lax.complex(*part) if len(part) == 2 else part[0] for part in derivatives]

    def points(self, given: Sequence[Any]) -> list[Array]:
        return [
            x if isinstance(x, jax.Array) else jnp.asarray(float(x) if type(x) is int else x)
            for x in given
        ]

    def first(self, array: Array) -> Array:
        aval = jax.typeof(array)
        return jax.ShapeDtypeStruct((), aval.dtype, weak_type=aval.weak_type)

    def pointwise(
        self, expression: Expression, like: Sequence[Array], count: int, call: str, *, native: bool
    ) -> Flat:
        def derivative(constants: Sequence[Array], *arrays: Array) -> list[Array]:
            return _mapped(expression, count, constants, *arrays)

        return partial(jax.jit(derivative), _constants(expression))


BACKEND: StagingBackend = _JaxStaging()
