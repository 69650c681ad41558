"""Whether one model can have been tuned from the other. Both tests read little."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from derivant._cli.inputs import UsageError
from derivant._cli.svd.checkpoints import StoredTensor
from derivant._cli.svd.pairs import TensorPair

NAME_THE_BASE = "As --base, give the model that this one was tuned from"
_SAMPLED_MATRICES = 16
_UNRELATED_SHARE = 0.75
"""Not all, since tables of sines and the like are the same in any two models."""
_STANDARD_ERRORS = 4


def _entries(tensors: Iterable[StoredTensor | None]) -> int:
    return sum(prod(tensor.shape) for tensor in set(tensors) if tensor)


def require_same_layout(pairs: Sequence[TensorPair]) -> None:
    """Half of the smaller model has to match, which allows for a new head or a partial file."""
    apart = [pair for pair in pairs if not _is_alike(pair)]
    matched = set(pairs) - set(apart)
    for side in 0, 1:
        in_common = _entries(pair.sources[side] for pair in matched)
        if in_common and 2 * in_common >= _entries(pair.sources[side] for pair in pairs):
            return
    raise UsageError(
        f"the two models are unrelated: {len(matched)} of their {len(pairs)} tensors match "
        f"in name and shape. {_example(apart)} {NAME_THE_BASE}"
    )


def _is_alike(pair: TensorPair) -> bool:
    """The number of a matrix's rows is free, as that of the tokens or labels is."""
    tuned, base = pair.sources
    if tuned is None or base is None:
        return False
    if tuned.quantization or base.quantization:  # packing changes the shape
        return True
    return tuned.shape == base.shape or (tuned.is_matrix and tuned.shape[1:] == base.shape[1:])


def _example(apart: Sequence[TensorPair]) -> str:
    for name, tuned, base, _ in apart:
        if tuned and base:
            return f"{name!r} is {tuned.size_text} here, and {base.size_text} in the base."
    for name, tuned, _, _ in apart:
        if tuned:
            return f"The base has no {name!r}."
    return "One of them holds no weights."


def are_independent(pairs: Sequence[TensorPair]) -> bool:
    """Whether the weights look as if they were drawn apart, as by training from another seed."""
    matrices = [
        (tuned, base)
        for _, tuned, base, _ in pairs
        if tuned and base and tuned.shape == base.shape
        if tuned.is_matrix and tuned.is_floating and base.is_floating
    ]
    sample = matrices[:: len(matrices) // _SAMPLED_MATRICES + 1]
    unrelated = sum(_has_lost_the_base(tuned, base) for tuned, base in sample)
    return bool(sample) and unrelated >= _UNRELATED_SHARE * len(sample)


def _has_lost_the_base(tuned: StoredTensor, base: StoredTensor) -> bool:
    """Regresses one on the other. The slope stays near 1 under an added change of any size."""
    rows = base.row_blocks()[0]
    y, x = (tensor.read(rows).real.astype(float).ravel() for tensor in (tuned, base))
    with np.errstate(all="ignore"):
        slope = x @ y / (x @ x)
        standard_error = np.sqrt(y @ y / (x @ x) / len(x))
    margin = _STANDARD_ERRORS * standard_error
    return bool(abs(slope) < max(margin, 0.1) and slope + margin < 1)
