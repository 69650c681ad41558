"""A fixed-point layer, z = tanh(z W + x), differentiated in two ways.

Unrolling keeps every iterate, so its memory grows with the iterations. The implicit function
theorem needs only the solution. This prints both ratios, and draws both gradients:

    python examples/fixed_point.py [FOLDER]
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

import derivant as dv


def layer(w: Array, x: Array, z: Array) -> Array:
    return jnp.tanh(z @ w + x)


def iterate(step: Callable[[Array], Array], z: Array, tolerance: float) -> Array:
    while True:
        with dv.scope("iteration"):
            z, before = step(z), z
            with dv.scope("converged?"):
                if jnp.abs(jax.lax.stop_gradient(z - before)).max() < tolerance:
                    return z


def solve(tolerance: float, w: Array, x: Array) -> Array:
    return iterate(partial(layer, w, x), x, tolerance)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def fixed_point(tolerance: float, w: Array, x: Array) -> Array:
    return solve(tolerance, w, x)


def forward(tolerance: float, w: Array, x: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    z = solve(tolerance, w, x)
    return z, (w, x, z)


def backward(tolerance: float, kept: tuple[Array, Array, Array], g: Array) -> tuple[Array, Array]:
    with dv.scope("linearise"):
        _, pull = jax.vjp(layer, *kept)
    u = iterate(lambda u: g + pull(u)[2], g, tolerance)  # u = g + u ∂layer/∂z
    with dv.scope("gradients"):
        return pull(u)[:2]


fixed_point.defvjp(forward, backward)


def unrolled(w: Array, x: Array, tolerance: float) -> Array:
    return dv.label(solve(tolerance, w, x), "solution").sum()


def implicit(w: Array, x: Array, tolerance: float) -> Array:
    return dv.label(fixed_point(tolerance, w, x), "solution").sum()


def main(folder: Path) -> list[tuple[float, float]]:
    first, second = jax.random.split(jax.random.key(0))
    w, x = jax.random.normal(first, (128, 128)) / 14, jax.random.normal(second, (64, 128)) / 4

    print("tolerance  memory ratio, unrolled  memory ratio, implicit")
    ratios = []
    for tolerance in 1e-1, 1e-3, 1e-5:
        a, b = (
            dv.memory_ratio(partial(f, tolerance=tolerance), w, x) for f in (unrolled, implicit)
        )
        print(f"{tolerance:9.0e}  {a:22.1f}  {b:22.1f}")
        ratios.append((a, b))

    for f in unrolled, implicit:
        picture = dv.grad_graph(partial(f, tolerance=1e-5), w, x)
        picture.save(folder / f"{f.__name__}.svg", depth=1)
        picture.save(folder / f"{f.__name__}.html")
    print(f"Wrote unrolled and implicit, as .svg and .html, to {folder.resolve()}")
    return ratios


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
