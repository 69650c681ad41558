"""A size in the hands of the user's code, which notes all that is done with it.

Traces at a few sizes cannot show a branch such as `if len(x) < 8` that none of them took. So in one
trace, each size that varies is a `FollowedSize`. It is no `int`, which C code could read unseen.
"""

import operator
import sys
from collections.abc import Callable
from math import prod
from typing import Any

import torch

from derivant._util.size_laws import Dims

Formula = Callable[[Dims], Any]


class SizeUses:
    def __init__(self) -> None:
        self.tests: list[tuple[Formula, bool]] = []
        """Each with its outcome."""
        self.handed: list[Formula] = []
        """What was given to PyTorch."""
        self.escapes: list[tuple[int, int]] = []
        """The instructions at which one became a plain number."""

    def unwrapped(self, value: Any, site: tuple[int, int] | None) -> Any:
        """The arguments of a call of PyTorch. Its parser tries them as integers at that `site`."""
        kind = type(value)
        if kind is FollowedSize:
            self.handed.append(value.formula)
            while self.escapes and self.escapes[-1] == site:
                self.escapes.pop()
            return value.value
        if kind is slice:
            return slice(*self.unwrapped((value.start, value.stop, value.step), site))
        if kind is dict:
            return {key: self.unwrapped(item, site) for key, item in value.items()}
        if kind in (tuple, list, FollowedShape, torch.Size):
            items = [self.unwrapped(item, site) for item in value]
            return torch.Size(items) if kind is FollowedShape else kind(items)
        return value


def site_of(frame: Any) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti


class FollowedSize(torch.SymInt):
    """PyTorch's parser accepts its base class as a number. The tracer then replaces it."""

    def __init__(self, value: float, formula: Formula, uses: SizeUses) -> None:
        self.value, self.formula, self._uses = value, formula, uses

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "node":
            raise AttributeError(name)
        return getattr(self._escaped(), name)

    def _escaped(self) -> Any:
        self._uses.escapes.append(site_of(sys._getframe(2)))
        return self.value

    def _combined(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(type(x) in (FollowedSize, int, float, bool) for x in operands):
            return NotImplemented
        value = function(*(x.value if type(x) is FollowedSize else x for x in operands))

        def formula(dims: Dims) -> Any:
            return function(*(x.formula(dims) if type(x) is FollowedSize else x for x in operands))

        if isinstance(value, bool):
            self._uses.tests.append((formula, value))
            return value
        return FollowedSize(value, formula, self._uses)

    def __bool__(self) -> bool:
        return self._combined(bool, self)


def _computing(function: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    def method(self: FollowedSize, *others: Any) -> Any:
        operands = (*others, self) if swapped else (self, *others)
        result = self._combined(function, *operands)
        if result is NotImplemented and not isinstance(others[0], torch.Tensor):
            plain = self._escaped()
            return function(*others, plain) if swapped else function(plain, *others)
        return result

    return method


def _escaping(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self._escaped(), *others)


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(FollowedSize, f"__{_name}__", _computing(getattr(operator, _name)))
    setattr(FollowedSize, f"__r{_name}__", _computing(getattr(operator, _name), swapped=True))
for _name in "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge":
    setattr(FollowedSize, f"__{_name}__", _computing(getattr(operator, _name)))
for _function in operator.index, int, float, complex, hash, repr, str, format, round:
    setattr(FollowedSize, f"__{_function.__name__}__", _escaping(_function))


class FollowedShape(tuple[Any, ...]):
    """Stands for a `torch.Size`, which would make plain numbers of its items."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return FollowedShape(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Any:
        return FollowedShape((*self, *other))

    def numel(self) -> Any:
        return prod(self)
