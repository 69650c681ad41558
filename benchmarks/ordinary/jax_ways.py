"""Each quantity in JAX, under `jit`: by Derivant, and by the plain ways."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import derivant as dv
from benchmarks.ordinary.cases import STEPS, Case
from benchmarks.ordinary.jax_models import build
from benchmarks.workloads import Candidates

Function = Callable[[Array], Array]
Penalty = Callable[[Function, Array], tuple[Array, Array]]
"""From a network and a batch to the outputs, and each sample's penalty."""

TOLERANCE = 1e-3 if jax.default_backend() == "cpu" else 2e-2
"""An accelerator rounds the factors of products."""
wait_for = jax.block_until_ready


def flattened(result: Any) -> Any:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])


def losses_of(logits: Array, labels: Array) -> Array:
    each = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    return each if labels.ndim == 1 else each.mean(1)


class Problem:
    def __init__(self, case: Case) -> None:
        self.quantity = case.quantity
        self.network, *self.arguments = build(case.model)
        self.gradient = self._jitted(jax.grad(lambda *args: self._losses(*args).sum()))

    def _jitted(self, function: Callable[..., Any]) -> Callable[[], Any]:
        return partial(jax.jit(function), *self.arguments)

    def _losses(self, weights: Any, x: Array, labels: Array) -> Array:
        return losses_of(self.network.apply(weights, x), labels)

    def _step(self, penalty: Penalty) -> Callable[[], Any]:
        def loss(weights: Any, x: Array, labels: Array) -> Array:
            y, each = penalty(partial(self.network.apply, weights), x)
            return (losses_of(y, labels) + each).mean()

        return self._jitted(jax.grad(loss))

    def ours(self, route: str | None = None, memory: str | None = None) -> Callable[[], Any]:
        def penalty(f: Function, x: Array) -> tuple[Array, Array]:
            J = dv.jacobian(f, x, batched=True, memory=memory)
            if self.quantity == "probe":
                return J.value, J.estimate("squared_norm", probes=1, seed=0).value
            name = "trace" if self.quantity == "divergence" else "squared_norm"
            self._plan = J.plan(name, route=route)
            return J.value, getattr(J, name)(route=route)

        def per_sample(weights: Any, x: Array, labels: Array) -> Any:
            J = dv.jacobian(lambda w: self._losses(w, x, labels), weights, memory=memory)
            if self.quantity == "clipped":
                self._plan = J.plan("clipped_sum", route=route)
                return J.clipped_sum(1.0, route=route).value
            if self.quantity == "kernel":
                self._plan = J.plan("gram", route=route)
                return J.gram(route=route)
            self._plan = J.plan(per="output", route=route)
            return J.squared_norm(per="output", route=route)

        return self._step(penalty) if self.quantity in STEPS else self._jitted(per_sample)

    def plan(self, memory: str | None = None) -> Any:
        """The one that is made inside the transforms."""
        jax.eval_shape(self.ours(memory=memory))
        return self._plan

    def plain_ways(self) -> Candidates:
        if self.quantity not in STEPS:
            return {"vmap(grad)": self._jitted(self._by_vmap)}
        if self.quantity == "probe":
            return {"one vjp": self._step(_by_probe)}
        return {
            "vmap of vjp": self._step(partial(self._by_rows, lambda f, xs: jax.vmap(f)(xs))),
            "a loop of vjp": self._step(partial(self._by_rows, _unrolled)),
        }

    def peers(self) -> Candidates:
        return {}

    def _by_rows(self, each: Callable[..., Array], f: Function, x: Array) -> tuple[Array, Array]:
        y, pull = jax.vjp(f, x)

        def term(unit: Array) -> Array:
            row = pull(jnp.broadcast_to(unit, y.shape))[0].reshape(len(x), -1)
            return row @ unit if self.quantity == "divergence" else (row * row).sum(1)

        return y, each(term, jnp.eye(y.shape[1])).sum(0)

    def _by_vmap(self, weights: Any, x: Array, labels: Array) -> Any:
        gradient = jax.grad(lambda w, x, label: self._losses(w, x[None], label[None])[0])
        stacked = jax.vmap(gradient, (None, 0, 0))(weights, x, labels)
        rows = [leaf.reshape(len(x), -1) for leaf in jax.tree.leaves(stacked)]
        if self.quantity == "kernel":
            return sum(part @ part.T for part in rows)
        squares = sum((part * part).sum(1) for part in rows)
        if self.quantity == "norms":
            return squares
        scales = jnp.minimum(1.0, jax.lax.rsqrt(squares))
        return jax.tree.map(lambda leaf: jnp.tensordot(scales, leaf, 1), stacked)


def _unrolled(function: Function, stacked: Array) -> Array:
    return jnp.stack([function(one) for one in stacked])


def _by_probe(f: Function, x: Array) -> tuple[Array, Array]:
    y, pull = jax.vjp(f, x)
    (row,) = pull(jax.random.rademacher(jax.random.key(0), y.shape, y.dtype))
    return y, (row * row).reshape(len(x), -1).sum(1)
