"""Derivatives of scalar functions, beside the formula by hand and nested autodiff."""

import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

import derivant as dv
from benchmarks.speed import seconds
from benchmarks.workloads import JET, Candidates, Workload
from derivant._util.text import format_seconds

Function = Callable[[Any], Any]
READY = {"tenth": "order 10 of sixth's function", "network": "order 6 of a tanh MLP 1-64-64-64-1"}
_TORCH_POINTS = 10_000
"""For the sixth derivative, where nested autograd holds thousands of arrays."""


def gaussian(xp: Any, x: Any) -> Any:
    return xp.exp(-(x**2))


def by_hand(xp: Any, x: Any) -> Any:
    square = x * x
    return (4 * square - 2) * xp.exp(-square)


def bumpy(xp: Any, x: Any) -> Any:
    return xp.tanh(x) * xp.exp(-(x**2)) / (1 + x**2)


def _points(count: int) -> Any:
    return np.linspace(0.3, 3, count, dtype=np.float32)


def _nest(slope: Callable[[Function], Function], f: Function, order: int) -> Function:
    return reduce(lambda g, _: slope(g), range(order), f)


def jax_setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    import jax
    import jax.numpy as jnp
    from jax.experimental.jet import jet

    if workload.name == "sixth":
        f = partial(bumpy, jnp)

        def taylor(x: Any) -> Any:
            return jet(f, [x], [[jnp.ones_like(x), *[jnp.zeros_like(x)] * 5]])[1][-1]

        d = dv.derivative(f, 6)
        baselines = {
            "nested grad, vmap": jax.vmap(_nest(jax.grad, f, 6)),
            "nested grad of sums": _nest(lambda g: jax.grad(lambda x: g(x).sum()), f, 6),
            JET: taylor,
        }
    else:
        d, baselines = dv.derivative(partial(gaussian, jnp), 2), {"by hand": partial(by_hand, jnp)}
    ours = {"derivant": jax.jit(d), "derivant, eager": d}
    x = jnp.asarray(_points(workload.batch))
    return ours, {name: jax.jit(g) for name, g in baselines.items()}, (x,)


def torch_setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    import torch

    if workload.name != "sixth":
        ours: Candidates = {"derivant": dv.derivative(partial(gaussian, torch), 2)}
        return ours, {"by hand": partial(by_hand, torch)}, (torch.tensor(_points(workload.batch)),)
    f = partial(bumpy, torch)

    def autograd(x: Any) -> Any:
        y = f(x := x.detach().requires_grad_())
        for left in reversed(range(6)):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=left > 0)
        return y

    baselines = {
        "nested autograd.grad": autograd,
        "nested func.grad": torch.vmap(_nest(torch.func.grad, f, 6)),
    }
    return {"derivant": dv.derivative(f, 6)}, baselines, (torch.tensor(_points(_TORCH_POINTS)),)


def ready(framework: str, name: str) -> str:
    """The first call at 1,000 points, in a process that has made its imports, and a warm one."""
    xp = import_module("jax.numpy" if framework == "jax" else framework)
    rng, widths = np.random.default_rng(0), (1, 64, 64, 64, 1)
    layers = [
        [xp.asarray(rng.normal(0, m**-0.5, shape).astype(np.float32)) for shape in ((m, n), n)]
        for m, n in pairwise(widths)
    ]

    def network(x: Any) -> Any:
        h = x[None]
        for weight, bias in layers[:-1]:
            h = xp.tanh(h @ weight + bias)
        return (h @ layers[-1][0] + layers[-1][1])[0]

    d = dv.derivative(network, 6) if name == "network" else dv.derivative(partial(bumpy, xp), 10)
    x = xp.asarray(_points(1000))
    first, warm = seconds(d, (x,)), min(seconds(d, (x,)) for _ in range(5))
    cells = READY[name], framework, f"{d.plan(x).after}", f"{first:.2f} s", format_seconds(warm)
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(ready(*sys.argv[1:]))
