"""Runs each benchmark in a process of its own, and prints Markdown tables."""

import argparse
import subprocess
import sys
from collections.abc import Iterable

from benchmarks.check import HEADERS
from benchmarks.formulas import READY
from benchmarks.pictures import HEADERS as PICTURES
from benchmarks.ragged import HEADERS as RAGGED
from benchmarks.workloads import WORKLOADS

FRAMEWORKS = ("torch", "jax")


def row(*command: str) -> str:
    arguments = [sys.executable, "-m", *command]
    return subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def table(header: str, rows: Iterable[str]) -> None:
    for position, text in enumerate(rows):
        if not position:
            print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
        print(text, flush=True)


def main() -> None:
    names = [workload.name for workload in WORKLOADS] + [
        "memory",
        "detection",
        "orders",
        "check",
        "planted",
        "operators",
        *PICTURES,
        *RAGGED,
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(names)}")
    parser.add_argument("--framework", choices=FRAMEWORKS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    chosen = options.names or names
    frameworks = [options.framework] if options.framework else FRAMEWORKS

    rows = (
        row("benchmarks.speed", workload.name, framework)
        for workload in WORKLOADS
        for framework in frameworks
        if workload.name in chosen and framework in workload.floors
    )
    table("Workload | Framework | Derivant | Best baseline | Speed-up (95% interval) | Floor", rows)
    rows = (
        row("benchmarks.memory", framework, route, str(batch), mode)
        for framework in (frameworks if "memory" in chosen else ())
        for route, batches in (("default", (64, 640)), ("stream", (1, 10)))
        for mode in ("value", "gradient")
        for batch in batches
        if (route, mode, batch) != ("stream", "gradient", 10)  # minutes under the profiler
    )
    table("Framework | Route | Computes | Batch | Time | Peak | One gradient | Difference", rows)
    rows = (row("benchmarks.stencil", str(side)) for side in (128, 405) if "detection" in chosen)
    table("Unknowns | Entries | Colours | Detection and colouring | Peak memory", rows)
    ready = READY if "orders" in chosen else ()
    rows = (row("benchmarks.formulas", f, name) for name in ready for f in frameworks)
    table("Derivative | Framework | Operations | First call | Warm call", rows)
    checks = {"check": frameworks, "planted": frameworks, "operators": ("float64", "float32")}
    for name in filter(chosen.__contains__, checks):
        module = f"benchmarks.check.{'speed' if name == 'check' else name}"
        table(HEADERS[name], (row(module, argument) for argument in checks[name]))
    for name in filter(chosen.__contains__, PICTURES):
        table(
            PICTURES[name], filter(None, (row("benchmarks.pictures", name, f) for f in frameworks))
        )
    for name in filter(chosen.__contains__, RAGGED):
        table(RAGGED[name], [row("benchmarks.ragged", name)])


main()
