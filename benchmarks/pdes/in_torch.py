"""Each residual by `dv.partials` and by unchanged `autograd.grad` code, beside the eager ways."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch
from torch import Tensor, nn

import derivant as dv
from benchmarks.pdes.problems import EQUATIONS, Equation, arrays, by_nesting, by_partials, loss_of
from benchmarks.speed import RESULTS
from benchmarks.steps import by_make_fx, stepping
from benchmarks.torch_side import DEVICE
from derivant._util.text import format_seconds

Network = Callable[[Tensor], Tensor]


def problem(equation: Equation) -> tuple[nn.Module, Tensor]:
    layers, x = arrays(equation)
    modules: list[nn.Module] = []
    for weight, bias in layers:
        linear = nn.Linear(*weight.shape)
        linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
        modules += [linear, nn.Tanh()]
    return nn.Sequential(*modules[:-1]).to(DEVICE), torch.tensor(x, device=DEVICE)


def by_autograd(equation: Equation, net: Network, x: Tensor) -> list[Tensor]:
    x, gradients = x.detach().requires_grad_(), {}

    def slope(y: Tensor, column: int) -> Tensor:
        if y not in gradients:
            (gradients[y],) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        return gradients[y][:, column]

    y = net(x)
    return by_nesting(equation, [y[:, i] for i in range(equation.outputs)], slope, sum)


def by_jvp(equation: Equation, net: Network, x: Tensor) -> list[Tensor]:
    """Each field is a function of the points, and has all the network's outputs."""
    units = torch.eye(equation.inputs, device=x.device)

    def slope(f: Network, column: int) -> Network:
        return lambda x: torch.func.jvp(f, (x,), (units[column].expand_as(x).contiguous(),))[1]

    def add(fields: list[Network]) -> Network:
        return lambda x: sum(f(x) for f in fields)

    factors = list(dict.fromkeys(factors for _, factors in equation.needs))
    fields = by_nesting(equation._replace(needs=[(0, x) for x in factors]), [net], slope, add)
    values = {key: f(x) for key, f in zip(factors, fields, strict=True)}
    return [values[key][:, output] for output, key in equation.needs]


def loss_by(
    way: Callable[..., list[Tensor]], equation: Equation, net: Network, x: Tensor
) -> Tensor:
    return loss_of(equation, way(equation, net, x))


def first_call(equation: Equation, way: Callable[..., list[Tensor]]) -> float:
    net, x = problem(equation)
    start = perf_counter()
    dv.simplify(partial(loss_by, way, equation, net))(x).backward()
    return perf_counter() - start


def run(name: str, compiles: bool = True) -> str:
    equation = EQUATIONS[name]
    net, x = problem(equation)
    autograd, jvp, ours = (
        partial(loss_by, way, equation, net) for way in (by_autograd, by_jvp, by_partials)
    )
    losses = {
        "autograd.grad": autograd,
        "func.jvp": jvp,
        "direct": ours,
        "traced": dv.simplify(ours),
        "autograd.grad, traced": dv.simplify(autograd),
    }
    if compiles:
        losses["make_fx"] = by_make_fx(partial(loss_by, by_autograd, equation), net, x, False)
        losses["compiled"] = dv.simplify(ours, compile=True)
        losses["autograd.grad, compiled"] = dv.simplify(autograd, compile=True)
    candidates = {way: stepping(loss, net, [x]) for way, loss in losses.items()}
    wanted = candidates["autograd.grad"]()
    scale = max(float(gradient.abs().max()) for gradient in wanted)
    for candidate in candidates.values():
        torch.testing.assert_close(candidate(), wanted, rtol=1e-3, atol=1e-4 * scale)
    results = dv.bench(candidates, seconds=12 if compiles else 5, check=False)
    RESULTS.mkdir(exist_ok=True)
    results.save(RESULTS / f"{name}-torch.json")
    print(f"\n{name}\n{results}", file=sys.stderr)
    best = min("autograd.grad", "func.jvp", key=lambda way: results[way].median)

    def cell(way: str) -> str:
        if way not in candidates:
            return ""
        return f"{format_seconds(results[way].median)}, {results.ratio(best, way).value:.3g}×"

    command = [sys.executable, "-m", "benchmarks.pdes.in_torch", name]
    first = max(float(subprocess.check_output([*command, way])) for way in FIRST_CALLS)
    cells = [name, f"{format_seconds(results[best].median)} ({best})"]
    cells += map(cell, ("make_fx", "direct", "traced", "compiled"))
    cells += [cell("autograd.grad, traced"), cell("autograd.grad, compiled"), f"{first:.2f} s"]
    return f"| {' | '.join(cells)} |"


_SLOW_TO_COMPILE = ("biharmonic-5",)
"""Its eager way has over 6,000 operations."""
FIRST_CALLS = {"partials": by_partials, "autograd": by_autograd}

if __name__ == "__main__":
    name, mode = [*sys.argv[1:], ""][:2]
    if mode in FIRST_CALLS:
        print(first_call(EQUATIONS[name], FIRST_CALLS[mode]))
    else:
        print(run(name, mode != "uncompiled" and name not in _SLOW_TO_COMPILE))
