"""One workload in one framework, beside the best of its baselines."""

import sys
from importlib import import_module
from pathlib import Path
from time import perf_counter

import numpy as np

import derivant as dv
from benchmarks.workloads import WORKLOADS, Workload

RESULTS = Path(__file__).parent / "results"
FINALISTS = 3


def run(workload: Workload, framework: str) -> str:
    ours, baselines, args = import_module(f"benchmarks.{framework}_side").setup(workload)

    def once(name: str) -> float:
        start = perf_counter()
        np.array(baselines[name](*args).tolist())
        return perf_counter() - start

    # A heat, to drop the slow baselines. Long ones are not worth a second, warm run.
    def heat(name: str) -> float:
        cold = once(name)
        return cold if cold > 4 else min(once(name) for _ in range(1 if cold > 1 else 4))

    finalists = sorted(baselines, key=heat)[:FINALISTS]
    results = dv.bench(ours | {name: baselines[name] for name in finalists}, *args, seconds=6)
    RESULTS.mkdir(exist_ok=True)
    results.save(RESULTS / f"{workload.name}-{framework}.json")
    print(f"\n{workload.name}, {framework}\n{results}", file=sys.stderr)

    best = min(finalists, key=lambda name: results[name].median)
    ratio, floor = results.ratio(best, "derivant"), workload.floors[framework]
    times = [f"{results[name].median * 1e3:,.3g} ms" for name in ours]
    cells = [
        workload.name,
        framework,
        times[0] + "".join(f" (eager {time})" for time in times[1:]),
        f"{float(f'{results[best].median * 1e3:.3g}'):,g} ms ({best})",
        f"{ratio.value:.3g}× ({ratio.low:.3g} to {ratio.high:.3g})",
        f"{floor}×" + ("" if ratio.value >= floor else " MISSED"),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(run(next(w for w in WORKLOADS if w.name == sys.argv[1]), sys.argv[2]))
