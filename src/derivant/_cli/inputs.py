"""The arguments that `explain` and `check` are given: shape specs or .npy files."""

import re
from collections.abc import Sequence
from math import isfinite, prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from derivant._backends.devices import host_memory
from derivant._ir.specs import Shape, Spec, is_complex, is_real
from derivant._util.text import format_bytes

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
_NUMBER = r"[-+]?(?:\d[\d_]*(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_RANGED = rf"(?P<spec>.+?)\s*[:=]\s*(?P<low>{_NUMBER})\s*(?:\.\.|:)\s*(?P<high>{_NUMBER})"
"""Such as i64[64]:0..10."""


class UsageError(Exception):
    """The command was given something that it cannot use."""


class Draw(NamedTuple):
    """An argument of random numbers."""

    shape: Shape
    dtype: str
    bounds: tuple[float, float] | None = None
    """The least value, and the first that is too large."""


def parse_draw(text: str) -> Draw:
    ranged = re.fullmatch(_RANGED, text.strip().lower())
    if ranged is None:
        return Draw(*parse_spec(text))
    spec, low, high = parse_spec(ranged["spec"]), float(ranged["low"]), float(ranged["high"])
    if spec.dtype == "bool" or is_complex(spec.dtype):
        raise UsageError(f"{text!r} has a range, but only integers and real numbers can have one")
    if not low < high:
        raise UsageError(f"the range in {text!r} is empty: it includes its start, and not its end")
    if is_real(spec.dtype):
        limits: Any = ml_dtypes.finfo(spec.dtype)
        fits = float(limits.min) <= low and high <= float(limits.max) and isfinite(high - low)
    else:
        limits = np.iinfo(spec.dtype)
        fits = (
            limits.min <= low and high <= limits.max + 1 and low.is_integer() and high.is_integer()
        )
    if not fits:
        raise UsageError(f"the range in {text!r} has a bound that {spec.dtype} cannot hold")
    return Draw(*spec, (low, high))


def parse_spec(text: str) -> Spec:
    examples = "write it as 'f32[64,784]', 64x784 or 'i64[64]:0..10', or name a .npy file"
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
    is_mixed = "," in listed and re.search("[x×*]", listed)
    if is_mixed or re.search(r"\d,0\d\d", listed):
        raise UsageError(
            f"a comma in {text!r} may separate thousands or sizes: write 1024 or 1_024 for a "
            "thousand and twenty-four, and use one kind of separator"
        )
    if any(re.match(r"0\d", size) for size in sizes):
        raise UsageError(f"a size in {text!r} begins with 0: write each size without spaces")
    return Spec(tuple(map(int, sizes)), dtype)


def load_arguments(texts: Sequence[str]) -> list[tuple[Any, str]]:
    """NumPy values and a dtype for each. Nothing is allocated until all are known to fit."""
    sources = [
        _mapped(text) if text.lower().endswith(".npy") else parse_draw(text) for text in texts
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
        if isinstance(source, Draw)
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


def _drawn(draw: Draw, position: int) -> Any:
    """Seeded numbers: uniform within the bounds, or else normal, or zeros and ones."""
    generator, spec = np.random.default_rng(position), Spec(draw.shape, draw.dtype)
    try:
        if draw.bounds and is_real(spec.dtype):
            return _rounded_within(generator.uniform(*draw.bounds, spec.shape), draw)
        if is_complex(spec.dtype):
            return generator.standard_normal(2 * spec.size).view(np.complex128).reshape(spec.shape)
        if is_real(spec.dtype):
            return generator.standard_normal(spec.size).reshape(spec.shape)
        low, high = map(int, draw.bounds or (0, 2))
        return generator.integers(low, high, spec.size).reshape(spec.shape)
    except (MemoryError, ValueError):  # a limit on this process, or on NumPy's shapes
        raise UsageError(f"{spec} does not fit in memory") from None


def _rounded_within(values: Any, draw: Draw) -> Any:
    """Rounded to the dtype, and back inside the bounds wherever rounding reached or crossed one."""
    assert draw.bounds is not None
    low, high = draw.bounds
    rounded = np.asarray(values).astype(draw.dtype)
    up, down = (np.nextafter(rounded, np.full_like(rounded, end)) for end in (np.inf, -np.inf))
    wide = rounded.astype(np.float64)
    return np.where(wide >= high, down, np.where(wide < low, up, rounded)).astype(np.float64)
