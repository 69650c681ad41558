"""The function mode that gives PyTorch a sandbox's stand-ins."""

from collections.abc import Callable
from functools import partial
from typing import Any

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.substitute import Substitution
from derivant._backends.torch.explain.sandbox import Sandbox


class Guarded(Substitution):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox.stand_in, wide=False)
        self._sandbox = sandbox

    def replace(self, value: Any) -> Any:
        self._sandbox.snapshot.keep_generator(value)
        return super().replace(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not internals.is_higher_order(func) or func.__name__ != "cond":
            return super().__torch_function__(func, types, args, kwargs)
        # Uncompiled, it has a backward pass only if its branches return flat tuples.
        trees = []

        def flat(branch: Callable[..., Any], *operands: Any) -> tuple[Any, ...]:
            leaves, tree = internals.flatten(branch(*operands))
            trees.append(tree)
            return tuple(leaves)

        branches = (partial(flat, branch) for branch in args[1:3])
        leaves = super().__torch_function__(func, types, (args[0], *branches, args[3]), kwargs)
        return trees[0].unflatten(list(leaves))
