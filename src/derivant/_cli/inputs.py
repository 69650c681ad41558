"""The command's arguments: shape specs and .npy files."""

import re
from math import prod
from typing import Any

import numpy as np

from derivant._ir.specs import Spec, is_complex, is_real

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


class UsageError(Exception):
    """The command was given something that it cannot use."""


def parse_spec(text: str) -> Spec:
    examples = "write it as 'f32[64,784]' or 64x784, or name a .npy file"
    found = next(filter(None, (re.fullmatch(form, text.strip().lower()) for form in _FORMS)), None)
    if found is None:
        raise UsageError(f"cannot read the argument {text!r}: {examples}")
    parts = found.groupdict()
    if (dtype := _NAMES.get(parts.get("dtype", "float32"))) is None:
        if "sizes" not in parts:
            raise UsageError(f"cannot read the argument {text!r}: {examples}")
        raise UsageError(f"unknown dtype in {text!r}: use one of {', '.join(_DTYPES)}")
    listed = parts.get("sizes", "").strip("[]() ").removesuffix(",")
    sizes = re.split(r"\s*[,x×*]\s*|\s+", listed.strip()) if listed else []
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", size) for size in sizes):
        raise UsageError(f"the sizes in {text!r} are not whole numbers: {examples}")
    return Spec(tuple(map(int, sizes)), dtype)


def load(text: str, position: int) -> tuple[Any, str]:
    """NumPy values and a dtype. A spec gives seeded normal numbers, or zeros and ones."""
    if text.lower().endswith(".npy"):
        try:
            values = np.load(text, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"cannot read {text!r} as an array: {error}") from None
        if not isinstance(values, np.ndarray) or values.dtype.name not in _DTYPES:
            raise UsageError(f"{text!r} does not hold one array of {', '.join(_DTYPES)}")
        return values.astype(values.dtype.newbyteorder("="), order="C"), values.dtype.name
    spec, generator = parse_spec(text), np.random.default_rng(position)
    try:
        if is_complex(spec.dtype):
            values = generator.standard_normal(2 * prod(spec.shape)).view(np.complex128)
        elif is_real(spec.dtype):
            values = generator.standard_normal(prod(spec.shape))
        else:
            values = generator.integers(0, 2, prod(spec.shape))
    except (MemoryError, ValueError):
        raise UsageError(f"{text!r} does not fit in memory") from None
    return values.reshape(spec.shape), spec.dtype
