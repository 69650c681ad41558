"""A gradient that `f` takes in one of its inputs, which another input may have been computed from.

A trace takes its inputs to be independent. Autograd would follow the history of `u` in `f(u, x)`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from derivant._backends.staging import Flat
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd
from derivant._util.state.reads import CannotKeep

Positions = Sequence[int]


def require_independent(targets: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    computed = [x for x in others if x.grad_fn is not None]
    is_repeated = any(x is target for x in others for target in targets)
    # A tensor's own node is no ancestor of it, although two results of one operation share theirs.
    parents = {parent for x in computed for parent, _ in x.grad_fn.next_functions} - {None}  # type: ignore[union-attr]
    if is_repeated or (parents and autograd.reaches(autograd.walk_from(parents, 0), targets)):
        why = "f takes a gradient in a tensor from outside, from which another was computed outside"
        raise CannotKeep(why, "compute that other tensor inside f")


def if_independent(
    groups: Sequence[tuple[Positions, Positions]], constants: Sequence[Any], run: Flat, *arrays: Any
) -> Sequence[Tensor]:
    """For each gradient, the inputs that it is taken in, and those that its pass reaches."""
    given = *arrays, *constants
    for targets, sources in () if internals.in_functorch() else groups:
        for target in targets:
            require_independent([given[target]], [given[i] for i in sources if i != target])
    return run(*arrays)
