"""The first derivatives of the elementwise functions that terms have in common.

All of these are holomorphic, so they hold for complex operands too.
"""

from collections.abc import Callable
from math import pi, sqrt

from derivant._ir.terms import Term
from derivant._symbolic.builder import TermBuilder


def _one_minus(builder: TermBuilder, x: Term) -> Term:
    return builder.apply("sub", builder.number(1, x.spec.dtype), x)


def _one_plus(builder: TermBuilder, x: Term) -> Term:
    return builder.apply("add", builder.number(1, x.spec.dtype), x)


def _gaussian(builder: TermBuilder, x: Term, sign: int) -> Term:
    return builder.times(
        sign * 2 / sqrt(pi), builder.apply("exp", builder.apply("neg", builder.apply("mul", x, x)))
    )


FACTORS: dict[str, Callable[[TermBuilder, Term, Term], Term]] = {
    "exp": lambda builder, x, y: y,
    "expm1": lambda builder, x, y: builder.apply("exp", x),
    "sin": lambda builder, x, y: builder.apply("cos", x),
    "cos": lambda builder, x, y: builder.apply("neg", builder.apply("sin", x)),
    "tan": lambda builder, x, y: _one_plus(builder, builder.apply("mul", y, y)),
    "sinh": lambda builder, x, y: builder.apply("cosh", x),
    "cosh": lambda builder, x, y: builder.apply("sinh", x),
    "tanh": lambda builder, x, y: _one_minus(builder, builder.apply("mul", y, y)),
    "logistic": lambda builder, x, y: builder.apply("mul", y, _one_minus(builder, y)),
    "erf": lambda builder, x, y: _gaussian(builder, x, 1),
    "erfc": lambda builder, x, y: _gaussian(builder, x, -1),
    "power": lambda builder, x, y: builder.times(
        y.attr, builder.apply("power", x, attr=y.attr - 1)
    ),
}
"""The slope of y = op(x)."""
DIVISORS: dict[str, Callable[[TermBuilder, Term, Term], Term]] = {
    "log": lambda builder, x, y: x,
    "log1p": lambda builder, x, y: _one_plus(builder, x),
    "sqrt": lambda builder, x, y: builder.times(2, y),
    "atan": lambda builder, x, y: _one_plus(builder, builder.apply("mul", x, x)),
}
"""One over that slope."""
