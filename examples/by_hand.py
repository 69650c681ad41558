"""What people write today for per-sample squared Jacobian norms, and races against it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import jacrev, jvp, vmap

import derivant as dv

Function = Callable[[Tensor], Tensor]


def column_loop(f: Function, x: Tensor) -> Tensor:
    """Runs the network again for every column."""
    columns = (jvp(f, (x,), (unit.expand_as(x),))[1] for unit in torch.eye(x.shape[1]))
    return sum(column.square().sum(1) for column in columns)


def chunked_vmap(f: Function, x: Tensor, chunk: int) -> Tensor:
    return vmap(lambda sample: jacrev(f)(sample).square().sum(), chunk_size=chunk)(x)


@torch.no_grad()
def race(f: Function, x: Tensor, chunks: tuple[int, ...]) -> None:
    """Print the plan, and the time of each way."""
    print(dv.jacobian(f, x, batched=True).plan("squared_norm"), end="\n\n", flush=True)
    candidates = {
        "derivant": lambda x: dv.jacobian(f, x, batched=True).squared_norm(),
        **{f"vmap, chunks of {n}": lambda x, n=n: chunked_vmap(f, x, n) for n in chunks},
        "column loop": lambda x: column_loop(f, x),
    }
    print(dv.bench(candidates, x))


def row_loop(f: Function, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    rows = (torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in f(x).unbind(1))
    return sum(row.square().sum(1) for row in rows)


def race_steps(loss: Function, model: nn.Module, x: Tensor, strength: float) -> None:
    """Print the time of a loss and its gradient. `loss` is Derivant's, of an autoencoder."""

    def by_hand(penalty: Callable[[Function, Tensor], Tensor]) -> Function:
        return lambda x: ((model(x) - x).square().sum(1) + strength * penalty(model, x)).mean()

    def step(loss: Function) -> Callable[[Tensor], tuple[Tensor, ...]]:
        return lambda x: torch.autograd.grad(loss(x), list(model.parameters()))

    losses = {
        "derivant, traced": dv.simplify(loss),
        "derivant, compiled": dv.simplify(loss, compile=True),
        "derivant, direct": loss,
        "vmap of jacrev": by_hand(lambda f, x: chunked_vmap(f, x, len(x))),
        "loop of autograd.grad": by_hand(row_loop),
    }
    print(dv.bench({name: step(each) for name, each in losses.items()}, x, seconds=4))
