"""The Laplacian of a function of few inputs, by the jet pass. It has one stream for each input."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from derivant._backends.operators import Trace
from derivant._ir.differential import D, Differential
from derivant._ir.specs import Array
from derivant._operators.partials.programs import by_terms
from derivant._operators.subject import Subject

MOST_INPUTS = 12
"""With more, sparse directions can gain much, and an array for each stream is slow to compile."""


def by_jets(subject: Subject, trace: Trace, given: Any, weights: Sequence[Array]) -> Array | None:
    """What `ForwardLaplacian.compute` gives, if jets apply. `given` is the user's own `weights`."""
    xp, size = subject.xp, subject.layout(subject.inputs).inputs.size
    groups = _equally_weighted(given, size)
    sums = [Differential(term for i in group for term in (D(i) ** 2).terms) for group in groups]
    parts = by_terms(subject, trace, [*map(D, range(size)), *sums], has_rival=True)
    if isinstance(parts, str):
        return None
    layout = subject.layout(subject.outputs)

    def row(own: Sequence[Array]) -> Array:
        pairs = zip(subject.floating_leaves(own), layout.outputs.sizes, strict=True)
        flat = [xp.cast(y, layout.dtype).reshape(layout.samples, 1, width) for y, width in pairs]
        return flat[0] if len(flat) == 1 else xp.concatenate(flat, 2)

    gradient, seconds = list(map(row, parts[:size])), list(map(row, parts[size:]))
    if weights:
        factors = xp.cast(weights[0], layout.dtype)
        seconds = [factors[group[0]] * y for group, y in zip(groups, seconds, strict=True)]
    return xp.concatenate([sum(seconds[1:], seconds[0]), *gradient], 1)


def _equally_weighted(weights: Any, size: int) -> list[list[int]]:
    """Each group is one stream. The numbers themselves may change from call to call."""
    if weights is None:
        return [list(range(size))]
    is_listed = isinstance(weights, list) and len(weights) == size
    if not is_listed or not all(isinstance(weight, Real) for weight in weights):
        return [[column] for column in range(size)]
    groups: dict[Real, list[int]] = {}
    for column, weight in enumerate(weights):
        groups.setdefault(weight, []).append(column)
    return [columns for weight, columns in groups.items() if weight] or list(groups.values())
