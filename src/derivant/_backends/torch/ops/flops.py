"""Roughly how much arithmetic an operator does."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""The position of the left factor."""


def flops(name: str, args: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int:
    """Two for each term of a product, and otherwise one for each entry."""
    if name in _PRODUCTS:
        return 2 * outputs[0].numel() * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        x, weight, transposed = args[0], args[1], args[6]
        return 2 * (x if transposed else outputs[0]).numel() * weight.numel() // weight.shape[0]
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return 2 * (args[0].numel() + outputs[0].numel()) * args[1].shape[-2]
    if name == "mkldnn_rnn_layer":
        return 2 * args[0].numel() // args[0].shape[-1] * (args[1].numel() + args[2].numel())
    return max((x.numel() for x in (*inputs, *outputs)), default=0)
