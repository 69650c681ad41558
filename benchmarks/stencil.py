"""The sparse Jacobian of a reaction-diffusion system beside asdex, and how its detection scales."""

import sys
import tracemalloc
from functools import cache, partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import derivant as dv
from benchmarks.workloads import Candidates, Workload
from derivant._operators import structure

SIDE = 128


def brusselator(state: Array) -> Array:
    u, v = state.reshape(2, round((state.size / 2) ** 0.5), -1)

    def diffusion(a: Array) -> Array:
        return sum(jnp.roll(a, shift, axis) for shift in (-1, 1) for axis in (0, 1)) - 4 * a

    du = 1 + u * u * v - 4.4 * u + 10 * diffusion(u)
    return jnp.stack([du, 3.4 * u - u * u * v + 10 * diffusion(v)]).ravel()


def point(side: int) -> Array:
    return jax.random.uniform(jax.random.key(0), (2 * side * side,))


def jax_setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    """Each gives the stored entries, which both sort by row and column."""
    import asdex

    x = point(SIDE).block_until_ready()

    @cache
    def theirs(mode: str) -> Any:
        jacobian = asdex.jacobian(brusselator, x, mode=mode)
        return jax.jit(lambda x: jacobian(x).data)

    def ours(x: Array) -> Array:
        return dv.jacobian(brusselator, x).sparse().data

    baselines = {f"asdex, {m}": partial(lambda m, x: theirs(m)(x), m) for m in ("fwd", "rev")}
    return {"derivant": jax.jit(ours), "derivant, eager": ours}, baselines, (x,)


def detection(side: int) -> str:
    """Memory is traced in a run of its own, since tracing slows Python down."""
    x, times = point(side).block_until_ready(), []
    for traced in (False, False, False, True):
        structure._canonical.cache_clear()
        J = dv.jacobian(brusselator, x)
        if traced:
            tracemalloc.start()
        start = perf_counter()
        plan = J.plan("sparse")
        times.append(perf_counter() - start)
    peak = tracemalloc.get_traced_memory()[1]
    cells = f"{x.size:,}", f"{J.sparse().nse:,}", plan.method.split()[0], f"{min(times[:3]):.2f} s"
    return f"| {' | '.join(cells)} | {peak / 1e6:.0f} MB |"


if __name__ == "__main__":
    print(detection(int(sys.argv[1])))
