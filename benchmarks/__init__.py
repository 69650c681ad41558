"""The benchmark suite: `make bench`, or `python -m benchmarks [name ...]`."""

import os

if device := os.environ.get("DERIVANT_BENCH_DEVICE"):  # JAX takes an accelerator by itself
    import torch

    torch.set_default_device(device)
