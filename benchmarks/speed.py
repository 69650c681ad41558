"""One workload in one framework, beside the best of its baselines."""

import sys
from importlib import import_module
from pathlib import Path
from time import perf_counter

import numpy as np

import derivant as dv
from benchmarks.workloads import PLAIN, WORKLOADS, Workload

RESULTS = Path(__file__).parent / "results"
FINALISTS = 3


def run(workload: Workload, framework: str) -> str:
    side = {"sparse": "stencil", "laplacian": "laplacians"}.get(workload.quantity)
    module = import_module(f"benchmarks.{side or f'{framework}_side'}")
    setup = getattr(module, f"{framework}_setup") if side else module.setup
    ours, baselines, args = setup(workload)
    candidates, first = ours | baselines, {}

    def once(name: str) -> float:
        start = perf_counter()
        np.asarray(candidates[name](*args).sum().tolist())
        first.setdefault(name, perf_counter() - start)
        return perf_counter() - start

    # A heat, to drop the slow baselines. Long ones are not worth a second, warm run.
    def heat(name: str) -> float:
        cold = once(name)
        slow = cold > 4 and workload.cold_floor is None
        return cold if slow else min(once(name) for _ in range(1 if cold > 1 and not side else 4))

    once("derivant")
    finalists = sorted(baselines, key=heat)[:FINALISTS]
    names = dict.fromkeys([*finalists, *({PLAIN} & baselines.keys())])
    results = dv.bench(ours | {name: baselines[name] for name in names}, *args, seconds=6)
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
        floor_of(ratio.value, floor),
    ]
    rows = [cells]
    if framework == "jax" and workload.plain_floor:
        plain = results.ratio(PLAIN, "derivant")
        speed = f"{plain.value:.3g}× ({plain.low:.3g} to {plain.high:.3g})"
        theirs = f"{results[PLAIN].median * 1e3:,.3g} ms ({PLAIN})"
        rows.append(
            [
                workload.name,
                framework,
                "",
                theirs,
                speed,
                floor_of(plain.value, workload.plain_floor),
            ]
        )
    if framework == "jax" and workload.cold_floor:
        quickest = min(baselines, key=first.__getitem__)
        cold = first[quickest] / first["derivant"]
        times = [
            f"{first['derivant']:.3g} s",
            f"{first[quickest]:.3g} s ({quickest})",
            f"{cold:.3g}×",
        ]
        rows.append(
            [f"{workload.name}, cold", framework, *times, floor_of(cold, workload.cold_floor)]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def floor_of(ratio: float, floor: float) -> str:
    return f"{floor}×" + ("" if ratio >= floor else " MISSED")


if __name__ == "__main__":
    print(run(next(w for w in WORKLOADS if w.name == sys.argv[1]), sys.argv[2]))
