"""The PyTorch candidates. Our time includes the forward pass, recording and planning."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jacfwd, jacrev, jvp, vjp, vmap

import derivant as dv
from benchmarks.workloads import IMAGE_CHUNKS, Candidates, Workload, chunk_sizes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(widths: tuple[int, ...]) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def gpt2_block(tokens: int) -> tuple[nn.Module, Tensor]:
    """`h[2].mlp` of distilgpt2, and what it is given for a piece of text."""
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModel.from_pretrained(name).eval()
    text = "The derivative of a function says how its output moves when its input does. " * 8
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens]
    block, seen = model.h[2].mlp, []
    with block.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        model(ids)
    return block, seen[0][0]


def resnet_stem() -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained("microsoft/resnet-50").eval().embedder


def convolutions() -> nn.Module:
    layers = (nn.Conv2d(channels, 16, 3, padding=1) for channels in (3, 16, 16))
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.GELU())])


def by_samples(jacobian: Any, quantity: str, chunk: int, f: nn.Module, x: Tensor) -> Tensor:
    def one(sample: Tensor) -> Tensor:
        matrix = jacobian(f)(sample)
        return matrix.trace() if quantity == "trace" else matrix.square().sum()

    return vmap(one, chunk_size=chunk)(x)


def by_directions(forward: bool, quantity: str, chunk: int, f: nn.Module, x: Tensor) -> Tensor:
    y, pull = vjp(f, x)
    like = x if forward else y

    def one(unit: Tensor) -> Tensor:
        seed = unit.view(like.shape[1:]).expand_as(like)
        line = jvp(f, (x,), (seed,))[1] if forward else pull(seed)[0]
        return line @ unit if quantity == "trace" else line.square().flatten(1).sum(1)

    return vmap(one, chunk_size=chunk)(torch.eye(like[0].numel(), device=x.device)).sum(0)


def problem(workload: Workload) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    if workload.widths:
        f, x = mlp(workload.widths), torch.randn(workload.batch, workload.widths[0])
    elif workload.name == "conv":
        f, x = convolutions(), torch.randn(workload.batch, 3, 32, 32)
    elif workload.name == "resnet-stem":
        f, x = resnet_stem(), torch.randn(workload.batch, 3, 64, 64)
    else:
        f, x = gpt2_block(workload.batch)
    return f.to(DEVICE), x.to(DEVICE)


def setup(workload: Workload) -> tuple[Candidates, Candidates, tuple[Any, ...]]:
    """Our candidates, the baselines, and their arguments."""
    (f, x), quantity = problem(workload), workload.quantity
    baselines: Candidates = {}
    # An image has several times more rows than columns, so reverse mode cannot win.
    is_image = x.ndim > 2
    for chunk in IMAGE_CHUNKS if is_image else ():
        baselines[f"forward, {chunk} directions"] = partial(by_directions, True, quantity, chunk, f)
    modes = [] if is_image else [(False, "reverse", jacrev), (True, "forward", jacfwd)]
    for forward, mode, jacobian in modes:
        for chunk in chunk_sizes(workload.batch):
            baselines[f"{mode}, {chunk} samples"] = partial(
                by_samples, jacobian, quantity, chunk, f
            )
        for chunk in chunk_sizes((x if forward else f(x)).shape[1]):
            name = f"{mode}, {chunk} directions"
            baselines[name] = partial(by_directions, forward, quantity, chunk, f)

    def ours(x: Tensor) -> Tensor:
        return getattr(dv.jacobian(f, x, batched=True), quantity)()

    quiet = torch.no_grad()
    return {"derivant": quiet(ours)}, {name: quiet(g) for name, g in baselines.items()}, (x,)
