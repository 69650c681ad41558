"""A streamed Jacobian on two single-threaded workers, against one."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

import derivant as dv
from derivant._util.text import format_seconds

HEADER = "Framework | Shared | One worker | Two workers | Speed-up"
SHAPES = {"samples": (64, 512), "directions": (2048,)}
"""Of the input of a square MLP with three layers. Both take 34 GFLOP."""


def _network(xp: Any, width: int) -> Callable[[Any], Any]:
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((width, width), np.float32) / width**0.5 for _ in range(3)]
    *hidden, last = map(xp.asarray, weights)

    def f(x: Any) -> Any:
        for w in hidden:
            x = xp.tanh(x @ w)
        return x @ last

    return f


def _joined(framework: str, rank: int, count: int, port: str, store: str) -> tuple[Any, Any]:
    if framework == "torch":
        import torch

        torch.distributed.init_process_group("gloo", f"file://{store}", None, count, rank)
        return torch, torch.distributed.group.WORLD
    import jax
    from jax._src.lib import _jax

    make, address = _jax.make_gloo_tcp_collectives, f"127.0.0.1:{port}"
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        count,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    return jax.numpy, jax.sharding.Mesh(jax.devices(), "d")


def work(framework: str, shared: str, rank: int, count: int, port: str, store: str) -> float:
    """The whole call, with the forward pass. The median of nine."""
    xp, devices = _joined(framework, rank, count, port, store)
    f, times = _network(xp, SHAPES[shared][-1]), []
    x = np.random.default_rng(1).standard_normal(SHAPES[shared], np.float32)
    batched = shared == "samples"

    def norm(x: Any) -> Any:
        J = dv.jacobian(f, x, batched=batched, devices=devices)
        return J.squared_norm(route="stream").sum()

    run = norm if framework == "torch" else sys.modules["jax"].jit(norm)
    for _ in range(10):
        start = perf_counter()
        float(run(xp.asarray(x)))
        times.append(perf_counter() - start)
    if framework == "torch":
        xp.distributed.destroy_process_group()
    return statistics.median(times[1:])


def seconds(framework: str, shared: str, count: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.workers", framework, shared]
        processes = [
            subprocess.Popen(
                ["taskset", "-c", str(core), *command, *map(str, (i, count, port)), f"{folder}/s"],
                stdout=subprocess.PIPE,
                env=environment,
            )
            for i, core in enumerate(sorted(os.sched_getaffinity(0))[:count])
        ]
        return max(float(process.communicate()[0].split()[-1]) for process in processes)


def row(framework: str, shared: str) -> str:
    rounds = [(seconds(framework, shared, 1), seconds(framework, shared, 2)) for _ in range(3)]
    one, two = map(min, zip(*rounds, strict=True))
    cells = format_seconds(one), format_seconds(two), f"{one / two:.2f}×"
    return f"| {' | '.join([framework, shared, *cells])} |"


if __name__ == "__main__":
    if len(sys.argv) > 2:
        framework, shared, rank, count, port, store = sys.argv[1:]
        print(work(framework, shared, int(rank), int(count), port, store))
    else:
        print(row(sys.argv[1], "samples"), row(sys.argv[1], "directions"), sep="\n")
