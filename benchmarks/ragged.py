"""Many shapes: `dv.ragged.map` beside the plain loop, and `dv.ragged.svd` beside grouped `jit`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import derivant as dv
from derivant._util.text import format_seconds

_COLUMNS = "Workload | Derivant | Baseline | Speed-up"
HEADERS = dict.fromkeys(["sequences", "small-arrays", "checkpoint-svd"], _COLUMNS)
SHAPES = {
    **{(768, 768): 48, (1280, 1280): 48, (320, 320): 40, (640, 640): 40, (768, 3072): 12},
    **{(1280, 768): 12, (3072, 768): 12, (320, 768): 10, (640, 768): 10, (1280, 5120): 6},
    **{(10240, 1280): 6, (320, 1280): 5, (640, 2560): 5, (2560, 320): 5, (5120, 640): 5},
}
_BLAS_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def row(name: str, ours: float, theirs: float) -> str:
    times = map(format_seconds, (ours, theirs))
    return f"| {' | '.join([name, *times, f'{theirs / ours:.3g}×'])} |"


def race(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> str:
    found = dv.bench({"derivant": ours, "loop": theirs}, seconds=5)
    return row(name, found["derivant"].median, found["loop"].median)


def arrays(count: int, lengths: range, width: int = 16) -> list[Any]:
    rng = np.random.default_rng(0)
    chosen = rng.permutation(np.resize(lengths, count))
    return [rng.standard_normal((n, width), np.float32) for n in chosen]


def attention(xp: Any, softmax: Any, w: Any, x: Any) -> Any:
    h = xp.tanh(x @ w)
    return (softmax(h @ h.T / 4, -1) @ h).mean(0)


def _sequences(count: int) -> dict[str, Callable[[], Any]]:
    import jax

    items = jax.device_put(arrays(count, range(4, 260)))
    w = jax.device_put(arrays(1, range(16, 17))[0] / 4)
    f = lambda x: attention(jax.numpy, jax.nn.softmax, w, x)  # noqa: E731
    jitted = jax.jit(f)
    return {"derivant": lambda: dv.ragged.map(f, items), "loop": lambda: [*map(jitted, items)]}


def cold(name: str, cache: str = "") -> str:
    import jax

    call, events = _sequences(1000)[name], []
    if cache:
        dv.enable_compile_cache(cache)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
    start = perf_counter()
    jax.block_until_ready(call())
    compiles = events.count("compile_requests_use_cache") - events.count("cache_hits")
    return f"{perf_counter() - start} {compiles}"


def _in_a_process(*arguments: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.ragged", "cold", *arguments]
    return list(map(float, subprocess.check_output(command).split()))


def sequences() -> Iterator[str]:
    ours, theirs = (min(_in_a_process(name)[0] for _ in range(2)) for name in ("derivant", "loop"))
    yield row("sequences, cold", ours, theirs)
    with tempfile.TemporaryDirectory() as folder:
        _in_a_process("derivant", folder)
        seconds, compiles = _in_a_process("derivant", folder)
    yield row(f"sequences, cold, with a full cache ({compiles:.0f} compiles)", seconds, theirs)
    yield race("sequences, warm", *_sequences(1000).values())
    yield race("sequences, warm, 10,000 items", *_sequences(10_000).values())


def small_arrays() -> Iterator[str]:
    import torch

    w = torch.tensor(arrays(1, range(16, 17))[0] / 4)
    block, wide = partial(attention, torch, torch.softmax, w), torch.randn(256, 256) / 16

    def two(x: Any) -> Any:
        return x.square().sum()

    for name, f, items in [
        ("10,000 of 4 to 35 rows", block, arrays(10_000, range(4, 36))),
        ("100,000 of 4 to 35 rows", block, arrays(100_000, range(4, 36))),
        ("10,000 of 4 to 35 rows, only summed", torch.sum, arrays(10_000, range(4, 36))),
        ("10,000 of 4 to 35 rows, two operations", two, arrays(10_000, range(4, 36))),
        ("1,000 of 4 to 1,003 rows, two operations", two, arrays(1000, range(4, 1004))),
        ("1,000 of 4 to 259 rows", block, arrays(1000, range(4, 260))),
        ("300 of 4 to 35 rows", block, arrays(300, range(4, 36))),
        ("20 of 4 to 23 rows", block, arrays(20, range(4, 24))),
        ("300 of 256×256, one product", wide.mm, arrays(300, range(256, 257), 256)),
    ]:
        items = list(map(torch.tensor, items))
        loop = partial(lambda f, items: [f(x) for x in items], f, items)
        yield race(f"torch, {name}", partial(dv.ragged.map, f, items), loop)


def checkpoint_svd() -> Iterator[str]:
    """Once each, since a run takes a minute. The baseline has compiled beforehand."""
    import jax

    rng = np.random.default_rng(0)
    groups = [rng.standard_normal((count, *shape), np.float32) for shape, count in SHAPES.items()]
    matrices = [jax.device_put(a) for group in groups for a in group]
    thin = jax.jit(partial(jax.numpy.linalg.svd, full_matrices=False))
    programs = [(thin.lower(group).compile(), jax.device_put(group)) for group in groups]
    start = perf_counter()
    values = [s for run, group in programs for s in np.asarray(run(group).S)]
    theirs = perf_counter() - start
    for name, rank in ("checkpoint-svd", None), ("checkpoint-svd, rank 32", 32):
        start = perf_counter()
        found = jax.block_until_ready(dv.ragged.svd(matrices, rank))
        yield row(name, perf_counter() - start, theirs)
        for ours, wanted in zip(found, values, strict=True):
            np.testing.assert_allclose(ours.S, wanted[:rank], 0, 1e-5 * wanted[0])


if __name__ == "__main__":
    if sys.argv[1] == "cold":
        print(cold(*sys.argv[2:]))
    elif sys.argv[1] == "checkpoint-svd" and any(map(os.environ.get, _BLAS_SETTINGS)):
        plain = {key: value for key, value in os.environ.items() if key not in _BLAS_SETTINGS}
        subprocess.run(
            [sys.executable, "-m", "benchmarks.ragged", sys.argv[1]], env=plain, check=True
        )
    else:
        for line in globals()[sys.argv[1].replace("-", "_")]():
            print(line, flush=True)
