"""Each residual by `dv.partials`, beside nested `grad` and `jvp`, folx and `jet`. All jitted."""

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import folx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.jet import jet

import derivant as dv
from benchmarks.laplacians import mlp
from benchmarks.pdes.problems import EQUATIONS, Equation, arrays, by_nesting, by_partials, loss_of
from benchmarks.speed import RESULTS
from derivant._util.text import format_seconds

Field = Callable[[Any], Any]


def network(layers: list[Any], x: Any) -> Any:
    return mlp(jnp, layers[:-1], x) @ layers[-1][0] + layers[-1][1]


def _by_grad(f: Field, column: int) -> Field:
    return lambda x: jax.grad(f)(x)[column]


def _by_jvp(f: Field, column: int) -> Field:
    return lambda x: jax.jvp(f, (x,), (jnp.eye(len(x))[column],))[1]


def nested(slope: Callable[[Field, int], Field], equation: Equation, net: Field, x: Any) -> Any:
    outputs = [lambda x, i=i: net(x)[i] for i in range(equation.outputs)]
    fields = by_nesting(equation, outputs, slope, lambda fs: lambda x: sum(f(x) for f in fs))
    return jax.vmap(lambda x: [f(x) for f in fields])(x)


def by_jet(equation: Equation, net: Field, x: Any) -> Any:
    """For u, its time derivative, and derivatives in one space column."""
    order = max(len(factors) for _, factors in equation.needs)

    def one(x: Any) -> Any:
        u, series = jet(net, [x], [[jnp.eye(2)[1], *[jnp.zeros(2)] * (order - 1)]])
        found = {(): u, (0,): _by_jvp(net, 0)(x)}
        found |= {(1,) * k: term for k, term in enumerate(series, 1)}
        return [found[factors][output] for output, factors in equation.needs]

    return jax.vmap(one)(x)


def by_folx(equation: Equation, net: Field, x: Any) -> Any:
    """For a flow: folx in the plane, and a `jvp` in time."""

    def one(x: Any) -> Any:
        y = folx.forward_laplacian(lambda plane: net(jnp.concatenate([x[:1], plane])))(x[1:])
        u_x, u_y = y.jacobian.dense_array
        found = {(): y.x, (0,): _by_jvp(net, 0)(x), (1,): u_x, (2,): u_y, ((1, 2),): y.laplacian}
        return [found[factors][output] for output, factors in equation.needs]

    return jax.vmap(one)(x)


PEERS = {
    "burgers": ("jet", by_jet),
    "kuramoto": ("jet", by_jet),
    "navier-stokes": ("folx", by_folx),
}


def step_by(way: Callable[..., Any], equation: Equation) -> Any:
    def loss(layers: Any, x: Any) -> Any:
        return loss_of(equation, way(equation, partial(network, layers), x))

    return jax.jit(jax.grad(loss))


def run(name: str) -> str:
    jax.config.update("jax_default_matmul_precision", "highest")
    equation = EQUATIONS[name]
    args = jax.tree.map(jnp.asarray, arrays(equation))
    ways = {"grad": partial(nested, _by_grad), "jvp": partial(nested, _by_jvp)}
    ways |= dict([PEERS[name]] if name in PEERS else [], derivant=by_partials)
    # So that no candidate pays for imports, or for starting the compiler.
    jax.jit(lambda x: dv.partials(jnp.sin, x, [dv.D(0) ** 2]))(1.0)
    candidates, compiles = {}, {}
    for way, function in ways.items():
        start = perf_counter()
        candidates[way] = partial(step_by(function, equation).lower(*args).compile(), *args)
        compiles[way] = perf_counter() - start
    wanted, *others = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(step())])
        for step in candidates.values()
    )
    for found in others:
        np.testing.assert_allclose(found, wanted, 1e-3, 1e-4 * np.abs(wanted).max())
    results = dv.bench(candidates, seconds=8, check=False)
    RESULTS.mkdir(exist_ok=True)
    results.save(RESULTS / f"{name}-jax.json")
    print(f"\n{name}\n{results}", file=sys.stderr)
    best = min("grad", "jvp", key=lambda way: results[way].median)

    def cell(way: str) -> str:
        return f"{format_seconds(results[way].median)}, {results.ratio(best, way).value:.3g}×"

    peer = f"{cell(PEERS[name][0])} ({PEERS[name][0]})" if name in PEERS else ""
    cells = [name, f"{format_seconds(results[best].median)} ({best})", peer, cell("derivant")]
    cells += [f"{compiles[way]:.2f} s" for way in ("derivant", best)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(run(sys.argv[1]))
