"""The Laplacians of a physics-informed network and of wavefunctions, beside folx and Hessians."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import derivant as dv
from benchmarks.workloads import PLAIN, Candidates, Workload, chunk_sizes

ELECTRONS = 16
WAVEFUNCTION = [(3, 64), (64, 64), (64, 64), (4, 16), (16, 16), (80, 64), (64, ELECTRONS)]
SLATER = [(3, 64), (64, 64), (64, ELECTRONS), (3, ELECTRONS)]


def mlp(xp: Any, layers: list[Any], x: Any) -> Any:
    for w, b in layers:
        x = xp.tanh(x @ w + b)
    return x


def pinn(xp: Any, layers: list[Any], x: Any) -> Any:
    return (mlp(xp, layers[:-1], x) @ layers[-1][0] + layers[-1][1])[0]


def wavefunction(xp: Any, layers: list[Any], r: Any) -> Any:
    d = r[:, None] - r[None]
    pairs = xp.concatenate([d, xp.sqrt((d * d).sum(-1) + 1)[..., None]], -1)
    streams = [mlp(xp, layers[:3], r), mlp(xp, layers[3:5], pairs).mean(1)]
    orbitals = mlp(xp, layers[5:6], xp.concatenate(streams, -1)) @ layers[6][0] + layers[6][1]
    return xp.linalg.slogdet(orbitals)[1]


def slater(xp: Any, layers: list[Any], r: Any) -> Any:
    """The complex logarithm of a determinant of Bloch orbitals: plane waves times a network."""
    (w, b), (k, shift) = layers[2:]
    sign, magnitude = xp.linalg.slogdet(
        xp.exp(1j * (r @ k + shift)) * (mlp(xp, layers[:2], r) @ w + b)
    )
    return magnitude + 1j * xp.angle(sign)


def problem(workload: Workload, xp: Any, array: Any) -> tuple[Callable[..., Any], Any, Any]:
    """The function of weights and one sample, the weights, and a batch."""
    rng = np.random.default_rng(0)
    model, shapes = {
        "pinn": (pinn, list(pairwise(workload.widths))),
        "wavefunction": (wavefunction, WAVEFUNCTION),
        "slater": (slater, SLATER),
    }[workload.name]
    layers = [[rng.normal(0, a**-0.5, (a, b)), rng.normal(0, 0.1, b)] for a, b in shapes]
    if not workload.widths:  # so that the matrix of orbitals is well conditioned
        last = shapes.index((64, ELECTRONS))
        layers[last] = [layers[last][0] / 4, 2 * np.eye(ELECTRONS)]
    x = rng.standard_normal((workload.batch, *(workload.widths[:1] or (ELECTRONS, 3))))
    layers = [[array(part.astype("float32")) for part in layer] for layer in layers]
    return partial(model, xp), layers, array(x.astype("float32"))


def jax_setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    """Each gives the Laplacian, with the value and the gradient behind it."""
    import folx
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    f, *args = problem(workload, jnp, jnp.asarray)

    def packed(value: Any, gradient: Any, laplacian: Any) -> Any:
        return jnp.column_stack([laplacian, value, gradient.reshape(len(value), -1)])

    def theirs(threshold: int, chunk: int, layers: Any, x: Any) -> Any:
        def one(sample: Any) -> Any:
            y = folx.forward_laplacian(partial(f, layers), sparsity_threshold=threshold)(sample)
            return y.x, y.jacobian.dense_array, y.laplacian

        return packed(
            *(jax.vmap(one)(x) if chunk == len(x) else jax.lax.map(one, x, batch_size=chunk))
        )

    def ours(layers: Any, x: Any) -> Any:
        return packed(*dv.laplacian(jax.vmap(partial(f, layers)), x, batched=True))

    # A pair of electrons depends on 6 coordinates. A dense network has no sparsity to track.
    threshold, size = 0 if workload.widths else 6, workload.batch
    baselines = {
        PLAIN if chunk == size else f"folx, {chunk} samples": jax.jit(
            partial(theirs, threshold, chunk)
        )
        for chunk in [1, 2, 4, 8, 16, 32, size]
    }
    return {"derivant": jax.jit(ours), "derivant, eager": ours}, baselines, tuple(args)


def torch_setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    import torch
    from torch.func import grad, hessian, jacrev, vjp, vmap

    from benchmarks.torch_side import DEVICE

    model, layers, x = problem(workload, torch, partial(torch.tensor, device=DEVICE))
    f, n = partial(model, layers), x[0].numel()
    total, baselines = grad(lambda x: vmap(f)(x).sum()), {}

    def by_samples(second: Callable[..., Any], chunk: int, x: Any) -> Any:
        return vmap(lambda sample: second(sample).reshape(n, n).trace(), chunk_size=chunk)(x)

    def by_directions(chunk: int, x: Any) -> Any:
        pull = vjp(total, x)[1]

        def one(unit: Any) -> Any:
            return pull(unit.view(x.shape[1:]).expand_as(x))[0].flatten(1) @ unit

        return vmap(one, chunk_size=chunk)(torch.eye(n, device=DEVICE)).sum(0)

    def ours(x: Any) -> Any:
        return dv.laplacian(vmap(f), x, batched=True).laplacian

    for chunk in chunk_sizes(n):
        baselines[f"reverse over reverse, {chunk} directions"] = partial(by_directions, chunk)
    for name, second in ("hessian", hessian(f)), ("reverse over reverse", jacrev(jacrev(f))):
        for chunk in chunk_sizes(workload.batch):
            baselines[f"{name}, {chunk} samples"] = partial(by_samples, second, chunk)
    # Mapped over samples, some second derivatives of a determinant are wrong, and more of them
    # without grad mode. Each baseline is timed in the faster mode in which it is right, if any.
    quiet, wanted, right = torch.no_grad(), by_samples(jacrev(jacrev(f)), 1, x), {}
    for name, baseline in baselines.items():
        for version in baseline, quiet(baseline):
            if torch.allclose(version(x), wanted, 1e-3, 1e-3):
                right[name] = version
    return {"derivant": quiet(ours)}, right, (x,)
