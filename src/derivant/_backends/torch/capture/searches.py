"""Noticing a search, such as bisection, in the forward of a custom Function.

One comparison gives a mask, which has no slope. A long chain of them closes in on a value that has
one, although no operator passes it on.
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_LONGEST_CHAIN_OF_MASKS = 12

Origin = TypeVar("Origin")


class Searches(Generic[Origin]):
    """Counts the comparisons behind each tensor of one Function, and keeps what was compared."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._comparisons = WeakTensorKeyDictionary()
        self._branches = 0

    def follow(self, operands: Iterable[Tensor], results: Iterable[Tensor], compares: bool) -> bool:
        """Note an operator, and say whether its results have been found by a search."""
        count = max((self._comparisons.get(x, 0) for x in operands), default=0) + compares
        for result in results if count else ():
            self._comparisons[result] = count
        return count > _LONGEST_CHAIN_OF_MASKS

    def branch(self, condition: Tensor) -> bool:
        """Note that Python reads `condition`, and say whether it may be searching by itself."""
        self._branches += condition in self._comparisons
        return self._branches > _LONGEST_CHAIN_OF_MASKS
