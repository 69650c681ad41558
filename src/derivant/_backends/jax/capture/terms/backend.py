"""JAX, for `simplify` and `derivative`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from derivant._backends.jax.capture.terms.lift import lift
from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.state import pin_frozen_arrays, static_parts
from derivant._backends.jax.core.trees import flatten_in_order
from derivant._backends.jax.core.typed_axes import alike, type_of
from derivant._backends.jax.core.values import ARRAYS, NEEDS_VALUES
from derivant._backends.jax.ops.primitive import Primitive
from derivant._backends.staging import (
    Flat,
    Guard,
    Orders,
    StagingBackend,
    TraceOptions,
    UntraceableError,
    unguarded,
)
from derivant._ir.specs import Array, Spec, is_complex, is_inexact
from derivant._ir.terms import Expression, Term
from derivant._util.source import raised_at

_KIND, _SHAPE = attrgetter("dtype", "weak_type"), attrgetter("shape")


def _operation(term: Term, *xs: Any) -> Any:
    op, (shape, dtype), attr = term.op, term.spec, term.attr
    match op:
        case "number":
            return np.asarray(attr).astype(jnp.dtype(dtype))[()]
        case "call":
            # Inside `shard_map`, a jet's constant seeds meet operands that vary.
            return attr.run(*(alike(xs) if attr.linear or attr.facts.elementwise else xs))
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


def _mapped(run: Flat, count: int, *arrays: Array) -> list[Array]:
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays[:count]))
    if not shape:
        return list(run(*arrays))
    axes = [0 if i < count and x.ndim else None for i, x in enumerate(arrays)]
    flat = [
        x if axis is None else jnp.broadcast_to(x, shape).reshape(prod(shape))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return [y.reshape((*shape, *y.shape[1:])) for y in jax.vmap(run, axes)(*flat)]


def _jitted(function: Callable[..., list[Array]], expression: Expression, count: int = 0) -> Flat:
    """`function` takes the constants and the inputs. Unused ones may be on other devices."""
    run, used = partial(jax.jit(function), _constants(expression)), set(expression.terms)
    wanted = [i < count or term in used for i, term in enumerate(expression.inputs)]
    if all(wanted) or not any(wanted):
        return run
    return lambda *arrays: run(*[x if w else None for x, w in zip(arrays, wanted, strict=True)])


def _is_worth_keeping(primitive: Any, *_: Any, **params: Any) -> bool:
    facts = Primitive(primitive, params).facts
    return not (facts.elementwise or facts.moves)


class _JaxStaging:
    mode_names: frozenset[str] = frozenset()
    flatten = staticmethod(flatten_in_order)

    def static_parts(self, tree: Any) -> list[Any]:
        return static_parts(tree.structure)

    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, ARRAYS)

    def signature(
        self, arrays: Sequence[Array], points: int, state: Sequence[Array]
    ) -> tuple[Hashable, Hashable]:
        avals = list(map(jax.typeof, (*arrays, *state)))
        kinds = *map(_KIND, avals), jax.enable_x64.value, jax.default_matmul_precision.value
        return kinds, tuple(map(_SHAPE, avals[points:]))

    def modes(self, arrays: Sequence[Array]) -> Hashable:
        return None

    def in_transform(self) -> bool:
        """A tracer can be a constant of a jaxpr, so it needs no stand-in."""
        return False

    def is_tracing(self) -> bool:
        return False

    def anchors(self, arrays: Sequence[Array]) -> list[Array]:
        return list(arrays)

    def note_operators(self, *_: Any) -> None:
        """A jaxpr has no place for it."""

    def size_study(self) -> None:
        return None

    def trace(
        self, function: Flat, arrays: Sequence[Array], call: str, options: TraceOptions
    ) -> Expression:
        selftest.JAXPRS.require(call)
        try:
            closed = jax.make_jaxpr(lambda *xs: list(function(*xs)))(*arrays)
        except NEEDS_VALUES as error:
            raise UntraceableError.because(call, "Python reads a value", raised_at(error)) from None
        expression = lift(closed, smooth=options.smooth)
        if (watch := options.watch) is not None:
            pin_frozen_arrays(watch, closed)
            hidden = [x.attr for x in expression.constants if not watch.has_reached(x.attr)]
            watch.holds_tracers |= any(map(internals.is_tracer, hidden))
        return expression

    def untraced(self, function: Flat, arrays: Sequence[Array], count: int, orders: Orders) -> Any:
        def derivative(inner: Flat, position: int, *xs: Array) -> Sequence[Array]:
            return self.derivative(inner, xs, position)

        for position, order in orders:
            for _ in range(order):
                function = partial(derivative, function, position)
        return _mapped(function, count, *arrays)

    def scalar(self, value: Any, spec: Spec, like: Sequence[Array]) -> Array:
        return np.asarray(value).astype(jnp.dtype(spec.dtype))

    def guard(self, *_: Any, **__: Any) -> Guard:
        """JAX raises by itself where it lacks a derivative."""
        return unguarded

    def runner(self, expression: Expression, like: Sequence[Array]) -> Flat:
        return partial(_run, expression, _constants(expression))

    def compiled(self, expression: Expression, like: Sequence[Array], *, native: bool) -> Flat:
        def simplified(constants: Sequence[Array], *arrays: Array) -> list[Array]:
            return _run(expression, constants, *arrays)

        return _jitted(simplified, expression)

    def thrifty(self, function: Flat) -> Flat:
        """XLA fuses what is repeated into its readers, which halves the memory that a jet moves."""
        return jax.checkpoint(function, policy=_is_worth_keeping)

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
                flat, unravel = ravel_pytree(values)
                rows = jax.vmap(lambda unit: pull(unravel(unit))[0])(
                    jnp.eye(len(flat), dtype=flat.dtype)
                )
                derivatives = unravel(rows.astype(flat.dtype))
        except ValueError as error:
            if "while_loop" not in str(error):
                raise
            values, derivatives = jax.jvp(parts, [x], [jnp.ones_like(x)])
        derivatives = jax.tree.map(lambda slope, y: slope.astype(y.dtype), derivatives, values)
        return [lax.complex(*part) if len(part) == 2 else part[0] for part in derivatives]

    def gradients(
        self, function: Flat, arrays: Sequence[Array], variables: int, kept: int
    ) -> tuple[Sequence[Array], Sequence[Sequence[Array]]]:
        def total(position: int, point: Sequence[Array]) -> Array:
            return function(*point, *arrays[variables:])[position].sum()

        results, point = function(*arrays), list(arrays[:variables])
        positions = range(kept, len(results))
        return results[:kept], [jax.grad(partial(total, i))(point) for i in positions]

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
            return _mapped(partial(_run, expression, constants), count, *arrays)

        return _jitted(derivative, expression, count)


BACKEND: StagingBackend = _JaxStaging()
