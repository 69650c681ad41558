"""Time and memory of one named workload, at its batch and at ten times that."""

import sys
from importlib import import_module

import derivant as dv
from benchmarks.allocator import jax_peak, torch_peak
from benchmarks.ordinary.cases import NAMED
from derivant._util.text import format_seconds


def row(framework: str, name: str, times: int) -> str:
    case = NAMED[name]
    model = case.model._replace(batch=times * case.model.batch)
    ways = import_module(f"benchmarks.ordinary.{framework}_ways")
    problem = ways.Problem(case._replace(model=model))
    ours = problem.ours()
    seconds = dv.bench({"ours": ours}, seconds=2)["ours"].median
    total, gradient = (
        torch_peak(work) if framework == "torch" else jax_peak(work.func, *work.args)
        for work in (ours, problem.gradient)
    )
    cells = [name, framework, f"{model.batch:,}", format_seconds(seconds)]
    cells += [f"{size / 1e6:,.0f} MB" for size in (total, gradient, total - gradient)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(row(sys.argv[1], sys.argv[2], int(sys.argv[3])))
