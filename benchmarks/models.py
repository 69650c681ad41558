"""Models of real size, for pictures and memory reports. Each gives a loss and its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Problem = tuple[Callable[..., Any], tuple[Any, ...]]


def _classifying(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(model(x), y)


def mlp(batch: int = 512) -> Problem:
    hidden = (nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(4))
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), *hidden, nn.Linear(512, 10))
    return _classifying, (model, torch.randn(batch, 784), torch.randint(10, (batch,)))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.shortcut = nn.Identity()
        if stride > 1:
            narrowing = nn.Conv2d(before, after, 1, stride, bias=False)
            self.shortcut = nn.Sequential(narrowing, nn.BatchNorm2d(after))

    def forward(self, x: Tensor) -> Tensor:
        h = self.body(x)
        h += self.shortcut(x)
        return h.relu_()


def resnet(batch: int = 8) -> Problem:
    """ResNet-18."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    return _classifying, (model, torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,)))


def distilgpt2(batch: int = 2, length: int = 128, *, pretrained: bool = True) -> Problem:
    """Without `pretrained`, the same architecture with random weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    if pretrained:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    else:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))

    def loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    return loss, (model.train(), torch.randint(50257, (batch, length)))


def gru(xp: Any, array: Callable[[Any], Any], steps: int = 300) -> Problem:
    """Written out as a Python loop, with no scopes, for either framework."""

    def loss(weights: dict[str, Any], xs: Any) -> Any:
        h = xp.zeros_like(xs[0])
        for t in range(steps):
            x = xs[t]
            r = 1 / (1 + xp.exp(-(x @ weights["xr"] + h @ weights["hr"])))
            z = 1 / (1 + xp.exp(-(x @ weights["xz"] + h @ weights["hz"])))
            n = xp.tanh(x @ weights["xn"] + r * (h @ weights["hn"]))
            h = (1 - z) * n + z * h
        return (h * h).sum()

    weights = {a + b: array(torch.randn(64, 64).numpy(force=True) / 8) for a in "xh" for b in "rzn"}
    return loss, (weights, array(torch.randn(steps, 16, 64).numpy(force=True)))
