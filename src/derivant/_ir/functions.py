"""The elementwise operations that terms have in common, whatever their framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class CommonFunction(NamedTuple):
    evaluate: Callable[..., Any]
    """On NumPy arrays."""
    symbol: str = ""
    """Its name in SymPy."""
    total: bool = True
    """Whether it is defined for all finite operands."""


def _special(name: str) -> Callable[[Any], Any]:
    def evaluate(x: Any) -> Any:
        from scipy import special

        return getattr(special, name)(x.astype(np.float64)).astype(x.dtype)

    return evaluate


def _saturate(x: Any) -> Any:
    return np.clip(x, np.finfo(x.dtype).min, np.finfo(x.dtype).max)


COMPARISONS = {
    "gt": CommonFunction(np.greater, "Gt"),
    "ge": CommonFunction(np.greater_equal, "Ge"),
    "lt": CommonFunction(np.less, "Lt"),
    "le": CommonFunction(np.less_equal, "Le"),
    "eq": CommonFunction(np.equal, "Eq"),
    "ne": CommonFunction(np.not_equal, "Ne"),
}
FUNCTIONS = COMPARISONS | {
    "add": CommonFunction(np.add),
    "sub": CommonFunction(np.subtract),
    "mul": CommonFunction(np.multiply),
    "neg": CommonFunction(np.negative),
    "div": CommonFunction(np.divide, total=False),
    "power": CommonFunction(np.power),
    "pow": CommonFunction(np.power, total=False),
    "where": CommonFunction(np.where),
    "saturate": CommonFunction(_saturate),
    "tanh_slope": CommonFunction(lambda g, y: g * (1 - y * y)),
    "logistic_slope": CommonFunction(lambda g, y: g * (1 - y) * y),
    "exp": CommonFunction(np.exp, "exp"),
    "expm1": CommonFunction(np.expm1, "expm1"),
    "log": CommonFunction(np.log, "log", False),
    "log1p": CommonFunction(np.log1p, "log1p", False),
    "sqrt": CommonFunction(np.sqrt, "sqrt", False),
    "rsqrt": CommonFunction(lambda x: 1 / np.sqrt(x), total=False),
    "logistic": CommonFunction(lambda x: 1 / (1 + np.exp(-x))),
    "sin": CommonFunction(np.sin, "sin"),
    "cos": CommonFunction(np.cos, "cos"),
    "tan": CommonFunction(np.tan, "tan"),
    "sinh": CommonFunction(np.sinh, "sinh"),
    "cosh": CommonFunction(np.cosh, "cosh"),
    "tanh": CommonFunction(np.tanh, "tanh"),
    "asin": CommonFunction(np.arcsin, "asin", False),
    "acos": CommonFunction(np.arccos, "acos", False),
    "atan": CommonFunction(np.arctan, "atan"),
    "asinh": CommonFunction(np.arcsinh, "asinh"),
    "acosh": CommonFunction(np.arccosh, "acosh", False),
    "atanh": CommonFunction(np.arctanh, "atanh", False),
    "atan2": CommonFunction(np.arctan2, "atan2"),
    "erf": CommonFunction(_special("erf"), "erf"),
    "erfc": CommonFunction(_special("erfc"), "erfc"),
    "abs": CommonFunction(np.abs, "Abs"),
    "sign": CommonFunction(np.sign, "sign"),
    "max": CommonFunction(np.maximum, "Max"),
    "min": CommonFunction(np.minimum, "Min"),
}
"""`saturate` turns an infinity into the largest finite number."""
PLAIN_FLOATS = ("float32", "float64")
