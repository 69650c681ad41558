"""The check of three inputs through an adaptive ODE solver, once, in a fresh process."""

import sys
from time import perf_counter
from typing import Any

import torch
import torchdiffeq

import derivant as dv
from derivant._util.text import format_seconds


def row(solver: str, dtype: str) -> str:
    torch.manual_seed(0)
    shapes = (8, 4), (4, 4), (4,)
    args = [torch.randn(shape, dtype=getattr(torch, dtype)) for shape in shapes]
    times = torch.linspace(0, 1, 5, dtype=args[0].dtype)

    def f(start: Any, matrix: Any, bias: Any) -> Any:
        options = {"adjoint_params": (matrix, bias)} if solver == "odeint_adjoint" else {}
        solve = getattr(torchdiffeq, solver)
        return solve(lambda _, y: torch.tanh(y @ matrix + bias), start, times, **options)

    start = perf_counter()
    report = dv.check(f, *args)
    seconds = format_seconds(perf_counter() - start)
    return f"| `{solver}` | {dtype} | {seconds} | {report.verdict} | {report.sensitivity:.1g} |"


if __name__ == "__main__":
    print(row(*sys.argv[1:]))
