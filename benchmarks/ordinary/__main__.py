"""One named workload, or the seeded spread of models, in one framework."""

import sys
from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np

import derivant as dv
from benchmarks.ordinary.cases import NAMED, PER_SAMPLE, Case, spread
from benchmarks.speed import RESULTS
from benchmarks.workloads import Candidates
from derivant._util.text import format_seconds

_ROUTES = ("contract", "stream", "colour", "loop")
_OUT_OF_THE_RACE = 3
"""A way that takes this many times the default's time in a heat is not timed again."""


def _working(ways: ModuleType, candidates: Candidates) -> dict[str, Any]:
    """The result of each that applies. A plain way or a peer may not work on a model."""
    results = {}
    for name, candidate in candidates.items():
        try:
            ways.wait_for(result := candidate())
        except (RuntimeError, dv.DerivantError) as error:
            print(f"{name} is left out: {str(error).splitlines()[0]}", file=sys.stderr)
        else:
            results[name] = ways.flattened(result)
    return results


def _seconds(ways: ModuleType, candidate: Callable[[], Any]) -> float:
    start = perf_counter()
    ways.wait_for(candidate())
    return perf_counter() - start


def _race(ways: ModuleType, case: Case, ours: Callable[[], Any], others: Candidates) -> Candidates:
    """Those of `others` that work. Each must give our result, unless its probes are its own."""
    wanted, results = ways.flattened(ours()), _working(ways, others)
    for name, result in results.items() if case.quantity != "probe" else ():
        error = np.linalg.norm(result - wanted) / np.linalg.norm(wanted)
        assert error < ways.TOLERANCE, f"{name} differs by {error:.2g} on {case}"
    return {name: others[name] for name in results}


def _cell(results: Any, name: str) -> str:
    return (
        f"{format_seconds(results[name].median)} ({name}), {results.ratio(name, 'ours').value:.2f}×"
    )


def named_row(ways: ModuleType, framework: str, name: str) -> str:
    case = NAMED[name]
    problem = ways.Problem(case)
    ours = problem.ours()
    plain, peers = (
        _race(ways, case, ours, some) for some in (problem.plain_ways(), problem.peers())
    )
    unit = {"gradient": problem.gradient} if case.quantity in PER_SAMPLE else {}
    results = dv.bench({"ours": ours} | plain | peers | unit, seconds=8, check=False)
    RESULTS.mkdir(exist_ok=True)
    results.save(RESULTS / f"{name}-{framework}.json")

    def best(some: Candidates) -> str:
        return _cell(results, min(some, key=lambda way: results[way].median)) if some else ""

    cells = [name, framework, format_seconds(results["ours"].median), best(plain), best(peers)]
    cells.append(f"{results.ratio('ours', 'gradient').value:.2f}" if unit else "")
    return f"| {' | '.join(cells)} |"


def spread_row(ways: ModuleType, framework: str, case: Case) -> str:
    problem = ways.Problem(case)
    ours, route, routes = problem.ours(), "", {}
    if case.quantity != "probe":  # an estimate has no routes
        route = problem.plan().route
        routes = {other: problem.ours(other) for other in _ROUTES if other != route}
    plain, routes = (_race(ways, case, ours, some) for some in (problem.plain_ways(), routes))
    limit = _OUT_OF_THE_RACE * min(_seconds(ways, ours) for _ in range(3))
    routes = {name: work for name, work in routes.items() if _seconds(ways, work) < limit}
    results = dv.bench({"ours": ours} | plain | routes, seconds=2, check=False)

    behind = max([1.0, *(results.ratio("ours", name).value for name in routes)])
    best = min(plain, key=lambda name: results[name].median)
    cells = [str(case.model), case.quantity, framework, route]
    cells += [format_seconds(results["ours"].median), f"{behind:.2f}", _cell(results, best)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    framework, name = sys.argv[1:]
    ways = import_module(f"benchmarks.ordinary.{framework}_ways")
    if name in NAMED:
        print(named_row(ways, framework, name))
    else:
        for case in spread():
            print(spread_row(ways, framework, case), flush=True)
