"""What Derivant's own calls do differently while a forward graph is recorded round them.

`dv.laplacian` follows x through an inner operator's work as through any other. It cannot follow it
through a custom Function, or into a new leaf.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from derivant._backends.torch.core import internals

DependsOnX = Callable[[Sequence[Tensor]], bool]


class _Recorders(threading.local):
    tests: tuple[DependsOnX, ...] = ()


_thread = _Recorders()


@contextmanager
def followed_by(depends_on_x: DependsOnX) -> Iterator[None]:
    before = _thread.tests
    _thread.tests = (*before, depends_on_x)
    try:
        yield
    finally:
        _thread.tests = before


def is_followed(tensors: Sequence[Tensor]) -> bool:
    """Whether any of them depends on the x of an enclosing forward graph."""
    with internals.no_function_modes():
        return any(depends_on_x(tensors) for depends_on_x in _thread.tests)


def new_leaf(x: Tensor) -> Tensor:
    """With the value of `x`. Storage tells what depends on x, so a followed one is copied."""
    leaf = x.detach()
    return (leaf.clone() if is_followed([x]) else leaf).requires_grad_()
