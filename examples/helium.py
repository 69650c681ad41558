"""The ground-state energy of the helium atom by variational Monte Carlo, in JAX. In hartrees."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

import derivant as dv

EXACT, HARTREE_FOCK = -2.90372, -2.86168
WALKERS, WIDTH = 1024, 12


def distances(r: Array) -> tuple[Array, Array]:
    """Of each electron from the nucleus, and of the two from each other."""
    return jnp.linalg.norm(r, axis=1), jnp.linalg.norm(r[0] - r[1])


def log_psi(weights: Any, r: Array) -> Array:
    """Hydrogen-like orbitals and the electrons' cusp, times a network that keeps both cusps."""
    (own, between), (w, b, v) = distances(r), weights
    features = jnp.stack([own, own[::-1], jnp.stack([between] * 2)], 1)
    correction = jnp.tanh((jnp.sqrt(features**2 + 0.25) - 1) @ w + b) @ v
    return -2 * own.sum() + between / (2 + between / 2) + correction.sum()


def local_energies(weights: Any, walkers: Array) -> Array:
    """Hψ/ψ = −½ (Δ log ψ + |∇ log ψ|²) + V."""
    found = dv.laplacian(jax.vmap(partial(log_psi, weights)), walkers, batched=True)
    own, between = jax.vmap(distances)(walkers)
    kinetic = -(found.laplacian + (found.gradient**2).sum((1, 2))) / 2
    return kinetic - (2 / own).sum(1) + 1 / between


def metropolis(weights: Any, walkers: Array, key: Array) -> Array:
    density = jax.vmap(lambda r: 2 * log_psi(weights, r))

    def move(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        (walkers, old), (first, second) = state, jax.random.split(key)
        proposed = walkers + 0.35 * jax.random.normal(first, walkers.shape)
        new = density(proposed)
        accept = jnp.log(jax.random.uniform(second, old.shape)) < new - old
        return (
            jnp.where(accept[:, None, None], proposed, walkers),
            jnp.where(accept, new, old),
        ), None

    return lax.scan(move, (walkers, density(walkers)), jax.random.split(key, 20))[0][0]


@jax.jit
def step(weights: Any, walkers: Array, key: Array, rate: float) -> tuple[Any, Array, Array]:
    """Moves the walkers, and takes a step along the natural gradient of the energy."""
    walkers = metropolis(weights, walkers, key)
    energies, (flat, unflatten) = local_energies(weights, walkers), ravel_pytree(weights)
    scores = jax.vmap(jax.grad(lambda w, r: log_psi(unflatten(w), r)), (None, 0))(flat, walkers)
    scores -= scores.mean(0)
    metric = scores.T @ scores / WALKERS + 1e-3 * jnp.eye(len(flat))
    force = jnp.clip(energies - energies.mean(), -2, 2) @ scores / WALKERS
    return unflatten(flat - rate * jnp.linalg.solve(metric, force)), walkers, energies.mean()


def ground_state(steps: int = 600) -> tuple[float, float]:
    """The energy, and its standard error. The weights are fixed for the last third of the steps."""
    keys = jax.random.split(jax.random.key(0), steps + 3)
    weights = (
        jax.random.normal(keys[-1], (3, WIDTH)) / 2,
        jax.random.normal(keys[-2], WIDTH) / 2,
        jnp.zeros(WIDTH),
    )
    walkers, energies = jax.random.normal(keys[-3], (WALKERS, 2, 3)) / 2, []
    for count in range(steps):
        learning = count < 2 * steps // 3
        weights, walkers, energy = step(weights, walkers, keys[count], 0.1 * learning)
        energies += [] if learning else [energy]
    blocks = jnp.array(energies).reshape(10, -1).mean(1)
    return float(blocks.mean()), float(blocks.std(ddof=1) / 10**0.5)


if __name__ == "__main__":
    energy, error = ground_state()
    print(f"energy {energy:.4f} ± {error:.4f}; exact {EXACT}, Hartree-Fock {HARTREE_FOCK}")
    assert EXACT - 4 * error < energy < EXACT + 0.003
