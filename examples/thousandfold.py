"""Is autodiff a thousand times slower than the formula by hand? Timed naively, and with `dv.bench`.

The second derivative of exp(-x²) is (4x² - 2)·exp(-x²).
"""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp

import derivant as dv

Function = Callable[[Any], Any]


def gaussian(x: Any) -> Any:
    return jnp.exp(-(x**2))


def with_floats(x: float) -> float:
    return (4 * x * x - 2) * math.exp(-x * x)


def by_hand(x: Any) -> Any:
    return (4 * x * x - 2) * jnp.exp(-x * x)


def naively(f: Function) -> float:
    """A stopwatch round ten calls, the first among them."""
    start = perf_counter()
    for _ in range(10):
        f(0.5)
    return (perf_counter() - start) / 10


def main(seconds: float = 1.0) -> None:
    nested = jax.grad(jax.grad(gaussian))
    simple = dv.derivative(gaussian, 2)
    jnp.zeros(1).block_until_ready()  # starts JAX
    slow, quick = naively(nested), naively(with_floats)

    x = jnp.float32(0.5)
    print(f"{dv.formula(simple, x)}\n\n{dv.simplify(nested).plan(x)}\n")
    candidates = {"nested": nested, "by hand": by_hand, "derivant": simple}
    candidates = {name: jax.jit(f) for name, f in candidates.items()}
    one = dv.bench({"nested, no jit": nested, **candidates}, x, seconds=seconds)
    candidates["nested"] = jax.jit(jax.vmap(nested))
    many = dv.bench(candidates, jnp.linspace(-3, 3, 10**6), seconds=seconds)
    print(f"One point\n{one}\n\nA million points\n{many}\n")

    eager, jitted, hand = (one[name].median for name in ("nested, no jit", "nested", "by hand"))
    print(f"Timed naively, autodiff seems {slow / quick:,.0f}× slower. That is the product of:")
    for factor, cause in [
        (slow / eager, "compiling each operation, in the first call"),
        (eager / jitted, "differentiating again at each call, without jit"),
        (hand / quick, "launching any JAX function at all, against Python's floats"),
        (jitted / hand, "what is left for autodiff"),
    ]:
        print(f"  {factor:7,.1f}×  {cause}")
    ratio = many.ratio("nested", "by hand").value
    print(f"At a million points, autodiff takes {ratio:.2f}× as long as the formula by hand.")


if __name__ == "__main__":
    main()
