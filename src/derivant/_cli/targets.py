"""The function that `explain` and `check` are given, as FILE.py:FUNCTION."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from derivant._cli.inputs import UsageError
from derivant._util.reachable import reachable

FRAMEWORKS = ("jax", "torch")


def load_function(
    target: str, beside: ModuleType | None = None
) -> tuple[Callable[..., Any], ModuleType]:
    """The file is imported, so what it guards with `__name__ == "__main__"` does not run.

    A bare name is looked up in the module `beside`. That is not imported a second time, so two
    functions of one file share their parameters.
    """
    file, _, name = target.rpartition(":")
    if not name or not (file or beside):
        raise UsageError(f"expected FILE.py:FUNCTION, but got {target!r}")
    if beside and (not file or _is_file_of(beside, _source_file(file))):
        return _function_in(beside, name), beside
    arguments, sys.argv = sys.argv, [file]
    try:
        module = _imported(_source_file(file))
    except SystemExit:
        problem = f"{file} exits when it is imported"
        raise UsageError(f'{problem}: guard its script with if __name__ == "__main__"') from None
    finally:
        sys.argv = arguments
    return _function_in(module, name), module


def _source_file(file: str) -> Path:
    """`package.model` stands for `package/model.py`."""
    path = Path(file).expanduser()
    if not path.is_file():
        path = Path(file.replace(".", "/") + ".py")
    if not path.is_file():
        raise UsageError(f"there is no file {file!r}")
    if path.suffix.lower() != ".py":
        raise UsageError(f"{file!r} is not a Python file: its name must end in .py")
    return path.resolve()


def _is_file_of(module: ModuleType, path: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == path


def _imported(path: Path) -> ModuleType:
    """Imports work as under both `python FILE` and `python -m`, relative ones too."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    is_in_package = root != path.parent
    if not is_in_package and path.is_relative_to(Path.cwd()):
        folders = path.parent.relative_to(Path.cwd()).parts
        if all(folder.isidentifier() for folder in folders):  # they are namespace packages
            root = Path.cwd()
    # A package's own folder comes last, or its `types.py` would hide Python's.
    sys.path.insert(0, str(root if is_in_package else path.parent))
    sys.path.extend([str(Path.cwd()), str(path.parent)])
    package = ".".join(path.parent.relative_to(root).parts)
    name = f"{package}.{path.stem}".removeprefix(".").removesuffix(".__init__")
    if is_in_package:
        # The package may import the file itself. If it fails, only a file that needs it does too.
        with suppress(ImportError):
            import_module(package)
    if name in sys.modules:
        if _is_file_of(sys.modules[name], path):
            return sys.modules[name]
        name += "_examined"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    return module


def _function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    file = Path(str(module.__file__)).name
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value)]
        similar = get_close_matches(name, names, 1)
        hint = f"; did you mean {similar[0]!r}?" if similar else ""
        raise UsageError(f"{file} has no function {name!r}{hint}") from None
    if not callable(function):
        raise UsageError(f"{name} in {file} is a {type(function).__name__}, not a function")
    return function


def require_arguments(function: Callable[..., Any], count: int, noun: str) -> None:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise UsageError(f"the {noun} cannot take {count} --arg: {error}") from None


def _packages(thing: Any) -> set[str]:
    """The packages that define it, its class or its base classes. jaxlib counts as jax."""
    if isinstance(thing, ModuleType):
        return {thing.__name__.partition(".")[0]}
    modules = [getattr(thing, "__module__", ""), *(kind.__module__ for kind in type(thing).__mro__)]
    return {str(name).partition(".")[0].removesuffix("lib") for name in modules}


def framework_of(function: Callable[..., Any], module: ModuleType) -> str:
    """By what the function refers to, or else its file, or else by what is imported."""
    loaded = [sys.modules[name] for name in FRAMEWORKS if sys.modules.get(name)]
    for things in reachable({"f": function}).values(), vars(module).values(), loaded:
        frameworks = {name for thing in things for name in _packages(thing)} & set(FRAMEWORKS)
        if len(frameworks) == 1:
            return frameworks.pop()
        if frameworks:
            break
    raise UsageError("cannot tell whether the function is for JAX or PyTorch: give --framework")
