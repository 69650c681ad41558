"""Loading FILE.py:FUNCTION, and telling which framework it is written for."""

import inspect
import sys
from collections.abc import Callable
from difflib import get_close_matches
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from derivant._cli.inputs import UsageError
from derivant._util.reachable import reachable

FRAMEWORKS = ("jax", "torch")


def load(target: str) -> tuple[Callable[..., Any], ModuleType]:
    """The file is imported, so what it guards with `__name__ == "__main__"` does not run."""
    file, _, name = target.rpartition(":")
    if not file or not name:
        raise UsageError(f"expected FILE.py:FUNCTION, but got {target!r}")
    path = Path(file).resolve()
    if not path.is_file():
        raise UsageError(f"there is no file {file!r}")
    alias = path.stem if path.stem not in sys.modules else f"{path.stem}_examined"
    spec = spec_from_file_location(alias, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{file!r} is not a Python file: its name must end in .py")
    sys.path.insert(0, str(path.parent))
    sys.modules[alias] = module = module_from_spec(spec)
    arguments, sys.argv = sys.argv, [file]
    try:
        spec.loader.exec_module(module)
    except SystemExit:
        problem = f"{file} exits when it is imported"
        raise UsageError(f'{problem}: guard its script with if __name__ == "__main__"') from None
    finally:
        sys.argv = arguments
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value)]
        hint = "".join(f"; did you mean {close!r}?" for close in get_close_matches(name, names, 1))
        raise UsageError(f"{file} has no function {name!r}{hint}") from None
    if not callable(function):
        raise UsageError(f"{name} in {file} is a {type(function).__name__}, not a function")
    return function, module


def require_arguments(function: Callable[..., Any], count: int) -> None:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise UsageError(f"the function cannot take {count} --arg: {error}") from None


def _packages(thing: Any) -> set[str]:
    if isinstance(thing, ModuleType):
        return {thing.__name__.partition(".")[0]}
    homes = [getattr(thing, "__module__", ""), *(kind.__module__ for kind in type(thing).__mro__)]
    return {str(home).partition(".")[0].removesuffix("lib") for home in homes}


def framework_of(function: Callable[..., Any], module: ModuleType) -> str:
    """By what the function refers to, or else its file, or else by what is imported."""
    loaded = [sys.modules[name] for name in FRAMEWORKS if sys.modules.get(name)]
    for things in reachable({"f": function}).values(), vars(module).values(), loaded:
        found = {name for thing in things for name in _packages(thing)} & set(FRAMEWORKS)
        if len(found) == 1:
            return found.pop()
        if found:
            break
    raise UsageError("cannot tell whether the function is for JAX or PyTorch: give --framework")
