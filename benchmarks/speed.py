"""One workload in one framework, beside the best of its baselines."""

import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import derivant as dv
from benchmarks.workloads import JET, PLAIN, WORKLOADS, Candidates, Workload
from derivant._util.text import format_seconds

RESULTS = Path(__file__).parent / "results"
FINALISTS = 3


def setup(workload: Workload, framework: str) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    """Our candidates, the baselines, and their arguments."""
    modules = {"sparse": "stencil", "laplacian": "laplacians", "derivative": "formulas"}
    both = modules.get(workload.quantity)
    module = import_module(f"benchmarks.{both or f'{framework}_side'}")
    return getattr(module, f"{framework}_setup" if both else "setup")(workload)


def seconds(candidate: Callable[..., Any], args: tuple[Any, ...]) -> float:
    start = perf_counter()
    result = candidate(*args)
    getattr(result, "block_until_ready", result.tolist)()
    return perf_counter() - start


def cold_seconds(workload: Workload, framework: str, name: str) -> float:
    """The first call in a process of its own, which has made its imports. The best of three."""
    command = [sys.executable, "-m", "benchmarks.speed", workload.name, framework, name]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def run(workload: Workload, framework: str) -> str:
    ours, baselines, args = setup(workload, framework)

    # A heat, to drop the slow baselines. Long ones are not worth a second, warm run.
    def heat(name: str) -> float:
        cold = seconds(baselines[name], args)
        if cold > 4 and not workload.cold:
            return cold
        runs = 1 if cold > 1 and not workload.cold else 4
        return min(seconds(baselines[name], args) for _ in range(runs))

    heats = {name: heat(name) for name in baselines if name != JET}
    finalists = sorted(heats, key=heats.__getitem__)[: FINALISTS if min(heats.values()) < 2 else 1]
    print({name: round(time, 4) for name, time in heats.items()}, file=sys.stderr)
    names = dict.fromkeys([*finalists, *({PLAIN, JET} & baselines.keys())])
    results = dv.bench(ours | {name: baselines[name] for name in names}, *args, seconds=6)
    RESULTS.mkdir(exist_ok=True)
    results.save(RESULTS / f"{workload.name}-{framework}.json")
    print(f"\n{workload.name}, {framework}\n{results}", file=sys.stderr)

    best = min(finalists, key=lambda name: results[name].median)
    ratio = results.ratio(best, "derivant")
    times = [format_seconds(results[name].median) for name in ours]
    cells = [
        workload.name,
        framework,
        times[0] + "".join(f" (eager {time})" for time in times[1:]),
        f"{format_seconds(results[best].median)} ({best})",
        f"{ratio.value:.3g}× ({ratio.low:.3g} to {ratio.high:.3g})",
    ]
    rows = [cells]
    for name in {PLAIN, JET} & baselines.keys():
        other = results.ratio(name, "derivant")
        speed = f"{other.value:.3g}× ({other.low:.3g} to {other.high:.3g})"
        theirs = f"{format_seconds(results[name].median)} ({name})"
        rows.append([workload.name, framework, "", theirs, speed])
    if framework == "jax" and workload.cold:
        first = {name: cold_seconds(workload, framework, name) for name in ["derivant", *names]}
        quickest = min(names.keys() - {JET}, key=first.__getitem__)
        cold = first[quickest] / first["derivant"]
        times = [
            format_seconds(first["derivant"]),
            f"{format_seconds(first[quickest])} ({quickest})",
            f"{cold:.3g}×",
        ]
        rows.append([f"{workload.name}, cold", framework, *times])
        if JET in first:
            cells = [
                f"{format_seconds(first[JET])} ({JET})",
                f"{first[JET] / first['derivant']:.3g}×",
            ]
            rows.append([f"{workload.name}, cold", framework, "", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    chosen = next(workload for workload in WORKLOADS if workload.name == sys.argv[1])
    if len(sys.argv) > 3:
        ours, baselines, args = setup(chosen, sys.argv[2])
        print(seconds((ours | baselines)[sys.argv[3]], args))
    else:
        print(run(chosen, sys.argv[2]))
