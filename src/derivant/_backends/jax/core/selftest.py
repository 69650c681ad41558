"""A probe for each of JAX's unstable interfaces that could stop working without an error.

They only trace, so they compile nothing.
"""

from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from derivant._backends.jax.core import internals
from derivant._backends.selftest import probes_of

FRAMEWORK = f"JAX {jax.__version__}"
_hook = probes_of(FRAMEWORK)
_SCALAR = jax.ShapeDtypeStruct((), np.float32)


def _with_rules(x: Any) -> Any:
    by_jvp, by_vjp = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    by_jvp.defjvp(lambda xs, tangents: (xs[0], tangents[0]))
    by_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    with jax.named_scope("probe"):
        return jax.lax.sin(by_vjp(by_jvp(x)))


@_hook("find custom rules and scopes in a jaxpr")
def JAXPRS() -> bool:
    equations = internals.opened(jax.make_jaxpr(_with_rules)(_SCALAR))[0].eqns
    return (
        [eqn.primitive.name for eqn in equations] == [*internals.CUSTOM, "sin"]
        and all(internals.called(eqn) is None for eqn in equations)
        and internals.scopes(equations[-1]) == ["probe"]
    )


@_hook("see each operation as it is bound")
def LISTENING() -> bool:
    heard: list[str] = []

    def run(x: Any) -> None:
        def listen(primitive: Any, operands: Any, params: Any) -> Any:
            heard.append(primitive.name)
            with trace.suspended():
                return primitive.bind(*operands, **params)

        with (trace := internals.Listening(listen)).installed():
            _with_rules(x)

    jax.eval_shape(run, _SCALAR)
    return heard == [*internals.CUSTOM, "sin"]


@_hook("see values leave through .item()")
def ITEMS() -> bool:
    heard: list[bool] = []

    def read(x: Any) -> None:
        for patch in internals.item_patches():
            stack.enter_context(patch.listening(lambda proceed, array: heard.append(True)))
        x.item()
        concrete.item()

    concrete = jax.device_put(np.zeros((), np.float32))
    with ExitStack() as stack:
        jax.eval_shape(read, _SCALAR)
    return len(heard) == 2


@_hook("follow a training step")
def STEPS() -> bool:
    heard: list[Any] = []

    def listen(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        heard.append("vjp")
        return proceed(*args, **kwargs)

    def sine(x: Any) -> Any:
        return jax.lax.sin(x)

    step = jax.jit(jax.grad(sine))
    jax.eval_shape(step, _SCALAR)
    with internals.around_vjp(listen), internals.retracing():
        jaxpr = internals.opened(jax.make_jaxpr(step)(_SCALAR))[0]
    body = internals.opened(internals.called(jaxpr.eqns[0]))[0]
    return heard == ["vjp"] and internals.is_transposed(body.eqns[-1])


@_hook("tell whether a transform is active")
def TRANSFORMS() -> bool:
    inside: list[bool] = []
    jax.eval_shape(lambda: inside.extend([internals.is_eager(), internals.is_staging()]))
    return inside == [False, True] and internals.is_eager() and not internals.is_staging()
