"""The JAX candidates. Weights are arguments, so that nothing is folded at compile time."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import derivant as dv
from benchmarks.workloads import IMAGE_CHUNKS, Candidates, Workload, chunk_sizes

Weights = list[tuple[Array, Array]]
_NHWC = ("NHWC", "HWIO", "NHWC")


def initialise(widths: tuple[int, ...]) -> Weights:
    keys = jax.random.split(jax.random.key(0), len(widths) - 1)
    return [
        (jax.random.normal(key, (a, b)) / a**0.5, jnp.zeros(b))
        for key, (a, b) in zip(keys, pairwise(widths), strict=True)
    ]


def mlp(weights: Weights, x: Array) -> Array:
    for w, b in weights[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ weights[-1][0] + weights[-1][1]


def by_samples(jacobian: Any, quantity: str, chunk: int, weights: Weights, x: Array) -> Array:
    def one(sample: Array) -> Array:
        matrix = jacobian(partial(mlp, weights))(sample)
        return jnp.trace(matrix) if quantity == "trace" else jnp.sum(matrix**2)

    return jax.vmap(one)(x) if chunk == len(x) else lax.map(one, x, batch_size=chunk)


def by_directions(forward: bool, quantity: str, chunk: int, weights: Weights, x: Array) -> Array:
    y, push = jax.linearize(partial(mlp, weights), x)
    like = x if forward else y

    def one(unit: Array) -> Array:
        seed = jnp.broadcast_to(unit, like.shape)
        line = push(seed) if forward else jax.linear_transpose(push, x)(seed)[0]
        return line @ unit if quantity == "trace" else jnp.sum(line**2, 1)

    units = jnp.eye(like.shape[1])
    return (
        jax.vmap(one)(units) if chunk == len(units) else lax.map(one, units, batch_size=chunk)
    ).sum(0)


def convolutions(kernels: list[Array], x: Array) -> Array:
    """With channels last, the only layout that XLA runs fast inside a loop."""
    for kernel in kernels:
        x = jax.nn.gelu(
            lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=_NHWC)
        )
    return x


def problem(workload: Workload) -> tuple[Callable[[Any, Array], Array], Any, Array]:
    """The function of weights and a batch, the weights, and a batch."""
    if workload.widths:
        x = jax.random.normal(jax.random.key(1), (workload.batch, workload.widths[0]))
        return mlp, initialise(workload.widths), x
    keys = jax.random.split(jax.random.key(0), 4)
    kernels = [
        jax.random.normal(keys[i], (3, 3, c, 16)) / (9 * c) ** 0.5
        for i, c in enumerate((3, 16, 16))
    ]
    return convolutions, kernels, jax.random.normal(keys[3], (workload.batch, 32, 32, 3))


def images(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    """An image has several times more rows than columns, so the baselines use forward mode."""
    _, kernels, x = problem(workload)

    def squares(kernels: list[Array], x: Array, which: Array) -> Array:
        push = jax.linearize(partial(convolutions, kernels), x)[1]
        units = jax.nn.one_hot(which, x[0].size).reshape(-1, *x.shape[1:])
        return (jax.vmap(lambda unit: push(jnp.broadcast_to(unit, x.shape)))(units) ** 2).sum(
            (0, 2, 3, 4)
        )

    def looped(chunk: int, kernels: list[Array], x: Array) -> Array:
        return lax.map(partial(squares, kernels, x), jnp.arange(x[0].size).reshape(-1, chunk)).sum(
            0
        )

    def from_python(chunk: int, kernels: list[Array], x: Array) -> Array:
        return sum(step(kernels, x, which) for which in np.arange(x[0].size).reshape(-1, chunk))

    def ours(kernels: list[Array], x: Array) -> Array:
        return dv.jacobian(partial(convolutions, kernels), x, batched=True).squared_norm()

    step, baselines = jax.jit(squares), {}
    for chunk in IMAGE_CHUNKS:
        baselines[f"forward, {chunk} directions"] = jax.jit(partial(looped, chunk))
        baselines[f"forward, {chunk} directions, from Python"] = partial(from_python, chunk)
    return {"derivant": jax.jit(ours), "derivant, eager": ours}, baselines, (kernels, x)


def setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    """Our candidates, the baselines, and their arguments."""
    # On a GPU the default is TF32, which is not the same computation as ours.
    jax.config.update("jax_default_matmul_precision", "highest")
    if workload.name == "conv":
        return images(workload)
    widths, quantity = workload.widths, workload.quantity
    _, weights, x = problem(workload)
    baselines: Candidates = {}
    for forward, mode, jacobian in (False, "reverse", jax.jacrev), (True, "forward", jax.jacfwd):
        for chunk in chunk_sizes(workload.batch):
            baselines[f"{mode}, {chunk} samples"] = partial(by_samples, jacobian, quantity, chunk)
        for chunk in chunk_sizes(widths[0 if forward else -1]):
            baselines[f"{mode}, {chunk} directions"] = partial(
                by_directions, forward, quantity, chunk
            )

    def ours(weights: Weights, x: Array) -> Array:
        return getattr(dv.jacobian(partial(mlp, weights), x, batched=True), quantity)()

    return (
        {"derivant": jax.jit(ours), "derivant, eager": ours},
        {name: jax.jit(g) for name, g in baselines.items()},
        (weights, x),
    )
