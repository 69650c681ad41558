"""What `explain` and `check` are given: FILE.py:FUNCTION, and shape specs or .npy files."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from derivant._backends.devices import host_memory
from derivant._ir.specs import Spec, is_complex, is_real
from derivant._util.reachable import reachable
from derivant._util.text import format_bytes

FRAMEWORKS = ("jax", "torch")
_BYTES_PER_ENTRY = 200
"""What a check holds for each entry of the arguments, mostly as float64 on the host."""
_DTYPES = {
    "float16": "f16 fp16 half",
    "bfloat16": "bf16",
    "float32": "f32 fp32 float single",
    "float64": "f64 fp64 double",
    "complex64": "c64 cfloat",
    "complex128": "c128 cdouble",
    "int8": "i8 s8",
    "int16": "i16 s16 short",
    "int32": "i32 s32 int",
    "int64": "i64 s64 long",
    "uint8": "u8",
    "uint32": "u32",
    "bool": "pred b8",
}
_NAMES = {alias: name for name, aliases in _DTYPES.items() for alias in (name, *aliases.split())}
_DTYPE = r"(?:(?:torch|jnp|np|numpy)\.)?(?P<dtype>[a-wyz][a-z]*\d*)"
_SIZES = r"(?P<sizes>\[[^][()]*\]|\([^][()]*\)|\d(?:[\d\s,x×*_]*\d)?,?)"
_FORMS = (
    rf"{_DTYPE}\s*:?\s*(?<![a-z\d](?=\d)){_SIZES}",
    rf"{_SIZES}\s*[:x\s]?\s*{_DTYPE}",
    _SIZES,
    _DTYPE,
)
"""Such as f32[64,784], 64x784:f32, 64x784 and f32."""


class UsageError(Exception):
    """The command was given something that it cannot use."""


def parse_spec(text: str) -> Spec:
    examples = "write it as 'f32[64,784]' or 64x784, or name a .npy file"
    matches = (re.fullmatch(form, text.strip().lower()) for form in _FORMS)
    match = next(filter(None, matches), None)
    if match is None:
        raise UsageError(f"cannot read the argument {text!r}: {examples}")
    parts = match.groupdict()
    dtype = _NAMES.get(parts.get("dtype", "float32"))
    if dtype is None:
        if "sizes" not in parts:
            raise UsageError(f"cannot read the argument {text!r}: {examples}")
        raise UsageError(f"unknown dtype in {text!r}: use one of {', '.join(_DTYPES)}")
    listed = parts.get("sizes", "").strip("[]() ").removesuffix(",")
    sizes = re.split(r"\s*[,x×*]\s*|\s+", listed.strip()) if listed else []
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", size) for size in sizes):
        raise UsageError(f"the sizes in {text!r} are not whole numbers: {examples}")
    return Spec(tuple(map(int, sizes)), dtype)


def load_arguments(texts: Sequence[str]) -> list[tuple[Any, str]]:
    """NumPy values and a dtype for each. Nothing is allocated until all are known to fit."""
    sources = [
        _mapped(text) if text.lower().endswith(".npy") else parse_spec(text) for text in texts
    ]
    entries, room = sum(prod(source.shape) for source in sources), host_memory()
    if entries * _BYTES_PER_ENTRY > room:
        raise UsageError(
            f"the arguments have {entries:,} entries, and a check of them does not fit in memory: "
            f"at about {_BYTES_PER_ENTRY} bytes for each, this machine's {format_bytes(room)} "
            f"holds {room // _BYTES_PER_ENTRY:,}. Give smaller arguments"
        )
    return [
        (_drawn(source, position), source.dtype)
        if isinstance(source, Spec)
        else (np.array(source, source.dtype.newbyteorder("="), order="C"), source.dtype.name)
        for position, source in enumerate(sources)
    ]


def _mapped(path: str) -> Any:
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"cannot read {path!r} as an array: {error}") from None
    if not isinstance(values, np.ndarray) or values.dtype.name not in _DTYPES:
        raise UsageError(f"{path!r} does not hold one array of {', '.join(_DTYPES)}")
    return values


def _drawn(spec: Spec, position: int) -> Any:
    """Seeded normal numbers, or zeros and ones."""
    generator = np.random.default_rng(position)
    try:
        if is_complex(spec.dtype):
            return generator.standard_normal(2 * spec.size).view(np.complex128).reshape(spec.shape)
        if is_real(spec.dtype):
            return generator.standard_normal(spec.size).reshape(spec.shape)
        return generator.integers(0, 2, spec.size).reshape(spec.shape)
    except (MemoryError, ValueError):  # a limit on this process, or on NumPy's shapes
        raise UsageError(f"{spec} does not fit in memory") from None


def load_function(target: str) -> tuple[Callable[..., Any], ModuleType]:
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
        similar = get_close_matches(name, names, 1)
        hint = f"; did you mean {similar[0]!r}?" if similar else ""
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
