"""A whole training step in PyTorch: the loss, and its gradient in the weights."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacfwd, jacrev
from torch.fx.experimental.proxy_tensor import make_fx

import derivant as dv
from benchmarks.speed import RESULTS
from benchmarks.torch_side import DEVICE, by_directions, by_samples, mlp
from benchmarks.workloads import Candidates, chunk_sizes
from derivant._util.text import format_seconds

HEADER = (
    "Step | Best eager way | That way, traced by `make_fx` and compiled | Direct | Traced "
    "| Compiled | First traced call"
)
Penalty = Callable[[Callable[[Tensor], Tensor], Tensor], tuple[Tensor, Tensor]]
"""From a network and a batch, to the outputs and each sample's penalty."""
_LONGEST_UNROLLED = 64
"""A loop over more rows than this takes many minutes to compile."""


class Step(NamedTuple):
    quantity: str
    widths: tuple[int, ...]
    batch: int
    resampled: bool = False
    """Whether every step has another batch size, of about `batch`."""


STEPS = {
    "flow-2": Step("trace", (2, 64, 64, 2), 256),
    "flow-64": Step("trace", (64, 256, 256, 64), 256),
    "encoder": Step("squared_norm", (32, 64, 8), 64),
    "classifier-step": Step("squared_norm", (784, 256, 256, 10), 64),
    "wide-step": Step("squared_norm", (1024, 256, 256, 1024), 16),
    "resampled": Step("trace", (2, 64, 64, 2), 256, resampled=True),
}


def by_rows(quantity: str, f: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    y, total = f(x), 0
    for i in range(y.shape[1]):
        (row,) = torch.autograd.grad(y[:, i].sum(), x, create_graph=True)
        total = total + (row[:, i] if quantity == "trace" else row.square().sum(1))
    return y, total


def by_batched_rows(
    quantity: str, f: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    y = f(x)
    units = torch.eye(y.shape[1], device=x.device)[:, None].expand(-1, *y.shape)
    (rows,) = torch.autograd.grad(y, x, units, create_graph=True, is_grads_batched=True)
    return y, rows.diagonal(0, 0, 2).sum(1) if quantity == "trace" else rows.square().sum((0, 2))


def _with_value(penalty: Callable[..., Tensor]) -> Penalty:
    return lambda f, x: (f(x), penalty(f, x))


def eager_ways(step: Step) -> dict[str, Penalty]:
    quantity = step.quantity
    ways: dict[str, Penalty] = {
        "a loop of autograd.grad": partial(by_rows, quantity),
        "is_grads_batched": partial(by_batched_rows, quantity),
    }
    for forward, mode, jacobian in (False, "reverse", jacrev), (True, "forward", jacfwd):
        for chunk in [None] if step.resampled else chunk_sizes(step.batch, 4):
            penalty = partial(by_samples, jacobian, quantity, chunk)
            ways[f"{mode}, {chunk or 'all'} samples"] = _with_value(penalty)
        for chunk in chunk_sizes(step.widths[0 if forward else -1], 16):
            penalty = partial(by_directions, forward, quantity, chunk)
            ways[f"{mode}, {chunk} directions"] = _with_value(penalty)
    return ways


def by_derivant(quantity: str, f: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    J = dv.jacobian(f, x, batched=True)
    return J.value, J.trace() if quantity == "trace" else J.squared_norm()


def loss_of(penalty: Penalty, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    y, per_sample = penalty(f, x)
    return (y.square().sum(1) + per_sample).mean()


def by_make_fx(
    loss_with: Callable[..., Tensor], model: nn.Module, x: Tensor, dynamic: bool
) -> Callable[..., Tensor]:
    """What libraries of flows and force fields build by hand, for `loss_with(network, x)`."""
    names, weights = zip(*model.named_parameters(), strict=True)

    def loss(x: Tensor, *weights: Tensor) -> Tensor:
        given = dict(zip(names, weights, strict=True))
        return loss_with(lambda x: functional_call(model, given, (x,)), x)

    graph = make_fx(loss, tracing_mode="symbolic" if dynamic else "real")(x, *weights)
    # Autograd saves by `detach`, which in the traced graph would stop the outer gradient.
    for node in list(graph.graph.nodes):
        if node.target is torch.ops.aten.detach.default:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    graph.recompile()
    compiled = torch.compile(graph, dynamic=dynamic)
    return lambda x: compiled(x, *weights)


def problem(step: Step) -> tuple[nn.Module, list[Tensor]]:
    """With resampling, there are `step.batch` sizes, which recur in one shuffled order."""
    torch.manual_seed(0)
    sizes = [step.batch]
    if step.resampled:
        sizes = (step.batch // 2 + torch.randperm(step.batch)).tolist()
    batches = [torch.randn(size, step.widths[0], device=DEVICE) for size in sizes]
    return mlp(step.widths).to(DEVICE), batches


def stepping(
    loss: Callable[[Tensor], Tensor], model: nn.Module, batches: list[Tensor]
) -> Callable[[], object]:
    weights, stream = list(model.parameters()), cycle(batches)
    return lambda: torch.autograd.grad(loss(next(stream)), weights, materialize_grads=True)


def _best_of(candidate: Callable[[], object], runs: int) -> float:
    def seconds() -> float:
        start = perf_counter()
        candidate()[0].sum().item()
        return perf_counter() - start

    first = seconds()
    return first if first > 2 else min(seconds() for _ in range(runs))


def first_call(step: Step) -> float:
    model, batches = problem(step)
    loss = dv.simplify(partial(loss_of, partial(by_derivant, step.quantity), model))
    start = perf_counter()
    loss(batches[0]).backward()
    return perf_counter() - start


def run(name: str) -> str:
    step = STEPS[name]
    (model, batches), ways = problem(step), eager_ways(step)
    losses = {way: partial(loss_of, penalty, model) for way, penalty in ways.items()}
    heats = {way: _best_of(stepping(loss, model, batches[:1]), 8) for way, loss in losses.items()}
    finalists = sorted(heats, key=heats.__getitem__)[:3]
    ours = partial(loss_of, partial(by_derivant, step.quantity), model)
    losses = {way: losses[way] for way in finalists}
    losses |= {
        "direct": ours,
        "traced": dv.simplify(ours),
        "compiled": dv.simplify(ours, compile=True),
    }
    if (
        ways[finalists[0]] is not ways["a loop of autograd.grad"]
        or step.widths[-1] <= _LONGEST_UNROLLED
    ):
        eager = partial(loss_of, ways[finalists[0]])
        losses["make_fx"] = by_make_fx(eager, model, batches[0], step.resampled)
    for batch in batches[:8]:
        wanted = torch.autograd.grad(losses[finalists[0]](batch), list(model.parameters()))
        for loss in losses.values():
            found = torch.autograd.grad(loss(batch), list(model.parameters()))
            torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)
    candidates: Candidates = {way: stepping(loss, model, batches) for way, loss in losses.items()}
    results = dv.bench(candidates, seconds=12, check=False)
    RESULTS.mkdir(exist_ok=True)
    results.save(RESULTS / f"{name}-torch.json")
    print(f"\n{name}\n{results}", file=sys.stderr)

    best = min(finalists, key=lambda way: results[way].median)

    def cell(way: str) -> str:
        if way not in candidates:
            return ""
        return f"{format_seconds(results[way].median)}, {results.ratio(best, way).value:.3g}×"

    command = [sys.executable, "-m", "benchmarks.steps", name, "first"]
    first = min(float(subprocess.check_output(command)) for _ in range(3))
    cells = [name, f"{format_seconds(results[best].median)} ({best})"]
    cells += [*map(cell, ("make_fx", "direct", "traced", "compiled")), f"{first:.2f} s"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(first_call(STEPS[sys.argv[1]]) if sys.argv[2:] else run(sys.argv[1]))
