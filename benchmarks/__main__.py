"""Runs each benchmark in a process of its own, and writes its rows into `docs/benchmarks.md`."""

import argparse
import subprocess
import sys
from collections.abc import Iterable, Sequence

from benchmarks import (
    adapters,
    check,
    formulas,
    ordinary,
    page,
    pdes,
    pictures,
    ragged,
    spectral,
    steps,
    workers,
)
from benchmarks.ordinary.cases import NAMED
from benchmarks.pdes.problems import EQUATIONS
from benchmarks.workloads import FRAMEWORKS, WORKLOADS

NAMES = [workload.name for workload in WORKLOADS]
SPEED = "Workload | Framework | Derivant | Best baseline | Speed-up (95% interval)"
Commands = Iterable[Sequence[str]]

TABLES: dict[str, tuple[str, Commands]] = {
    "steps": (steps.HEADER, [("steps", name) for name in steps.STEPS]),
    "ordinary": (
        ordinary.HEADERS["ordinary"],
        [("ordinary", framework, name) for name in NAMED for framework in FRAMEWORKS],
    ),
    "scaling": (
        ordinary.HEADERS["scaling"],
        [
            ("ordinary.scaling", framework, name, times)
            for name in ("cnn-penalty", "cnn-clipped")
            for framework in FRAMEWORKS
            for times in ("1", "10")
        ],
    ),
    "spread": (ordinary.HEADERS["spread"], [("ordinary", name, "spread") for name in FRAMEWORKS]),
    "spectral": (spectral.HEADER, [("spectral", name) for name in FRAMEWORKS]),
    **{
        f"pdes-{framework}": (
            pdes.HEADERS[f"pdes-{framework}"],
            [(f"pdes.in_{framework}", name) for name in EQUATIONS],
        )
        for framework in FRAMEWORKS
    },
    "pdes-memory": (
        pdes.HEADERS["pdes-memory"],
        [("pdes.memory", framework, n) for framework in FRAMEWORKS for n in ("2048", "20480")],
    ),
    "memory": (
        "Framework | Route | Computes | Batch | Time | Peak | One gradient | Difference",
        [
            ("memory", framework, route, str(batch), mode)
            for framework in FRAMEWORKS
            for route, batches in (("default", (64, 640)), ("stream", (1, 10)))
            for mode in ("value", "gradient")
            for batch in batches
            if (route, mode, batch) != ("stream", "gradient", 10)  # minutes under the profiler
        ],
    ),
    "detection": (
        "Unknowns | Entries | Colours | Detection and colouring | Peak memory",
        [("stencil", "128"), ("stencil", "405")],
    ),
    "orders": (
        "Derivative | Framework | Operations | First call | Warm call",
        [("formulas", framework, name) for name in formulas.READY for framework in FRAMEWORKS],
    ),
    "check": (check.HEADERS["check"], [("check.speed", name) for name in FRAMEWORKS]),
    "solver": (
        check.HEADERS["solver"],
        [
            ("check.solver", name, dtype)
            for name in ("odeint", "odeint_adjoint")
            for dtype in ("float32", "float64")
        ],
    ),
    "planted": (check.HEADERS["planted"], [("check.planted", name) for name in FRAMEWORKS]),
    "operators": (
        check.HEADERS["operators"],
        [("check.operators", "float64"), ("check.operators", "float32")],
    ),
    **{
        name: (header, [("pictures", name, framework) for framework in FRAMEWORKS])
        for name, header in pictures.HEADERS.items()
    },
    **{name: (header, [("ragged", name)]) for name, header in ragged.HEADERS.items()},
    "adapters": (adapters.HEADER, [("adapters", change) for change in adapters.CHANGES]),
    "workers": (workers.HEADER, [("workers", name) for name in FRAMEWORKS]),
}


def measured(commands: Commands) -> list[str]:
    rows = []
    for module, *arguments in commands:
        command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(printed, end="", flush=True)
        rows += [line for line in printed.splitlines() if line.startswith("|")]
    return rows


def _place(row: str) -> tuple[int, int]:
    name, framework, *_ = page.cells(row)
    return NAMES.index(name.removesuffix(", cold")), FRAMEWORKS.index(framework)


def main() -> None:
    names = [*NAMES, *TABLES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(names)}")
    parser.add_argument("--framework", choices=FRAMEWORKS, help="only this one; the page is kept")
    parser.add_argument("--keep-page", action="store_true", help="only print the rows")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    left_out = set(FRAMEWORKS) - {options.framework} if options.framework else set()
    speed = {w.name: [("speed", w.name, f) for f in w.frameworks] for w in WORKLOADS}
    for name in options.names or names:
        header, commands = TABLES.get(name) or (SPEED, speed[name])
        print(f"\n| {header} |", flush=True)
        rows = measured(
            command
            for command in commands
            if left_out.isdisjoint([*command, name.removeprefix("pdes-")])
        )
        if not options.keep_page and not left_out:
            page.write(
                *(("speed", header, rows, _place) if name in speed else (name, header, rows))
            )
            page.draw()


if __name__ == "__main__":
    main()
