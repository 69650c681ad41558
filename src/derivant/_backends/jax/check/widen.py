"""Running a jaxpr in float64, whatever dtypes it was traced with."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import TRACED, evaluate, open_up
from derivant._ir.specs import Array, epsilon, is_inexact, wide_dtype

_DTYPE_PARAMETERS = ("new_dtype", "preferred_element_type", "dtype")
_AS_WRITTEN = ("bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "ffi_call")
"""Primitives that have to run in the dtypes that they were traced with."""


def widened(array: Array) -> Array:
    dtype = str(jax.typeof(array).dtype)
    if not is_inexact(dtype):
        return array
    return jax.lax.convert_element_type(array, wide_dtype(dtype))


def evaluate_wide(jaxpr: Any, consts: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    return evaluate(jaxpr, consts, inputs, _step)


def _run(closed: Any, inputs: Sequence[Array]) -> Sequence[Array]:
    return list(map(widened, evaluate_wide(*internals.opened(closed), inputs)))


def _step(eqn: Any, operands: Sequence[Array]) -> Sequence[Array]:
    name, params = eqn.primitive.name, dict(eqn.params)
    operands = list(map(widened, operands))
    if name in internals.CUSTOM:
        # Derivatives are taken before widening, so the custom rule is no longer needed.
        return _run(params["call_jaxpr"], operands)
    if (results := open_up(name, params, operands, _run, TRACED)) is not None:
        return results
    if name == "reduce_precision":
        return operands
    if name == "convert_element_type" and is_inexact(str(params["new_dtype"])):
        params["weak_type"] = False
    if name in _AS_WRITTEN or (internals.bodies(params) and not name.startswith("scatter")):
        if name == "custom_linear_solve":
            return internals.solve_linear(params, operands, _run)
        pairs = zip(operands, eqn.invars, strict=True)
        return internals.bind_equation(eqn, [_narrowed(x, var.aval.dtype) for x, var in pairs])
    for key in _DTYPE_PARAMETERS:
        if params.get(key) is not None and is_inexact(str(params[key])):
            params[key] = np.dtype(wide_dtype(str(params[key])))
    if name.startswith("scatter"):
        params = internals.retyped_scatter(params, operands[0].dtype)
    return internals.bind(eqn.primitive, params, operands)


def _narrowed(array: Array, dtype: Any) -> Array:
    return jax.lax.convert_element_type(array, dtype) if is_inexact(str(dtype)) else array


def narrowings(closed: Any) -> Iterator[str]:
    """The dtypes to which a jaxpr rounds values that depend on its inputs."""
    jaxpr = internals.opened(closed)[0]
    varying = {var for var in jaxpr.invars if is_inexact(str(getattr(var.aval, "dtype", "")))}
    for eqn in jaxpr.eqns:
        used = [var for var in eqn.invars if not internals.is_literal(var) and var in varying]
        if not used:
            continue
        for body in internals.bodies(eqn.params):
            yield from narrowings(body)
        for var in eqn.outvars:
            dtype = str(getattr(var.aval, "dtype", ""))
            if is_inexact(dtype):
                varying.add(var)
                source = used[0].aval
                if not source.weak_type and epsilon(dtype) > epsilon(str(source.dtype)):
                    yield dtype
