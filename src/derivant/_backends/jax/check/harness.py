"""Running a program for the checker: traced once, compiled, and in float64 if asked."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax

from derivant._backends.check import FlatFunction
from derivant._backends.jax.check.widen import evaluate_wide, narrowings, widened
from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import evaluate
from derivant._backends.numpy_check import PureHarness
from derivant._ir.specs import Array, Spec, wide_dtype

_TRACE_WIDE, _TRACE_AS_WRITTEN = 1, 2
"""The first keeps constants exact. The second serves code that insists on its own dtypes."""


class JaxHarness(PureHarness):
    widenings = 2

    def survey(self, function: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        jaxpr = _trace(function, inputs)
        if jaxpr is None:
            with _quiet():
                return function(inputs)
        self.dtypes, self.connected = set(narrowings(jaxpr)), _is_connected(jaxpr)
        # The caller compares the shapes of two surveys, and computes values when it needs them.
        return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.out_avals]

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int, compiled: bool
    ) -> FlatFunction:
        traced_wide = widening == _TRACE_WIDE
        jaxpr = None
        if widening or compiled:
            with _x64_if(traced_wide):
                like = [
                    jax.ShapeDtypeStruct(shape, wide_dtype(dtype) if traced_wide else dtype)
                    for shape, dtype in specs
                ]
                jaxpr = _trace(program, like)
        if jaxpr is None and widening == _TRACE_AS_WRITTEN:
            raise NotImplementedError("f needs concrete values, so it cannot be widened")
        body, consts = (None, ()) if jaxpr is None else internals.opened(jaxpr)

        def replay(consts: Sequence[Array], arrays: Sequence[Array]) -> Sequence[Array]:
            if widening:
                return list(map(widened, evaluate_wide(body, consts, arrays)))
            return evaluate(body, consts, arrays, internals.bind_equation)

        # Constants are passed in, since XLA is slow to compile large ones.
        step = jax.jit(replay) if compiled else replay

        def run(arrays: Sequence[Array]) -> Sequence[Array]:
            with _x64_if(bool(widening)), _quiet():
                if body is None:
                    return jax.block_until_ready(program([x.copy() for x in arrays]))
                return jax.block_until_ready(step(list(consts), list(arrays)))

        return run


def _x64_if(wanted: bool) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if wanted else nullcontext()


def _is_connected(closed: Any) -> bool:
    """Runs the jaxpr with `True` in place of each value that depends on an input."""

    def step(eqn: Any, operands: Sequence[Any]) -> list[bool]:
        depends = eqn.primitive.name != "stop_gradient" and any(x is True for x in operands)
        return [depends] * len(eqn.outvars)

    body, consts = internals.opened(closed)
    return any(y is True for y in evaluate(body, consts, [True] * len(body.invars), step))


@contextmanager
def _quiet() -> Iterator[None]:
    """The checker finds NaN itself, and meets harmless ones outside the domain."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def _trace(program: FlatFunction, like: Sequence[Any]) -> Any | None:
    try:
        # A new function each time, because make_jaxpr caches on the function's identity.
        return jax.make_jaxpr(lambda *arrays: list(program(arrays)))(*like)
    except Exception:  # the user's code, which may refuse a tracer in any way
        return None  # the eager run raises it again, unless tracing was the cause
