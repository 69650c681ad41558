"""What people write today for per-sample squared Jacobian norms, and a race against it."""

from collections.abc import Callable

import torch
from torch import Tensor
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
