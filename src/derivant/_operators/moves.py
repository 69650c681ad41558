"""Finding where an index map takes each entry, by running it on numbered entries."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from derivant._backends.arrays import Arrays
from derivant._engine.evaluate import compute_constants
from derivant._ir.specs import Array, Shape, epsilon, is_real
from derivant._linear.constants import ancestry
from derivant._linear.reach import Pairs
from derivant._linear.steps import Native


def probe(
    xp: Arrays,
    slots: Mapping[int, Any],
    step: Native,
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
) -> list[Pairs] | None:
    """For each output, the entries of all inputs that it reads. `None` if that cannot be told."""
    read = {constant.slot for constant in ancestry(use.constant for use in step.uses)} - {None}
    if not read <= set(slots) or not all(map(is_real, step.input_dtypes + step.output_dtypes)):
        return None
    with xp.at_once():
        given: Any = slots
        constants = compute_constants(xp, step.uses, given)
        if (origins := _origins(xp, step, constants, inputs, outputs)) is not None:
            return [(np.flatnonzero(origin >= 0), origin[origin >= 0]) for origin in origins]
        if not step.transposable:
            return None
        # An output adds up several entries. Then each of those goes to one output only.
        if (targets := _origins(xp, step.transposed(), constants, outputs, inputs)) is None:
            return None
    target, pairs, start = np.concatenate(targets), [], 0
    for size in map(prod, outputs):
        entries = np.flatnonzero((target >= start) & (target < start + size))
        pairs.append((target[entries] - start, entries))
        start += size
    return pairs


def _origins(
    xp: Arrays,
    step: Native,
    constants: Sequence[Array],
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
) -> list[Any] | None:
    """For each entry of each output, the one entry of the inputs that it is, or -1."""
    sizes = list(map(prod, inputs))

    def run(values: Any) -> list[Any]:
        parts = zip(np.split(values, np.cumsum(sizes)[:-1]), inputs, step.input_dtypes, strict=True)
        arrays = [xp.cast(xp.asarray(x.astype("float32").reshape(s)), t) for x, s, t in parts]
        results = step.call(xp, arrays, constants, outputs)
        known: list[Any] = [xp.known(xp.cast(y, "float32")) for y in results]
        return [np.nan_to_num(y).ravel() for y in known]

    counts = run(np.ones(sum(sizes)))
    if not all(((count == 0) | (count == 1)).all() for count in counts):
        return None
    # A number goes through in digits that the narrowest dtype holds exactly.
    base = round(1 / epsilon("float32", *step.input_dtypes, *step.output_dtypes))
    origins, place = [count.astype("int64") - 1 for count in counts], 1
    while place < sum(sizes):
        for origin, digit in zip(origins, run(np.arange(sum(sizes)) // place % base), strict=True):
            origin += digit.astype("int64") * place
        place *= base
    return origins
