"""Smooths a pretrained distilgpt2 MLP block with a per-token Jacobian penalty.

Needs `transformers`, and downloads the model from huggingface.co on its first run.
"""

import torch
from by_hand import race
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import derivant as dv

MODEL = "distilbert/distilgpt2"
TEXT = "A derivative says how far the output of a function moves when its input is nudged."


def load() -> tuple[nn.Module, Tensor]:
    """The third layer's MLP, and its input for each token of the text."""
    model = AutoModel.from_pretrained(MODEL).eval()
    block, seen = model.h[2].mlp, []
    with block.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return block, seen[0][0]


def train(block: nn.Module, tokens: Tensor) -> None:
    target = block(tokens).detach()
    optimiser = torch.optim.Adam(block.parameters(), 2e-4)
    print("step  mean |J|^2   drift of the output")
    for step in range(6):
        J = dv.jacobian(block, tokens, batched=True, memory="256MB")
        norm, drift = J.squared_norm().mean(), (J.value - target).square().sum(1).mean()
        print(f"{step:4} {norm.item():11,.0f} {drift.item():21.1f}", flush=True)
        optimiser.zero_grad()
        (drift + norm).backward()
        optimiser.step()


def main() -> None:
    block, tokens = load()
    train(block, tokens)
    print()
    race(block, tokens, chunks=(1,))


if __name__ == "__main__":
    main()
