"""Copying a function together with the model that it closes over."""

import copy
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from derivant._util.state.values import in_cell


def copied_callable(f: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` leaves a function alone, so a copy of a model would compute with the original."""
    if type(f) is partial:
        args, keywords = copy.deepcopy((f.args, f.keywords), memo)
        return partial(copied_callable(f.func, memo), *args, **keywords)
    return _with_copied_weights(f, memo) if isinstance(f, FunctionType) else copy.deepcopy(f, memo)


def _holds_weights(value: Any) -> bool:
    """Whether it is a module or a parameter, of PyTorch or Flax."""
    bases = type(value).__mro__
    return any(
        base.__name__ in ("Module", "Parameter", "Variable")
        and base.__module__.startswith(("torch.nn.", "flax."))
        for base in bases
    )


def _with_copied_weights(value: Any, memo: dict[int, Any]) -> Any:
    """Replaces what is being copied, and any weights. All else, such as settings, stays shared."""
    if id(value) in memo:
        return memo[id(value)]
    if _holds_weights(value):
        return copy.deepcopy(value, memo)
    if isinstance(value, MethodType):
        owner = _with_copied_weights(value.__self__, memo)
        return value if owner is value.__self__ else MethodType(value.__func__, owner)
    if isinstance(value, FunctionType):
        return _copied_function(value, memo)
    if type(value) not in (list, tuple, dict):
        return value
    items = list(value.values() if type(value) is dict else value)
    memo[id(value)] = value  # for one that holds itself
    copies = [_with_copied_weights(item, memo) for item in items]
    del memo[id(value)]
    if all(new is old for new, old in zip(copies, items, strict=True)):
        return value
    twin = dict(zip(value, copies, strict=True)) if type(value) is dict else type(value)(copies)
    return memo.setdefault(id(value), twin)


def _copied_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    memo[id(function)] = function  # for one that refers to itself
    memo[id(function)] = twin = with_variables(function, partial(_with_copied_weights, memo=memo))
    return twin


def with_variables(function: FunctionType, substitute: Callable[[Any], Any]) -> FunctionType:
    """With `substitute` applied to its closure and defaults. It is copied only if one changes."""
    cells = []
    for cell in function.__closure__ or ():
        value = substitute(in_cell(cell))
        cells.append(cell if value is in_cell(cell) else CellType(value))
    defaults = substitute(function.__defaults__)
    is_same = all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True))
    if is_same and defaults is function.__defaults__:
        return function
    code, scope = function.__code__, function.__globals__
    twin = FunctionType(code, scope, function.__name__, defaults, tuple(cells))
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(twin).update(vars(function))
    return twin
