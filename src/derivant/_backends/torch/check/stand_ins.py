"""Stand-ins for what f closes over, in each of the many runs of a check."""

from collections.abc import Callable, Container
from types import NoneType
from typing import Any

from torch import Tensor
from torch.overrides import redispatch_function

from derivant._backends.torch.core.calls import BACKWARD_PASSES, mapped
from derivant._backends.torch.core.sandbox import Sandbox, StandIns

_PLAIN = frozenset({int, float, bool, slice, NoneType})


class InnerPassStandIns(StandIns):
    """They hold in the backward passes that f runs itself, too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in BACKWARD_PASSES:
            return super().__torch_function__(func, types, args, kwargs)
        # A mode is off inside the call that it handles. A checkpoint runs its layers again in
        # there, and would read the original parameters.
        args, kwargs = mapped(self.replace, (args, kwargs or {}))
        with self:
            return redispatch_function(func, types, args, kwargs)


class ClosureStandIns(InnerPassStandIns):
    """For a run after the survey. Most calls read nothing that is replaced, and pass quickly."""

    def __init__(
        self, sandbox: Sandbox, choose: Callable[[Tensor], Tensor], closed_over: Container[int]
    ) -> None:
        """`closed_over` has the identities of the tensors that `choose` may replace."""
        super().__init__(sandbox, choose)
        self._closed_over = closed_over

    def keeps(self, tensor: Tensor) -> bool:
        return id(tensor) not in self._closed_over

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or func in BACKWARD_PASSES:
            return super().__torch_function__(func, types, args, kwargs)
        for value in args:
            if not (self.keeps(value) if type(value) is Tensor else type(value) in _PLAIN):
                return super().__torch_function__(func, types, args, kwargs)
        return self.call(func, args, {}, custom=False)
