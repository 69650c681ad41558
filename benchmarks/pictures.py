"""How long a first view takes, how true the predicted peak is, and what names cost."""

import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import derivant as dv
from benchmarks import models

HEADERS = {
    "views": "Function | Framework | Operations | Nodes in the first view | Graph, HTML and SVG",
    "peaks": "Model | Saved | Predicted peak | Measured peak | Error",
    "names": "Framework | label | scope",
}


def _chain(xp: Any) -> models.Problem:
    def loss(x: Any) -> Any:
        for _ in range(34_000):
            x = xp.sin(x)
        return x.sum()

    return loss, (xp.ones(8),)


def views(framework: str, xp: Any) -> Iterator[str]:
    problems = {"GRU, 300 steps": models.gru(xp, xp.asarray), "34,000 sines": _chain(xp)}
    if framework == "torch":
        problems["distilgpt2's loss"] = models.distilgpt2()
    for name, (f, args) in problems.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            picture = dv.grad_graph(f, *args)
            for suffix in "html", "svg":
                picture.save(Path(folder, f"g.{suffix}"))
            seconds = time.perf_counter() - start
            svg = Path(folder, "g.svg").read_text()
        nodes = svg.count("<title>n") - svg.count('class="edge"')
        count = len(picture._execution.ops)
        yield f"| {name} | {framework} | {count:,} | {nodes} | {seconds:.1f} s |"


def peaks(framework: str, xp: Any) -> Iterator[str]:
    problems = {
        "MLP 784-512×5-10, batch 512": models.mlp,
        "ResNet-18, 8 images of 224²": models.resnet,
        "distilgpt2, 2 × 128 tokens": models.distilgpt2,
        "distilgpt2, 4 × 512 tokens": lambda: models.distilgpt2(4, 512),
    }
    for name, build in problems.items() if framework == "torch" else ():
        f, args = build()
        m = dv.memory(f, *args, wrt=0)
        sizes = (f"{n / 1e6:,.1f} MB" for n in (m.saved_bytes, m.peak_bytes, m.measured_peak_bytes))
        yield f"| {name} | {' | '.join(sizes)} | {m.peak_bytes / m.measured_peak_bytes - 1:z.1%} |"


def names(framework: str, xp: Any) -> Iterator[str]:
    x = xp.ones(8)

    def scope() -> None:
        with dv.scope("name"):
            pass

    times = (min(timeit.repeat(f, number=10_000)) * 100 for f in (lambda: dv.label(x, "x"), scope))
    yield f"| {framework} | {' | '.join(f'{t:.1f} µs' for t in times)} |"


if __name__ == "__main__":
    table, framework = sys.argv[1:]
    xp = import_module("jax.numpy" if framework == "jax" else framework)
    print("\n".join({"views": views, "peaks": peaks, "names": names}[table](framework, xp)))
