"""What is timed, and the speed-up over the best baseline that each workload must reach."""

from collections.abc import Callable
from typing import Any, NamedTuple

Candidates = dict[str, Callable[..., Any]]


class Workload(NamedTuple):
    name: str
    quantity: str
    widths: tuple[int, ...]
    """Of a tanh MLP; empty for a model that goes by the workload's name."""
    batch: int
    floors: dict[str, float]
    cold_floor: float | None = None
    """For the first call in JAX, which includes detection, tracing and compiling."""
    plain_floor: float | None = None
    """Against the peer as its manual uses it, before any tuning."""


WORKLOADS = [
    Workload("wide", "squared_norm", (1024, 256, 256, 1024), 64, {"torch": 8, "jax": 8}),
    Workload("square", "squared_norm", (512, 512, 512, 512), 64, {"torch": 1.3, "jax": 1.3}),
    Workload("classifier", "squared_norm", (784, 256, 256, 10), 64, {"torch": 0.7, "jax": 0.9}),
    Workload("divergence", "trace", (64, 256, 256, 64), 512, {"torch": 10, "jax": 10}),
    Workload("gpt2-block", "squared_norm", (), 64, {"torch": 10}),
    Workload("conv", "squared_norm", (), 8, {"torch": 10, "jax": 10}),
    Workload("resnet-stem", "squared_norm", (), 2, {"torch": 10}),
    Workload("stencil", "sparse", (), 1, {"jax": 1}, cold_floor=3),
    Workload("pinn", "laplacian", (50, 256, 256, 256, 1), 256, {"torch": 2, "jax": 1}),
    Workload("wavefunction", "laplacian", (), 64, {"torch": 3, "jax": 0.9}, 1, 2.5),
    Workload("gaussian-point", "derivative", (), 1, {"torch": 0.5, "jax": 0.8}),
    Workload("gaussian", "derivative", (), 10**6, {"torch": 0.5, "jax": 0.8}),
    Workload("sixth", "derivative", (), 10**6, {"torch": 50, "jax": 4}, cold_floor=2),
]


def chunk_sizes(size: int, least: int = 1) -> list[int]:
    """What an expert would try: powers of four that divide `size`, and no chunks at all."""
    return [
        chunk for chunk in (1, 4, 16, 64, 256) if least <= chunk < size and size % chunk == 0
    ] + [size]


IMAGE_CHUNKS = (2, 4, 8, 16, 32)
"""Directions at a time, for images. Larger chunks leave the cache, and are much slower."""
PLAIN = "folx, vmap"
JET = "jax.experimental.jet"
"""Reported in a row of its own, with no floor."""
