"""A stiff reaction-diffusion system, solved by SciPy with a sparse Jacobian from JAX.

The system is ∂z/∂t = Δz + (1 − |z|²) z + iωz for z = u + iv, on a periodic square. It has the
travelling wave z = a exp(i (kx + ωt)), also once it is put on a grid.
"""

from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.integrate import solve_ivp

import derivant as dv

LENGTH, OMEGA = 20.0, 2.0


def rates(state: Array) -> Array:
    side = round((state.size / 2) ** 0.5)
    z = state.reshape(2, side, side)
    neighbours = sum(jnp.roll(z, shift, axis) for shift in (-1, 1) for axis in (1, 2))
    diffusion = (neighbours - 4 * z) * (side / LENGTH) ** 2
    return (diffusion + (1 - (z**2).sum(0)) * z + OMEGA * jnp.stack([-z[1], z[0]])).ravel()


def wave(side: int, time: float) -> np.ndarray:
    decay = (2 - 2 * np.cos(2 * np.pi / side)) * (side / LENGTH) ** 2
    z = np.sqrt(1 - decay) * np.exp(1j * (2 * np.pi * np.arange(side) / side + OMEGA * time))
    return np.stack([z.real, z.imag]).repeat(side, 1).ravel()


@jax.jit
def entries(state: Array) -> tuple[Array, Array]:
    matrix = dv.jacobian(rates, state).sparse()
    return matrix.data, matrix.indices


def jacobian(time: float, state: np.ndarray) -> sparse.csc_array:
    values, places = map(np.asarray, entries(state))
    return sparse.csc_array((values, tuple(places.T)), (state.size, state.size))


def solve(side: int = 96, end: float = 3.0) -> float:
    """The largest error at the end."""
    compiled = jax.jit(rates)
    solution = solve_ivp(
        lambda time, state: np.asarray(compiled(state)),
        (0, end),
        wave(side, 0),
        "BDF",
        t_eval=[end],
        jac=jacobian,
        rtol=1e-6,
        atol=1e-8,
    )
    return float(abs(solution.y[:, -1] - wave(side, end)).max())


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(dv.jacobian(rates, jnp.asarray(wave(96, 0))).plan("sparse"))
    start, error = perf_counter(), solve()
    print(
        f"largest error against the travelling wave: {error:.1e}, in {perf_counter() - start:.0f} s"
    )
    assert error < 1e-4
