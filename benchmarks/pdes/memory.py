"""Time and memory of the plate's step within a budget, at its points and at ten times as many."""

import sys
from functools import partial
from typing import Any

import derivant as dv
from benchmarks.allocator import jax_peak, torch_peak
from benchmarks.pdes.problems import EQUATIONS, arrays, by_partials, loss_of
from derivant._util.text import format_seconds

BUDGET = "32MB"


def run(framework: str, points: int) -> str:
    equation = EQUATIONS["plate"]._replace(points=points)

    def loss(net: Any, x: Any) -> Any:
        return loss_of(equation, by_partials(equation, net, x, memory=BUDGET))

    if framework == "torch":
        import torch

        from benchmarks.pdes.in_torch import problem

        net, x = problem(equation)
        args, peak, traced = (x,), torch_peak, dv.simplify(partial(loss, net))

        def step(x: Any) -> Any:
            return torch.autograd.grad(traced(x), list(net.parameters()), allow_unused=True)

        def gradient(x: Any) -> Any:
            return torch.autograd.grad(net(x).square().sum(), list(net.parameters()))
    else:
        import jax

        from benchmarks.pdes.in_jax import network

        args, peak = jax.tree.map(jax.numpy.asarray, arrays(equation)), jax_peak
        step = jax.jit(jax.grad(lambda layers, x: loss(partial(network, layers), x)))
        gradient = jax.grad(lambda layers, x: (network(layers, x) ** 2).sum())

    seconds = dv.bench({"ours": step}, *args, seconds=3)["ours"].median
    total, ordinary = peak(step, *args) / 1e6, peak(gradient, *args) / 1e6
    cells = [framework, f"{points:,}", BUDGET, format_seconds(seconds)]
    cells += [f"{total:.0f} MB", f"{ordinary:.0f} MB"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(run(sys.argv[1], int(sys.argv[2])))
