"""Time and memory for a Jacobian of 20,000 × 20,000 per sample, within 256 MB."""

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import derivant as dv
from benchmarks.allocator import jax_peak, torch_peak
from derivant._util.text import format_seconds

WIDTHS = (20_000, 32, 32, 20_000)
BUDGET = "256MB"


def run(framework: str, route: str, batch: int, mode: str) -> str:
    forced = None if route == "default" else route

    def ours(f: Callable[[Any], Any], x: Any) -> Any:
        return dv.jacobian(f, x, batched=True, memory=BUDGET).squared_norm(route=forced).sum()

    if framework == "torch":
        import torch

        from benchmarks.torch_side import DEVICE, mlp

        f, x = mlp(WIDTHS).to(DEVICE), torch.randn(batch, WIDTHS[0], device=DEVICE)
        args, peak, leaves = (x,), torch_peak, torch.utils._pytree.tree_leaves

        def gradient(x: Any) -> Any:
            x = x.detach().requires_grad_()
            return torch.autograd.grad(f(x).square().sum(), [x, *f.parameters()])

        def work(x: Any) -> Any:
            with torch.set_grad_enabled(mode == "gradient"):
                total = ours(f, x)
            if mode == "gradient":
                return torch.autograd.grad(total, list(f.parameters()), allow_unused=True)
            return total
    else:
        import jax

        from benchmarks.jax_side import initialise, mlp

        weights, x = initialise(WIDTHS), jax.random.normal(jax.random.key(0), (batch, WIDTHS[0]))
        f, args, peak, leaves = partial(mlp, weights), (weights, x), jax_peak, jax.tree.leaves
        gradient = jax.grad(lambda weights, x: (mlp(weights, x) ** 2).sum(), (0, 1))

        def value(weights: Any, x: Any) -> Any:
            return ours(partial(mlp, weights), x)

        work = jax.jit(jax.grad(value) if mode == "gradient" else value)

    if forced is None:
        seconds = dv.bench({"ours": work}, *args, seconds=1)["ours"].median
    else:  # one run takes seconds, so it is timed once, after compiling
        call = work.lower(*args).compile() if framework == "jax" else work
        start = perf_counter()
        float(leaves(call(*args))[0].sum())
        seconds = perf_counter() - start
    plan = dv.jacobian(f, x, batched=True, memory=BUDGET).plan(route=forced)
    total, ordinary = peak(work, *args) / 1e6, peak(gradient, *args) / 1e6
    cells = [framework, plan.route + " (forced)" * bool(forced), mode, f"{batch:,}"]
    cells += [format_seconds(seconds), f"{total:.0f} MB", f"{ordinary:.0f} MB"]
    return f"| {' | '.join(cells)} | {total - ordinary:.0f} MB |"


if __name__ == "__main__":
    print(run(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]))
