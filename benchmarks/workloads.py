"""What is timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

Candidates = dict[str, Callable[..., Any]]
FRAMEWORKS = ("torch", "jax")


class Workload(NamedTuple):
    name: str
    quantity: str
    widths: tuple[int, ...]
    """Of a tanh MLP; empty for a model that goes by the workload's name."""
    batch: int
    frameworks: tuple[str, ...] = FRAMEWORKS
    cold: bool = False
    """Whether to time the first call in JAX too, with its detection, tracing and compiling."""


WORKLOADS = [
    Workload("wide", "squared_norm", (1024, 256, 256, 1024), 64),
    Workload("square", "squared_norm", (512, 512, 512, 512), 64),
    Workload("classifier", "squared_norm", (784, 256, 256, 10), 64),
    Workload("divergence", "trace", (64, 256, 256, 64), 512),
    Workload("gpt2-block", "squared_norm", (), 64, ("torch",)),
    Workload("conv", "squared_norm", (), 8),
    Workload("resnet-stem", "squared_norm", (), 2, ("torch",)),
    Workload("stencil", "sparse", (), 1, ("jax",), cold=True),
    Workload("pinn", "laplacian", (50, 256, 256, 256, 1), 256),
    Workload("wavefunction", "laplacian", (), 64, cold=True),
    Workload("slater", "laplacian", (), 64, ("jax",)),
    Workload("gaussian-point", "derivative", (), 1),
    Workload("gaussian", "derivative", (), 10**6),
    Workload("sixth", "derivative", (), 10**6, cold=True),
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
"""These two baselines are reported in rows of their own."""
