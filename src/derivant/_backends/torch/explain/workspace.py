"""What oneDNN's kernels allocate and free again, on the CPU. No operator shows it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from derivant._backends.torch.core import internals


def workspace_bytes(name: str, args: Sequence[Any], outputs: Sequence[Tensor]) -> int:
    """For the operators in which it is a large part of a model's peak. Otherwise 0."""
    if name in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"):
        return _of_lstm(*args[:3], is_backward=name.endswith("backward"))
    if name == "convolution" and _is_reordered(args[0], args[1], args[3:9]):
        x, weights = args[:2]
        return max(x.nbytes + weights.nbytes, outputs[0].nbytes)
    if name == "convolution_backward" and _is_reordered(args[1], args[2], args[4:10]):
        return sum(operand.nbytes for operand in args[:3])
    return 0


def _of_lstm(
    sequence: Tensor, weights: Tensor, hidden_weights: Tensor, *, is_backward: bool
) -> int:
    """The four gates of every time step, and the weights and their gradients in its own layout."""
    gates = sequence.shape[:-1].numel() * hidden_weights.shape[0] * sequence.element_size()
    return gates + (2 if is_backward else 1) * (weights.nbytes + hidden_weights.nbytes)


def _is_reordered(x: Tensor, weights: Tensor, settings: Sequence[Any]) -> bool:
    """Whether a convolution copies its operands into oneDNN's layout. Channels-last need not be."""
    if x.device.type != "cpu" or x.is_mkldnn or not (x.is_contiguous() and weights.is_contiguous()):
        return False
    return internals.convolves_with_onednn(x, weights, settings)
