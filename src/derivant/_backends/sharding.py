"""Where an operator meets the user's code, if the two hold sharded arrays in different ways."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from derivant._ir.specs import Array

T = TypeVar("T")


class ShardingAdapter:
    """This one changes nothing."""

    def ours(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function of ours on the user's arrays, and give the user its result."""
        given = self.inward(args)
        with self.inside():
            result = function(*given)
        return self.outward(result)

    def inside(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def inward(self, tree: T) -> T:
        return tree

    def outward(self, tree: T) -> T:
        return tree

    def theirs(self, function: Callable[[Sequence[Array]], T], inputs: Sequence[Array]) -> T:
        """From inside, call the user's function at a point like x."""
        return function(inputs)
