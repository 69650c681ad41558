"""The transpose of a linear function, with the derivatives that the function has in its constants.

JAX takes the matrix of a symmetric solve for its own transpose, and so does the derivative of the
transposed solve. A learned matrix would get the transpose of the gradient that reverse mode gives.
Higher derivatives in that matrix agree along symmetric changes, the only ones that a solve defines.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.convolution import with_channels_last
from derivant._backends.jax.core.jaxprs import equations, evaluate
from derivant._backends.jax.core.keys import structure
from derivant._backends.jax.core.typed_axes import alike
from derivant._ir.specs import Array

LinearFunction = Callable[..., Sequence[Array]]


def is_symmetric_solve(eqn: Any) -> bool:
    """Whether it solves with a matrix that was declared symmetric, whatever that matrix holds."""
    if eqn.primitive.name != "custom_linear_solve":
        return False
    product, transposed = internals.solve_products(eqn.params)
    return structure(product) == structure(transposed)


def adjoint(
    function: LinearFunction, zeros: Sequence[Array], cotangents: Sequence[Array]
) -> Sequence[Array]:
    if jax.sharding.get_abstract_mesh().manual_axes:
        # The transpose of making a value vary would sum over the devices.
        zeros = alike(zeros, *cotangents, *function(*zeros))
    outputs, pull = jax.vjp(lambda *args: list(function(*args)), *zeros)
    cotangents = [alike([u], y)[0] for u, y in zip(cotangents, outputs, strict=True)]
    transposed = jax.make_jaxpr(lambda *us: pull(list(us)))(*cotangents)
    steps = internals.opened(transposed)[0].eqns
    if any(is_symmetric_solve(eqn) for step in steps for eqn in equations(step)):
        return _differentiated_first(function, list(zeros), cotangents)
    return with_channels_last(transposed, cotangents)


def _differentiated_first(
    function: LinearFunction, zeros: list[Array], cotangents: list[Array]
) -> Sequence[Array]:
    """The transpose, whose derivative is by definition the transpose of the derivative."""
    jaxpr, constants = internals.opened(jax.make_jaxpr(lambda *args: function(*args))(*zeros))

    def apply(constants: list[Array], inputs: list[Array]) -> list[Array]:
        return evaluate(jaxpr, constants, inputs, internals.bind_equation)

    def pull(linear: LinearFunction, zeros: list[Array], cotangents: list[Array]) -> list[Array]:
        return jax.vjp(linear, zeros)[1](cotangents)[0]

    @jax.custom_jvp
    def transpose(
        constants: list[Array], zeros: list[Array], cotangents: list[Array]
    ) -> list[Array]:
        return pull(partial(apply, constants), zeros, cotangents)

    @transpose.defjvp
    def _transpose_jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        constants, zeros, cotangents = primals
        constant_tangents, _, cotangent_tangents = tangents

        def derivative(inputs: list[Array]) -> list[Array]:
            return jax.jvp(partial(apply, inputs=inputs), (constants,), (constant_tangents,))[1]

        by_constants = pull(derivative, zeros, cotangents)
        by_cotangents = pull(partial(apply, constants), zeros, cotangent_tangents)
        sums = [a + b for a, b in zip(by_constants, by_cotangents, strict=True)]
        return transpose(*primals), sums

    return transpose(list(constants), zeros, cotangents)
