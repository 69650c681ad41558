"""Validating the arguments that several public functions share, and naming those of `f`."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.text import printable


def function_name(f: Any) -> str:
    return printable(str(getattr(getattr(f, "func", f), "__name__", type(f).__name__)))


def code_of(f: Any) -> Any:
    """Equal for the functions that one line of a program makes again and again."""
    while isinstance(f, partial | MethodType):
        f = f.func if isinstance(f, partial) else f.__func__
    return f.__code__ if isinstance(f, FunctionType) else type(f)


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    names, rest = [], "args"
    with suppress(TypeError, ValueError):
        for parameter in inspect.signature(getattr(f, "forward", f)).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            if parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                break
            names.append(parameter.name)
    return [*names, *(f"{rest}[{i}]" for i in range(count))][:count]


def whole_number(call: str, name: str, value: Any, *, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        kind = BadValueError if isinstance(value, Integral) else BadTypeError
        raise kind._at(call, f"{name} is {value!r}", f"give an integer of at least {least}.")
    return int(value)


def is_boolean(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def require_flags(call: str, *, allow_none: bool = False, **flags: Any) -> None:
    """Truth is not enough: `batched=2` or `force="no"` means something else to its writer."""
    for name, flag in flags.items():
        if not is_boolean(flag) and not (allow_none and flag is None):
            fix = "give True, False or None." if allow_none else "give True or False."
            raise BadTypeError._at(call, f"{name} is {flag!r}", fix)


def is_parameter_generator(value: Any) -> bool:
    """Whether it is `model.parameters()` or the like. Looking inside would use it up."""
    return inspect.isgenerator(value) and value.__name__ in ("parameters", "named_parameters")


def refuse_parameter_generators(call: str, name: str, values: Iterable[Any]) -> None:
    """For a call that runs `f` more than once, and differentiates the modules that it reaches."""
    for value in filter(is_parameter_generator, values):
        raise BadTypeError._at(
            call,
            f"{name} holds the generator model.{value.__name__}(), which can be read only once",
            f"let f call the module, and name it: {call}(f, *args, wrt=model).",
        )


def require_callable(call: str, functions: Mapping[str, Any]) -> None:
    for name, function in functions.items():
        if not callable(function):
            problem = f"{name} is a {type(function).__name__}, which cannot be called"
            raise BadTypeError._at(call, problem, f"pass a function as {name}.")


def argument_position(call: str, name: str, position: Any, count: int) -> int:
    if isinstance(position, bool) or not isinstance(position, Integral):
        raise BadTypeError._at(call, f"{name} holds {position!r}", "give argument positions.")
    if not -count <= int(position) < count:
        problem = f"{name} names argument {position}, but f is given {count}"
        raise BadValueError._at(call, problem, "count the arguments from 0.")
    return int(position) % count


def split_wrt(call: str, wrt: Any, count: int) -> tuple[tuple[int, ...] | None, tuple[Any, ...]]:
    """The argument positions in `wrt`, and all else that it holds."""
    if wrt is None:
        return None, ()
    items = tuple(wrt) if isinstance(wrt, tuple | list | range) else (wrt,)
    if not items:
        raise BadValueError._at(call, "wrt is empty", "name an input, or leave wrt out.")
    refuse_parameter_generators(call, "wrt", items)
    positions = tuple(
        argument_position(call, "wrt", x, count) for x in items if isinstance(x, Integral)
    )
    return positions, tuple(x for x in items if not isinstance(x, Integral))


_AMOUNT = re.compile(
    r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE
)


def parse_budget(memory: object, call: str, name: str = "memory") -> int | None:
    if memory is None:
        return None
    amount = math.nan
    if isinstance(memory, Real) and not isinstance(memory, bool):
        amount = float(memory)
    elif isinstance(memory, str) and (match := _AMOUNT.fullmatch(memory)):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        amount = float(number.replace("_", "")) * (1024 if binary else 1000) ** power
    if not 0 <= amount < math.inf:
        raise BadValueError._at(
            call,
            f"cannot read {name}={memory!r} as an amount of memory",
            'give a number of bytes, or a string such as "512MB" or "2GiB".',
        )
    return int(amount)
