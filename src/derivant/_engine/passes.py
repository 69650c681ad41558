"""Passes: the factors of a network that are computed by running part of the derivative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from derivant._ir.specs import Array
from derivant._linear.program import Program
from derivant._linear.steps import Native, Use
from derivant._linear.work import totals

Seeds = TypeVar("Seeds")
Pull: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]] | None
"""The framework's backward pass for the current call, if the back end gives one."""


class PassWork(NamedTuple):
    """What a pass costs for one direction of one sample."""

    flops: float
    entries: float
    """What it may hold at once."""
    moved: float
    """What it writes if it runs fused kernels, as it does for one direction."""
    largest: float
    calls: int
    """The operations launched, whatever the chunk's size."""
    free_entries: float = 0
    """Entries of a whole chunk that an ordinary gradient needs too, and the budget leaves out."""
    nodes: int = 0
    """Those of an autograd graph that each chunk leaves behind, even if it is recomputed."""
    fused_under_vmap: bool = False
    """Whether it writes no more than `moved` for each of several directions."""

    def per_sample(self, samples: int) -> "PassWork":
        """From the work on a whole batch."""
        return self._replace(
            flops=self.flops / samples,
            entries=self.entries / samples,
            moved=self.moved / samples,
            largest=self.largest / samples,
        )

    def with_results(self, entries: float) -> "PassWork":
        return self._replace(entries=self.entries + entries, moved=self.moved + entries)


def launches(program: Program) -> int:
    return len(program.steps) + 8 * sum(isinstance(step, Native) for step in program.steps)


def work_of(program: Program) -> PassWork:
    """For one dense seed."""
    values = [*program.sources, *(value for step in program.steps for value in step.outputs)]
    flops, entries = totals(program)
    return PassWork(
        flops, entries, entries, max(map(program.size, values), default=1), launches(program)
    )


@dataclass(frozen=True, eq=False)
class Pass(Generic[Seeds]):
    """Dense blocks of a Jacobian, for any chunk of directions."""

    run: Callable[[Pull, int, Seeds, Sequence[Array]], Sequence[Array]]
    """`run(pull, samples, seeds, constants)` gives arrays of samples × directions × entries.

    A constant that is split by sample comes with the samples on a new first axis.
    """
    uses: tuple[Use, ...]
    work: PassWork
    divisible: bool
    """Whether it can run on part of the batch."""
    pure: bool = True
    """Whether it does without `pull`."""


NumberedPass: TypeAlias = Pass[Array]
"""It is given the number of each direction, and makes the seeds itself. The engine runs these."""
DensePass: TypeAlias = Pass[Sequence[Array]]
"""For each source it is given samples × directions × entries, or one sample that serves for all."""
