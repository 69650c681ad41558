"""What is timed, and the speed-up over the best baseline that each workload must reach."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    quantity: str
    widths: tuple[int, ...]
    """Of a tanh MLP; empty for the pretrained block."""
    batch: int
    floors: dict[str, float]


WORKLOADS = [
    Workload("wide", "squared_norm", (1024, 256, 256, 1024), 64, {"torch": 8, "jax": 8}),
    Workload("square", "squared_norm", (512, 512, 512, 512), 64, {"torch": 1.3, "jax": 1.3}),
    Workload("classifier", "squared_norm", (784, 256, 256, 10), 64, {"torch": 0.7, "jax": 0.9}),
    Workload("divergence", "trace", (64, 256, 256, 64), 512, {"torch": 10, "jax": 10}),
    Workload("gpt2-block", "squared_norm", (), 64, {"torch": 10}),
]


def chunk_sizes(size: int, least: int = 1) -> list[int]:
    """What an expert would try: powers of four that divide `size`, and no chunks at all."""
    return [
        chunk for chunk in (1, 4, 16, 64, 256) if least <= chunk < size and size % chunk == 0
    ] + [size]
