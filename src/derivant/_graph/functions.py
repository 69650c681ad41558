"""The elementwise operations that terms have in common, whatever their framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Function(NamedTuple):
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
    "gt": Function(np.greater, "Gt"),
    "ge": Function(np.greater_equal, "Ge"),
    "lt": Function(np.less, "Lt"),
    "le": Function(np.less_equal, "Le"),
    "eq": Function(np.equal, "Eq"),
    "ne": Function(np.not_equal, "Ne"),
}
FUNCTIONS = COMPARISONS | {
    "add": Function(np.add),
    "sub": Function(np.subtract),
    "mul": Function(np.multiply),
    "neg": Function(np.negative),
    "div": Function(np.divide, total=False),
    "power": Function(np.power),
    "pow": Function(np.power, total=False),
    "where": Function(np.where),
    "saturate": Function(_saturate),
    "tanh_slope": Function(lambda g, y: g * (1 - y * y)),
    "logistic_slope": Function(lambda g, y: g * (1 - y) * y),
    "exp": Function(np.exp, "exp"),
    "expm1": Function(np.expm1, "expm1"),
    "log": Function(np.log, "log", False),
    "log1p": Function(np.log1p, "log1p", False),
    "sqrt": Function(np.sqrt, "sqrt", False),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), total=False),
    "logistic": Function(lambda x: 1 / (1 + np.exp(-x))),
    "sin": Function(np.sin, "sin"),
    "cos": Function(np.cos, "cos"),
    "tan": Function(np.tan, "tan"),
    "sinh": Function(np.sinh, "sinh"),
    "cosh": Function(np.cosh, "cosh"),
    "tanh": Function(np.tanh, "tanh"),
    "asin": Function(np.arcsin, "asin", False),
    "acos": Function(np.arccos, "acos", False),
    "atan": Function(np.arctan, "atan"),
    "asinh": Function(np.arcsinh, "asinh"),
    "acosh": Function(np.arccosh, "acosh", False),
    "atanh": Function(np.arctanh, "atanh", False),
    "atan2": Function(np.arctan2, "atan2"),
    "erf": Function(_special("erf"), "erf"),
    "erfc": Function(_special("erfc"), "erfc"),
    "abs": Function(np.abs, "Abs"),
    "sign": Function(np.sign, "sign"),
    "max": Function(np.maximum, "Max"),
    "min": Function(np.minimum, "Min"),
}
"""`saturate` turns an infinity into the largest finite number."""
PLAIN_FLOATS = ("float32", "float64")
