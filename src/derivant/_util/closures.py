"""Copying a function together with the objects that it closes over."""

from types import CellType, FunctionType
from typing import Any

from derivant._util.state.values import ABSENT, in_cell


def copied_function(function: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` leaves a function alone, so a copy of a model would compute with the original.

    This gives one that closes over the copies in `memo`, if it closes over any of their originals.
    """
    if not isinstance(function, FunctionType) or id(function) in memo:
        return memo.get(id(function), function)
    memo[id(function)] = function  # for one that refers to itself

    def copied(value: Any) -> Any:
        return value if value is ABSENT else copied_function(value, memo)

    values = [in_cell(cell) for cell in function.__closure__ or ()]
    cells = tuple(
        cell if copied(value) is value else CellType(copied(value))
        for cell, value in zip(function.__closure__ or (), values, strict=True)
    )
    defaults = tuple(map(copied, function.__defaults__ or ()))
    pairs = zip(
        (*cells, *defaults),
        (*(function.__closure__ or ()), *(function.__defaults__ or ())),
        strict=True,
    )
    if any(new is not old for new, old in pairs):
        twin = FunctionType(
            function.__code__, function.__globals__, function.__name__, defaults, cells
        )
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        vars(twin).update(vars(function))
        memo[id(function)] = twin
    return memo[id(function)]
